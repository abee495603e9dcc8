//! The cluster while Holdfast is stopped or hung.

use serde_json::{Value, json};

use super::cluster::{Cluster, fails_closed, labelled, pod};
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

/// Its class is its namespace, so it binds to no other test's volume.
fn claim(namespace: &str, name: &str) -> Value {
    let requests = json!({"requests": {"storage": "1Gi"}});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": requests, "storageClassName": namespace});
    merged(object("v1", "PersistentVolumeClaim", namespace, name), json!({"spec": spec}))
}

/// Holds whether Holdfast refuses connections or takes them and never answers.
fn only_what_is_protected_is_held_up(cluster: &Cluster) {
    let (alice, namespace) = (cluster.alice(), cluster.namespace("outage"));
    let create = |object: Value| alice.create(&object).ok();
    let secret = |name| object("v1", "Secret", &namespace, name);

    let precious = create(protected(object("v1", "ConfigMap", &namespace, "precious")));
    let ruled = create(labelled(secret("key"), "tier", "keys"));
    let roots = [
        object("v1", "Namespace", "", &namespace),
        create(claim(&namespace, "data")),
        create(Crd::new(&format!("{namespace}.example.com/v1"), "Widget", "widgets").build()),
    ];
    for held in [&precious, &ruled].into_iter().chain(&roots) {
        fails_closed(alice.delete(held));
        assert!(alice.get(held).ok()["metadata"]["deletionTimestamp"].is_null());
    }
    fails_closed(alice.patch(&precious, json!({"metadata": {"labels": null}})));
    fails_closed(alice.patch(&ruled, json!({"metadata": {"labels": null}})));

    let harmless = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}});
    for written in [&precious, &ruled].into_iter().chain(&roots) {
        alice.patch(written, harmless.clone()).ok();
    }
    alice.patch(&precious, json!({"data": {"key": "value"}})).ok();

    let lease = object("coordination.k8s.io/v1", "Lease", &namespace, "ordinary");
    for ordinary in [pod(&namespace, "ordinary"), lease, object("v1", "Node", "", &namespace), secret("ordinary")] {
        alice.delete(&create(ordinary)).ok();
    }

    cluster.restart_api_server();
    fails_closed(cluster.admin().delete(&precious));
    let rescuer = cluster.admin().impersonate("rescuer", &["developers", "break-glass"]);
    rescuer.delete(&precious).ok();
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
    // This needs the replica to find the restarted API server.
    let rules = json!({"protection": {"rules": [{"name": "services", "resources": ["services"]}]}});
    cluster.release(Helm::V4).upgrade(&rules).ok();
    eventually("the new rule has its entry", || {
        cluster.entries().iter().any(|entry| entry["name"] == "services.rules.holdfast.dev")
    });
}

#[test]
fn with_holdfast_stopped_a_bound_volume_is_held_and_new_ones_are_still_provisioned_and_bound() {
    let cluster = Cluster::running(&json!({}));
    let (admin, namespace) = (cluster.admin(), cluster.namespace("volumes"));
    let claim = |name| admin.create(&protected(claim(&namespace, name))).ok();
    let volume = |name: &str, claim_ref: Value| {
        let name = format!("{namespace}-{name}");
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "csi": {"driver": "csi.example.com", "volumeHandle": name},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": namespace,
            "claimRef": claim_ref,
        });
        admin.create(&merged(object("v1", "PersistentVolume", "", &name), json!({"spec": spec}))).ok()
    };
    let wait_bound = |claim: &Value| eventually("it is bound", || admin.get(claim).ok()["status"]["phase"] == "Bound");
    let held = volume("held", Value::Null);
    wait_bound(&claim("data"));
    cluster.kill_replicas();

    fails_closed(admin.delete(&held));
    for claim_ref in [json!({"uid": "another"}), json!({"name": "another"}), Value::Null] {
        fails_closed(admin.patch(&held, json!({"spec": {"claimRef": claim_ref}})));
    }
    fails_closed(admin.patch_status(&held, json!({"status": {"phase": "Released"}})));
    admin.patch(&held, json!({"spec": {"capacity": {"storage": "2Gi"}}})).ok();

    // A provisioner creates its volume already bound.
    let provisioned = claim("provisioned");
    volume(
        "provisioned",
        json!({"namespace": namespace, "name": "provisioned", "uid": provisioned["metadata"]["uid"]}),
    );
    wait_bound(&provisioned);
    volume("static", Value::Null);
    wait_bound(&claim("static"));
    admin.delete(&volume("unbound", Value::Null)).ok();
}

