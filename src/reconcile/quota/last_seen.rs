//! The expiry that each Shoot was last seen with.
//!
//! `kubectl replace` drops every annotation, so an extension can survive that only in memory.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::api::Shoot;
use super::plan::expiry_ahead;
use crate::controller::View;

/// By UID, since a namesake inherits nothing.
#[derive(Clone, Default)]
pub struct LastSeen(Arc<Mutex<HashMap<String, Timestamp>>>);

impl LastSeen {
    /// Notes the Shoot's expiry if it is yet to come, and returns the last one that was.
    pub fn update(&self, shoot: &View<Shoot>, now: Timestamp) -> Option<Timestamp> {
        let mut expiries = self.0.lock();
        if let Some(expiry) = expiry_ahead(shoot, now) {
            // A deleted Shoot gets no last pass, so what has passed is dropped whenever the map is full.
            if expiries.len() == expiries.capacity() {
                expiries.retain(|_, expiry| *expiry > now);
                let left = expiries.len();
                expiries.reserve(left);
            }
            expiries.insert(shoot.uid().to_owned(), expiry);
        }
        expiries.get(shoot.uid()).copied()
    }
}
