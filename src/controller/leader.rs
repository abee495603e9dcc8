//! Runs the reconcilers in each term of leadership.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::Client;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::lease::{Candidate, Election};
use super::metrics::Instruments;
use super::task::Task;
use crate::cluster::events::Events;
use crate::server::metrics::Metrics;

/// An enabled reconciler with its settings.
#[derive(Clone)]
pub struct Reconciler {
    /// Its key in the configuration, and its label in logs and metrics.
    pub(super) name: &'static str,
    pub(super) dry_run: bool,
    pub(super) run: Arc<dyn Fn(Task) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>,
}

impl Reconciler {
    pub fn new<S, F>(name: &'static str, dry_run: bool, settings: S, run: fn(Task, S) -> F) -> Self
    where
        S: Clone + Send + Sync + 'static,
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        Self { name, dry_run, run: Arc::new(move |task| run(task, settings.clone()).boxed()) }
    }
}

/// Runs the enabled reconcilers whenever this replica leads. Returns after `stop`, with the Lease released.
pub async fn run(
    reconcilers: Vec<Reconciler>,
    election: Election,
    client: Client,
    events: Events,
    metrics: Metrics,
    stop: CancellationToken,
) {
    if reconcilers.is_empty() {
        stop.cancelled().await;
        return;
    }
    let instruments = Arc::new(Instruments::new(metrics));
    let mut candidate = Candidate::new(client.clone(), election);
    while let Some(tenure) = stop.run_until_cancelled(candidate.acquire()).await {
        tracing::info!("started leading");
        instruments.leader.set(1);
        let mut running = JoinSet::new();
        for reconciler in &reconcilers {
            let task = Task::new(reconciler, client.clone(), events.clone(), instruments.clone(), tenure.clone());
            running.spawn(task.supervise(reconciler.clone()));
        }
        stop.run_until_cancelled(candidate.hold(&tenure)).await;
        running.shutdown().await;
        instruments.leader.set(0);
        tracing::info!("stopped leading");
    }
    candidate.release().await;
}