#[test]
fn break_glass_works_as_documented_while_holdfast_is_down() {
    let cluster = Cluster::running(&json!({"protection": {"rules": values()["protection"]["rules"]}}));
    let (admin, precious) = (cluster.admin(), cluster.protected_map());
    let key = object("v1", "Secret", &cluster.namespace("glass"), "key");
    let ruled = admin.create(&labelled(key, "tier", "keys")).ok();
    let upgrade = "helm upgrade holdfast charts/holdfast -n holdfast-system --reuse-values";
    let passes = |user: &Client| [&precious, &ruled].map(|it| eventually("the deletion passes", || user.dry_run(it)));
    cluster.kill_replicas();
    for line in [
        r#"kubectl patch validatingwebhookconfiguration holdfast -p '{"webhooks":[{"name":"rules.holdfast.dev","objectSelector":null}]}'"#,
        r#"kubectl patch validatingwebhookconfiguration holdfast-runtime -p '{"webhooks":null}'"#,
    ] {
        cluster.as_documented(line);
        fails_closed(admin.delete(&precious));
        fails_closed(admin.delete(&ruled));
    }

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
    cluster.wait_registered(&ruled);

    cluster.start_replica(&Launch::default()).kill();
    assert_eq!(cluster.webhook_configurations().len(), 3, "leaving warn mode renders a handover");
    cluster.as_documented(
        "kubectl delete validatingwebhookconfiguration holdfast holdfast-runtime holdfast-handover --ignore-not-found",
    );
    assert_eq!(cluster.webhook_configurations(), [] as [Value; 0]);
    passes(&admin);

    let replica = cluster.spawn_replica(&Launch::default());
    replica.wait_ready();
    assert!(replica.logs().contains("nothing is protected"), "{}", replica.logs());
    cluster.as_documented(upgrade);
    cluster.wait_registered(&precious);
    cluster.wait_guarded(&precious);
    cluster.wait_guarded(&ruled);
}

fn warn_mode_alone_frees_what_rules_cover(helm: Helm) {
    let (cluster, enforcing) = (Cluster::empty(), json!({"protection": {"rules": values()["protection"]["rules"]}}));
    let (admin, release) = (cluster.admin(), cluster.release(helm));
    let key = object("v1", "Secret", &cluster.namespace("glass"), "key");
    let ruled = admin.create(&labelled(key, "tier", "keys")).ok();
    release.install(&enforcing).ok();
    cluster.start_replica(&Launch::default()).kill();
    fails_closed(admin.dry_run(&ruled));

    release.upgrade(&merged(enforcing.clone(), json!({"protection": {"mode": "warn"}}))).ok();
    eventually("the deletion passes", || admin.dry_run(&ruled));

    release.upgrade(&enforcing).ok();
    cluster.wait_registered(&ruled);
    fails_closed(admin.delete(&ruled));
    cluster.start_replica(&Launch::default());
    cluster.wait_guarded(&ruled);
    release.uninstall().ok();
    assert_eq!(cluster.webhook_configurations(), [] as [Value; 0]);
}

#[test]
fn with_holdfast_down_helm_3_frees_what_rules_cover_by_warn_mode_alone() {
    warn_mode_alone_frees_what_rules_cover(Helm::V3);
}

#[test]
fn with_holdfast_down_helm_4_frees_what_rules_cover_by_warn_mode_alone() {
    warn_mode_alone_frees_what_rules_cover(Helm::V4);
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
