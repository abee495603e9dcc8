//! Corrects discovery with what the CRDs themselves say.
//!
//! Discovery misses CRDs for a moment after the API server starts, and it may not prefer the storage version.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;
use parking_lot::Mutex;

use crate::cluster::definition::Definition;
use crate::cluster::discovery::{Catalog, Resource};
use crate::model::GroupResource;

/// A CRD can be megabytes long.
const CONCURRENT_READS: usize = 4;

/// The CRDs that have been read, each with the resourceVersion that prompted it.
#[derive(Default)]
pub struct Definitions(Mutex<HashMap<GroupResource, (String, Definition)>>);

impl Definitions {
    pub fn is_unserved(&self, name: &GroupResource) -> bool {
        matches!(self.0.lock().get(name), Some((_, Definition::Unserved { .. })))
    }

    pub fn unserved_in_namespaces(&self) -> BTreeSet<GroupResource> {
        let all = self.0.lock();
        let unserved = all.iter().filter(|(_, (_, it))| *it == Definition::Unserved { namespaced: true });
        unserved.map(|(name, _)| name.clone()).collect()
    }

    /// Adds the `known` CRDs that discovery missed, and moves those with several versions to the storage version.
    pub async fn correct(
        &self,
        client: &Client,
        discovered: Catalog,
        mut known: Vec<(GroupResource, String)>,
    ) -> kube::Result<Catalog> {
        known.retain(|(name, _)| discovered.versions(name).len() != 1);
        let reads = stream::iter(known).map(|(name, version)| async move {
            let cached = self.0.lock().get(&name).filter(|(read_at, _)| *read_at == version).cloned();
            let definition = match cached {
                Some((_, definition)) => definition,
                None => Definition::read(client, &name).await?,
            };
            Ok::<_, kube::Error>((name, (version, definition)))
        });
        let read: HashMap<_, _> = reads.buffer_unordered(CONCURRENT_READS).try_collect().await?;

        // A catalog keeps the first version that it is given of a resource.
        let corrected = read.values().filter_map(|(_, definition)| match definition {
            Definition::Served { resource, .. } => Some(resource.clone()),
            Definition::Absent | Definition::Unserved { .. } => None,
        });
        let mut catalog = Catalog::of(corrected.chain(discovered.resources.iter().map(|it| Resource::clone(it))));
        catalog.unavailable = discovered.unavailable;
        *self.0.lock() = read;
        Ok(catalog)
    }
}
