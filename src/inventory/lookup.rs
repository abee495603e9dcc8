//! The live reads of one review. They fill a [`Graph`], which stays usable if a read fails or time runs out.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::{StreamExt, stream};

use super::index::{Parent, Pointer};
use super::live::{self, CONCURRENT_CALLS};
use super::{CALL_TIMEOUT, Shared};
use crate::cluster::client::{describe, status_code};
use crate::cluster::discovery::{Catalog, Resource};
use crate::cluster::objects::{Reader, none_if_not_found};
use crate::model::{Graph, Object, Role};
use crate::model::{GroupResource, Mode};

/// Short enough for the entries that have 2 s, which see every deletion of a resource that a rule names.
const NAMESPACE_PATIENCE: Duration = Duration::from_millis(500);

pub struct Lookup<'a> {
    shared: &'a Shared,
    pub graph: Graph,
    /// Resources and APIs that could not be read, so that the verdict leaves them out.
    pub left_out: Vec<String>,
    /// Only rules in `warn` mode could object, so a failed read is no reason to refuse.
    pub only_warns: bool,
}

impl<'a> Lookup<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        Self { shared, graph: Graph::default(), left_out: Vec::new(), only_warns: false }
    }

    /// Everything protected that deleting `root` may destroy, and what decides whether it does.
    /// `bound_volume` is the volume that a claim names.
    pub async fn cascade(
        &mut self,
        root: &Arc<Object>,
        orphans: bool,
        bound_volume: Option<&str>,
    ) -> anyhow::Result<()> {
        self.graph.insert(root.clone());
        self.namespaces().await;
        match root.role() {
            Role::Namespace => self.namespace_contents(root.name()).await?,
            Role::Definition => self.instances(&GroupResource::from_name(root.name())).await?,
            Role::Claim => self.volume(bound_volume).await?,
            Role::Volume | Role::Plain if orphans => return Ok(()),
            Role::Volume | Role::Plain => {}
        }

        let below =
            self.graph.objects().filter(|object| object.role() != Role::Namespace || object.uid() == root.uid());
        let reached = self.shared.index.read().reach(below.map(Arc::as_ref));
        if let Some((pointers, mode)) = reached {
            self.only_warns = mode == Mode::Warn && matches!(root.role(), Role::Plain | Role::Volume);
            self.read(pointers).await?;
        }

        // Another owner can save a dependent, but not from its namespace's deletion.
        let contained = |object: &Object| root.role() == Role::Namespace && object.namespace() == Some(root.name());
        let shared =
            self.graph.objects().filter(|it| it.metadata.owners.len() > 1 && it.uid() != root.uid() && !contained(it));
        let owners = self.locate(shared.flat_map(|object| Parent::owners_of(object)));
        // One that cannot be read counts as alive.
        let _ = self.read(owners).await;
        self.namespaces().await;
        Ok(())
    }

    /// The namespace around `object`, and its owners at any depth.
    pub async fn ancestors(&mut self, object: &Object) -> anyhow::Result<()> {
        self.read_namespaces(
            object.namespace().filter(|_| self.graph.namespace_of(object).is_none()).map(str::to_owned),
        )
        .await;
        loop {
            let parents = self.locate(self.graph.lineage(object).into_iter().flat_map(Parent::owners_of));
            if parents.iter().all(|parent| self.graph.knows(&parent.uid)) {
                return Ok(());
            }
            self.read(parents).await?;
        }
    }

    /// The namespace around `object`, if a rule asks for its labels.
    pub async fn namespace_of(&mut self, object: &Object) {
        self.read_namespaces(self.lacking_namespace(object)).await;
    }

    /// The objects of `resources` in a namespace that may be protected.
    pub async fn contents(&mut self, namespace: &str, resources: &[&GroupResource]) -> anyhow::Result<()> {
        let catalog = self.shared.catalog.load_full();
        for resource in resources.iter().filter_map(|name| catalog.get(name)).filter(|it| it.namespaced) {
            let objects = list_protected(self.shared, resource, Some(namespace)).await;
            self.extend(objects.map_err(|error| unreadable(&resource.name, &error))?);
        }
        Ok(())
    }

    async fn namespace_contents(&mut self, namespace: &str) -> anyhow::Result<()> {
        let catalog = self.fresh_catalog().await?;
        self.left_out.extend(catalog.unavailable.iter().cloned());
        let shared = self.shared;
        let mut lists = Vec::new();
        for resource in catalog.resources.iter().filter(|it| shared.watches(it)) {
            if resource.namespaced || Role::of(&resource.name) == Role::Volume {
                lists.push(async move { (resource, list_protected(shared, resource, Some(namespace)).await) });
            }
        }
        let mut lists = stream::iter(lists).buffer_unordered(CONCURRENT_CALLS);
        while let Some((resource, listed)) = lists.next().await {
            match listed {
                Ok(mut objects) => {
                    objects.retain(|it| {
                        resource.namespaced || it.erased_with().is_some_and(|it| it.namespace == namespace)
                    });
                    self.extend(objects);
                }
                // A volume's own review comes after its data is gone, so it cannot stand in for this one.
                Err(error) if !resource.namespaced && !is_forbidden(&error) => {
                    return Err(unreadable(&resource.name, &error));
                }
                Err(_) => self.left_out.push(resource.name.to_string()),
            }
        }
        let claims = self.locate(self.graph.objects().filter_map(|object| Parent::claim_of(object)));
        self.read(claims).await
    }

    /// Kubernetes reviews no instance when its CRD goes, so a failure here fails the review.
    async fn instances(&mut self, name: &GroupResource) -> anyhow::Result<()> {
        // Discovery costs more than the list. It is needed only if the CRD, or its served version, is new.
        let known = self.shared.catalog.load().get(name).filter(|resource| self.shared.watches(resource)).cloned();
        if let Some(resource) = known {
            let instances = self.shared.reader(&resource).list_any(None, &self.shared.policy.selectors(name)).await;
            if !instances.as_ref().is_err_and(|error| status_code(error) == Some(404)) {
                return self.extend_unless_forbidden(name, instances);
            }
        }
        let catalog = self.fresh_catalog().await?;
        let Some(resource) = catalog.get(name).filter(|resource| self.shared.watches(resource)) else {
            self.left_out.push(name.to_string());
            return Ok(());
        };
        let instances = list_protected(self.shared, resource, None).await;
        self.extend_unless_forbidden(name, instances)
    }

    async fn volume(&mut self, name: Option<&str>) -> anyhow::Result<()> {
        let Some(name) = name else { return Ok(()) };
        let volumes = Resource::volumes();
        let volume = self.shared.reader(&volumes).get(None, name).await;
        self.extend_unless_forbidden(&volumes.name, volume.map(Vec::from_iter))
    }

    /// The namespaces that rules need for the objects read so far.
    async fn namespaces(&mut self) {
        let lacking: HashSet<_> = self.graph.objects().filter_map(|object| self.lacking_namespace(object)).collect();
        self.read_namespaces(lacking).await;
    }

    fn lacking_namespace(&self, object: &Object) -> Option<String> {
        let lacking = self.graph.namespace_of(object).is_none() && self.shared.policy.depends_on_namespace(object);
        object.namespace().filter(|_| lacking).map(str::to_owned)
    }

    /// Live, so that a label set a moment ago counts. The watch's last word stands in if that fails.
    async fn read_namespaces(&mut self, names: impl IntoIterator<Item = String>) {
        let (shared, namespaces) = (self.shared, &Resource::namespaces());
        let mut reads = Vec::new();
        for name in names {
            let watched = shared.index.read().namespace(&name);
            let timeout = if watched.is_some() { NAMESPACE_PATIENCE } else { CALL_TIMEOUT };
            watched.into_iter().for_each(|watched| self.graph.insert(watched));
            let reader = Reader { timeout, ..shared.reader(namespaces) };
            reads.push(async move { reader.get(None, &name).await.ok().flatten() });
        }
        let live: Vec<_> = stream::iter(reads).buffer_unordered(CONCURRENT_CALLS).collect().await;
        self.extend(live.into_iter().flatten());
    }

    /// A CRD installed a moment ago may have protected instances already.
    async fn fresh_catalog(&self) -> anyhow::Result<Arc<Catalog>> {
        self.shared
            .discover()
            .await
            .map_err(|error| anyhow!("cannot discover the cluster's APIs: {}", describe(&error)))
    }

    fn locate(&self, parents: impl Iterator<Item = Parent>) -> Vec<Pointer> {
        let catalog = self.shared.catalog.load();
        parents.filter_map(|parent| self.shared.locate(&catalog, &parent)).collect()
    }

    async fn read(&mut self, mut pointers: Vec<Pointer>) -> anyhow::Result<()> {
        pointers.retain(|pointer| !self.graph.knows(&pointer.uid));
        let read = live::read(self.shared, pointers).await;
        for (pointer, object) in read.answers {
            match object {
                Some(object) => self.graph.insert(Arc::new(object)),
                None => self.graph.mark_gone(&pointer.uid),
            }
        }
        read.failure.map_or(Ok(()), Err)
    }

    fn extend(&mut self, objects: impl IntoIterator<Item = Object>) {
        objects.into_iter().for_each(|object| self.graph.insert(Arc::new(object)));
    }

    /// Rights that an administrator withheld are a choice, not a fault.
    fn extend_unless_forbidden(
        &mut self,
        resource: &GroupResource,
        read: kube::Result<Vec<Object>>,
    ) -> anyhow::Result<()> {
        match read {
            Ok(objects) => self.extend(objects),
            Err(error) if is_forbidden(&error) => self.left_out.push(resource.to_string()),
            Err(error) => return Err(unreadable(resource, &error)),
        }
        Ok(())
    }
}

async fn list_protected(
    shared: &Shared,
    resource: &Arc<Resource>,
    namespace: Option<&str>,
) -> kube::Result<Vec<Object>> {
    none_if_not_found(shared.reader(resource).list_any(namespace, &shared.policy.selectors(&resource.name)).await)
}

fn is_forbidden(error: &kube::Error) -> bool {
    status_code(error) == Some(403)
}

fn unreadable(resource: &GroupResource, error: &kube::Error) -> anyhow::Error {
    anyhow!("cannot read {resource}: {}", describe(error))
}
