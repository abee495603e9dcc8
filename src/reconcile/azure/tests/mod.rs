//! Whole scenarios for the pure part: plans are applied to objects in memory until nothing changes.

mod deleting;
mod living;
mod observing;
mod related;

use std::sync::Arc;

use serde_json::{Value, json};

use super::aso::{self, POLICY};
use super::cluster::{API_VERSION, BLOCK_MOVE, Cluster, FINALIZER, MANAGED_BY};
use super::plan::plan;
use super::retention::{ClusterFacts, Situation};
use super::step::{Readiness, Write};
use super::topology::Topology;
use crate::controller::Kind;

/// A JSON merge patch.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in patch {
        match value {
            Value::Null => drop(target.as_object_mut().unwrap().remove(key)),
            _ => merge(&mut target[key], value),
        }
    }
}

fn with(mut object: Value, patch: Value) -> Value {
    merge(&mut object, &patch);
    object
}

fn annotated(object: Value, annotations: Value) -> Value {
    with(object, json!({"metadata": {"annotations": annotations}}))
}

fn foreign(object: Value) -> Value {
    with(object, json!({"metadata": {"ownerReferences": null}}))
}

fn terminating(object: Value) -> Value {
    with(object, json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}))
}

/// The cluster under test, as CAPZ has it.
fn capz_cluster() -> Value {
    let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "prod", "uid": "capi"});
    json!({
        "kind": "AzureCluster",
        "metadata": {"namespace": "ns", "name": "infra", "uid": "infra", "ownerReferences": [owner]},
        "spec": {"location": "westeurope", "subscriptionID": "s1", "resourceGroup": "rg",
                 "networkSpec": {"vnet": {"name": "vnet"}}},
    })
}

fn cluster() -> Value {
    let metadata = json!({"annotations": {MANAGED_BY: "holdfast", BLOCK_MOVE: "true"}, "finalizers": [FINALIZER]});
    with(capz_cluster(), json!({"metadata": metadata}))
}

fn with_network_group(cluster: Value, group: &str) -> Value {
    with(cluster, json!({"spec": {"networkSpec": {"vnet": {"resourceGroup": group}}}}))
}

/// Another cluster, in another namespace.
fn neighbour(spec: Value) -> Value {
    json!({"kind": "AzureCluster", "metadata": {"namespace": "other", "name": "next", "uid": "next"}, "spec": spec})
}

fn owned(api_group: &str, kind: &str, name: &str) -> Value {
    let owner =
        json!({"apiVersion": API_VERSION, "kind": "AzureCluster", "name": "infra", "uid": "infra", "controller": true});
    json!({
        "apiVersion": format!("{api_group}/v1api20200601"),
        "kind": kind,
        "metadata": {"namespace": "ns", "name": name, "uid": format!("{kind}/{name}"), "generation": 1,
                     "ownerReferences": [owner], "annotations": {POLICY: "manage"}},
    })
}

