//! The webhook entries that depend on rules or on the cluster, which Holdfast writes itself.
//!
//! Helm renders a configuration of fixed entries, the *floor*, and an empty second one. `entries` fills the second
//! from the guards' interests, with the floor as its pattern, and `registrar` keeps it so.
//!
//! `drift`, `coverage` and `rights` find what has since been taken away, for the server's alerts and `holdfast status`.

mod cel;
mod coverage;
pub mod drift;
mod entries;
mod monitor;
mod registrar;
pub mod rights;

pub use monitor::Monitor;
pub use registrar::Registrar;
