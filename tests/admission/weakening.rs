//! Every way to take protection away instead of deleting.

use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Crd, eventually, object};

#[test]
fn the_label_comes_off_only_with_a_confirmation() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("unlabel"));
    let map = config_map(&ns, "data").protected().create(&sandbox);

    alice.patch(&map, json!({"data": {"ordinary": "write"}, "metadata": {"labels": {"app": "shop"}}})).ok();
    refused(alice.patch(&map, label(LABEL, Some("false"))), &["weakening the protection"]);
    refused(alice.replace(&config_map(&ns, "data")), &["drops the label holdfast.dev/protected=true", "in Git"]);
    refused(alice.patch(&map, label(LABEL, None).with(confirmation(&map))), &["no confirmation"]);
    paste(&alice, &alice.kubectl(&["label", "cm", "data", "-n", &ns, &format!("{LABEL}-")]).failed());
    let written = alice.patch(&map, label(LABEL, None)).ok();
    // Flux removes what a manager named `kubectl…` wrote.
    let managers = written["metadata"]["managedFields"].as_array().unwrap().iter();
    let confirmers: Vec<_> =
        managers.filter(|it| it.to_string().contains(CONFIRMATION)).map(|it| &it["manager"]).collect();
    assert_eq!(confirmers, ["holdfast"]);
}

#[test]
fn no_subresource_lets_the_label_slip() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("status"));
    let selector = json!({"matchLabels": {"app": "x"}});
    let template = json!({"metadata": {"labels": {"app": "x"}}, "spec": pod_spec()});
    let (volume, claim) = bound_volume(&sandbox, &ns, "Retain");
    let created = [
        object("v1", "Pod", &ns, "pod").with(json!({"spec": pod_spec()})),
        object("v1", "Service", &ns, "service").with(json!({"spec": {"clusterIP": "None"}})),
        object("v1", "Node", "", &ns),
        object("apps/v1", "StatefulSet", &ns, "set")
            .with(json!({"spec": {"replicas": 0, "selector": selector, "template": template}})),
        Crd::new("status.example.com/v1", "Slip", "slips").build(),
    ];
    for object in alice.create_all(&created).iter().chain([&volume, &claim, &namespace(&ns)]) {
        alice.patch(object, label(LABEL, Some("true"))).ok();
        refused(alice.patch_status(object, label(LABEL, None)), &["weakening the protection"]);
    }

    let mut unlabelled = alice.get(&namespace(&ns)).ok();
    unlabelled["metadata"]["labels"] = json!({});
    refused(
        alice.request("PUT", &format!("/api/v1/namespaces/{ns}/finalize"), Some(&unlabelled)),
        &["weakening the protection"],
    );
    alice.kubectl(&["scale", "statefulset", "set", "-n", &ns, "--replicas=1"]).ok();
}

#[test]
fn an_object_cannot_be_relabelled_out_of_a_rule() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("relabel"));
    let secret = secret(&ns, "key").create(&sandbox);
    for object in [secret, alice.get(&namespace(&ns)).ok()] {
        alice.patch(&object, label("tier", Some("critical"))).ok();
        alice.patch(&object, label("other", Some("label"))).ok();
        refused(alice.patch(&object, label("tier", Some("low"))), &["rule critical"]);
        alice.confirm(&object);
        alice.patch(&object, label("tier", None)).ok();
    }
}

#[test]
fn an_object_does_not_leave_a_rule_by_passing_for_holdfasts_own() {
    let sandbox = cluster();
    let role =
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "impostor"}});
    let role = role.labelled("tier", "critical").create(&sandbox);
    refused(sandbox.admin().patch(&role, label("app.kubernetes.io/name", Some("holdfast"))), &["rule critical"]);
}

#[test]
fn a_namespace_cannot_be_relabelled_out_of_a_rule_that_protects_its_contents() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("leave"));
    let relabel = |env| alice.patch(&namespace(&ns), label("env", env));
    relabel(Some("prod")).ok();
    relabel(None).ok();

    relabel(Some("prod")).ok();
    claim(&ns, "data").create(&sandbox);
    refused(alice.patch_status(&namespace(&ns), label("env", None)), &[]);
    paste(&alice, &refused(relabel(Some("dev")), &["would expose 1 protected object", "PersistentVolumeClaim data"]));
    relabel(Some("dev")).ok();
}

#[test]
fn a_protected_volume_keeps_its_reclaim_policy_and_its_claim() {
    let sandbox = cluster();
    let alice = sandbox.alice();
    for protection in [label(LABEL, Some("true")), label("tier", Some("critical"))] {
        let (volume, _) = bound_volume(&sandbox, &sandbox.namespace("volume"), "Retain");
        alice.patch(&volume, protection).ok();
        let change = |spec: Value| alice.patch(&volume, json!({"spec": spec}));

        refused(change(json!({"persistentVolumeReclaimPolicy": "Delete"})), &["reclaim policy"]);
        refused(change(json!({"claimRef": {"name": "other", "uid": "other"}})), &["changing the claim"]);
        refused(change(json!({"claimRef": null})), &["changing the claim"]);
        alice.confirm(&volume);
        change(json!({"persistentVolumeReclaimPolicy": "Delete"})).ok();
    }
}

#[test]
fn an_unbound_volume_is_bound_by_kubernetes_but_not_to_a_claim_that_is_gone() {
    let sandbox = cluster();
    let ns = sandbox.namespace("unbound");
    let volume = reserved_volume(&ns, "Delete").protected().create(&sandbox);
    let restored = json!({"spec": {"claimRef": {"uid": "of-a-claim-in-a-backup"}}});
    refused(sandbox.alice().patch(&volume, restored), &["changing the claim"]);

    claim(&ns, "data").create(&sandbox);
    eventually("the volume is bound", || sandbox.admin().get(&volume).ok()["status"]["phase"] == "Bound");
}

#[test]
fn a_released_volume_may_be_offered_again() {
    let sandbox = cluster();
    let (volume, claim) = bound_volume(&sandbox, &sandbox.namespace("released"), "Retain");
    sandbox.alice().patch(&volume, label(LABEL, Some("true"))).ok();
    sandbox.alice().delete(&claim).ok();
    eventually("the volume is released", || sandbox.admin().get(&volume).ok()["status"]["phase"] == "Released");
    sandbox.alice().patch(&volume, json!({"spec": {"claimRef": null}})).ok();
}

#[test]
fn giving_a_protected_pod_a_controller_is_weakening() {
    let sandbox = cluster();
    let ns = sandbox.namespace("adopt");
    let pod = object("v1", "Pod", &ns, "pet").protected().with(json!({"spec": pod_spec()})).create(&sandbox);
    let mut controlled = owned_by(&[&nobody()]);
    controlled["metadata"]["ownerReferences"][0]["controller"] = true.into();
    let controller = sandbox.admin().impersonate("system:serviceaccount:kube-system:replicaset-controller", &[]);
    for writer in [sandbox.alice(), controller] {
        refused(writer.patch(&pod, controlled.clone()), &["weakening the protection"]);
    }
}
