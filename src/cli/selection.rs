//! The objects that a command is about: named on the command line, picked by labels, or listed in manifests.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use futures::{StreamExt, stream};

use super::session::{CONCURRENT_CALLS, Session};
use super::target::Target;
use super::{manifest, output};
use crate::cluster::client::describe;
use crate::cluster::discovery::{Catalog, Resource};
use crate::model::Manifest;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// TYPE/NAME, or a TYPE and then its names
    #[arg(value_name = "TYPE/NAME", required_unless_present = "files", conflicts_with = "files")]
    objects: Vec<String>,
    /// Take the objects of TYPE[,TYPE...] that have these labels, such as app=shop
    #[arg(short = 'l', long, conflicts_with = "files")]
    selector: Option<String>,
    /// Take the objects from a YAML or JSON manifest, or a directory of them; - is standard input. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// With -f, read subdirectories too
    #[arg(short = 'R', long)]
    recursive: bool,
}

/// What the user wrote, read before anything is asked of the cluster.
pub enum Selection {
    Named(Vec<(String, String)>),
    Labelled { types: String, selector: String },
    Manifests(Vec<Manifest>),
}

/// An object in a manifest, of a kind that the cluster does not serve.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Unserved {
    pub manifest: Manifest,
    /// Its API is registered but does not answer, so the object may well exist.
    pub api_is_down: bool,
}

impl Args {
    pub fn read(&self) -> anyhow::Result<Selection> {
        if let Some(selector) = self.selector.clone() {
            // Most likely a variable that is not set, and it would select everything.
            ensure!(!selector.trim().is_empty(), "the selector of -l is empty");
            return match &self.objects[..] {
                [types] if !types.contains('/') => Ok(Selection::Labelled { types: types.clone(), selector }),
                _ => bail!("with -l, write a TYPE and no names"),
            };
        }
        if self.files.is_empty() {
            return split_names(&self.objects).map(Selection::Named);
        }
        manifest::read(&self.files, self.recursive).map(Selection::Manifests)
    }
}

impl Selection {
    /// In order, each once. Objects that Helm would keep are mentioned and left out.
    pub async fn resolve(&self, session: &Session) -> anyhow::Result<Vec<Result<Target, Unserved>>> {
        let Session { catalog, namespace, .. } = session;
        let mut targets = Vec::new();
        match self {
            Self::Named(names) => {
                for (typed, name) in names {
                    for typed in typed.split(',') {
                        targets.push(Ok(Target::new(resource(catalog, typed)?, namespace, name.clone())));
                    }
                }
            }
            Self::Labelled { types, selector } => {
                session.require_namespace_name()?;
                for resource in resources(catalog, types)? {
                    let listed = session.reader(resource).list(Some(namespace), Some(selector)).await;
                    let listed = listed.map_err(|it| anyhow!("cannot list {}: {}", resource.name, describe(&it)))?;
                    targets.extend(listed.iter().map(|it| Ok(Target::new(resource, namespace, it.name().to_owned()))));
                }
            }
            Self::Manifests(manifests) => {
                for manifest in manifests {
                    match in_cluster(manifest, session) {
                        Ok(target) if manifest.kept_by_helm => {
                            output::note(format_args!("{target} is left out: helm.sh/resource-policy keeps it"));
                        }
                        Err(_) if manifest.kept_by_helm => {}
                        target => targets.push(target),
                    }
                }
            }
        }
        let mut seen = HashSet::new();
        targets.retain(|target| seen.insert(target.clone()));
        targets.iter().flatten().try_for_each(Target::check)?;
        Ok(targets)
    }

    /// A selector that matches nothing is more often a slip than an answer.
    pub fn require_a_match(&self, matches: usize) -> anyhow::Result<()> {
        match self {
            Self::Labelled { types, selector } if matches == 0 => bail!("no {types:?} match {selector:?}"),
            _ => Ok(()),
        }
    }

    /// For a command that writes: reports the objects of a manifest that do not exist, and leaves them out.
    /// Also returns whether all were there.
    pub async fn existing(&self, session: &Session) -> anyhow::Result<(Vec<Target>, bool)> {
        let resolved = self.resolve(session).await?;
        let count = resolved.len();
        self.require_a_match(count)?;
        let look = async |target: Result<Target, Unserved>| match target {
            Err(unserved) => Err(format!("{unserved}: {}", unserved.message())),
            // Someone who may patch an object need not be allowed to read it.
            Ok(target) if matches!(self, Self::Manifests(_)) && matches!(session.get(&target).await, Ok(None)) => {
                Err(format!("{target}: not found"))
            }
            Ok(target) => Ok(target),
        };
        let looked: Vec<_> = stream::iter(resolved).map(look).buffered(CONCURRENT_CALLS).collect().await;
        let targets: Vec<_> = looked.into_iter().filter_map(|it| it.map_err(output::error).ok()).collect();
        let all_found = targets.len() == count;
        Ok((targets, all_found))
    }
}

fn resource<'a>(catalog: &'a Catalog, typed: &str) -> anyhow::Result<&'a Arc<Resource>> {
    catalog.resolve(typed).with_context(|| format!("the cluster has no resource type {typed:?}"))
}

/// Reads `TYPE[,TYPE...]`, where a type may also be a category such as `all`.
fn resources<'a>(catalog: &'a Catalog, types: &str) -> anyhow::Result<Vec<&'a Arc<Resource>>> {
    let mut all = Vec::new();
    for typed in types.split(',') {
        match catalog.in_category(typed) {
            members if members.is_empty() => all.push(resource(catalog, typed)?),
            members => all.extend(members),
        }
    }
    Ok(all)
}

fn in_cluster(manifest: &Manifest, session: &Session) -> Result<Target, Unserved> {
    let Manifest { group, kind, namespace, name, .. } = manifest;
    let resource = session.catalog.of_kind(group, kind).ok_or_else(|| {
        let api_is_down = session.catalog.unavailable.iter().any(|api| api.split('/').next() == Some(group));
        Unserved { manifest: manifest.clone(), api_is_down }
    })?;
    Ok(Target::new(resource, namespace.as_deref().unwrap_or(&session.namespace), name.clone()))
}

impl Unserved {
    pub fn message(&self) -> String {
        let Manifest { group, kind, .. } = &self.manifest;
        match self.api_is_down {
            true => format!("the API of group {group:?} does not answer"),
            false => format!("not found: the cluster has no kind {kind:?} in group {group:?}"),
        }
    }
}

impl fmt::Display for Unserved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Manifest { kind, namespace, name, .. } = &self.manifest;
        f.write_str(&output::name(kind, namespace.as_deref(), name))
    }
}

/// Pairs of a type and a name.
pub fn split_names(words: &[String]) -> anyhow::Result<Vec<(String, String)>> {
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
