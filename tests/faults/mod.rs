//! Holdfast under faults: outages, certificate trouble, restarts, Helm's life cycle, overload and bad input.

mod certificates;
mod helm;
mod outage;
mod overload;
mod priority;
mod restarts;
mod self_guard;
mod startup;

pub mod cluster;
mod peer;
mod standalone;
mod traffic;
