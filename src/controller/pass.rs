//! What one pass over an object reports, and what is remembered of it for the next.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use super::metrics::Counted;
use super::warnings::{Standing, Warnings};
use crate::cluster::events::{Event, Severity};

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
    /// By a hash of the reason and the note.
    events: HashMap<u64, Option<Standing>>,
    /// The one of them that says why the pass failed.
    failure: Option<u64>,
    counts: Vec<Counted>,
}

impl Reported {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.counts.is_empty()
    }
}

/// Say everything that is true in every pass. Only what the last pass did not say becomes an Event
/// and a log line, so keep the current time out of notes. A warning is repeated until a pass no longer says it.
#[derive(Clone)]
pub struct Pass(Arc<Shared>);

struct Shared {
    warnings: Warnings,
    regarding: ObjectReference,
    before: Mutex<Reported>,
    now: Mutex<Reported>,
}

impl Pass {
    pub(super) fn new(warnings: Warnings, regarding: ObjectReference, before: Reported) -> Self {
        Self(Arc::new(Shared { warnings, regarding, before: Mutex::new(before), now: Mutex::default() }))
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
        let Shared { warnings, regarding, before, now } = &*self.0;
        let identity = identity(reason, &note);
        let still_stands = |standing: &Option<Standing>| standing.is_some() || severity == Severity::Normal;
        let said_before = before.lock().events.get(&identity).cloned().filter(still_stands);
        let publish = || {
            let event = Event { regarding: regarding.clone(), severity, reason, action: "Reconcile", note };
            if severity == Severity::Warning {
                return Some(warnings.raise(event));
            }
            let ObjectReference { kind, namespace, name, .. } = regarding;
            tracing::info!(kind, namespace, name, reason, note = event.note, "reconciled");
            warnings.events.emit(event);
            None
        };
        now.lock().events.entry(identity).or_insert_with(|| said_before.unwrap_or_else(publish));
    }

    /// Why the pass failed. Unlike other warnings, it is not repeated once the next pass fails for another reason.
    pub(super) fn fail(&self, reason: &'static str, note: String) {
        self.0.now.lock().failure = Some(identity(reason, &note));
        self.warn(reason, note);
    }

    /// A pass that broke off did not get to say everything, so what was said before still stands.
    pub(super) fn finish(&self, complete: bool) -> Reported {
        let mut before = std::mem::take(&mut *self.0.before.lock());
        let mut now = std::mem::take(&mut *self.0.now.lock());
        if !complete {
            now.failure = now.failure.or(before.failure);
            if let Some(earlier) = before.failure.filter(|&earlier| now.failure != Some(earlier)) {
                before.events.insert(earlier, None);
            }
            if before.events.len() < REMEMBERED {
                for (identity, standing) in before.events {
                    now.events.entry(identity).or_insert(standing);
                }
            }
            if now.counts.is_empty() {
                now.counts = before.counts;
            }
        }
        now
    }
}

fn identity(reason: &str, note: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((reason, note))
}
