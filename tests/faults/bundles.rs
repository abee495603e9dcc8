//! Both webhook configurations get their caBundle, whoever writes the first one's.

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::cluster::{Cluster, tls_secret};
use super::stream::{labelled, rule};
use crate::sandbox::{Authority, Crd, Helm, Launch, SERVICE_HOST, entries, eventually, merged, object, released};

fn values(tls: Value, rules: &[Value]) -> Value {
    json!({"tls": tls, "protection": {"rules": rules}})
}

fn managed(rules: &[Value]) -> Value {
    values(json!({"mode": "cert-manager"}), rules)
}

fn services() -> Value {
    json!({"name": "services", "resources": ["services"]})
}

/// Puts a certificate where the chart mounts it.
fn issue(cluster: &Cluster) -> Authority {
    let authority = Authority::generate();
    let pair = authority.issue(&[SERVICE_HOST]);
    let data =
        json!({"tls.crt": BASE64.encode(pair.certificate.as_bytes()), "tls.key": BASE64.encode(pair.key.as_bytes())});
    cluster.admin().create(&merged(tls_secret(), json!({"data": data}))).ok();
    authority
}

/// A cluster with cert-manager's CRDs, and the certificate that it would issue.
fn with_cert_manager() -> (Cluster, String) {
    let cluster = Cluster::empty();
    let kinds = [("Certificate", "certificates"), ("Issuer", "issuers")];
    cluster.install_crds(&kinds.map(|(kind, plural)| Crd::new("cert-manager.io/v1", kind, plural).build()));
    let bundle = issue(&cluster).pem();
    (cluster, bundle)
}

/// What cert-manager's CA injector does from 1.21: it applies each entry's caBundle, and so owns a part of the entry.
fn inject(cluster: &Cluster, bundle: &str) {
    let admin = cluster.admin();
    for configuration in cluster.webhook_configurations() {
        let metadata = &configuration["metadata"];
        if metadata["annotations"]["cert-manager.io/inject-ca-from"].is_string() {
            let client = json!({"caBundle": BASE64.encode(bundle.as_bytes())});
            let parts = entries(&configuration).map(|entry| json!({"name": entry["name"], "clientConfig": client}));
            let (kind, name) = ("ValidatingWebhookConfiguration", metadata["name"].as_str().unwrap());
            let target = object("admissionregistration.k8s.io/v1", kind, "", name);
            let path = format!("{}?fieldManager=cert-manager-cainjector&force=true", admin.path(&target));
            let body = merged(target, json!({"webhooks": parts.collect::<Value>()}));
            admin.request_as("PATCH", &path, "application/apply-patch+yaml", Some(&body)).ok();
        }
    }
}

/// A confirmed deletion passes only if every entry that it matches could be called.
#[track_caller]
fn serves_both(cluster: &Cluster) {
    cluster.wait_ca_bundles();
    let filled = cluster.webhook_configurations().iter().filter(|it| entries(it).next().is_some()).count();
    assert_eq!(filled, 2);

    let (admin, namespace) = (cluster.admin(), cluster.namespace("bundles"));
    admin.patch(&object("v1", "Namespace", "", &namespace), labelled(json!({}), "env", "prod")).ok();
    let ruled = admin.create(&labelled(object("v1", "Secret", &namespace, "key"), "tier", "keys")).ok();
    eventually("the rule is enforced", || admin.dry_run(&ruled).code == 403);
    cluster.wait_guarded(&ruled);
    admin.confirm(&ruled);
    admin.delete(&ruled).ok();
}

/// With Holdfast down, an entry that was left behind would hold this deletion up.
#[track_caller]
fn forgets_services(cluster: &Cluster) {
    let fields = json!({"spec": {"type": "ExternalName", "externalName": "example.com"}});
    let service = merged(object("v1", "Service", &cluster.namespace("bundles"), "web"), fields);
    cluster.kill_replicas();
    cluster.admin().create(&service).ok();
    eventually("the deletion passes", || cluster.admin().delete(&service));
}

#[test]
fn a_self_managed_certificate_serves_both() {
    serves_both(&Cluster::running(&values(json!({}), &[rule()])));
}

#[test]
fn an_existing_secret_serves_both_and_a_new_bundle_reaches_both() {
    let cluster = Cluster::empty();
    let bundle = issue(&cluster).pem();
    let trusting = |bundle: &str| values(json!({"mode": "secret", "caBundle": bundle}), &[rule()]);
    cluster.release(Helm::V4).install(&trusting(&bundle)).ok();
    cluster.start_replicas(&Launch::default());
    serves_both(&cluster);

    let wider = Authority::generate().pem() + &bundle;
    cluster.release(Helm::V4).upgrade(&trusting(&wider)).ok();
    serves_both(&cluster);
    assert_eq!(cluster.ca_bundle(), wider);
}

#[test]
fn cert_manager_serves_both_and_helm_4_can_still_remove_rules() {
    let (cluster, bundle) = with_cert_manager();
    cluster.release(Helm::V4).install(&managed(&[services(), rule()])).ok();
    // The injector may come after the replica.
    let replica = cluster.spawn_replica(&Launch::default());
    replica.wait_until("it listens", || replica.logs().contains("listening"));
    inject(&cluster, &bundle);
    replica.wait_ready();
    serves_both(&cluster);

    inject(&cluster, &(Authority::generate().pem() + &bundle));
    serves_both(&cluster);

    cluster.reconfigure(managed(&[rule()]));
    serves_both(&cluster);
    forgets_services(&cluster);

    cluster.reconfigure(merged(managed(&[]), json!({"protection": {"gardener": false}})));
    cluster.wait_guarded(&cluster.protected_map());
}

/// That release had entries for each rule, which a server-side apply cannot remove while the injector owns a part.
#[test]
fn helm_4_upgrades_from_the_last_release_under_cert_manager_without_server_side_apply() {
    let (cluster, bundle) = with_cert_manager();
    cluster.release(Helm::V4).released().install(&managed(&[services(), rule()])).ok();
    inject(&cluster, &bundle);
    cluster.start_replicas(&Launch::default().binary(&released("holdfast")));

    cluster.release(Helm::V4).flags(&["--server-side=false"]).upgrade(&managed(&[services(), rule()])).ok();
    inject(&cluster, &bundle);
    cluster.reconfigure(managed(&[rule()]));
    serves_both(&cluster);
    forgets_services(&cluster);
}
