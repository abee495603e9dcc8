//! Remembers that an object was deleted with `--cascade=orphan`.
//!
//! The garbage collector removes the finalizer `orphan` within milliseconds, often before a pass begins. And it orphans
//! only the dependents that it knows of, which just after a CRD's installation may be none. The deletion then looks
//! like any other. So the finalizer is noted as the watch shows it, and the next pass records it on the object.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::error::ApiError;
use super::objects::Objects;
use super::view::{Body, View};

const FINALIZER: &str = "orphan";
/// Its value is the object's UID, so that it means nothing on a copy.
const RECORD: &str = "holdfast.dev/orphaning";

impl<T> View<T> {
    /// Whether it is being deleted, and its dependents are meant to stay.
    pub fn is_orphaning(&self) -> bool {
        self.is_terminating() && (self.has_finalizer(FINALIZER) || self.annotation(RECORD) == Some(self.uid()))
    }
}

/// For the objects that a reconciler holds with a finalizer.
#[derive(Clone)]
pub struct Orphanings {
    held_by: &'static str,
    /// By UID.
    unrecorded: Arc<Mutex<HashSet<String>>>,
}

impl Orphanings {
    pub fn new(held_by: &'static str) -> Self {
        Self { held_by, unrecorded: Arc::default() }
    }

    /// Call it with every version of an object that the watch shows.
    pub fn note<T>(&self, object: &View<T>) {
        if object.is_orphaning()
            && object.has_finalizer(self.held_by)
            && object.annotation(RECORD) != Some(object.uid())
        {
            self.unrecorded.lock().insert(object.uid().to_owned());
        }
    }

    /// Returns the object as it is afterwards, if there was something to record.
    pub async fn record<T: Body>(&self, objects: &Objects<T>, object: &View<T>) -> Result<Option<View<T>>, ApiError> {
        self.note(object);
        if !self.unrecorded.lock().contains(object.uid()) {
            return Ok(None);
        }
        let recorded =
            objects.patch(object, json!({ "metadata": { "annotations": { RECORD: object.uid() } } })).await?;
        self.unrecorded.lock().remove(object.uid());
        Ok(Some(recorded))
    }
}
