//! The cluster while Holdfast is stopped or hung.

use serde_json::{Value, json};

use super::cluster::{Cluster, fails_closed, pod};
use crate::sandbox::{Client, Crd, Helm, Launch, NAME, NAMESPACE, Signal, eventually, merged, object, protected};

fn values() -> Value {
    json!({
        "webhook": {"timeoutSeconds": 1},
        "protection": {
            "exempt": {"groups": ["break-glass"]},
            "rules": [{"name": "keys", "resources": ["secrets"], "objectSelector": {"matchLabels": {"tier": "keys"}}}],
        },
    })
}

/// Holds whether Holdfast refuses connections or takes them and never answers.
fn only_what_is_protected_is_held_up(cluster: &Cluster) {
    let (alice, namespace) = (cluster.alice(), cluster.namespace("outage"));
    let create = |object: Value| alice.create(&object).ok();
    let secret = |name| object("v1", "Secret", &namespace, name);
    let claim = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});

    let labelled = create(protected(object("v1", "ConfigMap", &namespace, "precious")));
    let ruled = create(merged(secret("key"), json!({"metadata": {"labels": {"tier": "keys"}}})));
    let roots = [
        object("v1", "Namespace", "", &namespace),
        create(merged(object("v1", "PersistentVolumeClaim", &namespace, "data"), claim)),
        create(Crd::new(&format!("{namespace}.example.com/v1"), "Widget", "widgets").build()),
    ];
    for held in [&labelled, &ruled].into_iter().chain(&roots) {
        fails_closed(alice.delete(held));
        assert!(alice.get(held).ok()["metadata"]["deletionTimestamp"].is_null());
    }
    fails_closed(alice.patch(&labelled, json!({"metadata": {"labels": null}})));
    fails_closed(alice.patch(&ruled, json!({"metadata": {"labels": null}})));

    let harmless = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}});
    for written in [&labelled, &ruled].into_iter().chain(&roots) {
        alice.patch(written, harmless.clone()).ok();
    }
    alice.patch(&labelled, json!({"data": {"key": "value"}})).ok();

    let lease = object("coordination.k8s.io/v1", "Lease", &namespace, "ordinary");
    for ordinary in [pod(&namespace, "ordinary"), lease, object("v1", "Node", "", &namespace), secret("ordinary")] {
        alice.delete(&create(ordinary)).ok();
    }

    cluster.restart_api_server();
    fails_closed(cluster.admin().delete(&labelled));
    let rescuer = cluster.admin().impersonate("rescuer", &["developers", "break-glass"]);
    rescuer.delete(&labelled).ok();
    rescuer.delete(&ruled).ok();
}

#[test]
fn with_holdfast_stopped_only_what_is_protected_is_held_up() {
    let cluster = Cluster::running(&values());
    cluster.kill_replicas();
    only_what_is_protected_is_held_up(&cluster);
}

#[test]
fn with_holdfast_hung_only_what_is_protected_is_held_up_and_it_recovers() {
    let cluster = Cluster::running(&values());
    let (replica, precious) = (cluster.replica(), cluster.protected_map());
    replica.signal(Signal::STOP);
    only_what_is_protected_is_held_up(&cluster);

    replica.signal(Signal::CONT);
    cluster.wait_guarded(&precious);
    // New entries have no caBundle, so this needs the replica to find the restarted API server.
    let rules = json!({"protection": {"rules": [{"name": "services", "resources": ["services"]}]}});
    cluster.release(Helm::V4).upgrade(&rules).ok();
    cluster.wait_ca_bundles();
}

#[test]
fn break_glass_works_as_documented_while_holdfast_is_down() {
    let cluster = Cluster::running(&json!({}));
    let (admin, precious) = (cluster.admin(), cluster.protected_map());
    let upgrade = "helm upgrade holdfast charts/holdfast -n holdfast-system --reuse-values";
    let passes = |user: &Client| eventually("the deletion passes", || user.dry_run(&precious).is_ok());
    cluster.kill_replicas();
    fails_closed(admin.delete(&precious));

    cluster.as_documented(&format!("{upgrade} --set 'protection.exempt.groups={{break-glass}}'"));
    passes(&admin.impersonate("rescuer", &["developers", "break-glass"]));
    let unwanted = cluster.protected_map();
    cluster.as_documented_on(
        r#"kubectl delete TYPE/NAME --as "$USER" --as-group break-glass --as-group system:masters"#,
        &format!("configmap/precious -n {}", unwanted["metadata"]["namespace"]),
    );
    assert!(!admin.exists(&unwanted));
    fails_closed(admin.delete(&precious));

    cluster.as_documented(&format!("{upgrade} --set protection.mode=warn"));
    passes(&admin);
    cluster.as_documented(&format!("{upgrade} --set protection.mode=enforce"));
    cluster.wait_registered(&precious);

    cluster.as_documented("kubectl delete validatingwebhookconfiguration holdfast");
    passes(&admin);

    let replica = cluster.spawn_replica(&Launch::default());
    replica.wait_ready();
    assert!(replica.logs().contains("nothing is protected"), "{}", replica.logs());
    cluster.as_documented(upgrade);
    cluster.wait_registered(&precious);
    cluster.wait_guarded(&precious);
}

#[test]
fn reconcilers_that_cannot_work_leave_admission_alone() {
    let enabled = json!({"enabled": true});
    let reconcilers = json!({"quotaExpiry": enabled, "azureGroups": enabled, "deployItems": enabled});
    let cluster = Cluster::installed(&json!({"reconcilers": reconcilers}));
    let (admin, precious) = (cluster.admin(), cluster.protected_map());
    let replica = cluster.start_replica(&Launch::default().arg("--lease-duration=4s"));
    let leader = || replica.metric("holdfast_leader", &[]);
    eventually("the replica leads, with none of its APIs installed", || leader() == 1.0);

    admin.delete(&object("rbac.authorization.k8s.io/v1", "RoleBinding", NAMESPACE, &format!("{NAME}-lease"))).ok();
    eventually("the replica has lost the Lease", || leader() == 0.0);
    assert!(replica.is_ready());
    assert_eq!(admin.delete(&precious).code, 403);
    admin.confirm(&precious);
    admin.delete(&precious).ok();
}
