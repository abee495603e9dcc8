//! Making keys and certificates.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use time::OffsetDateTime;

use super::plan::{Renewal, Terms};
use super::stored::{self, Authority, Data};
use super::x509::Certificate;

/// An API server whose clock is behind must accept a certificate that was just made.
const BACKDATE: SignedDuration = SignedDuration::from_hours(1);

/// Carries out `change` on the Secret's data. Keys that are not ours stay.
pub fn apply(change: &Renewal, data: &mut Data, terms: &Terms, now: Timestamp) -> anyhow::Result<()> {
    match change {
        Renewal::NewAuthority { keep } => {
            let authority = authority(terms, now)?;
            let trust = [std::slice::from_ref(&authority.certificate), keep].concat();
            set(data, stored::TRUST, Certificate::to_pem(&trust));
            set(data, stored::AUTHORITY_KEY, authority.key.serialize_pem());
            serving_pair(&authority, data, terms, now)
        }
        Renewal::NewCertificate(authority) => serving_pair(authority, data, terms, now),
        Renewal::Trust(trust) => {
            set(data, stored::TRUST, Certificate::to_pem(trust));
            Ok(())
        }
    }
}

fn authority(terms: &Terms, now: Timestamp) -> anyhow::Result<Authority> {
    let key = KeyPair::generate()?;
    let mut params = params(&format!("Holdfast CA {now:.0}"), now, terms.authority_lifetime())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(Authority { certificate: Certificate::from_der(params.self_signed(&key)?.into())?, key: key.into() })
}

fn serving_pair(authority: &Authority, data: &mut Data, terms: &Terms, now: Timestamp) -> anyhow::Result<()> {
    let key = KeyPair::generate()?;
    let mut params = params("Holdfast", now, terms.lifetime)?;
    params.subject_alt_names = vec![rcgen::SanType::DnsName(terms.host.to_str().as_ref().try_into()?)];
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let issuer = Issuer::from_ca_cert_der(&authority.certificate.der, &*authority.key)?;
    set(data, stored::CERTIFICATE, params.signed_by(&key, &issuer)?.pem());
    set(data, stored::KEY, key.serialize_pem());
    Ok(())
}

fn params(common_name: &str, now: Timestamp, lifetime: SignedDuration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::from_unix_timestamp(now.checked_sub(BACKDATE)?.as_second())?;
    params.not_after = OffsetDateTime::from_unix_timestamp(now.checked_add(lifetime)?.as_second())?;
    Ok(params)
}

fn set(data: &mut Data, key: &str, value: impl Into<Vec<u8>>) {
    data.insert(key.to_owned(), ByteString(value.into()));
}
