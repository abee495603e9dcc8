//! What the inventory cannot see. Each gap is logged once, when it opens, and counted while it lasts.

use std::collections::hash_map::{Entry, HashMap};

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use crate::server::metrics::Metrics;

pub struct Health {
    pub objects: Gauge,
    pub synced: Gauge,
    /// Resources that cannot be watched, aggregated APIs that do not answer, and discovery itself.
    pub unreadable: Gaps,
    /// Resources that a rule names and the cluster lacks.
    pub unknown: Gaps,
}

impl Health {
    pub fn new(metrics: &Metrics) -> Self {
        let gauge = |name, help| metrics.register(name, help, Gauge::default());
        Self {
            objects: gauge("inventory_objects", "Protected objects and ancestors in the inventory"),
            synced: gauge("inventory_synced", "1 once the inventory has listed the cluster"),
            unreadable: Gaps::new(
                gauge("inventory_unreadable_resources", "Resources and APIs that the inventory cannot read"),
                "cannot read a resource, so cascades leave it out",
            ),
            unknown: Gaps::new(
                gauge("rules_unknown_resources", "Resources that a rule names and the cluster does not serve"),
                "a rule names a resource that the cluster does not serve",
            ),
        }
    }
}

pub struct Gaps {
    gauge: Gauge,
    warning: &'static str,
    /// What is missing, and who said so.
    open: Mutex<HashMap<String, Reporter>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reporter {
    Discovery,
    Watch,
}

impl Gaps {
    fn new(gauge: Gauge, warning: &'static str) -> Self {
        Self { gauge, warning, open: Mutex::default() }
    }

    pub fn open(&self, reporter: Reporter, resource: String, cause: &str) {
        if let Entry::Vacant(gap) = self.open.lock().entry(resource) {
            tracing::warn!(resource = gap.key(), cause, "{}", self.warning);
            gap.insert(reporter);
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
        open.retain(|resource, reporter| *reporter == Reporter::Watch || found.iter().any(|(it, _)| it == resource));
        self.gauge.set(open.len() as i64);
        drop(open);
        for (resource, cause) in found {
            self.open(Reporter::Discovery, resource, &cause);
        }
    }
}
