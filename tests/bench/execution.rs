//! What a large Execution costs the API server. `tests/execution` checks the protocol; this only plays along.

use std::time::Instant;

use serde_json::{Value, json};

use crate::Size;
use crate::report::{Finding, Target};
use crate::sandbox::{Client, Crd, Sandbox, eventually, merged, object};

const API: &str = "landscaper.gardener.cloud/v1alpha1";

pub fn measure(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({"reconcilers": {"deployItems": {"enabled": true}}}));
    let kinds = ["Execution", "DeployItem", "DataObject", "Target", "TargetSync"];
    sandbox.install_crds(&kinds.map(|kind| Crd::new(API, kind, &format!("{}s", kind.to_lowercase())).build()));
    vec![come_and_go(&sandbox, size.of(500), true), come_and_go(&sandbox, size.of(500), false)]
}

fn come_and_go(sandbox: &Sandbox, count: usize, chained: bool) -> Finding {
    let (admin, namespace, start) = (sandbox.admin(), sandbox.namespace("execution"), Instant::now());
    let name = |index: usize| format!("item-{index:04}");
    let template = |index: usize| {
        let previous = Vec::from_iter(index.checked_sub(1).filter(|_| chained).map(name));
        json!({"name": name(index), "type": "mock", "config": {"apiVersion": "x/v1", "kind": "C"}, "dependsOn": previous})
    };
    let spec = json!({"spec": {"deployItems": (0..count).map(template).collect::<Value>()}});
    let execution = admin.create(&merged(object(API, "Execution", &namespace, "large"), spec)).ok();
    let open_job = |id: &str| admin.patch_status(&execution, json!({"status": {"jobID": id}})).ok();
    let phase = || admin.get(&execution).ok()["status"]["phase"].take();

    open_job("install");
    eventually("every item exists", || phase() == "Progressing");
    let mut items = admin.list(API, "DeployItem", &namespace);
    items.sort_by_key(|item| item["metadata"]["labels"]["execution.landscaper.gardener.cloud/name"].to_string());
    for item in &items {
        let generation = &triggered(&admin, item, "install")["metadata"]["generation"];
        let status = json!({"phase": "Succeeded", "jobIDFinished": "install", "observedGeneration": generation});
        admin.patch_status(item, json!({"status": status})).ok();
    }
    eventually("the job has succeeded", || phase() == "Succeeded");

    admin.delete(&execution).ok();
    open_job("remove");
    for item in items.iter().rev() {
        admin.patch(&triggered(&admin, item, "remove"), json!({"metadata": {"finalizers": null}})).ok();
    }
    eventually("the Execution is gone", || !admin.exists(&execution));

    let mut calls = sandbox.calls();
    calls.retain(|call| call.namespace == namespace);
    let large = calls.iter().filter(|call| call.verb == "list" || call.resource == "executions").count();
    let shape = if chained { "chained" } else { "independent" };
    Finding::new(
        format!("API calls for each of {count} {shape} DeployItems, installed and removed"),
        calls.len() as f64 / count as f64,
        "",
        Target::AtMost(14.0),
        format!("{large} of all calls carry every item; {:.0?}", start.elapsed()),
    )
}

fn triggered(admin: &Client, item: &Value, job: &str) -> Value {
    eventually("the item is triggered", || Some(admin.get(item).ok()).filter(|item| item["status"]["jobID"] == job))
}
