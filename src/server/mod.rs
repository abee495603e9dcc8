//! Serving: the listener, its certificates, and the health and metrics routes.

mod address;
pub mod admin;
pub mod certificates;
pub mod listener;

pub use address::Address;
