//! Certificates that age, break and vanish.

use std::time::{Duration, Instant};

use data_encoding::BASE64;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use time::{Duration as Span, OffsetDateTime};

use super::cluster::{Cluster, TLS_SECRET, tls_secret, webhook_configuration};
use super::peer::Peer;
use super::stream::rule;
use super::traffic::Traffic;
use crate::sandbox::{
    Authority, Helm, Launch, NAME, NAMESPACE, Replica, SERVICE_HOST, eventually, merged, object, repository,
};

/// Renewal is due when a third of the default lifetime is left, which will be in a moment.
const NEARLY_DUE: Span = Span::seconds(30 * 24 * 3600 + 8);

fn encode(text: &str) -> String {
    BASE64.encode(text.as_bytes())
}

fn decode(value: &Value) -> String {
    String::from_utf8(BASE64.decode(value.as_str().unwrap_or("").as_bytes()).unwrap()).unwrap()
}

/// One value of the Secret; empty while there is none.
fn stored(cluster: &Cluster, key: &str) -> String {
    decode(&cluster.admin().get(&tls_secret()).body["data"][key])
}

/// The Secret's data as it would be after a long time, with so much time left to the CA and the certificate.
fn aged(authority_left: Span, certificate_left: Span) -> Value {
    let params = |name: &str, left: Span| {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_after = OffsetDateTime::now_utc() + left;
        params
    };
    let mut authority = params("aged-ca", authority_left);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    json!({
        "ca.crt": encode(&authority.pem()),
        "ca.key": encode(&authority.key().serialize_pem()),
        "tls.crt": encode(&params(SERVICE_HOST, certificate_left).signed_by(&key, &authority).unwrap().pem()),
        "tls.key": encode(&key.serialize_pem()),
    })
}

fn shows(replica: &Replica, bundle: &str, certificate: &str) -> bool {
    Peer::connect(replica.address(), bundle).is_ok_and(|peer| peer.was_shown(certificate))
}

/// Waits until every replica shows the Secret's certificate, which is young and not `former`. Returns it.
#[track_caller]
fn wait_renewed(cluster: &Cluster, former: &str) -> String {
    let young = (OffsetDateTime::now_utc() + Span::days(89)).unix_timestamp() as f64;
    let certificate = eventually("every replica shows a new certificate", || {
        let (certificate, bundle) = (stored(cluster, "tls.crt"), cluster.ca_bundle());
        let renewed = cluster.replicas().iter().all(|replica| {
            shows(replica, &bundle, &certificate)
                && replica.metric("holdfast_certificate_expiry_timestamp_seconds", &[("certificate", "serving")])
                    > young
        });
        (renewed && certificate != former).then_some(certificate)
    });
    // With the instance label, Argo CD would prune the Secret.
    let labels = &cluster.admin().get(&tls_secret()).ok()["metadata"]["labels"];
    assert!(labels["app.kubernetes.io/instance"].is_null(), "{labels}");
    certificate
}

/// Deletions, and new handshakes with each replica, since the API server keeps its connections.
fn traffic_with_handshakes(cluster: &Cluster) -> Traffic {
    let mut traffic = Traffic::deletions(cluster);
    let (admin, replicas) = (cluster.admin(), cluster.replicas());
    traffic.add(move || {
        let start = Instant::now();
        let configuration = admin.get(&webhook_configuration()).ok();
        let bundle = decode(&configuration["webhooks"][0]["clientConfig"]["caBundle"]);
        for replica in &replicas {
            if let Err(error) = Peer::connect(replica.address(), &bundle) {
                // An API server gets five seconds to see a new caBundle. A test that took longer proves nothing.
                assert!(start.elapsed() > Duration::from_secs(5), "{} is not trusted: {error}", replica.name());
            }
        }
    });
    traffic
}

