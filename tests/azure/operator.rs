//! A stand-in for Azure Service Operator, with an Azure subscription in memory.
//!
//! It follows the reconcile policy, holds its finalizer, makes an object's parent an owner, and writes the
//! `Ready` condition, `status.id` and `status.tags`. It acts only when a test steps it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::sandbox::{Client, object};

pub const POLICY: &str = "serviceoperator.azure.com/reconcile-policy";
pub const FINALIZER: &str = "serviceoperator.azure.com/finalizer";

/// An `apiVersion` and a kind.
pub type Kind = (&'static str, &'static str);

pub const GROUP: Kind = ("resources.azure.com/v1api20200601", "ResourceGroup");
pub const NETWORK: Kind = ("network.azure.com/v1api20201101", "VirtualNetwork");
pub const SUBNET: Kind = ("network.azure.com/v1api20201101", "VirtualNetworksSubnet");
pub const AKS: Kind = ("containerservice.azure.com/v1api20231001", "ManagedCluster");
pub const DATABASE: Kind = ("sql.azure.com/v1api20211101", "Server");

#[derive(Default)]
pub struct Operator {
    pub subscription: String,
    pub namespaces: Vec<String>,
    /// Each resource's tags, by its path: `group`, `group/network` and so on.
    pub azure: BTreeMap<String, Value>,
    /// The paths that it asked Azure to delete, in order.
    pub destroyed: Vec<String>,
    /// Azure refuses to delete these.
    pub locked: BTreeSet<String>,
    /// Azure refuses to show these.
    pub unreadable: BTreeSet<String>,
}

impl Operator {
    /// Looks at every object once. A write that loses a race is made again by a later step.
    pub fn step(&mut self, client: &Client) {
        for namespace in self.namespaces.clone() {
            let space = client.get(&object("v1", "Namespace", "", &namespace)).body;
            let default = space["metadata"]["annotations"][POLICY].as_str().unwrap_or("manage");
            for (api_version, kind) in [GROUP, NETWORK, SUBNET, AKS, DATABASE] {
                for resource in client.list(api_version, kind, &namespace) {
                    let policy = resource["metadata"]["annotations"][POLICY].as_str().unwrap_or(default);
                    if resource["metadata"]["deletionTimestamp"].is_string() {
                        self.delete(client, &resource, policy);
                    } else {
                        self.apply(client, &resource, policy);
                    }
                }
            }
        }
    }

    fn prefix(&self) -> String {
        format!("/subscriptions/{}/resourceGroups/", self.subscription)
    }

    fn path_of(&self, resource: &Value) -> Option<String> {
        resource["status"]["id"].as_str()?.strip_prefix(&self.prefix()).map(str::to_lowercase)
    }

    fn apply(&mut self, client: &Client, resource: &Value, policy: &str) {
        let (metadata, spec) = (&resource["metadata"], &resource["spec"]);
        let mut path = spec["azureName"].as_str().or(metadata["name"].as_str()).unwrap().to_lowercase();
        let mut owners = metadata["ownerReferences"].as_array().cloned().unwrap_or_default();
        if let Some(name) = spec["owner"]["name"].as_str() {
            let (api_version, kind) = if resource["kind"] == SUBNET.1 { NETWORK } else { GROUP };
            let parent = client.get(&object(api_version, kind, metadata["namespace"].as_str().unwrap(), name)).body;
            let Some(parent_path) = self.path_of(&parent).filter(|path| self.azure.contains_key(path)) else { return };
            path = format!("{parent_path}/{path}");
            owners
                .push(json!({"apiVersion": api_version, "kind": kind, "name": name, "uid": parent["metadata"]["uid"]}));
        } else if let Some(id) = spec["owner"]["armId"].as_str() {
            path = format!("{}/{path}", id.strip_prefix(&self.prefix()).unwrap());
        }

        if metadata["finalizers"].is_null() {
            let version = &metadata["resourceVersion"];
            let claim = json!({"resourceVersion": version, "finalizers": [FINALIZER], "ownerReferences": owners});
            client.patch(resource, json!({"metadata": claim}));
            return;
        }
        if self.unreadable.contains(&path) {
            return fail(client, resource, "AuthorizationFailed");
        }
        if policy != "skip" {
            self.azure.insert(path.clone(), json!(spec["tags"].as_object().cloned().unwrap_or_default()));
        }
        let Some(tags) = self.azure.get(&path) else { return fail(client, resource, "AzureResourceNotFound") };
        let mut status = json!({"id": self.prefix() + &path, "conditions": [condition(resource, "True", "Succeeded")]});
        if resource["kind"] == GROUP.1 {
            status["tags"] = tags.clone();
        }
        set_status(client, resource, status);
    }

    fn delete(&mut self, client: &Client, resource: &Value, policy: &str) {
        let doomed = self.path_of(resource).filter(|_| !matches!(policy, "skip" | "detach-on-delete"));
        if let Some(path) = doomed.filter(|path| self.azure.contains_key(path)) {
            if self.locked.contains(&path) {
                return fail(client, resource, "ScopeLocked");
            }
            self.azure.retain(|other, _| *other != path && !other.starts_with(&format!("{path}/")));
            self.destroyed.push(path);
        }
        let metadata = &resource["metadata"];
        let others: Vec<_> =
            metadata["finalizers"].as_array().into_iter().flatten().filter(|f| *f != FINALIZER).collect();
        client.patch(
            resource,
            json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": others}}),
        );
    }
}

fn condition(resource: &Value, status: &str, reason: &str) -> Value {
    json!({
        "type": "Ready",
        "status": status,
        "reason": reason,
        "observedGeneration": resource["metadata"]["generation"],
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    })
}

fn fail(client: &Client, resource: &Value, reason: &str) {
    let (mut status, mut failure) = (resource["status"].clone(), condition(resource, "False", reason));
    (failure["severity"], failure["message"]) = ("Warning".into(), "so says Azure".into());
    status["conditions"] = json!([failure]);
    set_status(client, resource, status);
}

fn set_status(client: &Client, resource: &Value, status: Value) {
    if resource["status"] != status {
        let mut updated = resource.clone();
        updated["status"] = status;
        client.request("PUT", &format!("{}/status", client.path(resource)), Some(&updated));
    }
}
