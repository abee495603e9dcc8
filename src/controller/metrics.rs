//! The metrics that all reconcilers share. No label holds an object's name.

use std::any::Any;
use std::collections::HashMap;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Metric;

use crate::server::metrics::Metrics;

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Instruments {
    pub leader: Gauge,
    pub reconciles: Family<Labels<2>, Counter>,
    pub failing: Family<Labels<1>, Gauge>,
    pub waiting: Family<Labels<1>, Gauge>,
    pub errors: Family<Labels<1>, Counter>,
    registry: Metrics,
    own: Mutex<HashMap<&'static str, Box<dyn Any + Send>>>,
}

impl Instruments {
    pub fn new(registry: Metrics) -> Self {
        Self {
            leader: registry.register("leader", "Whether this replica runs the reconcilers", Gauge::default()),
            reconciles: registry.register("reconciles", "Passes over an object, by outcome", Family::default()),
            failing: registry.register(
                "reconciler_failing_objects",
                "Objects whose last pass failed",
                Family::default(),
            ),
            waiting: registry.register(
                "reconciler_waiting",
                "Whether a reconciler waits for its API to be installed",
                Family::default(),
            ),
            errors: registry.register(
                "reconciler_errors",
                "Failures outside a pass, such as a broken watch",
                Family::default(),
            ),
            registry,
            own: Mutex::default(),
        }
    }

    /// Registers a metric at the first call, and returns the same one ever after.
    pub fn once<M: Metric + Clone + Default>(&self, name: &'static str, help: &str) -> M {
        let mut own = self.own.lock();
        let metric = own.entry(name).or_insert_with(|| Box::new(self.registry.register(name, help, M::default())));
        metric.downcast_ref::<M>().expect("a metric's name has one type").clone()
    }
}

/// Adds one to a gauge for as long as it lives, so that cancellation leaves no count behind.
pub struct Counted(Gauge);

impl Counted {
    pub fn new(gauge: Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
