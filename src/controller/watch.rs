//! Fills a cache from watches, and tells which objects need a pass.

use std::collections::{HashMap, HashSet};

use futures::stream::{self, BoxStream, StreamExt};
use kube::runtime::watcher::{self, Event, watcher};

use super::cache::{Cache, CacheWriter, Key};
use super::malformed::Parsed;
use super::metrics::Counted;
use super::objects::Objects;
use super::task::Task;
use super::view::{Body, View};
use super::warnings::Standing;
use crate::cluster::backoff::paced;
use crate::cluster::client::describe;
use crate::cluster::pages;

/// One of a controller's caches by its number, and one of its namespaces. Empty means every namespace.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WatchId {
    pub cache: usize,
    pub namespace: String,
}

impl WatchId {
    pub fn covers(&self, key: &Key) -> bool {
        self.namespace.is_empty() || self.namespace == key.namespace
    }
}

pub enum Signal {
    /// These objects need a pass.
    Due(Vec<Key>),
    /// The watch has listed its objects, and anything may have changed.
    Listed(WatchId),
}

/// They keep their cache filled for as long as `signals` is polled.
pub struct Watches {
    pub ids: Vec<WatchId>,
    pub signals: BoxStream<'static, Signal>,
}

/// `affected` sees an object before and after a change.
pub fn follow<T: Body>(
    task: &Task,
    objects: &Objects<T>,
    number: usize,
    affected: impl Fn(Option<&View<T>>, Option<&View<T>>) -> Vec<Key> + Send + 'static,
) -> (Cache<T>, Watches) {
    let id = |namespace: &String| WatchId { cache: number, namespace: namespace.clone() };
    let ids: Vec<WatchId> = objects.watched_namespaces.iter().map(id).collect();
    let config = watcher::Config::default().labels(&objects.watched_labels).page_size(pages::SIZE);
    let events = stream::select_all(ids.iter().enumerate().map(|(position, id)| {
        paced(watcher(objects.api::<Parsed<T>>(&id.namespace), config.clone())).map(move |it| (position, it)).boxed()
    }));
    let mut states: Vec<_> = ids.iter().cloned().map(|id| (id, Vec::new(), None)).collect();
    let writer = CacheWriter::new(objects.resource.clone());
    let cache = writer.cache.clone();
    let mut follower = Follower { task: task.clone(), writer, malformed: HashMap::new(), affected };
    let signals = events.filter_map(move |(position, event)| {
        let (id, listed, last_error) = &mut states[position];
        let signal = match event {
            Ok(event) => follower.take(id, listed, event).inspect(|_| *last_error = None),
            Err(error) => {
                if let Some(cause) = watch_failure(&error) {
                    let plural = &follower.writer.cache.resource.plural;
                    follower.task.report(format!("cannot watch {plural}: {cause}"), last_error);
                }
                None
            }
        };
        std::future::ready(signal)
    });
    (cache, Watches { ids, signals: signals.boxed() })
}

struct Follower<T: Body, F> {
    task: Task,
    writer: CacheWriter<T>,
    /// They are not in the cache.
    malformed: HashMap<Key, (Standing, Counted)>,
    affected: F,
}

impl<T: Body, F: Fn(Option<&View<T>>, Option<&View<T>>) -> Vec<Key>> Follower<T, F> {
    /// A list is collected in `listed`, and replaces what its watch covers only once it is complete.
    fn take(&mut self, id: &WatchId, listed: &mut Vec<Parsed<T>>, event: Event<Parsed<T>>) -> Option<Signal> {
        match event {
            Event::Init => listed.clear(),
            Event::InitApply(object) => listed.push(object),
            Event::InitDone => {
                let present: HashSet<Key> = listed.iter().map(key_of).collect();
                let known = self.writer.cache.all().into_iter().map(|object| Key::of(&object));
                let known: Vec<Key> = known.chain(self.malformed.keys().cloned()).collect();
                for gone in known.iter().filter(|key| id.covers(key) && !present.contains(key)) {
                    self.set(gone, None);
                }
                for object in std::mem::take(listed) {
                    self.set(&key_of(&object), Some(object));
                }
                return Some(Signal::Listed(id.clone()));
            }
            Event::Apply(object) => return Some(self.change(&key_of(&object), Some(object))),
            Event::Delete(object) => return Some(self.change(&key_of(&object), None)),
        }
        None
    }

    fn change(&mut self, key: &Key, object: Option<Parsed<T>>) -> Signal {
        let before = self.writer.cache.get(key);
        self.set(key, object);
        Signal::Due((self.affected)(before.as_deref(), self.writer.cache.get(key).as_deref()))
    }

    fn set(&mut self, key: &Key, object: Option<Parsed<T>>) {
        match object.map(|object| object.0).transpose() {
            Ok(view) => {
                self.malformed.remove(key);
                self.writer.set(key, view);
            }
            Err(malformed) => {
                self.writer.set(key, None);
                let (task, resource) = (&self.task, &self.writer.cache.resource);
                let report = || (task.warnings.raise(malformed.warning(resource)), task.count_failing());
                self.malformed.entry(key.clone()).or_insert_with(report);
            }
        }
    }
}

fn key_of<T>(object: &Parsed<T>) -> Key {
    object.0.as_ref().map_or_else(|malformed| Key::of(&malformed.object), Key::of)
}

fn watch_failure(error: &watcher::Error) -> Option<String> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => Some(describe(error)),
        // An outdated resourceVersion is routine: the watcher lists again.
        WatchError(status) => (status.code != 410).then(|| status.message.clone()),
        other => Some(other.to_string()),
    }
}
