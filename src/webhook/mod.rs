//! AdmissionReview in, response out.

use std::sync::Arc;

/// The two webhook routes. Handlers take the whole body: the listener limits its size and time.
pub fn router(
    _: Arc<crate::protection::Policy>,
    _: crate::inventory::Inventory,
    _: crate::cluster::events::Events,
    _: &crate::telemetry::Metrics,
) -> axum::Router {
    axum::Router::new()
}
