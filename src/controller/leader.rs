//! Runs the reconcilers in each term of leadership.

use std::sync::Arc;

use kube::Client;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::lease::{Candidate, Election};
use super::metrics::Instruments;
use super::task::{ClusterAccess, Reconciler, Task};
use crate::cluster::events::Events;
use crate::server::metrics::Metrics;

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
    let home = ClusterAccess::new(client.clone(), events);
    let mut candidate = Candidate::new(client, election);
    while let Some(tenure) = stop.run_until_cancelled(candidate.acquire()).await {
        tracing::info!("started leading");
        instruments.leader.set(1);
        let mut running = JoinSet::new();
        for reconciler in &reconcilers {
            let task = Task::new(reconciler, &home, instruments.clone(), tenure.clone());
            running.spawn(task.supervise(reconciler.clone()));
        }
        stop.run_until_cancelled(candidate.hold(&tenure)).await;
        running.shutdown().await;
        instruments.leader.set(0);
        tracing::info!("stopped leading");
    }
    candidate.release().await;
}
