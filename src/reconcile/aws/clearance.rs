//! Proves from live reads of the management cluster that a workload has stopped.

use super::api::{self, Bare, Cluster, Infrastructure};
use super::gate::{ClusterObject, Record, Step};
use super::resource::{ControlPlane, TargetCluster, Tasks};
use crate::config::AwsGc;
use crate::controller::{ApiError, Objects, Task, View};
use crate::report::prose::first_few;

/// An AWSCluster or AWSManagedControlPlane API that the cluster serves.
pub struct Trigger {
    pub objects: Objects<Infrastructure>,
    pub control_plane: ControlPlane,
}

pub struct Management {
    pub task: Task,
    pub settings: AwsGc,
    pub clusters: Objects<Cluster>,
    pub triggers: Vec<Trigger>,
    machines: Vec<Objects<Bare>>,
}

pub enum Clearance {
    Cleared(TargetCluster),
    Running(String),
    Ambiguous(String),
}

impl Management {
    /// Waits until Cluster API and its AWS provider are installed.
    pub async fn discover(task: Task, settings: AwsGc) -> Result<Self, ApiError> {
        let (mut triggers, mut machines) = (Vec::new(), Vec::new());
        for (kind, control_plane) in
            [(api::AWS_CLUSTER, ControlPlane::SelfManaged), (api::EKS_CONTROL_PLANE, ControlPlane::Eks)]
        {
            triggers.extend(task.optional(kind).await?.map(|objects| Trigger { objects, control_plane }));
        }
        if triggers.is_empty() {
            return task.wait_for_apis().await;
        }
        let clusters = task.require(api::CLUSTER).await?;
        for kind in api::MACHINES {
            machines.extend(task.optional(kind).await?);
        }
        Ok(Self { task, settings, clusters, triggers, machines })
    }

    pub async fn cluster_of(&self, subject: ClusterObject<'_>) -> Result<Option<View<Cluster>>, ApiError> {
        match subject.cluster() {
            Some(name) => self.clusters.get(subject.object.namespace(), &name).await,
            None => Ok(None),
        }
    }

    pub async fn clearance(
        &self,
        subject: ClusterObject<'_>,
        record: &Record,
        tasks: Tasks,
    ) -> Result<Clearance, ApiError> {
        let survivors = self.survivors(subject, record).await?;
        if !survivors.is_empty() {
            return Ok(Clearance::Running(format!("the cluster still has {}", first_few(survivors, ", "))));
        }
        let mut has_namesake = false;
        for Trigger { objects, control_plane } in &self.triggers {
            let listing = objects.list_readable("", "").await?;
            if let Some(malformed) = listing.malformed.iter().find(|malformed| malformed.mentions(&record.tag)) {
                return Err(malformed.error(&objects.resource.kind));
            }
            for object in listing.objects {
                let other = ClusterObject { object: &object, control_plane: *control_plane };
                if !is_namesake(other, subject, record) {
                    continue;
                }
                has_namesake = true;
                let vpc = &object.spec.network.vpc.id;
                let may_share = record.vpc.as_ref().is_some_and(|ours| vpc.is_empty() || vpc == ours);
                if may_share && !self.is_collected_alike(other, tasks).await? {
                    let (kind, namespace, name) = (&objects.resource.kind, object.namespace(), object.name());
                    let place = if vpc.is_empty() { "has no VPC yet" } else { "shares its VPC" };
                    let note = format!("{kind} {namespace}/{name} also goes by {} in AWS, and {place}", record.tag);
                    return Ok(Clearance::Ambiguous(note));
                }
            }
        }
        let Record { tag: cluster, cluster: provider_name, region, vpc, .. } = record.clone();
        let control_plane = subject.control_plane;
        Ok(Clearance::Cleared(TargetCluster {
            cluster,
            region,
            vpc,
            control_plane,
            tasks,
            has_namesake,
            provider_name: Some(provider_name),
            account_is_chosen: false,
        }))
    }

    /// Two namesakes that are both due for the same sweep must not wait for each other, even once one is done.
    async fn is_collected_alike(&self, other: ClusterObject<'_>, tasks: Tasks) -> Result<bool, ApiError> {
        match other.step_if_held(self.cluster_of(other).await?.as_ref(), &self.settings) {
            Step::Collect(record, its_tasks) if its_tasks == tasks => {
                Ok(self.survivors(other, &record).await?.is_empty())
            }
            _ => Ok(false),
        }
    }

    /// What could still run a controller that makes load balancers. For EKS, the snapshot has the last word.
    async fn survivors(&self, subject: ClusterObject<'_>, record: &Record) -> Result<Vec<String>, ApiError> {
        let namespace = subject.object.namespace();
        let mut survivors = Vec::new();
        if subject.control_plane != ControlPlane::Eks
            && let Some(plane) = &record.control_plane
            && let Some(planes) = self.task.look_up::<Bare>(api::kind(&plane.group, &plane.kind)).await?
            && planes.get(namespace, &plane.name).await?.is_some()
        {
            survivors.push(format!("{} {}", plane.kind, plane.name));
        }
        let label = format!("cluster.x-k8s.io/cluster-name={}", record.cluster);
        for machines in &self.machines {
            let left = machines.list(namespace, &label).await?;
            survivors.extend(left.iter().map(|machine| format!("{} {}", machines.resource.kind, machine.name())));
        }
        Ok(survivors)
    }
}

/// One Cluster may own an object of each kind. Those are not rivals.
fn is_namesake(other: ClusterObject<'_>, subject: ClusterObject<'_>, record: &Record) -> bool {
    let same_cluster = other.object.namespace() == subject.object.namespace()
        && other.cluster().is_some_and(|cluster| cluster == record.cluster);
    let region = &other.object.spec.region;
    !same_cluster && other.tag().as_ref() == Some(&record.tag) && (region.is_empty() || *region == record.region)
}
