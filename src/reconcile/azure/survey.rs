//! The reads behind a pass. Any that fails ends the pass: a list that could not be read is not an empty one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use serde::Deserialize;

use super::aso::{self, Operated, Policy, Resource};
use super::cluster::{self, CLUSTER_NAME, Cluster, Infrastructure};
use super::estate::Estate;
use super::fate::Facts;
use super::vicinity;
use crate::cluster::client::within;
use crate::controller::cache::Index;
use crate::controller::view::Body;
use crate::controller::{ApiError, Cache, Key, Objects, Task, View};
use crate::model::Mode;
use crate::review::Reviewer;

const TIMEOUT: Duration = Duration::from_secs(30);
const CONCURRENT_LISTS: usize = 8;
const MACHINES: [(&str, &str); 5] = [
    ("cluster.x-k8s.io", "Machine"),
    ("cluster.x-k8s.io", "MachinePool"),
    (cluster::API_GROUP, "AzureMachine"),
    (cluster::API_GROUP, "AzureMachinePool"),
    (cluster::API_GROUP, "AzureManagedMachinePool"),
];

/// What is needed of Cluster API's own kinds: a Cluster's pause, and a Machine's cluster.
#[derive(Clone, Debug, Deserialize)]
pub struct Core {
    #[serde(default)]
    spec: CoreSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CoreSpec {
    paused: bool,
    cluster_name: Option<String>,
}

pub struct Watched<T: Body> {
    pub objects: Objects<T>,
    cache: Cache<T>,
    links: Index<T>,
}

impl<T: Body> Watched<T> {
    pub fn new(objects: &Objects<T>, cache: Cache<T>, links: fn(&View<T>) -> Vec<Key>) -> Self {
        Self { objects: objects.clone(), links: cache.index(links), cache }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The cluster's vicinity, from the caches and the operator's other kinds in the cluster's namespace.
    Routine,
    /// Everything live, in every namespace.
    Full,
}

pub struct Sources {
    pub task: Task,
    pub reviewer: Reviewer,
    pub clusters: Vec<Watched<Infrastructure>>,
    pub owners: Objects<Core>,
    pub cached_owners: Cache<Core>,
    /// Those of [`aso::DELETION_ORDER`] that are installed.
    pub resources: Vec<Watched<Operated>>,
}

impl Sources {
    pub async fn survey(&self, cluster: &Cluster, depth: Depth, prune: bool) -> anyhow::Result<(Estate, Facts)> {
        let served = self.served().await?;
        let estate = self.estate(cluster, &served, depth).await?;
        let namespace = cluster.namespace();

        let owner_name = cluster.cluster_name().unwrap_or_default();
        let owner_paused = match depth {
            Depth::Routine => self.cached_owners.get(&Key::new(namespace, owner_name)).is_some_and(|o| o.spec.paused),
            Depth::Full => {
                let owners = self.owners.list(namespace, "").await?;
                owners.iter().any(|owner| owner.name() == owner_name && owner.spec.paused)
            }
        };
        let space = self.metadata(ApiResource::erase::<Namespace>(&()), "", namespace).await?;
        let policy = space.as_ref().and_then(|space| space.annotations.as_ref()?.get(aso::POLICY));
        let definition = ApiResource::erase::<CustomResourceDefinition>(&());
        let definition = self.metadata(definition, "", "resourcegroups.resources.azure.com").await?;
        let labels = definition.and_then(|definition| definition.labels).unwrap_or_default();

        let may_delete = cluster.is_terminating() || prune;
        let facts = Facts {
            owner_paused,
            namespace_policy: Policy::parse(policy.map(String::as_str)),
            only_warns: self.reviewer.policy().mode() == Mode::Warn,
            missing_secrets: self.missing_secrets(cluster, &estate).await?,
            move_misses_groups: !labels.contains_key("clusterctl.cluster.x-k8s.io"),
            machines: if may_delete { self.machines(cluster, &served).await? } else { Vec::new() },
            ..Facts::default()
        };
        Ok((estate, facts))
    }

    async fn estate(&self, cluster: &Cluster, served: &[ApiResource], depth: Depth) -> Result<Estate, ApiError> {
        let is_watched = |kind: &ApiResource| {
            let mut watched = self.resources.iter().map(|watched| &watched.objects.resource);
            watched.any(|watched| watched.group == kind.group && watched.kind == kind.kind)
        };
        let others = served.iter().filter(|kind| is_operated(kind) && !is_watched(kind));
        let others: Vec<Objects<Operated>> = others.map(|kind| self.task.objects(kind.clone())).collect();
        if depth == Depth::Full {
            let mut resources = read_live(&self.resources).await?;
            resources.extend(list_all(&others, "").await?.into_iter().flatten().map(Arc::new));
            return Ok(Estate::new(read_live(&self.clusters).await?, resources));
        }

        let mut listed: HashMap<Key, Vec<Arc<Resource>>> = HashMap::new();
        for resource in list_all(&others, cluster.namespace()).await?.into_iter().flatten().map(Arc::new) {
            for link in vicinity::resource_links(&resource) {
                listed.entry(link).or_default().push(resource.clone());
            }
        }
        let (clusters, resources) = vicinity::gather(
            cluster,
            |link| cached(&self.clusters, link).collect(),
            |link| cached(&self.resources, link).chain(listed.get(link).into_iter().flatten().cloned()).collect(),
        );
        Ok(Estate::new(clusters, resources))
    }

