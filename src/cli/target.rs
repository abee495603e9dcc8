//! The objects that a command is about: named on the command line, or in manifests.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use super::manifest::{self, Manifest};
use super::session::Session;
use crate::cluster::discovery::Resource;
use crate::model::GroupResource;
use crate::report::causes::Identity;

#[derive(clap::Args)]
#[group(id = "targets", required = true, multiple = false)]
pub struct Args {
    /// TYPE/NAME, or a TYPE and then its names
    #[arg(value_name = "TYPE/NAME")]
    objects: Vec<String>,
    /// Take the objects from a YAML or JSON manifest, or a directory of them; - is standard input. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub resource: Arc<Resource>,
    pub namespace: Option<String>,
    pub name: String,
}

/// What the user wrote, read before anything is asked of the cluster.
pub enum Written {
    Named(Vec<(String, String)>),
    Manifests(Vec<Manifest>),
}

impl Args {
    pub fn read(&self) -> anyhow::Result<Written> {
        if self.files.is_empty() {
            return split_names(&self.objects).map(Written::Named);
        }
        let files: anyhow::Result<Vec<_>> = self.files.iter().map(|path| manifest::read(path)).collect();
        Ok(Written::Manifests(files?.into_iter().flatten().collect()))
    }
}

impl Written {
    /// In order, each once. Objects that Helm would keep are mentioned and left out.
    pub fn resolve(self, session: &Session) -> anyhow::Result<Vec<Target>> {
        let catalog = &session.catalog;
        let mut targets = Vec::new();
        match self {
            Self::Named(names) => {
                for (kind, name) in names {
                    let resource =
                        catalog.resolve(&kind).with_context(|| format!("the cluster has no resource type {kind:?}"))?;
                    targets.push(Target::new(resource, &session.namespace, name));
                }
            }
            Self::Manifests(manifests) => {
                for Manifest { group, kind, namespace, name, kept_by_helm } in manifests {
                    let resource = catalog.of_kind(&group, &kind);
                    let resource =
                        resource.with_context(|| format!("the cluster has no kind {kind:?} in group {group:?}"))?;
                    let target = Target::new(resource, namespace.as_deref().unwrap_or(&session.namespace), name);
                    match kept_by_helm {
                        true => {
                            super::output::note(format_args!("{target} is left out: helm.sh/resource-policy keeps it"))
                        }
                        false => targets.push(target),
                    }
                }
            }
        }
        let mut seen = std::collections::HashSet::new();
        targets.retain(|target| seen.insert(target.clone()));
        targets.iter().try_for_each(Target::check)?;
        Ok(targets)
    }
}

fn split_names(words: &[String]) -> anyhow::Result<Vec<(String, String)>> {
    let pair = |kind: &str, name: &str| (kind.to_owned(), name.to_owned());
    match words {
        [kind] if !kind.contains('/') => bail!("which {kind:?}? Write TYPE/NAME or TYPE NAME"),
        [kind, names @ ..] if !words.iter().any(|word| word.contains('/')) => {
            Ok(names.iter().map(|name| pair(kind, name)).collect())
        }
        _ => {
            let split = words.iter().map(|word| word.split_once('/').map(|(kind, name)| pair(kind, name)));
            split.collect::<Option<_>>().context("write every object as TYPE/NAME, or one TYPE and then its names")
        }
    }
}

impl Target {
    pub fn new(resource: &Arc<Resource>, namespace: &str, name: String) -> Self {
        Self { resource: resource.clone(), namespace: resource.namespaced.then(|| namespace.to_owned()), name }
    }

    pub fn of(identity: &Identity, session: &Session) -> anyhow::Result<Self> {
        let resource = session.catalog.get(&GroupResource::from_name(&identity.resource));
        let resource = resource.with_context(|| format!("the cluster has no resource type {:?}", identity.resource))?;
        Ok(Self::new(resource, identity.namespace.as_deref().unwrap_or_default(), identity.name.clone()))
    }

    /// Each goes into a URL path, where an empty name would address the whole collection.
    fn check(&self) -> anyhow::Result<()> {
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