#[test]
fn replicas_that_start_together_agree_on_one_ca_and_then_write_nothing() {
    let cluster = Cluster::running(&json!({"replicaCount": 3, "protection": {"rules": [rule()]}}));
    wait_renewed(&cluster, "");
    cluster.wait_ca_bundles();
    assert_eq!(cluster.ca_bundle(), stored(&cluster, "ca.crt"));
    assert_eq!(cluster.ca_bundle().matches("BEGIN CERTIFICATE").count(), 1);

    let since = jiff::Timestamp::now();
    for touch in ["one", "two"] {
        let touched = jiff::Timestamp::now();
        cluster.admin().patch(&tls_secret(), json!({"metadata": {"annotations": {"touch": touch}}})).ok();
        eventually("every replica has looked again", || {
            let mut looks = cluster.calls();
            looks.retain(|call| call.received > touched && call.verb == "get" && call.name == TLS_SECRET);
            cluster.replicas().iter().all(|replica| looks.iter().any(|call| call.replica == replica.name()))
        });
    }
    let writes: Vec<_> = cluster.calls().into_iter().filter(|call| call.received > since && call.is_write()).collect();
    assert!(writes.is_empty(), "{writes:?}");
}

#[test]
fn the_certificate_and_then_the_ca_renew_by_themselves_with_no_failed_request() {
    let cluster = Cluster::running(&json!({"replicaCount": 2}));
    let (admin, traffic) = (cluster.admin(), traffic_with_handshakes(&cluster));

    let (first, data) = (stored(&cluster, "tls.crt"), aged(Span::days(300), NEARLY_DUE));
    admin.patch(&tls_secret(), json!({"data": data})).ok();
    let second = wait_renewed(&cluster, &first);
    assert_eq!(encode(&stored(&cluster, "ca.key")), data["ca.key"]);
    traffic.flow();

    let data = aged(NEARLY_DUE, NEARLY_DUE);
    admin.patch(&tls_secret(), json!({"data": data})).ok();
    wait_renewed(&cluster, &second);
    assert_ne!(encode(&stored(&cluster, "ca.key")), data["ca.key"]);
    assert!(cluster.ca_bundle().contains(&decode(&data["ca.crt"])), "the old CA gets no overlap");
    traffic.flow();
}

#[test]
fn an_expired_damaged_or_deleted_secret_heals_with_no_failed_request() {
    let cluster = Cluster::running(&json!({"replicaCount": 2}));
    let (admin, traffic) = (cluster.admin(), traffic_with_handshakes(&cluster));
    let mut certificate = stored(&cluster, "tls.crt");
    let junk = encode("junk");
    let past = Span::days(-1);

    for damage in [Some(aged(past, past)), Some(json!({"tls.key": junk})), Some(json!({"ca.crt": junk})), None] {
        match damage {
            Some(data) => admin.patch(&tls_secret(), json!({"data": data})).ok(),
            None => admin.delete(&tls_secret()).ok(),
        };
        certificate = wait_renewed(&cluster, &certificate);
        traffic.flow();
    }
}

#[test]
fn a_secret_that_expired_while_holdfast_was_down_heals_at_start_up() {
    let cluster = Cluster::installed(&json!({}));
    let data = aged(Span::days(-1), Span::days(-1));
    cluster.admin().create(&merged(tls_secret(), json!({"type": "kubernetes.io/tls", "data": data}))).ok();
    cluster.start_replicas(&Launch::default());
    assert_eq!(cluster.admin().delete(&cluster.protected_map()).code, 403);
    assert_eq!(cluster.ca_bundle().matches("BEGIN CERTIFICATE").count(), 1);
}

#[test]
fn a_wiped_or_wrong_ca_bundle_is_written_back() {
    let cluster = Cluster::running(&json!({}));
    let (precious, bundle) = (cluster.protected_map(), cluster.ca_bundle());
    for (entries, wrong) in [(usize::MAX, Value::Null), (1, encode(&Authority::generate().pem()).into())] {
        let mut configuration = cluster.webhook_configuration();
        for entry in configuration["webhooks"].as_array_mut().unwrap().iter_mut().rev().take(entries) {
            entry["clientConfig"]["caBundle"] = wrong.clone();
        }
        cluster.admin().replace(&configuration).ok();
        cluster.wait_ca_bundles();
        assert_eq!(cluster.ca_bundle(), bundle);
        cluster.wait_guarded(&precious);
    }
}

