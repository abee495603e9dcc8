//! Talking to the API server.

pub mod client;
mod connections;
pub mod discovery;
pub mod events;
pub mod objects;
