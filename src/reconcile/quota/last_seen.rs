//! The expiries that each Shoot was last seen with.
//!
//! `kubectl replace` drops every annotation, so an extension can survive that only in memory.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::api::Shoot;
use super::plan::expiry_ahead;
use crate::controller::View;

/// Of one Shoot.
const REMEMBERED: usize = 16;

/// By UID, since a namesake inherits nothing.
#[derive(Clone, Default)]
pub struct LastSeen(Arc<Mutex<HashMap<String, Vec<Timestamp>>>>);

impl LastSeen {
    /// Notes the Shoot's expiry if it is yet to come. Returns all that were noted, the latest last.
    pub fn update(&self, shoot: &View<Shoot>, now: Timestamp) -> Vec<Timestamp> {
        let mut shoots = self.0.lock();
        if let Some(expiry) = expiry_ahead(shoot, now) {
            // A deleted Shoot gets no last pass, so what has passed is dropped whenever the map is full.
            if shoots.len() == shoots.capacity() {
                shoots.retain(|_, seen| seen.last() > Some(&now));
                let left = shoots.len();
                shoots.reserve(left);
            }
            let seen = shoots.entry(shoot.uid().to_owned()).or_default();
            seen.retain(|earlier| *earlier != expiry);
            seen.push(expiry);
            seen.drain(..seen.len().saturating_sub(REMEMBERED));
        }
        shoots.get(shoot.uid()).cloned().unwrap_or_default()
    }
}
