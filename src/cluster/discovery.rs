//! The resources that a cluster serves, from aggregated discovery: two calls, however many CRDs there are.

use std::collections::HashSet;
use std::sync::Arc;

use kube::Client;
use kube::core::ApiResource;
use kube::core::discovery::v2::{APIGroupDiscovery, APIResourceDiscovery};

use crate::model::GroupResource;

/// A resource, at the most preferred version that serves it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub name: GroupResource,
    pub version: String,
    pub kind: String,
    pub namespaced: bool,
    /// Its singular and short names.
    pub aliases: Vec<String>,
    /// It can be listed, watched and deleted.
    pub stored: bool,
}

impl Resource {
    pub fn namespaces() -> Arc<Self> {
        Arc::new(Self::known(GroupResource::new("", "namespaces"), "v1", "Namespace", false))
    }

    pub fn volumes() -> Arc<Self> {
        Arc::new(Self::known(GroupResource::new("", "persistentvolumes"), "v1", "PersistentVolume", false))
    }

    /// A resource that needs no discovery.
    pub fn known(name: GroupResource, version: &str, kind: &str, namespaced: bool) -> Self {
        Self { name, version: version.to_owned(), kind: kind.to_owned(), namespaced, aliases: Vec::new(), stored: true }
    }

    pub fn api(&self) -> ApiResource {
        let GroupResource { group, plural } = self.name.clone();
        let api_version = if group.is_empty() { self.version.clone() } else { format!("{group}/{}", self.version) };
        ApiResource { group, version: self.version.clone(), api_version, kind: self.kind.clone(), plural }
    }

    fn discovered(group: &str, version: &str, found: APIResourceDiscovery) -> Option<Self> {
        Some(Self {
            name: GroupResource::new(group, &found.resource?),
            version: version.to_owned(),
            kind: found.response_kind?.kind?,
            namespaced: found.scope.as_deref() == Some("Namespaced"),
            aliases: found.singular_resource.into_iter().chain(found.short_names).collect(),
            stored: ["list", "watch", "delete"].iter().all(|verb| found.verbs.iter().any(|it| it == verb)),
        })
    }
}

#[derive(Debug, Default)]
pub struct Catalog {
    /// In the API server's order of priority, the core group first.
    pub resources: Vec<Arc<Resource>>,
    /// Aggregated APIs that do not answer, as `group/version`.
    pub unavailable: Vec<String>,
}

impl Catalog {
    pub async fn discover(client: &Client) -> kube::Result<Self> {
        let (core, named) =
            futures::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())?;
        Ok(core.items.into_iter().chain(named.items).collect())
    }

    pub fn get(&self, name: &GroupResource) -> Option<&Arc<Resource>> {
        self.resources.iter().find(|resource| resource.name == *name)
    }

    pub fn of_kind(&self, group: &str, kind: &str) -> Option<&Arc<Resource>> {
        self.resources.iter().find(|resource| resource.kind == kind && resource.name.group == group)
    }

    /// Reads a type as kubectl does: a plural, singular, kind or short name, then `.group` or `.version.group`.
    pub fn resolve(&self, typed: &str) -> Option<&Arc<Resource>> {
        let typed = typed.to_lowercase();
        let (name, suffix) = typed.split_once('.').unwrap_or((&typed, ""));
        let in_group = |resource: &Resource| {
            let group = &resource.name.group;
            suffix.is_empty()
                || suffix == group
                || suffix.split_once('.').is_some_and(|(it, rest)| is_version(it) && rest == group)
        };
        let mut candidates = self.resources.iter().filter(|resource| in_group(resource));
        let by_name = |it: &&Arc<Resource>| it.name.plural == name || it.kind.eq_ignore_ascii_case(name);
        candidates.clone().find(by_name).or_else(|| candidates.find(|it| it.aliases.iter().any(|alias| alias == name)))
    }
}

fn is_version(text: &str) -> bool {
    text.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

impl FromIterator<APIGroupDiscovery> for Catalog {
    fn from_iter<I: IntoIterator<Item = APIGroupDiscovery>>(groups: I) -> Self {
        let mut catalog = Self::default();
        let mut seen = HashSet::new();
        for APIGroupDiscovery { metadata, versions } in groups {
            let group = metadata.and_then(|metadata| metadata.name).unwrap_or_default();
            for served in versions {
                let version = served.version.unwrap_or_default();
                if served.freshness.as_deref() == Some("Stale") {
                    catalog.unavailable.push(format!("{group}/{version}"));
                }
                let resources =
                    served.resources.into_iter().filter_map(|it| Resource::discovered(&group, &version, it));
                catalog.resources.extend(resources.filter(|it| seen.insert(it.name.clone())).map(Arc::new));
            }
        }
        catalog
    }
}
