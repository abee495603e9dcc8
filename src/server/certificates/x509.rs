//! Certificates and keys, parsed and checked.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Certificate {
    pub fn from_der(der: CertificateDer<'static>) -> anyhow::Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).ok().context("a certificate is not valid X.509")?;
        // The year 9999 stands for "never", and ends a day beyond what a `Timestamp` holds.
        let [not_before, not_after] = [parsed.validity().not_before, parsed.validity().not_after]
            .map(|time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX));
        Ok(Self { der, not_before, not_after })
    }

    /// Every certificate in `pem`: at least one, and none damaged.
    pub fn parse_all(pem: &[u8]) -> anyhow::Result<Vec<Self>> {
        let certificates = CertificateDer::pem_slice_iter(pem)
            .map(|der| Self::from_der(der.ok().context("a certificate is not valid PEM")?))
            .collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(!certificates.is_empty(), "found no PEM certificate");
        Ok(certificates)
    }

    /// The certificates in `pem` that can still be read.
    pub fn salvage(pem: &[u8]) -> Vec<Self> {
        CertificateDer::pem_slice_iter(pem).filter_map(|der| Self::from_der(der.ok()?).ok()).collect()
    }

    pub fn to_pem(certificates: &[Self]) -> Vec<u8> {
        let mut pem = String::new();
        for certificate in certificates {
            pem.push_str("-----BEGIN CERTIFICATE-----\n");
            for line in certificate.der.chunks(48) {
                data_encoding::BASE64.encode_append(line, &mut pem);
                pem.push('\n');
            }
            pem.push_str("-----END CERTIFICATE-----\n");
        }
        pem.into_bytes()
    }
}

/// A certificate chain with the key that belongs to it.
#[derive(Clone, Debug)]
pub struct Pair {
    /// The first of the chain.
    pub certificate: Certificate,
    pub key: Arc<CertifiedKey>,
}

impl Pair {
    pub fn parse(chain: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        let mut chain = Certificate::parse_all(chain)?;
        // The parser's own error can quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).ok().context("found no unencrypted PEM private key")?;
        let ders = chain.iter().map(|certificate| certificate.der.clone()).collect();
        let key = CertifiedKey::from_der(ders, key, &provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => anyhow!("the key does not belong to the certificate"),
            other => other.into(),
        })?;
        Ok(Self { certificate: chain.swap_remove(0), key: Arc::new(key) })
    }

    /// The one among `authorities` that would make a client accept this pair as `host` at `now`.
    pub fn vouched_for_by<'a>(
        &self,
        authorities: &'a [Certificate],
        host: &ServerName<'_>,
        now: Timestamp,
    ) -> Option<&'a Certificate> {
        let time = UnixTime::since_unix_epoch(Duration::try_from(now.as_duration()).ok()?);
        // Go, unlike rustls, also looks at the dates of a root.
        let mut current =
            authorities.iter().filter(|authority| (authority.not_before..authority.not_after).contains(&now));
        current.find(|authority| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates([authority.der.clone()]);
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider()).build().is_ok_and(|verifier| {
                verifier.verify_server_cert(&self.certificate.der, &self.key.cert[1..], host, &[], time).is_ok()
            })
        })
    }
}