/// Owned, adopted, tagged and ready.
fn group(name: &str) -> Value {
    let status = json!({
        "id": format!("/subscriptions/s1/resourceGroups/{name}"),
        "tags": {aso::owned_tag("prod"): "owned"},
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    let group = annotated(
        owned(aso::GROUP.group, aso::GROUP.kind, name),
        json!({aso::STATE: aso::ADOPTED, aso::CREDENTIAL: "prod-aso-secret"}),
    );
    with(group, json!({"spec": {"azureName": name}, "status": status}))
}

fn child(kind: &Kind, name: &str, parent: &str) -> Value {
    with(owned(kind.group, kind.kind, name), json!({"spec": {"owner": {"name": parent}}}))
}

fn database(parent: Value) -> Value {
    with(foreign(owned("sql.azure.com", "Server", "db")), json!({"spec": {"owner": parent}}))
}

#[derive(Default)]
struct World {
    cluster: Value,
    neighbours: Vec<Value>,
    resources: Vec<Value>,
    facts: ClusterFacts,
    prune: bool,
    /// The names deleted by each pass that deleted any.
    deleted: Vec<Vec<String>>,
    notes: Vec<String>,
    readiness: Option<Readiness>,
    released: bool,
}

impl World {
    fn new(cluster: Value, resources: impl IntoIterator<Item = Value>) -> Self {
        Self { cluster, resources: resources.into_iter().collect(), ..Self::default() }
    }

    fn look<R>(&self, at: impl FnOnce(Situation<'_>) -> R) -> R {
        let (cluster, clusters, resources) = self.parsed();
        let topology = Topology::new(clusters, resources);
        let situation = Situation { cluster: &cluster, topology: &topology, facts: &self.facts, prune: self.prune };
        self.assert_the_related_objects_suffice(situation);
        at(situation)
    }

    /// The cluster under test, every cluster, and every resource.
    fn parsed(&self) -> (Arc<Cluster>, Vec<Arc<Cluster>>, Vec<Arc<aso::AsoObject>>) {
        fn parse<T: serde::de::DeserializeOwned>(object: &Value) -> Arc<T> {
            serde_json::from_value(object.clone()).unwrap()
        }
        let cluster: Arc<Cluster> = parse(&self.cluster);
        let clusters = self.neighbours.iter().map(parse).chain([cluster.clone()]).collect();
        (cluster, clusters, self.resources.iter().map(parse).collect())
    }

    /// Returns whether it wrote anything.
    fn pass(&mut self) -> bool {
        let (mut cluster, mut resources) = (self.cluster.clone(), self.resources.clone());
        let (mut deleted, mut notes, mut released) = (Vec::new(), Vec::new(), false);
        let (wrote, readiness) = self.look(|situation| {
            let plan = plan(situation);
            let mut touched = std::collections::HashSet::new();
            for step in &plan.steps {
                match &step.write {
                    Write::Hold => cluster["metadata"]["finalizers"] = json!([FINALIZER]),
                    Write::Release => (cluster["metadata"]["finalizers"], released) = (json!([]), true),
                    Write::BlockMove(on) => {
                        cluster = annotated(cluster.take(), json!({BLOCK_MOVE: on.then_some("true")}));
                    }
                    Write::CreateGroup(object) => {
                        assert_eq!(cluster["metadata"]["finalizers"], json!([FINALIZER]));
                        let name = object["metadata"]["name"].as_str().unwrap();
                        resources.push(with(owned(aso::GROUP.group, aso::GROUP.kind, name), object.clone()));
                    }
                    Write::Patch(resource, patch) | Write::Unshield(resource, patch) => {
                        assert!(touched.insert(resource.uid()), "a second write to {resource} would conflict");
                        merge(resources.iter_mut().find(|r| r["metadata"]["uid"] == resource.uid()).unwrap(), patch);
                    }
                    Write::Delete(resource) => {
                        assert_eq!(resource.policy(), resource.intended_policy(), "{resource} would be left in Azure");
                        resources.retain(|r| r["metadata"]["uid"] != resource.uid());
                        deleted.push(resource.name().to_owned());
                    }
                }
                notes.push(step.note.clone());
            }
            notes.extend(plan.unpruned);
            (!plan.steps.is_empty(), plan.readiness)
        });
        (self.cluster, self.resources) = (cluster, resources);
        self.deleted.extend((!deleted.is_empty()).then_some(deleted));
        self.notes.extend(notes);
        self.readiness = readiness.or(self.readiness.take());
        self.released |= released;
        wrote
    }

    #[track_caller]
    fn settle(&mut self) -> &mut Self {
        assert!((0..20).any(|_| !self.pass()), "never settles: {:#?}", self.notes);
        self
    }

    #[track_caller]
    fn delete(&mut self) -> &mut Self {
        self.cluster = terminating(self.cluster.take());
        self.settle()
    }

    #[track_caller]
    fn get(&mut self, name: &str) -> &mut Value {
        self.resources.iter_mut().find(|resource| resource["metadata"]["name"] == name).expect("no such object")
    }

    #[track_caller]
    fn annotation(&mut self, name: &str, key: &str) -> Option<String> {
        self.get(name)["metadata"]["annotations"][key].as_str().map(str::to_owned)
    }

    #[track_caller]
    fn policy(&mut self, name: &str) -> String {
        self.annotation(name, POLICY).unwrap_or_default()
    }

    #[track_caller]
    fn assert_said(&self, words: &str) {
        assert!(self.notes.iter().any(|note| note.contains(words)), "{words:?} is not in {:#?}", self.notes);
    }
}
