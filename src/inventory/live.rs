//! Reads many particular objects from the API server, with few calls.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::Shared;
use super::index::{Parent, Pointer};
use crate::cluster::client::describe;
use crate::cluster::discovery::Catalog;
use crate::model::Object;

pub const CONCURRENT_CALLS: usize = 24;
/// More objects than this of one resource in one namespace are listed, rather than read one by one.
const WORTH_A_LIST: usize = 32;

#[derive(Default)]
pub struct Read {
    /// `None`: that UID is gone.
    pub answers: Vec<(Pointer, Option<Object>)>,
    /// Why some pointers have no answer.
    pub failure: Option<anyhow::Error>,
}

impl Shared {
    /// Where a parent is, if Holdfast may read it.
    pub(super) fn locate(&self, catalog: &Catalog, parent: &Parent) -> Option<Pointer> {
        parent.pointer(catalog.of_kind(parent.owner.group(), &parent.owner.kind).filter(|it| self.watches(it))?)
    }
}

pub async fn read(shared: &Shared, pointers: Vec<Pointer>) -> Read {
    let mut groups: HashMap<_, HashMap<Arc<str>, Pointer>> = HashMap::new();
    for pointer in pointers {
        let group = groups.entry((pointer.resource.clone(), pointer.namespace.clone())).or_default();
        group.insert(pointer.uid.clone(), pointer);
    }
    let mut calls = Vec::new();
    for group in groups.into_values() {
        if group.len() > WORTH_A_LIST {
            calls.push(read_together(shared, group.into_values().collect()));
        } else {
            calls.extend(group.into_values().map(|pointer| read_together(shared, vec![pointer])));
        }
    }

    let mut read = Read::default();
    let mut calls = stream::iter(calls).buffer_unordered(CONCURRENT_CALLS);
    while let Some(result) = calls.next().await {
        match result {
            Ok(answers) => read.answers.extend(answers),
            Err(error) => read.failure = Some(error),
        }
    }
    read
}

/// The pointers share their resource and namespace.
async fn read_together(shared: &Shared, pointers: Vec<Pointer>) -> anyhow::Result<Vec<(Pointer, Option<Object>)>> {
    let Some(Pointer { resource, namespace, name, .. }) = pointers.first() else { return Ok(Vec::new()) };
    let reader = shared.reader(resource);
    let objects = match pointers.len() {
        1 => reader.get(namespace.as_deref(), name).await.map(Vec::from_iter),
        _ => reader.list(namespace.as_deref(), None).await,
    };
    let objects = objects.map_err(|error| anyhow::anyhow!("cannot read {}: {}", resource.name, describe(&error)))?;
    let mut by_uid: HashMap<_, _> = objects.into_iter().map(|object| (object.uid().to_owned(), object)).collect();
    let answer = |pointer: Pointer| {
        let object = by_uid.remove(&*pointer.uid);
        (pointer, object)
    };
    Ok(pointers.into_iter().map(answer).collect())
}
