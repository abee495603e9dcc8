//! How much, and for how long, peers may hold.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Requests that can be under way: an HTTP/1.1 connection takes one seat, HTTP/2 one per stream.
    pub seats: usize,
    pub body: usize,
    /// Bytes shared by all large bodies.
    pub budget: usize,
    /// The time for each step of a request: handshake, headers, room in the budget, body.
    pub step: Duration,
    pub idle: Duration,
    /// The time that requests under way get at shutdown.
    pub drain: Duration,
}

impl Limits {
    pub const WEBHOOK: Self = Self {
        seats: 512,
        body: 32 << 20,
        // Two bodies of the greatest size leave room for the largest that an API server really sends.
        budget: 80 << 20,
        step: Duration::from_secs(10),
        // The API server hangs up after 90 s. If we did so first, its next review could cross our goodbye.
        idle: Duration::from_secs(120),
        // No API server waits longer for a webhook.
        drain: Duration::from_secs(30),
    };
}
