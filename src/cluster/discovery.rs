//! The resources that a cluster serves, from aggregated discovery: two calls, however many CRDs there are.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use kube::Client;
use kube::core::ApiResource;
use kube::core::discovery::v2::{APIGroupDiscovery, APIResourceDiscovery};

use crate::model::GroupResource;

/// A resource, at the most preferred version that serves it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

    pub fn claims() -> Arc<Self> {
        Arc::new(Self::known(GroupResource::new("", "persistentvolumeclaims"), "v1", "PersistentVolumeClaim", true))
    }

    /// A resource that needs no discovery.
    pub fn known(name: GroupResource, version: &str, kind: &str, namespaced: bool) -> Self {
        Self { name, version: version.to_owned(), kind: kind.to_owned(), namespaced, aliases: Vec::new(), stored: true }
    }

    pub fn api(&self) -> ApiResource {
        self.api_at(&self.version)
    }

    pub fn api_at(&self, version: &str) -> ApiResource {
        let GroupResource { group, plural } = self.name.clone();
        let api_version = if group.is_empty() { version.to_owned() } else { format!("{group}/{version}") };
        ApiResource { group, version: version.to_owned(), api_version, kind: self.kind.clone(), plural }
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
    /// Each resource with the versions that serve it.
    by_name: HashMap<GroupResource, (Arc<Resource>, Vec<String>)>,
    /// By group, then by kind.
    by_kind: HashMap<String, HashMap<String, Arc<Resource>>>,
    by_category: HashMap<String, HashSet<GroupResource>>,
}

impl Catalog {
    pub async fn discover(client: &Client) -> kube::Result<Self> {
        let (core, named) =
            futures::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())?;
        Ok(core.items.into_iter().chain(named.items).collect())
    }

    /// A resource that is given more than once is served at each of those versions.
    pub fn of(resources: impl IntoIterator<Item = Resource>) -> Self {
        let mut catalog = Self::default();
        for resource in resources.into_iter().map(Arc::new) {
            let (_, versions) = catalog.by_name.entry(resource.name.clone()).or_insert_with(|| {
                let kinds = catalog.by_kind.entry(resource.name.group.clone()).or_default();
                kinds.entry(resource.kind.clone()).or_insert_with(|| resource.clone());
                catalog.resources.push(resource.clone());
                (resource.clone(), Vec::new())
            });
            versions.push(resource.version.clone());
        }
        catalog
    }

    pub fn get(&self, name: &GroupResource) -> Option<&Arc<Resource>> {
        self.by_name.get(name).map(|(resource, _)| resource)
    }

    /// The versions that serve a resource, the most preferred first.
    pub fn versions(&self, name: &GroupResource) -> &[String] {
        self.by_name.get(name).map_or(&[], |(_, versions)| versions)
    }

    pub fn of_kind(&self, group: &str, kind: &str) -> Option<&Arc<Resource>> {
        self.by_kind.get(group)?.get(kind)
    }

    /// The resources that a word such as `all` stands for.
    pub fn in_category(&self, category: &str) -> Vec<&Arc<Resource>> {
        let Some(names) = self.by_category.get(category) else { return Vec::new() };
        self.resources.iter().filter(|resource| names.contains(&resource.name)).collect()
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
        let (mut resources, mut unavailable) = (Vec::new(), Vec::new());
        let mut by_category: HashMap<_, HashSet<_>> = HashMap::new();
        for APIGroupDiscovery { metadata, versions } in groups {
            let group = metadata.and_then(|metadata| metadata.name).unwrap_or_default();
            for served in versions {
                let version = served.version.unwrap_or_default();
                if served.freshness.as_deref() == Some("Stale") {
                    unavailable.push(format!("{group}/{version}"));
                }
                for mut found in served.resources {
                    let categories = std::mem::take(&mut found.categories);
                    let Some(resource) = Resource::discovered(&group, &version, found) else { continue };
                    for category in categories {
                        by_category.entry(category).or_default().insert(resource.name.clone());
                    }
                    resources.push(resource);
                }
            }
        }
        Self { unavailable, by_category, ..Self::of(resources) }
    }
}