#[test]
fn a_secret_that_cannot_be_renewed_is_still_served_and_reported() {
    let cluster = Cluster::installed(&json!({}));
    let data = aged(Span::days(300), Span::days(10));
    cluster.admin().create(&merged(tls_secret(), json!({"immutable": true, "data": data}))).ok();
    let replica = cluster.start_replica(&Launch::default());
    assert_eq!(cluster.admin().delete(&cluster.protected_map()).code, 403);
    assert!(replica.metric("holdfast_certificate_errors_total", &[]) > 0.0);
    assert!(replica.logs().contains("cannot write the Secret"), "{}", replica.logs());
}

#[test]
fn mounted_files_are_followed_through_every_swap_and_a_broken_pair_keeps_the_last_good_one() {
    let (cluster, authority) = (Cluster::empty(), Authority::generate());
    let (admin, bundle) = (cluster.admin(), authority.pem());
    let [first, second, third, fourth] = [(); 4].map(|()| authority.issue(&[SERVICE_HOST]));
    let data = |certificate: &str, key: &str| json!({"data": {"tls.crt": encode(certificate), "tls.key": encode(key)}});
    admin.create(&merged(tls_secret(), data(&first.certificate, &first.key))).ok();
    cluster.release(Helm::V4).install(&json!({"tls": {"mode": "secret", "caBundle": bundle}})).ok();
    let replica = cluster.start_replica(&Launch::default());
    let traffic = traffic_with_handshakes(&cluster);
    let swap = |certificate: &str, key: &str| {
        admin.patch(&tls_secret(), data(certificate, key)).ok();
        replica.sync_mounts();
    };

    for pair in [&second, &third] {
        swap(&pair.certificate, &pair.key);
        eventually("the new certificate is shown", || shows(&replica, &bundle, &pair.certificate));
    }
    for (certificate, cause) in [(&*fourth.certificate, "does not belong"), ("junk", "no PEM certificate")] {
        swap(certificate, &third.key);
        replica.wait_until("the broken pair is reported", || replica.logs().contains(cause));
        assert!(shows(&replica, &bundle, &third.certificate) && replica.is_ready());
    }
    swap(&fourth.certificate, &fourth.key);
    eventually("the mended pair is shown", || shows(&replica, &bundle, &fourth.certificate));
    traffic.flow();
}

#[test]
fn the_mode_can_be_changed_there_and_back() {
    let (cluster, authority) = (Cluster::running(&json!({})), Authority::generate());
    let (admin, precious, pair) = (cluster.admin(), cluster.protected_map(), authority.issue(&[SERVICE_HOST]));
    let data = json!({"data": {"tls.crt": encode(&pair.certificate), "tls.key": encode(&pair.key)}});
    admin.create(&merged(object("v1", "Secret", NAMESPACE, "mine"), data.clone())).ok();

    cluster.kill_replicas();
    let values = json!({"tls": {"mode": "secret", "secretName": "mine", "caBundle": authority.pem()}});
    let upgrade =
        ["upgrade", NAME, "charts/holdfast", "-n", NAMESPACE, "--reuse-values", "--force-conflicts", "--values=-"];
    admin.command(Helm::V4.program(), &upgrade).dir(&repository("")).stdin(values.to_string()).run().ok();
    cluster.start_replicas(&Launch::default());
    cluster.wait_guarded(&precious);
    assert_eq!(cluster.ca_bundle(), authority.pem());

    cluster.reconfigure(json!({}));
    cluster.wait_guarded(&precious);
    assert_eq!(admin.get(&object("v1", "Secret", NAMESPACE, "mine")).ok()["data"], data["data"]);
}
