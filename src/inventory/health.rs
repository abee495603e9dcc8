//! What the inventory cannot see. Each fault is logged once, when it opens, and counted while it lasts.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use crate::server::metrics::Metrics;

/// Stands for discovery, among the names of resources.
pub const DISCOVERY: &str = "discovery";
/// Stands for every resource, until all have been listed once.
pub const EVERYTHING: &str = "the cluster yet";

pub struct Health {
    pub objects: Gauge,
    synced: Gauge,
    /// What the index may be out of date on.
    behind: Mutex<BTreeSet<String>>,
    /// Those of them whose watch worked, and then lost the API server or was locked out.
    cut_off: Mutex<BTreeSet<String>>,
    /// For the usual review, which takes no lock.
    is_behind: AtomicBool,
    locked_out: AtomicBool,
    /// Resources that cannot be watched, aggregated APIs that do not answer, and discovery itself.
    pub unreadable: Faults,
    /// Resources that a rule names and the cluster lacks.
    pub unknown: Faults,
}

impl Health {
    pub fn new(metrics: &Metrics) -> Self {
        let gauge = |name, help| metrics.register(name, help, Gauge::default());
        Self {
            objects: gauge("inventory_objects", "Protected objects and ancestors in the inventory"),
            synced: gauge("inventory_synced", "1 while the inventory follows the cluster"),
            behind: Mutex::default(),
            cut_off: Mutex::default(),
            is_behind: AtomicBool::new(false),
            locked_out: AtomicBool::new(false),
            unreadable: Faults::new(
                gauge("inventory_unreadable_resources", "Resources and APIs that the inventory cannot read"),
                "cannot read a resource, so cascades leave it out",
            ),
            unknown: Faults::new(
                gauge("rules_unknown_resources", "Resources that a rule names and the cluster does not serve"),
                "a rule names a resource that the cluster does not serve",
            ),
        }
    }

    pub fn set_behind(&self, what: &str, is_behind: bool) {
        self.cut_off.lock().remove(what);
        let mut behind = self.behind.lock();
        match is_behind {
            true => behind.insert(what.to_owned()),
            false => behind.remove(what),
        };
        self.is_behind.store(!behind.is_empty(), Ordering::Release);
        // Every installation may read namespaces, so losing them means losing the cluster.
        let blind = [EVERYTHING, DISCOVERY, "namespaces"].iter().any(|it| behind.contains(*it));
        self.synced.set((!blind).into());
    }

    /// Lasts until the next [`Self::set_behind`].
    pub fn set_cut_off(&self, what: &str) {
        self.cut_off.lock().insert(what.to_owned());
    }

    pub fn is_cut_off(&self) -> bool {
        !self.cut_off.lock().is_empty()
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind.load(Ordering::Acquire)
    }

    pub fn behind(&self) -> BTreeSet<String> {
        self.behind.lock().clone()
    }

    pub fn set_locked_out(&self, locked_out: bool) {
        self.locked_out.store(locked_out, Ordering::Release);
    }

    pub fn is_locked_out(&self) -> bool {
        self.locked_out.load(Ordering::Acquire)
    }
}

pub struct Faults {
    gauge: Gauge,
    warning: &'static str,
    /// What is missing, and who said so.
    open: Mutex<HashMap<String, Finder>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Finder {
    Discovery,
    Watch,
}

impl Faults {
    fn new(gauge: Gauge, warning: &'static str) -> Self {
        Self { gauge, warning, open: Mutex::default() }
    }

    pub fn open(&self, finder: Finder, resource: String, cause: &str) {
        if let Entry::Vacant(fault) = self.open.lock().entry(resource) {
            tracing::warn!(resource = fault.key(), cause, "{}", self.warning);
            fault.insert(finder);
            self.gauge.inc();
        }
    }

    pub fn close(&self, resource: &str) {
        if self.open.lock().remove(resource).is_some() {
            self.gauge.dec();
        }
    }

    /// Makes `found`, as (resource, cause), all that discovery has to report.
    pub fn replace_discovered(&self, found: Vec<(String, String)>) {
        let mut open = self.open.lock();
        open.retain(|resource, finder| *finder == Finder::Watch || found.iter().any(|(it, _)| it == resource));
        self.gauge.set(open.len() as i64);
        drop(open);
        for (resource, cause) in found {
            self.open(Finder::Discovery, resource, &cause);
        }
    }
}
