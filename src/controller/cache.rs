//! Objects kept in memory by a watch.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use kube::api::ApiResource;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;
use parking_lot::Mutex;

use super::view::{Body, View};

/// An object's namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of<T>(object: &View<T>) -> Self {
        Self::new(object.namespace(), object.name())
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The watched objects of one kind. It is complete before the first pass, and may lag ever after.
/// It lacks malformed objects, so only a live read shows that an object is gone.
#[derive(Clone)]
pub struct Cache<T: Body> {
    pub(super) store: Store<View<T>>,
    pub(super) resource: ApiResource,
    indexes: Arc<Mutex<Vec<Referrers<T>>>>,
}

impl<T: Body> Cache<T> {
    pub fn get(&self, key: &Key) -> Option<Arc<View<T>>> {
        self.store.get(&self.reference(key))
    }

    pub fn all(&self) -> Vec<Arc<View<T>>> {
        self.store.state()
    }

    /// Indexes the objects by those that they refer to. Call it before the controller runs.
    pub fn index(&self, refers_to: fn(&View<T>) -> Vec<Key>) -> Referrers<T> {
        let index = Referrers { refers_to, referrers: Arc::default() };
        self.indexes.lock().push(index.clone());
        index
    }

    pub(super) fn reference(&self, key: &Key) -> ObjectRef<View<T>> {
        let mut reference = ObjectRef::new_with(&key.name, self.resource.clone());
        reference.namespace = Some(key.namespace.clone()).filter(|namespace| !namespace.is_empty());
        reference
    }
}

/// Finds the cached objects that refer to another, without a scan.
#[derive(Clone)]
pub struct Referrers<T> {
    refers_to: fn(&View<T>) -> Vec<Key>,
    referrers: Arc<Mutex<HashMap<Key, HashSet<Key>>>>,
}

impl<T> Referrers<T> {
    pub fn referring_to(&self, target: &Key) -> Vec<Key> {
        self.referrers.lock().get(target).into_iter().flatten().cloned().collect()
    }

    fn update(&self, before: Option<&View<T>>, after: Option<&View<T>>) {
        let mut referrers = self.referrers.lock();
        if let Some(object) = before {
            for target in (self.refers_to)(object) {
                if let Entry::Occupied(mut entry) = referrers.entry(target) {
                    entry.get_mut().remove(&Key::of(object));
                    if entry.get().is_empty() {
                        entry.remove();
                    }
                }
            }
        }
        if let Some(object) = after {
            for target in (self.refers_to)(object) {
                referrers.entry(target).or_default().insert(Key::of(object));
            }
        }
    }
}

/// Changes a cache and its indexes together.
pub(super) struct CacheWriter<T: Body> {
    pub cache: Cache<T>,
    store: Writer<View<T>>,
}

impl<T: Body> CacheWriter<T> {
    pub fn new(resource: ApiResource) -> Self {
        let mut store = Writer::new(resource.clone());
        // Several watches may fill it, so it is the controller that knows when it is complete.
        store.apply_watcher_event(&Event::InitDone);
        Self { cache: Cache { store: store.as_reader(), resource, indexes: Arc::default() }, store }
    }

    /// `None` removes the object.
    pub fn set(&mut self, key: &Key, object: Option<View<T>>) {
        let before = self.cache.get(key);
        self.cache.indexes.lock().iter().for_each(|index| index.update(before.as_deref(), object.as_ref()));
        match (object, before) {
            (Some(object), _) => self.store.apply_watcher_event(&Event::Apply(object)),
            (None, Some(gone)) => self.store.apply_watcher_event(&Event::Delete(View::clone(&gone))),
            (None, None) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;

    type Pointer = View<Map<String, Value>>;

    fn targets(pointer: &Pointer) -> Vec<Key> {
        pointer["to"].as_array().unwrap().iter().map(|target| Key::new("", &target.to_string())).collect()
    }

    #[test]
    fn an_index_agrees_with_a_scan_after_any_changes_and_keeps_nothing_empty() {
        let seed = fastrand::u64(..);
        let mut random = fastrand::Rng::with_seed(seed);
        let index = Referrers { refers_to: targets, referrers: Arc::default() };
        let mut objects: [Option<Pointer>; 6] = Default::default();
        for _ in 0..500 {
            let (number, to) = (random.usize(..6), [random.u8(..4), random.u8(..4)]);
            let changed = json!({"metadata": {"name": number.to_string()}, "to": to[..random.usize(..=2)]});
            let changed = random.bool().then(|| serde_json::from_value(changed).unwrap());
            index.update(objects[number].as_ref(), changed.as_ref());
            objects[number] = changed;

            let mut scanned = HashMap::<Key, HashSet<Key>>::new();
            for object in objects.iter().flatten() {
                for target in targets(object) {
                    scanned.entry(target).or_default().insert(Key::of(object));
                }
            }
            assert_eq!(*index.referrers.lock(), scanned, "seed {seed}");
        }
    }
}
