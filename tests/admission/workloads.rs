//! Controllers copy labels, and must go on untouched.

use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Sandbox, eventually, object};

fn template() -> Value {
    json!({"metadata": {"labels": {"app": "shop", LABEL: "true"}}, "spec": pod_spec()})
}

fn workload(kind: &str, namespace: &str, spec: Value) -> Value {
    let base = json!({"replicas": 2, "selector": {"matchLabels": {"app": "shop"}}, "template": template()});
    object("apps/v1", kind, namespace, "shop").with(json!({"spec": base.with(spec)}))
}

#[track_caller]
fn wait_for(sandbox: &Sandbox, api_version: &str, kind: &str, namespace: &str, count: usize) -> Vec<Value> {
    eventually(&format!("there are {count} of {kind}"), || {
        Some(sandbox.admin().list(api_version, kind, namespace)).filter(|objects| objects.len() == count)
    })
}

#[test]
fn a_labelled_deployment_rolls_out_scales_down_and_can_be_confirmed() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("rollout"));
    // No Pod ever becomes available here.
    let strategy = json!({"revisionHistoryLimit": 0, "strategy": {"rollingUpdate": {"maxUnavailable": "100%"}}});
    let deployment = workload("Deployment", &ns, strategy).protected().create(&sandbox);
    let first = wait_for(&sandbox, "v1", "Pod", &ns, 2);

    alice.kubectl(&["set", "image", "deployment/shop", "main=next", "-n", &ns]).ok();
    first.iter().for_each(|pod| wait_gone(&sandbox, pod));
    alice.kubectl(&["scale", "deployment/shop", "--replicas=1", "-n", &ns]).ok();
    wait_for(&sandbox, "v1", "Pod", &ns, 1);

    paste(&alice, &refused(alice.delete(&deployment), &[&format!("Deployment {ns}/shop is protected")]));
    alice.delete(&deployment).ok();
    wait_for(&sandbox, "apps/v1", "ReplicaSet", &ns, 0);
    wait_for(&sandbox, "v1", "Pod", &ns, 0);
}

#[test]
fn a_finished_job_and_its_labelled_pods_are_cleaned_up() {
    let sandbox = cluster();
    let ns = sandbox.namespace("job");
    let template = template().with(json!({"spec": {"restartPolicy": "Never"}}));
    let spec = json!({"spec": {"ttlSecondsAfterFinished": 0, "template": template}});
    // Without labels of its own, a Job would take its template's.
    let job = object("batch/v1", "Job", &ns, "once").labelled("app", "shop").with(spec).create(&sandbox);
    let pod = wait_for(&sandbox, "v1", "Pod", &ns, 1).remove(0);
    sandbox.admin().patch_status(&pod, json!({"status": {"phase": "Succeeded"}})).ok();
    wait_gone(&sandbox, &job);
    wait_gone(&sandbox, &pod);
}

#[test]
fn a_protected_services_endpoints_come_and_go() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("service"));
    let spec = json!({"spec": {"clusterIP": "None", "selector": {"app": "shop"}, "ports": [{"port": 80}]}});
    let service = object("v1", "Service", &ns, "shop").protected().with(spec).create(&sandbox);
    let slice = wait_for(&sandbox, "discovery.k8s.io/v1", "EndpointSlice", &ns, 1).remove(0);
    assert_eq!(slice["metadata"]["labels"][LABEL], "true");
    alice.delete(&slice).ok();

    alice.confirm(&service);
    alice.delete(&service).ok();
    wait_for(&sandbox, "discovery.k8s.io/v1", "EndpointSlice", &ns, 0);
    wait_for(&sandbox, "v1", "Endpoints", &ns, 0);
}

#[test]
fn whoever_labels_what_ignores_the_label_is_told() {
    let sandbox = cluster();
    let endpoints = object("v1", "Endpoints", &sandbox.namespace("in-vain"), "shop").create(&sandbox);
    let warnings = sandbox.alice().patch(&endpoints, label(LABEL, Some("true"))).warnings;
    assert_eq!(warnings.iter().filter(|it| it.contains("has no effect on Endpoints")).count(), 1, "{warnings:?}");
}

#[test]
fn an_ephemeral_claim_goes_with_its_pod() {
    let sandbox = cluster();
    let ns = sandbox.namespace("ephemeral");
    let claim_template = json!({"spec": claim_spec()}).protected();
    let volumes = json!({"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": claim_template}}]});
    let pod = object("v1", "Pod", &ns, "worker").with(json!({"spec": pod_spec().with(volumes)})).create(&sandbox);
    let claim = wait_for(&sandbox, "v1", "PersistentVolumeClaim", &ns, 1).remove(0);
    sandbox.alice().delete(&pod).ok();
    wait_gone(&sandbox, &claim);
}

#[test]
fn a_stateful_sets_claims_are_protected_from_its_deletion_and_from_scaling_down() {
    let sandbox = cluster();
    let ns = sandbox.namespace("stateful");
    let spec = json!({
        "replicas": 1,
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete", "whenScaled": "Delete"},
        "volumeClaimTemplates": [json!({"metadata": {"name": "data"}, "spec": claim_spec()}).protected()],
    });
    let set = workload("StatefulSet", &ns, spec).create(&sandbox);
    let claim = wait_for(&sandbox, "v1", "PersistentVolumeClaim", &ns, 1).remove(0);
    wait_refused(&sandbox, &set);
    refused(sandbox.alice().delete(&set), &["→ PersistentVolumeClaim data-shop-0"]);

    sandbox.alice().patch(&set, json!({"spec": {"replicas": 0}})).ok();
    // Refused at the Pod that now owns the claim or, if that was quicker than the watch, at the claim.
    eventually("the scale-down is refused", || {
        let on_pod = verdicts(&sandbox, &object("v1", "Pod", &ns, "shop-0"));
        on_pod.iter().chain(&verdicts(&sandbox, &claim)).any(|record| record["verdict"] == "denied")
    });
    assert_untouched(&sandbox, &claim);
}

#[test]
fn orphaned_pods_are_adopted_again() {
    let sandbox = cluster();
    let ns = sandbox.namespace("readopt");
    let set = workload("ReplicaSet", &ns, json!({})).create(&sandbox);
    let pods = wait_for(&sandbox, "v1", "Pod", &ns, 2);
    // The garbage collector orphans only the Pods that it has seen, and shares its watch with the set's controller.
    eventually("the set counts its Pods", || sandbox.admin().get(&set).ok()["status"]["replicas"] == 2);
    sandbox.alice().delete_with(&set, json!({"propagationPolicy": "Orphan"})).ok();
    wait_gone(&sandbox, &set);

    let set = workload("ReplicaSet", &ns, json!({})).create(&sandbox);
    let owner = |pod| sandbox.admin().get(pod).ok()["metadata"]["ownerReferences"][0]["uid"].clone();
    eventually("the Pods are adopted", || pods.iter().all(|pod| owner(pod) == set["metadata"]["uid"]));
}
