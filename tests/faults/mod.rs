//! Holdfast under faults: outages, certificate trouble, restarts, Helm's life cycle, overload and bad input.

mod bundles;
mod certificates;
mod helm;
mod outage;
mod overload;
mod priority;
mod restarts;
mod self_guard;
mod startup;
mod upgrades;

pub mod cluster;
mod peer;
mod standalone;
mod stream;
mod traffic;
