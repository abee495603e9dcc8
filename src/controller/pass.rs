//! What one pass over an object reports, and what is remembered of it for the next.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use super::metrics::Counted;
use crate::cluster::events::{Event, Events, Severity};

/// The most Events remembered across an object's failed passes.
const REMEMBERED: usize = 1024;

/// An error that names the reason of its Warning Event. Any other is reported as `ReconcileFailed`.
#[derive(Debug, thiserror::Error)]
#[error("{note}")]
pub struct Failure {
    pub reason: &'static str,
    pub note: String,
}

/// What stands reported about an object.
#[derive(Default)]
pub struct Reported {
    events: HashSet<u64>,
    counts: Vec<Counted>,
}

impl Reported {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.counts.is_empty()
    }
}

/// Say everything that is true in every pass. Only what the last pass did not say becomes an Event
/// and a log line, so keep the current time out of notes.
#[derive(Clone)]
pub struct Pass(Arc<Shared>);

struct Shared {
    events: Events,
    regarding: ObjectReference,
    before: Mutex<Reported>,
    now: Mutex<Reported>,
}

impl Pass {
    pub(super) fn new(events: Events, regarding: ObjectReference, before: Reported) -> Self {
        Self(Arc::new(Shared { events, regarding, before: Mutex::new(before), now: Mutex::default() }))
    }

    pub fn inform(&self, reason: &'static str, note: impl Into<String>) {
        self.say(Severity::Normal, reason, note.into());
    }

    pub fn warn(&self, reason: &'static str, note: impl Into<String>) {
        self.say(Severity::Warning, reason, note.into());
    }

    /// Adds one to `gauge` until the object's next pass, its disappearance, or the end of leadership.
    pub fn count(&self, gauge: Gauge) {
        self.0.now.lock().counts.push(Counted::new(gauge));
    }

    fn say(&self, severity: Severity, reason: &'static str, note: String) {
        let Shared { events, regarding, before, now } = &*self.0;
        let identity = BuildHasherDefault::<DefaultHasher>::default().hash_one((reason, &note));
        if !now.lock().events.insert(identity) || before.lock().events.contains(&identity) {
            return;
        }
        let ObjectReference { kind, namespace, name, .. } = regarding;
        match severity {
            Severity::Normal => tracing::info!(kind, namespace, name, reason, note, "reconciled"),
            Severity::Warning => tracing::warn!(kind, namespace, name, reason, note, "needs attention"),
        }
        events.emit(Event { regarding: regarding.clone(), severity, reason, action: "Reconcile", note });
    }

    /// A pass that broke off did not get to say everything, so what was said before still stands.
    pub(super) fn finish(&self, complete: bool) -> Reported {
        let before = std::mem::take(&mut *self.0.before.lock());
        let mut now = std::mem::take(&mut *self.0.now.lock());
        if !complete {
            if before.events.len() < REMEMBERED {
                now.events.extend(before.events);
            }
            if now.counts.is_empty() {
                now.counts = before.counts;
            }
        }
        now
    }
}
