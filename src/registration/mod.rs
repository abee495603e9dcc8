//! The webhook entries that depend on rules or on the cluster, which Holdfast writes itself.
//!
//! Helm renders a configuration of fixed entries, the *floor*, and an empty second one. `entries` fills the second
//! from the guards' interests, with the floor as its pattern, and `registrar` keeps it so.

mod cel;
mod entries;
mod registrar;

pub use registrar::Registrar;
