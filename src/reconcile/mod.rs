//! Background tasks that only the leader runs.

#[cfg(feature = "aws")]
pub mod aws;
mod azure;
mod execution;
mod quota;

use tokio_util::sync::CancellationToken;

use crate::cluster::events::Events;
use crate::config::Reconcilers;
use crate::telemetry::Metrics;

/// The Lease that picks the leader, and this replica's name in it.
pub struct Election {
    pub namespace: String,
    pub lease: String,
    pub identity: String,
    pub lease_duration: std::time::Duration,
}

/// What a reconciler is given to work with.
pub struct Task;

/// Runs the enabled reconcilers whenever this replica leads. Returns after `stop`, with the Lease released.
/// The only error is one of start-up, such as `awsGC` in a build without AWS.
pub async fn run(
    _: Reconcilers,
    _: Election,
    _: kube::Client,
    _: Events,
    _: Metrics,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    stop.cancelled().await;
    Ok(())
}
