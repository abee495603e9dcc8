//! The Secret that the replicas share.
//!
//! This is a stored format, described in `docs/reference/formats.md`: every later version must read it.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::ByteString;

use super::x509::{Certificate, Pair};

/// Every CA that the API server should trust. The first one signs.
pub const TRUST: &str = "ca.crt";
/// The key of the first CA.
pub const AUTHORITY_KEY: &str = "ca.key";
pub const CERTIFICATE: &str = "tls.crt";
pub const KEY: &str = "tls.key";

pub type Data = BTreeMap<String, ByteString>;

/// What can be read of the Secret. A damaged part is as good as a missing one.
#[derive(Clone, Debug, Default)]
pub struct StoredCertificates {
    pub trust: Vec<Certificate>,
    pub authority: Option<Authority>,
    pub pair: Option<Pair>,
}

/// A CA that can sign.
#[derive(Clone, Debug)]
pub struct Authority {
    pub certificate: Certificate,
    pub key: Arc<rcgen::KeyPair>,
}

impl StoredCertificates {
    pub fn read(data: &Data) -> Self {
        let field = |name| data.get(name).map_or(&[][..], |value| &value.0);
        let trust = Certificate::salvage(field(TRUST));
        Self {
            authority: trust.first().and_then(|certificate| Authority::read(certificate, field(AUTHORITY_KEY))),
            pair: Pair::parse(field(CERTIFICATE), field(KEY)).ok(),
            trust,
        }
    }
}

impl Authority {
    fn read(certificate: &Certificate, key: &[u8]) -> Option<Self> {
        let key = rcgen::KeyPair::from_pem(str::from_utf8(key).ok()?).ok()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&certificate.der).ok()?;
        // Under a restricted CA, a new certificate could be as useless as the one that it replaces.
        let can_sign = parsed.is_ca()
            && matches!((parsed.name_constraints(), parsed.extended_key_usage()), (Ok(None), Ok(None)))
            && parsed.public_key().subject_public_key.data == key.public_key_raw()
            && parsed.verify_signature(None).is_ok();
        can_sign.then(|| Self { certificate: certificate.clone(), key: key.into() })
    }
}
