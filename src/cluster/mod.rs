//! Talking to the API server.

pub mod client;
pub mod events;
pub mod lease;
