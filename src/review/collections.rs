//! Lists the collection that a DELETECOLLECTION takes, once rather than for each of its items.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cluster::discovery::Resource;
use crate::cluster::objects::Reader;
use crate::guard::confirmation::check_gardeners;
use crate::guard::gardener;
use crate::model::{Collection, Object, Role};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The longest pause between two items of one DELETECOLLECTION.
const BETWEEN_ITEMS: Duration = Duration::from_secs(2);

/// The collections being deleted right now, with the items that are still to come.
///
/// The API server sends one review per item, and listing for each would be quadratic. An item passes on an
/// earlier list only once, and only if its own review shows it confirmed, so nothing unconfirmed ever goes.
#[derive(Default)]
pub struct Collections(Mutex<HashMap<Collection, (Instant, HashSet<String>)>>);

impl Collections {
    /// The objects to judge for `item`: itself, if the rest were found confirmed a moment ago.
    pub async fn list(
        &self,
        client: &Client,
        collection: &Collection,
        item: &Object,
    ) -> kube::Result<Vec<Arc<Object>>> {
        if check_gardeners(item).is_ok() && self.take(collection, item.uid()) {
            return Ok(vec![Arc::new(item.clone())]);
        }
        let Collection { resource, version, kind, namespace, .. } = collection;
        let selector = (Role::of(resource) == Role::Definition).then(|| format!("{}=true", gardener::LABEL));
        let resource = &Arc::new(Resource::known(resource.clone(), version, kind, namespace.is_some()));
        let listed =
            Reader { client, resource, timeout: TIMEOUT }.list(namespace.as_deref(), selector.as_deref()).await?;

        if listed.iter().all(|object| check_gardeners(object).is_ok()) {
            let others = listed.iter().map(|other| other.uid().to_owned()).filter(|uid| uid != item.uid());
            let mut collections = self.0.lock();
            collections.retain(|_, (last, _)| last.elapsed() < BETWEEN_ITEMS);
            collections.insert(collection.clone(), (Instant::now(), others.collect()));
        }
        Ok(listed.into_iter().map(Arc::new).collect())
    }

    fn take(&self, collection: &Collection, uid: &str) -> bool {
        self.0.lock().get_mut(collection).is_some_and(|(last, uids)| {
            let listed = last.elapsed() < BETWEEN_ITEMS && uids.remove(uid);
            if listed {
                *last = Instant::now();
            }
            listed
        })
    }
}
