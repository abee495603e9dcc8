//! The parts of `landscaper.gardener.cloud/v1alpha1` that an execution controller reads.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::deployer_config::DeployerConfig;
use crate::controller::{Kind, View};

pub const FINALIZER: &str = "finalizer.landscaper.gardener.cloud";
pub const MANAGED_BY: &str = "execution.landscaper.gardener.cloud/managed-by";
pub const TEMPLATE_NAME: &str = "execution.landscaper.gardener.cloud/name";
pub const DEPENDS_ON: &str = "execution.landscaper.gardener.cloud/dependsOn";
pub const CLUSTER_NAME: &str = "landscaper.gardener.cloud/clustername";
pub const OPERATION: &str = "landscaper.gardener.cloud/operation";
pub const WITHOUT_UNINSTALL: &str = "landscaper.gardener.cloud/delete-without-uninstall";
pub const INTERRUPTED_JOB: &str = "holdfast.dev/interrupted-job";

pub const fn kind(kind: &'static str) -> Kind<'static> {
    Kind { group: "landscaper.gardener.cloud", kind, versions: &["v1alpha1"] }
}

pub type Execution = View<ExecutionBody>;
pub type DeployItem = View<ItemBody>;
/// An Execution's DeployItems by their object names.
pub type Items = BTreeMap<String, DeployItem>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ExecutionBody {
    pub spec: ExecutionSpec,
    pub status: JobStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecutionSpec {
    pub context: String,
    pub deploy_items: Option<Box<RawValue>>,
    pub deploy_items_compressed: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ItemBody {
    pub spec: ItemSpec,
    pub status: JobStatus,
}

/// Serializes as Go's type does.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ItemSpec {
    #[serde(rename = "type")]
    pub deployer: String,
    pub context: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<DeployerConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub update_on_change_only: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_delete: Option<OnDelete>,
}

impl ItemSpec {
    pub fn skips_removed_cluster(&self) -> bool {
        self.on_delete.is_some_and(|on_delete| on_delete.skip_uninstall_if_cluster_removed)
    }
}

/// Executions and DeployItems follow one job protocol, and share these fields.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobStatus {
    #[serde(flatten)]
    pub jobs: JobIds,
    pub phase: JobPhase,
    pub observed_generation: i64,
    pub transition_times: TransitionTimes,
    pub export_ref: Option<Reference>,
    pub last_error: Option<RecordedError>,
    pub first_error: Option<RecordedError>,
    pub last_errors: Vec<RecordedError>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct JobIds {
    #[serde(rename = "jobID")]
    pub current: String,
    #[serde(rename = "jobIDFinished")]
    pub finished: String,
}

impl JobIds {
    /// Only this starts work: neither a changed spec nor a deletion does.
    pub fn is_open(&self) -> bool {
        self.current != self.finished
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum JobPhase {
    Init,
    Progressing,
    Completing,
    Succeeded,
    Failed,
    InitDelete,
    Deleting,
    DeleteFailed,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TransitionTimes {
    pub init_time: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RecordedError {
    pub operation: String,
    pub reason: String,
    pub message: String,
    /// Sent even when empty, or a merge patch would keep the last error's.
    pub codes: Option<Vec<String>>,
    pub last_transition_time: String,
    pub last_update_time: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Reference {
    pub name: String,
    pub namespace: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OnDelete {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skip_uninstall_if_cluster_removed: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DataObject {
    pub data: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Secret {
    pub data: BTreeMap<String, ByteString>,
}

/// A Target or a TargetSync. Each says where its kubeconfig is.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct KubeconfigSource {
    pub spec: KubeconfigSourceSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeconfigSourceSpec {
    pub secret_ref: Option<SecretRef>,
    pub config: Value,
    pub source_namespace: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SecretRef {
    pub name: String,
    pub key: String,
}

pub fn wants_interrupt<T>(execution: &View<T>) -> bool {
    execution.annotation(OPERATION) == Some("interrupt")
}

/// An interrupt was accepted for the open job, which has yet to be failed.
pub fn is_interrupted(execution: &Execution) -> bool {
    let jobs = &execution.status.jobs;
    jobs.is_open() && execution.annotation(INTERRUPTED_JOB) == Some(&jobs.current)
}

pub fn goes_without_uninstall<T>(object: &View<T>) -> bool {
    object.annotation(WITHOUT_UNINSTALL) == Some("true")
}

/// The name of the template that an item was made from.
pub fn template_of(item: &DeployItem) -> &str {
    item.label(TEMPLATE_NAME).unwrap_or_default()
}

/// What the item's template depended on when it was last applied.
pub fn recorded_dependencies(item: &DeployItem) -> impl Iterator<Item = &str> {
    item.annotation(DEPENDS_ON).unwrap_or_default().split(',').filter(|name| !name.is_empty())
}

/// Labels do not show this: a copy has them too, and so has an item that an earlier namesake left behind.
pub fn owns(execution: &Execution, item: &DeployItem) -> bool {
    let owners = || item.metadata.owner_references.iter().flatten();
    // After `--cascade=orphan`, the garbage collector may not have removed the references.
    !execution.is_orphaning()
        && item.label(MANAGED_BY) == Some(execution.name())
        && owners().any(|owner| owner.uid == execution.uid())
        && owners().all(|owner| owner.uid == execution.uid() || owner.controller != Some(true))
}

pub fn owner_reference(execution: &Execution) -> OwnerReference {
    OwnerReference {
        api_version: "landscaper.gardener.cloud/v1alpha1".to_owned(),
        kind: "Execution".to_owned(),
        name: execution.name().to_owned(),
        uid: execution.uid().to_owned(),
        ..OwnerReference::default()
    }
}

/// Puts an object under `owner`, in place of an earlier owner of that name or a rival controller.
pub fn adopt(metadata: &mut ObjectMeta, owner: OwnerReference, namespace: &str) {
    metadata.namespace = Some(namespace.to_owned());
    let owners = metadata.owner_references.get_or_insert_default();
    if !owners.contains(&owner) {
        let rivals = |other: &OwnerReference| other.controller == Some(true) && owner.controller == Some(true);
        owners.retain(|other| (&other.kind, &other.name) != (&owner.kind, &owner.name) && !rivals(other));
        owners.push(owner);
    }
}

/// Go writes an absent list or map as null.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}
