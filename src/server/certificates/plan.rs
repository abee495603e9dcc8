//! What self-managed certificates need next, as a function of what is stored and the time.
//!
//! Trust flows one way: from the Secret to the caBundle, and only then into a handshake. A new CA
//! joins the old ones, each replica moves to it once the caBundle has held it for a while, and the
//! old ones leave last. Renewal and repair are the same three steps, and any replica may take them.

use std::slice;

use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::ServerName;

use super::stored::{Authority, StoredCertificates};
use super::x509::{Certificate, Pair};

/// The time that every API server gets to see a new caBundle.
const SETTLE: SignedDuration = SignedDuration::from_secs(5);
/// The time that the other replicas get to follow this one to a new CA.
const OVERLAP: SignedDuration = SignedDuration::from_mins(10);
/// Bounds the caBundle if something destroys the Secret again and again.
const MOST_AUTHORITIES: usize = 8;

#[derive(Clone, Debug)]
pub struct Terms {
    /// The name that the API server dials.
    pub host: ServerName<'static>,
    /// Of a serving certificate.
    pub lifetime: SignedDuration,
}

impl Terms {
    pub fn authority_lifetime(&self) -> SignedDuration {
        self.lifetime * 4
    }
}

/// What this replica presents.
#[derive(Clone, Debug)]
pub struct Serving {
    pub pair: Pair,
    pub authority: Certificate,
    /// When this replica moved to `authority`.
    pub since: Timestamp,
}

#[derive(Debug)]
pub enum Renewal {
    /// A new CA and a certificate under it. The CAs in `keep` stay trusted.
    NewAuthority {
        keep: Vec<Certificate>,
    },
    NewCertificate(Authority),
    Trust(Vec<Certificate>),
}

/// What to do about the pair in the Secret.
#[derive(Debug)]
pub enum Adoption {
    /// It is in use already, or cannot be used.
    Stay,
    /// The caBundle has only just begun to trust it.
    Settle,
    Adopt(Serving),
}

pub struct CertificateState<'a> {
    pub terms: &'a Terms,
    pub stored: &'a StoredCertificates,
    /// The CAs of each webhook entry. Without a webhook configuration there are no entries.
    pub bundles: &'a [Vec<Certificate>],
    pub serving: Option<&'a Serving>,
    pub now: Timestamp,
}

impl CertificateState<'_> {
    /// The write that the Secret needs, if any.
    pub fn change(&self) -> Option<Renewal> {
        let Self { terms, stored, now, .. } = *self;
        let own = self.serving.map(|serving| &serving.authority);
        let replace_authority = || {
            // With the Secret gone, only the caBundle knows what the other replicas serve under.
            let known = own.into_iter().chain(self.bundles.iter().flatten()).chain(&stored.trust);
            Some(Renewal::NewAuthority { keep: self.unexpired(known, MOST_AUTHORITIES - 1) })
        };

        let Some(authority) = stored.authority.as_ref().filter(|authority| authority.certificate.not_before <= now)
        else {
            return replace_authority();
        };
        if self.renewal().is_none_or(|due| due <= now) {
            let outlives_a_certificate = now.duration_until(authority.certificate.not_after) >= terms.lifetime;
            return if outlives_a_certificate {
                Some(Renewal::NewCertificate(authority.clone()))
            } else {
                replace_authority()
            };
        }

        let overlap_is_over = self.serving.is_some_and(|serving| {
            serving.authority == authority.certificate && now.duration_since(serving.since) >= OVERLAP
        });
        let others = if overlap_is_over { &[][..] } else { &stored.trust };
        let mut trust = self.unexpired([&authority.certificate].into_iter().chain(others), MOST_AUTHORITIES);
        // A Secret restored from a backup does not know the CA that this replica serves under.
        if let Some(own) = own.filter(|own| now < own.not_after && !trust.contains(own)) {
            trust.truncate(MOST_AUTHORITIES - 1);
            trust.insert(1, own.clone());
        }
        (trust != stored.trust).then_some(Renewal::Trust(trust))
    }

    /// Whether the stored CAs would do as the caBundle, even though the Secret needs a change.
    pub fn may_publish(&self) -> bool {
        let pair = self.serving.map(|serving| &serving.pair).or(self.stored.pair.as_ref());
        pair.is_some_and(|pair| pair.vouched_for_by(&self.stored.trust, &self.terms.host, self.now).is_some())
    }

    /// When the stored pair is due for renewal: with a third of a lifetime left. `None` if it is unusable.
    pub fn renewal(&self) -> Option<Timestamp> {
        let (pair, authority) = (self.stored.pair.as_ref()?, &self.stored.authority.as_ref()?.certificate);
        pair.vouched_for_by(slice::from_ref(authority), &self.terms.host, self.now)?;
        pair.certificate.not_after.min(authority.not_after).checked_sub(self.terms.lifetime / 3).ok()
    }

    /// `settling_since` is when this replica was first told to let the stored pair settle.
    pub fn adoption(&self, settling_since: Option<Timestamp>) -> Adoption {
        let Self { terms, stored, now, .. } = *self;
        let Some(pair) = stored.pair.as_ref().filter(|pair| self.is_trusted(pair)) else { return Adoption::Stay };
        let Some(authority) = pair.vouched_for_by(&stored.trust, &terms.host, now) else { return Adoption::Stay };
        let adopt = |since| Adoption::Adopt(Serving { pair: pair.clone(), authority: authority.clone(), since });

        match self.serving {
            None => adopt(now),
            Some(serving) if serving.pair.certificate == pair.certificate => Adoption::Stay,
            Some(serving) if serving.authority == *authority => adopt(serving.since),
            Some(serving) if !self.is_trusted(&serving.pair) => adopt(now),
            Some(_) if settling_since.is_some_and(|since| now.duration_since(since) >= SETTLE) => adopt(now),
            Some(_) => Adoption::Settle,
        }
    }

    fn is_trusted(&self, pair: &Pair) -> bool {
        self.bundles.iter().all(|bundle| pair.vouched_for_by(bundle, &self.terms.host, self.now).is_some())
    }

    fn unexpired<'a>(&self, authorities: impl Iterator<Item = &'a Certificate>, most: usize) -> Vec<Certificate> {
        let mut kept = Vec::new();
        for authority in authorities.filter(|authority| self.now < authority.not_after) {
            if kept.len() < most && !kept.contains(authority) {
                kept.push(authority.clone());
            }
        }
        kept
    }
}
