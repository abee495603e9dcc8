//! The routes for probes and Prometheus.

use axum::Router;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;

use super::listener::Limits;
use crate::server::metrics::Metrics;

pub const LIMITS: Limits = Limits { seats: 64, body: 0, budget: 0, ..Limits::WEBHOOK };

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `unready` says why this replica should get no reviews, if it should not.
///
/// Liveness asks nothing of the cluster: a restart cannot cure an API server that is away.
pub fn router(unready: impl Fn() -> Option<&'static str> + Clone + Send + Sync + 'static, metrics: Metrics) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(move || std::future::ready(readiness(unready()))))
        .route("/metrics", get(move || std::future::ready(exposition(&metrics))))
}

fn readiness(unready: Option<&str>) -> (StatusCode, String) {
    match unready {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

fn exposition(metrics: &Metrics) -> Response {
    match metrics.encode() {
        Ok(text) => ([(CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
