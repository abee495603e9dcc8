//! One object, as a request addresses it.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::cluster::discovery::{Catalog, Resource};
use crate::model::GroupResource;
use crate::report::causes::Identity;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub resource: Arc<Resource>,
    pub namespace: Option<String>,
    pub name: String,
}

impl Target {
    pub fn new(resource: &Arc<Resource>, namespace: &str, name: String) -> Self {
        Self { resource: resource.clone(), namespace: resource.namespaced.then(|| namespace.to_owned()), name }
    }

    pub fn of(identity: &Identity, catalog: &Catalog) -> anyhow::Result<Self> {
        let resource = catalog.get(&GroupResource::from_name(&identity.resource));
        let resource = resource.with_context(|| format!("the cluster has no resource type {:?}", identity.resource))?;
        Ok(Self::new(resource, identity.namespace.as_deref().unwrap_or_default(), identity.name.clone()))
    }

    /// Each goes into a URL path, where an empty name would address the whole collection.
    pub fn check(&self) -> anyhow::Result<()> {
        let name = &self.name;
        ensure!(
            !matches!(name.as_str(), "" | "." | "..") && !name.contains(['/', '%']),
            "{name:?} is not an object's name"
        );
        if let Some(namespace) = &self.namespace {
            ensure!(crate::model::syntax::is_dns_label(namespace), "{namespace:?} is not a namespace's name");
        }
        Ok(())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::output::name(&self.resource.kind, self.namespace.as_deref(), &self.name))
    }
}
