//! Keeps a watch running for each resource as APIs come and go, and reads the ancestors that no watch has shown.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::Shared;
use super::index::Pointer;
use super::live;
use super::watch::{Breadth, Watch, defines_apis};
use crate::cluster::client::describe;
use crate::cluster::discovery::{Catalog, Resource};
use crate::model::GroupResource;
use crate::model::Role;

const CONCURRENT_LISTINGS: usize = 8;
/// Discovery trails a CRD's events, so it is repeated at doubling gaps between these two.
const SOONEST_DISCOVERY: Duration = Duration::from_millis(200);
const LATEST_DISCOVERY: Duration = Duration::from_secs(30);
/// Bursts of changes are taken together, and failed reads are tried again, at these paces.
const SOONEST_ROUND: Duration = Duration::from_millis(20);
const LATEST_ROUND: Duration = Duration::from_secs(2);

pub async fn run(shared: Arc<Shared>) -> anyhow::Result<()> {
    let follower = Follower {
        shared: shared.clone(),
        watches: HashMap::new(),
        tasks: JoinSet::new(),
        ancestors: HashSet::new(),
        listings: Arc::new(Semaphore::new(CONCURRENT_LISTINGS)),
    };
    tokio::select! {
        () = follow_discovery(&shared) => Ok(()),
        result = follower.run() => result,
    }
}

async fn follow_discovery(shared: &Shared) {
    let mut gap = SOONEST_DISCOVERY;
    loop {
        match shared.discover().await {
            Ok(catalog) => {
                report_gaps(shared, &catalog);
                shared.progressed.notify_one();
            }
            Err(error) => {
                shared.health.unreadable.replace_discovered(vec![("discovery".to_owned(), describe(&error))]);
                gap = gap.min(Duration::from_secs(1));
            }
        }
        sleep(SOONEST_DISCOVERY).await;
        gap = match timeout(gap, shared.apis_changed.notified()).await {
            Ok(()) => SOONEST_DISCOVERY,
            Err(_) => (gap * 2).min(LATEST_DISCOVERY),
        };
    }
}

fn report_gaps(shared: &Shared, catalog: &Catalog) {
    let unavailable = catalog.unavailable.iter().map(|api| (api.clone(), "its APIService is unavailable".to_owned()));
    shared.health.unreadable.replace_discovered(unavailable.collect());

    let named = shared.policy.rules().iter().flat_map(|rule| rule.resources.iter().map(move |it| (it, &rule.name)));
    let unknown = named.filter(|(resource, _)| catalog.get(resource).is_none());
    shared
        .health
        .unknown
        .replace_discovered(unknown.map(|(it, rule)| (it.to_string(), format!("rule {rule}"))).collect());
}

struct Follower {
    shared: Arc<Shared>,
    watches: HashMap<GroupResource, (Arc<Watch>, AbortHandle)>,
    tasks: JoinSet<()>,
    /// Resources that have been an ancestor. Only a watch on all of one shows when its owners change.
    ancestors: HashSet<GroupResource>,
    listings: Arc<Semaphore>,
}

impl Follower {
    async fn run(mut self) -> anyhow::Result<()> {
        let shared = self.shared.clone();
        loop {
            while let Some(ended) = self.tasks.try_join_next() {
                anyhow::ensure!(!ended.is_err_and(|error| error.is_panic()), "a watch of the inventory panicked");
            }
            let catalog = shared.catalog.load_full();
            // Looked at first: a listing that ends later may add to what is missing.
            let was_settled = self.is_settled();
            let missing = self.missing_parents(&catalog);
            self.ancestors.extend(missing.iter().map(|pointer| pointer.resource.name.clone()));
            self.align_watches(&catalog);

            let found_more = self.supply(missing).await;
            shared.health.objects.set(shared.index.read().len() as i64);
            if found_more {
                continue;
            }
            if was_settled && self.is_settled() {
                shared.health.synced.set(1);
                shared.synced.cancel();
            }
            sleep(SOONEST_ROUND).await;
            let _ = timeout(LATEST_ROUND, shared.progressed.notified()).await;
        }
    }

    fn is_settled(&self) -> bool {
        !self.watches.is_empty() && self.watches.values().all(|(watch, _)| watch.is_settled())
    }

    fn missing_parents(&self, catalog: &Catalog) -> Vec<Pointer> {
        let index = self.shared.index.read();
        index.missing().filter_map(|parent| self.shared.locate(catalog, parent)).collect()
    }

    fn breadth(&self, resource: &Resource) -> Breadth {
        let whole = Role::of(&resource.name) == Role::Namespace
            || defines_apis(resource)
            || self.ancestors.contains(&resource.name)
            || self.shared.policy.rules_for(&resource.name).any(|rule| rule.cascade);
        if whole { Breadth::Whole } else { Breadth::Labelled }
    }

    fn align_watches(&mut self, catalog: &Catalog) {
        let watched = catalog.resources.iter().filter(|resource| self.shared.watches(resource));
        let wanted: HashMap<_, _> = watched.map(|it| (&it.name, (it, self.breadth(it)))).collect();
        self.watches.retain(|name, (watch, task)| {
            let unchanged = wanted.get(name) == Some(&(&watch.resource, watch.breadth));
            if !unchanged {
                task.abort();
            }
            if !wanted.contains_key(name) {
                self.shared.index.write().clear(name);
                self.shared.health.unreadable.close(&name.to_string());
                self.ancestors.remove(name);
            }
            unchanged
        });
        for (name, (resource, breadth)) in wanted {
            if !self.watches.contains_key(name) {
                let watch = Arc::new(Watch::new(resource.clone(), breadth));
                let task = self.tasks.spawn(watch.clone().run(self.shared.clone(), self.listings.clone()));
                self.watches.insert(name.clone(), (watch, task));
            }
        }
    }

    /// Reads the missing parents that their watch has already passed over. Says whether any was found.
    async fn supply(&self, mut missing: Vec<Pointer>) -> bool {
        missing.retain(|pointer| self.watches.get(&pointer.resource.name).is_some_and(|(watch, _)| watch.is_working()));
        let read = live::read(&self.shared, missing).await;
        let mut index = self.shared.index.write();
        for (pointer, object) in &read.answers {
            index.supply(pointer, object.as_ref().map(|it| (it, self.shared.policy.may_block_cascades(it))));
        }
        read.answers.iter().any(|(_, object)| object.is_some())
    }
}
