//! Turns what the API server sends into an [`Object`]. Everything that no decision reads is skipped.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use crate::model::{Claim, GroupResource, Metadata, Object, Owner, Role, Volume, or_default, quantity};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Wire {
    pub metadata: Metadata,
    #[serde(deserialize_with = "or_default")]
    pub spec: Spec,
    #[serde(deserialize_with = "or_default")]
    pub status: Status,
}

/// Of a volume or a claim.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    claim_ref: Option<Claim>,
    persistent_volume_reclaim_policy: Option<String>,
    volume_name: Option<String>,
    capacity: Option<Amounts>,
    resources: Option<Resources>,
}

#[derive(Clone, Debug, Deserialize)]
struct Resources {
    requests: Option<Amounts>,
}

#[derive(Clone, Debug, Deserialize)]
struct Amounts {
    storage: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Status {
    phase: Option<String>,
    capacity: Option<Amounts>,
}

impl Wire {
    /// Of any other resource, the metadata is enough.
    pub fn has_body(resource: &GroupResource) -> bool {
        matches!(Role::of(resource), Role::Volume | Role::Claim)
    }

    pub fn into_object(self, resource: &GroupResource, kind: &str) -> Object {
        let Self { metadata, spec, status } = self;
        let mut object = Object::new(resource.clone(), kind, metadata);
        object.bound_volume = spec.volume_name.filter(|name| !name.is_empty());
        let amounts = status.capacity.or(spec.capacity).or(spec.resources.and_then(|it| it.requests));
        object.bytes = amounts.and_then(|it| quantity::parse(&it.storage?)).unwrap_or_default();
        if object.role() == Role::Volume {
            let released = matches!(status.phase.as_deref(), Some("Released" | "Failed"));
            // A reference without a UID only reserves the volume for a claim.
            let claim = spec.claim_ref.filter(|claim| !released && !claim.uid.is_empty());
            let erases = matches!(spec.persistent_volume_reclaim_policy.as_deref(), Some("Delete" | "Recycle"));
            object.volume = Some(Volume { claim, erases, released });
        }
        object
    }
}

pub fn from_metadata(resource: GroupResource, kind: &str, metadata: ObjectMeta) -> Object {
    let owners = metadata.owner_references.into_iter().flatten().map(|owner| Owner {
        api_version: owner.api_version,
        kind: owner.kind,
        name: owner.name,
        uid: owner.uid,
        controller: owner.controller.unwrap_or_default(),
    });
    let metadata = Metadata {
        name: metadata.name.unwrap_or_default(),
        generate_name: metadata.generate_name,
        namespace: metadata.namespace,
        uid: metadata.uid.unwrap_or_default(),
        resource_version: metadata.resource_version.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        annotations: metadata.annotations.unwrap_or_default().into(),
        owners: owners.collect(),
        finalizers: metadata.finalizers.unwrap_or_default(),
        creation_timestamp: metadata.creation_timestamp.map(|time| time.0),
        deletion_timestamp: metadata.deletion_timestamp.map(|time| time.0),
    };
    Object::new(resource, kind, metadata)
}
