//! `reconcilers.deployItems`, between stand-ins for Landscaper's installation controller and deployers.

mod deletion;
mod deployer;
mod exports;
mod faults;
mod installation;
mod jobs;
mod ownership;
mod scale;
mod scope;
mod shoots;

use serde_json::{Value, json};

pub use self::deletion::keeps_a_protected_item_without_a_webhook;
use crate::sandbox::{Crd, Helm, Launch, Sandbox, Shared, merged};

const LANDSCAPER: &str = "landscaper.gardener.cloud/v1alpha1";
const GARDENER: &str = "core.gardener.cloud/v1beta1";
const FINALIZER: &str = "finalizer.landscaper.gardener.cloud";

fn shared() -> Shared {
    Sandbox::shared("execution", || {
        let sandbox = with_crds();
        install(&sandbox, json!({}), &Launch::default());
        sandbox
    })
}

pub fn landscaper_crds() -> Vec<Value> {
    let crd = |kind, plural| Crd::new(LANDSCAPER, kind, plural);
    vec![
        crd("Execution", "executions").or_upstream("landscaper/executions.yaml"),
        crd("DeployItem", "deployitems").or_upstream("landscaper/deployitems.yaml"),
        crd("DataObject", "dataobjects").without_status().or_upstream("landscaper/dataobjects.yaml"),
        crd("Target", "targets").without_status().or_upstream("landscaper/targets.yaml"),
        crd("TargetSync", "targetsyncs").or_upstream("landscaper/targetsyncs.yaml"),
    ]
}

fn with_crds() -> Sandbox {
    let sandbox = Sandbox::bare();
    sandbox.install_crds(&[landscaper_crds(), vec![Crd::new(GARDENER, "Shoot", "shoots").build()]].concat());
    sandbox
}

/// The webhook's reads are narrowed, so that the reconciler has only its own role to go by.
fn install(sandbox: &Sandbox, settings: Value, launch: &Launch) {
    let values = json!({
        "protection": {"watchedResources": ["configmaps"]},
        "reconcilers": {"deployItems": merged(json!({"enabled": true}), settings)},
    });
    sandbox.release(Helm::V4).install(&values).ok();
    sandbox.start_replicas(launch);
}

fn template(name: &str, depends_on: &[&str]) -> Value {
    json!({"name": name, "type": "mock", "config": {"apiVersion": "x/v1", "kind": "C"}, "dependsOn": depends_on})
}

/// Templates written as `a b c:ab`, where c depends on a and b.
fn templates(text: &str) -> Vec<Value> {
    let one = |word: &str| {
        let (name, on) = word.split_once(':').unwrap_or((word, ""));
        template(name, &on.split("").filter(|name| !name.is_empty()).collect::<Vec<_>>())
    };
    text.split_whitespace().map(one).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}
