//! The expiry that each Shoot was last seen with.
//!
//! `kubectl replace` drops every annotation, so an extension can survive that only in memory.

use std::collections::HashMap;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::api::Shoot;
use super::plan::expiry_ahead;
use crate::controller::{Cache, Key, View};

pub struct LastSeen {
    shoots: Cache<Shoot>,
    /// With the Shoot's UID, since a namesake inherits nothing.
    expiries: Mutex<HashMap<Key, (String, Timestamp)>>,
}

impl LastSeen {
    pub fn new(shoots: Cache<Shoot>) -> Self {
        Self { shoots, expiries: Mutex::default() }
    }

    /// Notes the Shoot's expiry if it is yet to come, and returns the last one that was.
    pub fn update(&self, shoot: &View<Shoot>, now: Timestamp) -> Option<Timestamp> {
        let (mut expiries, key) = (self.expiries.lock(), Key::of(shoot));
        if let Some(expiry) = expiry_ahead(shoot, now) {
            // A deleted Shoot gets no last pass, so those are dropped whenever the map is full.
            if expiries.len() == expiries.capacity() {
                expiries.retain(|key, _| self.shoots.get(key).is_some());
                let left = expiries.len();
                expiries.reserve(left);
            }
            expiries.insert(key.clone(), (shoot.uid().to_owned(), expiry));
        }
        expiries.get(&key).filter(|(uid, _)| uid == shoot.uid()).map(|&(_, expiry)| expiry)
    }
}