    /// One version of each kind of Azure's and Cluster API's.
    async fn served(&self) -> anyhow::Result<Vec<ApiResource>> {
        let catalog = self.task.catalog(Duration::ZERO).await?;
        let is_wanted = |group: &str| group.ends_with(".azure.com") || group.ends_with("cluster.x-k8s.io");
        Ok(catalog.resources.iter().filter(|it| is_wanted(&it.name.group)).map(|it| it.api()).collect())
    }

    async fn machines(&self, cluster: &Cluster, served: &[ApiResource]) -> Result<Vec<String>, ApiError> {
        let Some(name) = cluster.cluster_name() else { return Ok(Vec::new()) };
        let kinds = served.iter().filter(|kind| MACHINES.contains(&(&kind.group, &kind.kind)));
        let kinds: Vec<Objects<Core>> = kinds.map(|kind| self.task.objects(kind.clone())).collect();
        let mut found = Vec::new();
        for (kind, machines) in kinds.iter().zip(list_all(&kinds, cluster.namespace()).await?) {
            let ours = |m: &&View<Core>| [m.label(CLUSTER_NAME), m.spec.cluster_name.as_deref()].contains(&Some(name));
            found.extend(machines.iter().filter(ours).map(|m| format!("{} {}", kind.resource.kind, m.name())));
        }
        Ok(found)
    }

    async fn missing_secrets(&self, cluster: &Cluster, estate: &Estate) -> anyhow::Result<Vec<String>> {
        let named: BTreeSet<&str> = estate.dependents(cluster).filter_map(|r| r.annotation(aso::CREDENTIAL)).collect();
        let mut missing = Vec::new();
        for name in named {
            // The annotation is free text, and becomes part of a URL.
            let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
            if !is_name || self.metadata(ApiResource::erase::<Secret>(&()), cluster.namespace(), name).await?.is_none()
            {
                missing.push(name.to_owned());
            }
        }
        Ok(missing)
    }

    /// The API server sends nothing else of the object, so a Secret's data never arrives here.
    async fn metadata(&self, kind: ApiResource, namespace: &str, name: &str) -> anyhow::Result<Option<ObjectMeta>> {
        let api: Api<DynamicObject> = self.task.objects::<()>(kind.clone()).api(namespace);
        let found = within(TIMEOUT, api.get_metadata_opt(name)).await;
        let found = found.map_err(|error| ApiError::new(format!("read {} {name}", kind.kind), &error))?;
        Ok(found.map(|object| object.metadata))
    }
}

/// The operator names its versions after Azure's, by date. AKS's own add-ons under `azure.com` do not.
fn is_operated(kind: &ApiResource) -> bool {
    kind.group.ends_with(".azure.com") && kind.version.split(|c: char| !c.is_ascii_digit()).any(|run| run.len() == 8)
}

fn cached<'a, T: Body>(kinds: &'a [Watched<T>], link: &'a Key) -> impl Iterator<Item = Arc<View<T>>> {
    kinds
        .iter()
        .flat_map(move |kind| kind.links.referring_to(link).into_iter().filter_map(move |key| kind.cache.get(&key)))
}

async fn read_live<T: Body>(kinds: &[Watched<T>]) -> Result<Vec<Arc<View<T>>>, ApiError> {
    let kinds: Vec<Objects<T>> = kinds.iter().map(|kind| kind.objects.clone()).collect();
    Ok(list_all(&kinds, "").await?.into_iter().flatten().map(Arc::new).collect())
}

async fn list_all<T: Body>(kinds: &[Objects<T>], namespace: &str) -> Result<Vec<Vec<View<T>>>, ApiError> {
    let lists: Vec<_> = kinds.iter().map(|kind| kind.list(namespace, "").boxed()).collect();
    stream::iter(lists).buffered(CONCURRENT_LISTS).try_collect().boxed().await
}

#[cfg(test)]
mod tests {
    use kube::api::GroupVersionKind;

    use super::*;

    #[test]
    fn the_operators_kinds_are_told_from_other_kinds_of_azure() {
        let operated =
            |group, version| is_operated(&ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "K")));
        for version in ["v1api20230101", "v1api20211101storage", "v1beta20200601", "v20250301"] {
            assert!(operated("storage.azure.com", version), "{version}");
        }
        assert!(!operated("acn.azure.com", "v1alpha"));
        assert!(!operated("example.com", "v1api20230101"));
    }
}
