//! The parts of Cluster API's and its AWS provider's objects that are read.

use serde::{Deserialize, Serialize};

use crate::controller::Kind;
use crate::model::GroupResource;

pub const CLUSTER_GROUP: &str = "cluster.x-k8s.io";
pub const INFRASTRUCTURE_GROUP: &str = "infrastructure.cluster.x-k8s.io";
const CONTROL_PLANE_GROUP: &str = "controlplane.cluster.x-k8s.io";

pub const CLUSTER: Kind = kind(CLUSTER_GROUP, "Cluster");
pub const AWS_CLUSTER: Kind = kind(INFRASTRUCTURE_GROUP, "AWSCluster");
pub const EKS_CONTROL_PLANE: Kind = kind(CONTROL_PLANE_GROUP, "AWSManagedControlPlane");
pub const MACHINES: [Kind; 5] = [
    kind(CLUSTER_GROUP, "Machine"),
    kind(CLUSTER_GROUP, "MachinePool"),
    kind(INFRASTRUCTURE_GROUP, "AWSMachine"),
    kind(INFRASTRUCTURE_GROUP, "AWSMachinePool"),
    kind(INFRASTRUCTURE_GROUP, "AWSManagedMachinePool"),
];

/// The fields below are the same in `v1beta1` and `v1beta2`, so any served version will do.
pub const fn kind<'a>(group: &'a str, kind: &'a str) -> Kind<'a> {
    Kind { group, kind, versions: &[] }
}

/// For an object whose metadata says it all.
#[derive(Clone, Debug, Deserialize)]
pub struct Bare {}

/// An AWSCluster or an AWSManagedControlPlane.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Infrastructure {
    pub spec: InfrastructureSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InfrastructureSpec {
    pub region: String,
    pub network: Network,
    pub identity_ref: Option<IdentityRef>,
    pub eks_cluster_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Network {
    pub vpc: Vpc,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Vpc {
    pub id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct IdentityRef {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Cluster {
    pub spec: ClusterSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    control_plane_ref: Option<WrittenRef>,
}

/// `v1beta1` has `apiVersion` where `v1beta2` has `apiGroup`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenRef {
    api_group: Option<String>,
    api_version: String,
    kind: String,
    name: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ControlPlaneRef {
    pub group: String,
    pub kind: String,
    pub name: String,
}

impl ClusterSpec {
    pub fn control_plane(&self) -> Option<ControlPlaneRef> {
        let written = self.control_plane_ref.as_ref().filter(|written| !written.name.is_empty())?;
        let group = written.api_group.as_deref().unwrap_or_else(|| GroupResource::group_of(&written.api_version));
        let group = if group.is_empty() { CONTROL_PLANE_GROUP } else { group }.to_owned();
        Some(ControlPlaneRef { group, kind: written.kind.clone(), name: written.name.clone() })
    }
}
