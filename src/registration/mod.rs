//! The webhook entries that depend on rules or on the cluster, which Holdfast writes itself.
//!
//! Helm renders a configuration of fixed entries, the *floor*, and an empty second one. `entries` fills the second
//! from the guards' interests, with the floor as its pattern, and `registrar` keeps it so. `drift` finds what others have
//! changed, for the server's `monitor` and for `holdfast status`.

mod cel;
pub mod drift;
mod entries;
mod monitor;
mod registrar;

pub use monitor::Monitor;
pub use registrar::Registrar;
