//! What is in the cluster now, in the place of recorded objects.

use std::collections::HashMap;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectMeta, PartialObjectMeta, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};

use super::record::Entry;
use super::store::unless;
use crate::cluster::backoff::{Backoff, patiently};
use crate::cluster::client::describe;
use crate::cluster::pages;

pub const CONCURRENT_CALLS: usize = 16;
/// Between two looks at something that should happen soon.
pub const POLLS: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
/// So many polls take half a minute.
pub const PATIENCE: usize = 35;
/// A page of a list costs the API server about as much as this many single reads.
const READS_FOR_A_PAGE: usize = 8;

pub type Metadata = PartialObjectMeta<DynamicObject>;

/// The metadata of whatever has an entry's name, or why that cannot be read.
pub type Namesake = Result<Option<Box<ObjectMeta>>, String>;

pub fn api<K>(client: &Client, resource: &ApiResource, namespace: Option<&str>) -> Api<K>
where
    K: Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>,
{
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
        None => Api::all_with(client.clone(), resource),
    }
}

pub fn as_holdfast() -> PatchParams {
    PatchParams { field_manager: Some("holdfast".to_owned()), ..PatchParams::default() }
}

/// Whether the entry's deletion has not happened: another webhook refused it, or is still thinking.
pub fn survives(entry: &Entry, namesake: &Namesake) -> bool {
    matches!(namesake, Ok(Some(it)) if it.uid.as_ref() == Some(&entry.uid) && it.deletion_timestamp.is_none())
}

/// One answer for each entry, in order.
pub async fn namesakes(client: &Client, entries: &[&Entry], timeout: Duration) -> Vec<Namesake> {
    let mut collections = HashMap::<_, Vec<usize>>::new();
    for (position, entry) in entries.iter().enumerate() {
        collections.entry((&entry.resource, &entry.version, &entry.namespace)).or_default().push(position);
    }
    let mut reads = Vec::new();
    for positions in collections.into_values() {
        let first = entries[positions[0]];
        let api = api(client, &first.api(), first.namespace.as_deref());
        let names = positions.iter().map(|&position| entries[position].name.clone()).collect();
        reads.push(read(api, names, timeout).map(|found| (positions, found)).boxed());
    }
    let mut answers = vec![Ok(None); entries.len()];
    let mut reads = stream::iter(reads).buffer_unordered(CONCURRENT_CALLS);
    while let Some((positions, found)) = reads.next().await {
        for position in positions {
            let found = found.as_ref().map(|found| found.get(&entries[position].name).cloned().flatten());
            answers[position] = found.map_err(describe);
        }
    }
    answers
}

/// Lists the collection for as long as that is cheaper than reading each name.
async fn read(
    api: Api<Metadata>,
    names: Vec<String>,
    timeout: Duration,
) -> kube::Result<HashMap<String, Option<Box<ObjectMeta>>>> {
    let mut found: HashMap<_, _> = names.into_iter().map(|name| (name, None)).collect();
    let keep = |object: Metadata| Box::new(ObjectMeta { managed_fields: None, ..object.metadata });
    let mut pages = pages::pages(api.clone(), ListParams::default(), timeout).take(found.len() / READS_FOR_A_PAGE);
    loop {
        let page = match unless(404, pages.try_next().await)? {
            None => return Ok(found),
            Some(None) => break,
            Some(Some(page)) => page,
        };
        for object in page.items {
            if let Some(slot) = found.get_mut(&object.name_any()) {
                *slot = Some(keep(object));
            }
        }
        if page.metadata.continue_.is_none_or(|token| token.is_empty()) {
            return Ok(found);
        }
    }
    for (name, slot) in found.iter_mut().filter(|(_, slot)| slot.is_none()) {
        *slot = unless(404, patiently(timeout, || api.get(name)).await)?.map(keep);
    }
    Ok(found)
}
