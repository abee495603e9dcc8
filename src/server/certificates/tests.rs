//! The plan and its real certificates, on a simulated cluster with a simulated clock.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;

use super::issue;
use super::plan::{Adoption, CertificateState, Serving, Terms};
use super::stored::{self, Data, StoredCertificates};
use super::x509::{Certificate, Pair};

const KEYS: [&str; 4] = [stored::TRUST, stored::AUTHORITY_KEY, stored::CERTIFICATE, stored::KEY];

fn days(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

#[derive(Default)]
struct Replica {
    serving: Option<Serving>,
    settling: Option<Timestamp>,
}

struct Cluster {
    terms: Terms,
    now: Timestamp,
    secret: Data,
    bundle: Vec<Certificate>,
    replicas: [Replica; 2],
    writes: usize,
}

impl Cluster {
    fn empty() -> Self {
        Self {
            terms: Terms { host: "holdfast.system.svc".try_into().unwrap(), lifetime: days(90) },
            now: "2030-01-01T00:00:00Z".parse().unwrap(),
            secret: Data::new(),
            bundle: Vec::new(),
            replicas: Default::default(),
            writes: 0,
        }
    }

    fn running() -> Self {
        let mut cluster = Self::empty();
        cluster.settle();
        cluster
    }

    /// One look by one replica, with at most one write.
    fn step(&mut self, replica: usize) {
        let (stored, bundles) = (StoredCertificates::read(&self.secret), [self.bundle.clone()]);
        let Replica { serving, settling } = &mut self.replicas[replica];
        let situation =
            CertificateState { terms: &self.terms, stored: &stored, bundles: &bundles, serving: None, now: self.now };
        let since = settling.take();
        match (CertificateState { serving: serving.as_ref(), ..situation }).adoption(since) {
            Adoption::Stay => {}
            Adoption::Settle => *settling = since.or(Some(self.now)),
            Adoption::Adopt(adopted) => *serving = Some(adopted),
        }
        if let Some(change) = (CertificateState { serving: serving.as_ref(), ..situation }).change() {
            issue::apply(&change, &mut self.secret, &self.terms, self.now).unwrap();
            self.writes += 1;
        } else if self.bundle != stored.trust {
            self.bundle = stored.trust;
            self.writes += 1;
        }
    }

    /// Lets both replicas work for a while. Returns whether the API server trusted them throughout.
    fn settle(&mut self) -> bool {
        let mut trusted = true;
        for turn in 0..12 {
            self.step(turn % 2);
            self.now += SignedDuration::from_secs(1);
            trusted &= self.trusts_every_replica();
        }
        trusted
    }

    fn trusts_every_replica(&self) -> bool {
        let mut serving = self.replicas.iter().filter_map(|replica| replica.serving.as_ref());
        serving.all(|serving| serving.pair.vouched_for_by(&self.bundle, &self.terms.host, self.now).is_some())
    }

    /// The certificate that both replicas serve, which must be the Secret's, and its CA.
    #[track_caller]
    fn agreed(&self) -> (Certificate, Certificate) {
        let stored = StoredCertificates::read(&self.secret);
        let certificate = stored.pair.unwrap().certificate;
        for replica in &self.replicas {
            assert!(replica.serving.as_ref().unwrap().pair.certificate == certificate);
        }
        assert!(self.trusts_every_replica());
        (certificate, stored.authority.unwrap().certificate)
    }
}

#[test]
fn two_replicas_start_with_two_writes_and_then_rest() {
    let mut cluster = Cluster::running();
    let (certificate, authority) = cluster.agreed();
    assert_eq!(certificate.not_after.to_string(), "2030-04-01T00:00:00Z");
    assert_eq!(authority.not_after.to_string(), "2030-12-27T00:00:00Z");
    cluster.now += days(59);
    cluster.settle();
    assert_eq!((cluster.writes, cluster.bundle.len()), (2, 1));
}

#[test]
fn nothing_is_served_before_the_ca_bundle_trusts_it() {
    let mut cluster = Cluster::empty();
    cluster.step(0);
    cluster.step(1);
    assert!(cluster.replicas.iter().all(|replica| replica.serving.is_none()));
    cluster.step(0);
    assert!(cluster.replicas[0].serving.is_some());
}

#[test]
fn a_certificate_is_renewed_under_the_same_ca_with_a_third_of_its_life_left() {
    let mut cluster = Cluster::running();
    let (certificate, authority) = cluster.agreed();
    cluster.now += days(60);
    assert!(cluster.settle());
    assert!(cluster.agreed().0.not_after > certificate.not_after);
    assert!(cluster.bundle == [authority]);
}

#[test]
fn a_new_ca_is_trusted_first_served_later_and_alone_last() {
    let mut cluster = Cluster::running();
    let (_, old) = cluster.agreed();
    for _ in 0..4 {
        cluster.now += days(60);
        assert!(cluster.settle());
    }
    cluster.now += days(60);
    for turn in 0..8 {
        cluster.step(turn % 2);
    }
    assert_eq!(cluster.bundle.len(), 2);
    assert!(cluster.replicas.iter().all(|replica| replica.serving.as_ref().unwrap().authority == old));

    assert!(cluster.settle());
    let (_, new) = cluster.agreed();
    assert!(cluster.bundle == [new.clone(), old]);

    cluster.now += SignedDuration::from_mins(10);
    assert!(cluster.settle());
    assert!(cluster.bundle == [new]);
}

#[test]
fn a_cluster_that_slept_past_every_expiry_heals() {
    let mut cluster = Cluster::running();
    cluster.now += days(1000);
    cluster.settle();
    assert!(cluster.bundle == [cluster.agreed().1]);
}

#[test]
fn a_certificate_for_another_service_is_replaced() {
    let mut cluster = Cluster::running();
    let (certificate, _) = cluster.agreed();
    cluster.terms.host = "renamed.system.svc".try_into().unwrap();
    cluster.settle();
    assert!(cluster.agreed().0 != certificate);
}

#[test]
fn repair_keeps_the_keys_that_are_not_ours() {
    let mut cluster = Cluster::empty();
    cluster.secret.insert("note".to_owned(), ByteString(b"mine".to_vec()));
    cluster.settle();
    assert_eq!(cluster.secret["note"].0, b"mine");
}

#[test]
fn a_secret_that_is_deleted_again_and_again_cannot_grow_the_ca_bundle_without_end() {
    let mut cluster = Cluster::running();
    for _ in 0..12 {
        cluster.secret.clear();
        assert!(cluster.settle());
    }
    assert_eq!(cluster.bundle.len(), 8);
}

#[test]
fn no_damage_to_the_secret_makes_a_replica_untrusted() {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut cluster = Cluster::running();
    for _ in 0..12 {
        let key = KEYS[random.usize(..KEYS.len())];
        match random.u8(..6) {
            0 => cluster.secret.clear(),
            1 => drop(cluster.secret.remove(key)),
            2 => {
                let value = &mut cluster.secret.get_mut(key).unwrap().0;
                let index = random.usize(..value.len());
                value[index] = random.alphanumeric() as u8;
            }
            3 => drop(cluster.secret.insert(key.to_owned(), Cluster::running().secret[key].clone())),
            4 => cluster.replicas[random.usize(..2)] = Replica::default(),
            _ => cluster.now += days(random.i64(0..29)),
        }
        for _ in 0..random.usize(..6) {
            cluster.step(random.usize(..2));
            assert!(cluster.trusts_every_replica());
        }
        assert!(cluster.settle());
        cluster.agreed();
    }
}

#[test]
fn a_secret_restored_from_another_cluster_takes_over_with_overlap() {
    let mut cluster = Cluster::running();
    let restored = Cluster::running();
    cluster.secret = restored.secret.clone();
    assert!(cluster.settle());
    assert!(cluster.agreed() == restored.agreed());
}

#[test]
fn a_pair_is_refused_with_its_cause() {
    let (one, other) = (Cluster::running().secret, Cluster::running().secret);
    let cause = |chain: &[u8], key: &[u8]| Pair::parse(chain, key).unwrap_err().to_string();
    let (chain, key) = (&one[stored::CERTIFICATE].0, &one[stored::KEY].0);
    assert_eq!(cause(chain, &other[stored::KEY].0), "the key does not belong to the certificate");
    assert_eq!(cause(key, key), "found no PEM certificate");
    assert_eq!(cause(chain, chain), "found no unencrypted PEM private key");
    assert_eq!(cause(&chain[..200], key), "a certificate is not valid PEM");
}
