//! Lists every object that the user may see, and hands each on as its page arrives.

use anyhow::bail;
use futures::{StreamExt, stream};

use super::output;
use super::session::Session;
use crate::cluster::client::{describe, status_code};
use crate::cluster::discovery::Resource;
use crate::model::{GroupResource, Object, Role};
use crate::report::prose::abridged;

/// Each holds a page in memory.
const CONCURRENT_LISTS: usize = 8;

/// The lists that failed.
#[derive(Default)]
pub struct Unread {
    failures: Vec<(GroupResource, String)>,
    tried: usize,
}

/// With a namespace, it takes that one's objects and the cluster-scoped ones. Events are left out: they own nothing.
pub async fn each(
    session: &Session,
    namespace: Option<&str>,
    wanted: impl Fn(&Resource) -> bool,
    mut take: impl FnMut(Object),
) -> Unread {
    let is_event = |it: &Resource| it.name.is("", "events") || it.name.is("events.k8s.io", "events");
    let resources = session.catalog.resources.iter().filter(|it| it.stored && !is_event(it) && wanted(it));
    let resources: Vec<_> = resources.collect();
    let mut unread = Unread { tried: resources.len(), ..Unread::default() };
    let progress = output::progress("Listing", resources.len());
    let lists = stream::iter(resources)
        .inspect(|_| progress.inc(1))
        .map(|resource| session.reader(resource).pages(namespace, None).map(move |page| (resource, page)));
    let mut pages = lists.flatten_unordered(CONCURRENT_LISTS);
    while let Some((resource, page)) = pages.next().await {
        match page {
            Ok(page) => page.objects.into_iter().for_each(&mut take),
            // Its CRD went since discovery.
            Err(error) if status_code(&error) == Some(404) => {}
            Err(error) => unread.failures.push((resource.name.clone(), describe(&error))),
        }
    }
    unread
}

impl Unread {
    pub fn extend(&mut self, other: Self) {
        self.failures.extend(other.failures);
        self.tried += other.tried;
    }

    pub fn resources(&self) -> impl Iterator<Item = &GroupResource> {
        self.failures.iter().map(|(resource, _)| resource)
    }

    pub fn require_any(&self) -> anyhow::Result<()> {
        match self.failures.first().filter(|_| self.failures.len() == self.tried) {
            Some((_, cause)) => bail!("cannot list anything: {cause}"),
            None => Ok(()),
        }
    }

    /// Volumes and claims come first. For one namespace, other cluster-scoped resources are not worth a mention.
    pub fn describe(&self, session: &Session, namespace: Option<&str>) -> Option<String> {
        let holds_data = |it: &GroupResource| matches!(Role::of(it), Role::Claim | Role::Volume);
        let is_namespaced = |it| session.catalog.get(it).is_some_and(|resource| resource.namespaced);
        let mut resources: Vec<_> =
            self.resources().filter(|&it| namespace.is_none() || is_namespaced(it) || holds_data(it)).collect();
        resources.sort_by_key(|&it| (!holds_data(it), it));
        resources.dedup();
        let names = resources.iter().map(ToString::to_string).chain(session.catalog.unavailable.iter().cloned());
        Some(abridged(names, 3, ", ")).filter(|names| !names.is_empty())
    }
}
