//! AdmissionReview in, response out.
//!
//! A handler only translates: [`review`] decodes, [`general`] or [`gardener`] gathers facts and asks
//! `protection` for the verdict, [`wording`] and [`causes`] express it, and [`report`] makes it visible.

mod gardener;
mod general;
mod report;
mod response;
mod review;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, Uri};
use axum::response::IntoResponse;
use axum::routing::post;
use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::cluster::events::Events;
use crate::config::{self};
use crate::guard::{Policy, Verdict};
use crate::inventory::Inventory;
use crate::model::Level;
use crate::model::Object;
use crate::report::causes;
use crate::server::metrics::Metrics;
use gardener::Collections;
use report::Reporter;
use response::Response;
use review::Request;

/// What the API server waits for when its request does not say.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Kept back from the API server's timeout, so that our answer is the one that the user sees.
const TIME_TO_ANSWER: Duration = Duration::from_millis(500);

struct Webhook {
    policy: Arc<Policy>,
    inventory: Inventory,
    collections: Collections,
    reporter: Reporter,
}

/// How a review ends.
enum Answer {
    /// Nothing to judge, for the reason given.
    Pass(&'static str),
    Judged(Box<Judged>),
    /// No verdict could be reached.
    Failed(String),
}

struct Judged {
    /// The request's own object.
    subject: Arc<Object>,
    verdict: Verdict,
    /// For an update: the confirmations that the object needs.
    levels: Vec<Level>,
    /// The same request gets the same verdict on Gardener's route, which reports it.
    echo: bool,
}

impl Answer {
    fn judged(subject: Arc<Object>, verdict: Verdict) -> Self {
        Self::Judged(Box::new(Judged { subject, verdict, levels: Vec::new(), echo: false }))
    }
}

#[derive(Clone, Copy)]
enum Route {
    General,
    Gardener,
}

/// The two webhook routes. Handlers take the whole body: the listener limits its size and time.
pub fn router(policy: Arc<Policy>, inventory: Inventory, events: Events, metrics: &Metrics) -> Router {
    let reporter = Reporter::new(&policy, events, metrics);
    let webhook = Webhook { policy, inventory, collections: Collections::default(), reporter };
    let on = |route| post(move |State(webhook), request| handle(webhook, route, request));
    Router::new()
        .route("/webhooks/validate", on(Route::General))
        .route("/webhooks/validate-crd-deletion", on(Route::Gardener))
        .with_state(Arc::new(webhook))
}

async fn handle(webhook: Arc<Webhook>, route: Route, http: axum::extract::Request) -> impl IntoResponse {
    let started = Instant::now();
    let (head, body) = http.into_parts();
    // The listener has the body in memory already, so this neither waits nor copies.
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let deadline = || started + time_allowed(&head.uri);

    let answer = match review::decode(head.headers.get(CONTENT_TYPE), &body) {
        Ok(request) => webhook.answer(route, &request, &deadline).await.encode(request.version, &request.uid),
        Err(malformed) => {
            webhook.reporter.malformed(&malformed.cause);
            Response::error(400, malformed.cause).encode(malformed.version, &malformed.uid)
        }
    };
    webhook.reporter.took(started.elapsed());
    ([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], Bytes::from(answer))
}

/// When a review's look-ups must end. Most reviews make none, and never ask.
type Deadline<'a> = &'a (dyn Fn() -> Instant + Sync);

impl Webhook {
    async fn answer(&self, route: Route, request: &Request<'_>, deadline: Deadline<'_>) -> Response {
        let answer = match route {
            _ if self.policy.exempts(&request.actor) => Answer::Pass("the user is exempt"),
            Route::General => general::review(self, request, deadline).await,
            Route::Gardener => Box::pin(gardener::review(self, request, deadline)).await,
        };
        self.reporter.report(request, &answer);
        let mut response = Response::to(request, &answer, &self.policy, Timestamp::now);
        if matches!(route, Route::General) && request.dry_run && response.allowed {
            response.warnings.insert(0, causes::REVIEWED.to_owned());
            if let Answer::Judged(judged) = &answer {
                response.warnings.splice(1..1, judged.levels.iter().copied().map(causes::needs));
            }
        }
        response
    }
}

/// From the `?timeout=10s` that the API server appends.
fn time_allowed(uri: &Uri) -> Duration {
    let stated = uri.query().and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("timeout=")));
    let timeout = stated.and_then(|text| text.parse().ok()).map_or(DEFAULT_TIMEOUT, config::Duration::unsigned);
    timeout.clamp(Duration::from_secs(1), Duration::from_secs(30)) - TIME_TO_ANSWER
}

/// Runs look-ups until the deadline.
async fn before<T>(deadline: Deadline<'_>, lookups: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let timed = tokio::time::timeout_at(deadline(), lookups).await;
    timed.unwrap_or_else(|_| Err(anyhow::anyhow!("the API server did not answer Holdfast in time")))
}
