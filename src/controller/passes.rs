//! Watches objects and runs passes over them.
//!
//! This is the engine of kube's `Controller`, its `applier`, without the task that `Controller` spawns
//! for each pass: dropping a controller must end every pass at once.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use kube::Resource;
use kube::runtime::controller::{Action, Config, applier};
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

use super::cache::{Cache, Key};
use super::error::ApiError;
use super::metrics::Counted;
use super::objects::Objects;
use super::pass::{Failure, Pass, Reported};
use super::task::Task;
use super::view::{Body, View};
use super::watch::{Signal, WatchId, Watches, follow};
use crate::cluster::backoff::Backoff;

const QUIET_CONFLICTS: u32 = 5;
const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(300));

/// What is remembered of an object between passes.
#[derive(Default)]
struct History {
    failures: u32,
    failing: Option<Counted>,
    reported: Reported,
}

/// By UID, and only for objects that have any.
type Histories = Arc<Mutex<HashMap<String, History>>>;

pub struct Controller<T: Body> {
    task: Task,
    cache: Cache<T>,
    watches: Vec<Watches>,
    histories: Histories,
    concurrency: u16,
    deadline: Duration,
}

impl<T: Body> Controller<T> {
    /// Every change of one of `objects` brings a pass over it.
    #[cfg(test)]
    pub fn new(task: &Task, objects: &Objects<T>) -> Self {
        Self::filtered(task, objects, |_, _| true)
    }

    /// Only those changes bring a pass that `matter`, given the object before and after.
    pub fn filtered(
        task: &Task,
        objects: &Objects<T>,
        matter: impl Fn(&View<T>, &View<T>) -> bool + Send + 'static,
    ) -> Self {
        let histories = Histories::default();
        let remembered = histories.clone();
        let (cache, watch) = follow(task, objects, 0, move |before, after| match (before, after) {
            (Some(before), Some(after)) if before.uid() == after.uid() && !matter(before, after) => Vec::new(),
            (_, Some(after)) => vec![Key::of(after)],
            (gone, None) => {
                remembered.lock().remove(gone.map_or("", View::uid));
                Vec::new()
            }
        });
        let (concurrency, deadline) = (16, Duration::from_secs(120));
        Self { task: task.clone(), cache, watches: vec![watch], histories, concurrency, deadline }
    }

    /// How many passes run at once, and how long each may take. By default 16, and two minutes.
    pub fn limits(self, concurrency: u16, deadline: Duration) -> Self {
        Self { concurrency, deadline, ..self }
    }

    pub fn cache(&self) -> Cache<T> {
        self.cache.clone()
    }

    /// Also watches `related` objects. When one changes or goes, those that it `affects` get a pass.
    pub fn watch<R: Body>(
        &mut self,
        related: &Objects<R>,
        affects: impl Fn(&View<R>) -> Vec<Key> + Send + 'static,
    ) -> Cache<R> {
        self.watch_filtered(related, |_, _| true, affects)
    }

    /// The same, for the changes that `matter`.
    pub fn watch_filtered<R: Body>(
        &mut self,
        related: &Objects<R>,
        matter: fn(&View<R>, &View<R>) -> bool,
        affects: impl Fn(&View<R>) -> Vec<Key> + Send + 'static,
    ) -> Cache<R> {
        let (cache, watch) =
            follow(&self.task, related, self.watches.len(), move |before, after| match (before, after) {
                (Some(before), Some(after)) if before.uid() == after.uid() && !matter(before, after) => Vec::new(),
                _ => before.into_iter().chain(after).flat_map(&affects).collect(),
            });
        self.watches.push(watch);
        cache
    }

