//! Objects for the tests of the pure modules.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::api::{DEPENDS_ON, DeployItem, Execution, ItemBody, Items, JobPhase, TEMPLATE_NAME};
use super::changes::DesiredItem;
use super::template::Template;
use crate::controller::View;

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// The Execution `test`, with the job `J` open.
pub fn execution(spec: Value) -> Execution {
    let metadata = json!({"name": "test", "namespace": "ns", "uid": "uid"});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": {"jobID": "J"}})).unwrap()
}

pub fn template_json(name: &str, depends_on: &[&str]) -> Value {
    json!({"name": name, "type": "mock", "config": {"apiVersion": "x/v1", "kind": "C"}, "dependsOn": depends_on})
}

pub fn template(name: &str, depends_on: &[&str]) -> Template {
    serde_json::from_value(template_json(name, depends_on)).unwrap()
}

/// An item that has its template's name.
pub fn item(name: &str, job: &str, finished: &str, phase: JobPhase) -> DeployItem {
    let status = json!({"jobID": job, "jobIDFinished": finished, "phase": phase});
    serde_json::from_value(json!({"metadata": {"name": name, "labels": {TEMPLATE_NAME: name}}, "status": status}))
        .unwrap()
}

pub fn stored(desired: DesiredItem) -> DeployItem {
    let body = ItemBody { spec: desired.spec, ..ItemBody::default() };
    View { metadata: desired.metadata, body }
}

pub fn terminating<T>(mut object: View<T>, depended_on: &str) -> View<T> {
    object.metadata.deletion_timestamp = Some(Time(NOW));
    object.metadata.annotations.get_or_insert_default().insert(DEPENDS_ON.to_owned(), depended_on.to_owned());
    object
}

pub fn items(items: impl IntoIterator<Item = DeployItem>) -> Items {
    items.into_iter().map(|item| (item.name().to_owned(), item)).collect()
}
