//! Building and reading Kubernetes objects as JSON.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::repository;

/// The least that names an object. The namespace of a cluster-scoped one is empty.
pub fn object(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    }
    object
}

/// `base` with `overlay` laid over it, map by map.
pub fn merged(base: Value, overlay: Value) -> Value {
    match (base, overlay) {
        (Value::Object(mut base), Value::Object(overlay)) => {
            for (key, value) in overlay {
                let old = base.remove(&key).unwrap_or_default();
                base.insert(key, merged(old, value));
            }
            Value::Object(base)
        }
        (_, overlay) => overlay,
    }
}

pub fn protected(object: Value) -> Value {
    merged(object, json!({"metadata": {"labels": {"holdfast.dev/protected": "true"}}}))
}

pub fn owned_by(owner: &Value, object: Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid});
    merged(object, json!({"metadata": {"ownerReferences": [reference]}}))
}

/// So many incompressible bytes, as base64.
pub fn noise(bytes: usize) -> String {
    let mut data = vec![0; bytes];
    fastrand::fill(&mut data);
    data_encoding::BASE64.encode(&data)
}

/// The entries of a webhook configuration.
pub fn entries(configuration: &Value) -> impl Iterator<Item = &Value> {
    configuration["webhooks"].as_array().into_iter().flatten()
}

/// The patch that confirms `object` as of `at`.
pub fn confirmation_at(object: &Value, at: Timestamp) -> Value {
    let value = format!("{}@{at:.0}", object["metadata"]["uid"].as_str().unwrap());
    json!({"metadata": {"annotations": {"holdfast.dev/confirm-deletion": value}}})
}

pub fn confirmation(object: &Value) -> Value {
    confirmation_at(object, Timestamp::now())
}

/// The documents of a YAML stream, without the empty ones.
#[track_caller]
pub fn parse_yaml(text: &str) -> Vec<Value> {
    // Real CRDs are larger than the parser's default budget.
    let options = serde_saphyr::options! { budget: None, strict_booleans: true };
    let documents: Vec<Value> = serde_saphyr::from_str_multiple_with_options(text, options).unwrap();
    documents.into_iter().filter(|document| !document.is_null()).collect()
}

#[track_caller]
pub fn read_yaml(path: &Path) -> Vec<Value> {
    parse_yaml(&std::fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}")))
}

/// A file or directory among other projects' real CRDs and samples, if those lie beside the checkout.
pub fn upstream(path: &str) -> Option<PathBuf> {
    let root = repository("../shared/upstream");
    root.is_dir().then(|| root.join(path))
}

/// A stand-in CRD that accepts any content: namespaced, with a status subresource.
pub struct Crd(Value);

impl Crd {
    /// As in `Crd::new("core.gardener.cloud/v1beta1", "Shoot", "shoots")`.
    pub fn new(api_version: &str, kind: &str, plural: &str) -> Self {
        let (group, version) = api_version.split_once('/').expect("a CRD has a group");
        Self(json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{
                    "name": version,
                    "served": true,
                    "storage": true,
                    "subresources": {"status": {}},
                    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                }],
            },
        }))
    }

    pub fn cluster_scoped(mut self) -> Self {
        self.0["spec"]["scope"] = "Cluster".into();
        self
    }

    /// Makes `status` an ordinary field.
    pub fn without_status(mut self) -> Self {
        self.0["spec"]["versions"][0]["subresources"] = json!({});
        self
    }

    pub fn build(self) -> Value {
        self.0
    }

    /// The real CRD at this [`upstream`] path if there is one, and otherwise this stand-in.
    pub fn or_upstream(self, path: &str) -> Value {
        upstream(path).map_or(self.0, |path| read_yaml(&path).remove(0))
    }
}
