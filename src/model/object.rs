//! The little that Holdfast knows of an object.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::Deserialize;

use super::json::or_default;
use super::resource::GroupResource;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Object {
    pub resource: GroupResource,
    pub kind: String,
    pub metadata: Metadata,
    /// Set for a PersistentVolume.
    pub volume: Option<Volume>,
}

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub name: String,
    pub generate_name: Option<String>,
    pub namespace: Option<String>,
    pub uid: String,
    pub labels: Labels,
    pub annotations: Annotations,
    pub owners: Vec<Owner>,
    pub finalizers: Vec<String>,
    pub deletion_timestamp: Option<Timestamp>,
}

/// Only these are kept: others, such as kubectl's last applied configuration, hold whole objects.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Annotations {
    #[serde(rename = "holdfast.dev/reason")]
    pub reason: Option<String>,
    #[serde(rename = "holdfast.dev/confirm-deletion")]
    pub confirmation: Option<String>,
    #[serde(rename = "holdfast.dev/confirmed-by")]
    pub confirmed_by: Option<String>,
    #[serde(rename = "confirmation.gardener.cloud/deletion")]
    pub gardener_confirmation: Option<String>,
}

impl Annotations {
    pub const REASON: &str = "holdfast.dev/reason";
    pub const CONFIRMATION: &str = "holdfast.dev/confirm-deletion";
    pub const CONFIRMED_BY: &str = "holdfast.dev/confirmed-by";
    pub const GARDENER_CONFIRMATION: &str = "confirmation.gardener.cloud/deletion";
}

/// Reads another project's annotation as Go's `strconv.ParseBool` does.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "TRUE" | "true" | "True" => Some(true),
        "0" | "f" | "F" | "FALSE" | "false" | "False" => Some(false),
        _ => None,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    #[serde(deserialize_with = "or_default")]
    pub controller: bool,
}

impl Owner {
    pub fn group(&self) -> &str {
        GroupResource::group_of(&self.api_version)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    /// The claim that it is bound to. A released volume has none.
    pub claim: Option<Claim>,
    /// Its reclaim policy is `Delete` or `Recycle`: the data goes with the claim.
    pub erases: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// The part that a resource plays in a cascade, besides owning and being owned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Namespace,
    Definition,
    Claim,
    Volume,
    Plain,
}

impl Role {
    pub fn of(resource: &GroupResource) -> Self {
        match (resource.group.as_str(), resource.plural.as_str()) {
            ("", "namespaces") => Self::Namespace,
            ("apiextensions.k8s.io", "customresourcedefinitions") => Self::Definition,
            ("", "persistentvolumeclaims") => Self::Claim,
            ("", "persistentvolumes") => Self::Volume,
            _ => Self::Plain,
        }
    }
}

impl Object {
    pub fn role(&self) -> Role {
        Role::of(&self.resource)
    }

    pub fn uid(&self) -> &str {
        &self.metadata.uid
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn namespace(&self) -> Option<&str> {
        self.metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty())
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.metadata.finalizers.iter().any(|finalizer| finalizer == name)
    }

    /// The claim whose deletion would erase this volume.
    pub fn erased_with(&self) -> Option<&Claim> {
        self.volume.as_ref().filter(|volume| volume.erases)?.claim.as_ref()
    }
}

/// `Kind namespace/name`, on one line whatever the name holds.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.kind.escape_debug())?;
        if let Some(namespace) = self.namespace() {
            write!(f, "{}/", namespace.escape_debug())?;
        }
        write!(f, "{}", self.name().escape_debug())
    }
}
