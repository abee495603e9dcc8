//! What only a CRD itself can tell about its instances.
//!
//! Discovery misses CRDs for a moment after the API server starts. And it prefers a version that may take a
//! conversion webhook to read, while Kubernetes deletes instances at the storage version, which takes none.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;
use kube::api::GetParams;
use kube::core::Request;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::cluster::backoff::patiently;
use crate::cluster::client::status_code;
use crate::cluster::discovery::{Catalog, Resource};
use crate::model::{GroupResource, or_default};

const TIMEOUT: Duration = Duration::from_secs(4);
/// A CRD can be megabytes long.
const CONCURRENT_READS: usize = 4;

/// Why the instances of a [`Definition::Unserved`] cannot be read.
pub const UNSERVED: &str = "it serves no version";

#[derive(Clone, Debug, PartialEq)]
pub enum Definition {
    /// It is gone or was never established, so it has no instances.
    Absent,
    /// Its instances are still stored, but nobody can read them.
    Unserved { namespaced: bool },
    /// At the storage version, if that is served.
    Served { resource: Resource, converts: bool },
}

impl Definition {
    pub async fn read(client: &Client, name: &GroupResource) -> kube::Result<Self> {
        let requests = Request::new("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        let call = || async {
            let request = requests.get(&name.to_string(), &GetParams::default());
            client.request::<Crd>(request.map_err(kube::Error::BuildRequest)?).await
        };
        let Crd { spec, status } = match patiently(TIMEOUT, call).await {
            Err(error) if status_code(&error) == Some(404) => return Ok(Self::Absent),
            read => read?,
        };
        if !status.conditions.iter().any(|it| it.r#type == "Established" && it.status == "True") {
            return Ok(Self::Absent);
        }
        let served = spec.versions.iter().filter(|version| version.served).max_by_key(|version| version.storage);
        let namespaced = spec.scope == "Namespaced";
        Ok(served.map_or(Self::Unserved { namespaced }, |version| Self::Served {
            resource: Resource::known(name.clone(), &version.name, &spec.names.kind, namespaced),
            converts: spec.conversion.strategy == "Webhook",
        }))
    }
}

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

#[derive(Default, Deserialize)]
#[serde(default)]
struct Crd {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    scope: String,
    names: Names,
    versions: Vec<Version>,
    conversion: Conversion,
}

#[derive(Default, Deserialize)]
struct Names {
    kind: String,
}

#[derive(Deserialize)]
struct Version {
    name: String,
    served: bool,
    storage: bool,
}

#[derive(Default, Deserialize)]
struct Conversion {
    strategy: String,
}

#[derive(Default, Deserialize)]
struct Status {
    #[serde(default, deserialize_with = "or_default")]
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}