    /// Runs until dropped. A pass that fails, panics or overruns is reported and retried with backoff.
    pub async fn run<F>(mut self, reconcile: impl Fn(Arc<View<T>>, Pass) -> F + Send + Sync) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<Action>> + Send,
    {
        let queue = self.queue();
        let Self { task, cache, histories, concurrency, deadline, .. } = self;
        let passes = Passes { task, cache: cache.clone(), histories, deadline };
        let (passes, reconcile) = (&passes, &reconcile);
        let finished: BoxStream<'_, ()> = applier(
            move |object, _| passes.run(object, reconcile).map(Ok::<_, Infallible>).boxed(),
            |_, never, _| match *never {},
            Arc::new(()),
            cache.store,
            queue,
            Config::default().concurrency(concurrency),
        )
        .map(drop)
        .boxed();
        finished.count().await;
        Ok(())
    }

    /// The objects that need a pass. One waits until every cache is complete for its namespace.
    fn queue(&mut self) -> BoxStream<'static, Result<ObjectRef<View<T>>, Infallible>> {
        let mut unlisted: HashSet<WatchId> = self.watches.iter().flat_map(|watches| watches.ids.clone()).collect();
        let (cache, histories) = (self.cache.clone(), self.histories.clone());
        let signals = std::mem::take(&mut self.watches).into_iter().map(|watches| watches.signals);
        let due = stream::select_all(signals).flat_map(move |signal| {
            let mut keys: Vec<Key> = match signal {
                Signal::Due(keys) => keys,
                Signal::Listed(watch) => {
                    unlisted.remove(&watch);
                    let all = cache.all();
                    let present: HashSet<&str> = all.iter().map(|object| object.uid()).collect();
                    histories.lock().retain(|uid, _| present.contains(uid.as_str()));
                    all.iter().map(|object| Key::of(object)).filter(|key| watch.covers(key)).collect()
                }
            };
            keys.retain(|key| !unlisted.iter().any(|watch| watch.covers(key)));
            let cache = cache.clone();
            stream::iter(keys).map(move |key| Ok(cache.reference(&key)))
        });
        due.boxed()
    }
}

struct Passes<T: Body> {
    task: Task,
    cache: Cache<T>,
    histories: Histories,
    deadline: Duration,
}

impl<T: Body> Passes<T> {
    async fn run<F>(&self, object: Arc<View<T>>, reconcile: &(impl Fn(Arc<View<T>>, Pass) -> F + Sync)) -> Action
    where
        F: Future<Output = anyhow::Result<Action>> + Send,
    {
        // Thousands of passes that never wait would otherwise keep the thread from reviews.
        tokio::task::coop::consume_budget().await;
        let Self { task, cache, histories, deadline } = self;
        let History { failures, failing, reported } = histories.lock().remove(object.uid()).unwrap_or_default();
        let pass = Pass::new(task.warnings.clone(), object.object_ref(&cache.resource), reported);
        let attempt = AssertUnwindSafe(async { reconcile(object.clone(), pass.clone()).await }).catch_unwind();
        let result = match tokio::time::timeout(*deadline, attempt).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(anyhow!("the reconciler panicked, which is a bug in Holdfast")),
            Err(_) => Err(anyhow!("the pass did not finish within {deadline:?}")),
        };

        let retry = |failures: u32| (failures, Action::requeue(RETRY.after(failures)));
        let (outcome, failing, (failures, action)) = match result {
            Ok(action) => ("success", None, (0, action)),
            // Losing a race with another writer is routine, unless it keeps happening.
            Err(error) if is_conflict(&error) && failures < QUIET_CONFLICTS => {
                ("conflict", failing, retry(failures.saturating_add(1)))
            }
            Err(error) => {
                let reason = error.downcast_ref::<Failure>().map_or("ReconcileFailed", |failure| failure.reason);
                pass.fail(reason, format!("{error:#}"));
                ("error", Some(failing.unwrap_or_else(|| task.count_failing())), retry(failures.saturating_add(1)))
            }
        };
        task.instruments.reconciles.get_or_create(&[("reconciler", task.name), ("outcome", outcome)]).inc();

        let reported = pass.finish(failures == 0);
        let exists = || cache.get(&Key::of(&object)).is_some_and(|current| current.uid() == object.uid());
        if (failures > 0 || !reported.is_empty()) && exists() {
            histories.lock().insert(object.uid().to_owned(), History { failures, failing, reported });
        }
        action
    }
}

fn is_conflict(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.downcast_ref::<ApiError>().is_some_and(ApiError::is_conflict))
}
