//! Background tasks that only the leader runs.
//!
//! A reconciler is one function, `run(Task, Settings)`. It is called in each term of leadership, and
//! again after it fails or panics, or an API that it asked for comes or goes. It is stopped by being
//! dropped, at any `await`, so it must never spawn and must be safe to start over.
//!
//! ```ignore
//! const SHOOT: Kind = Kind { group: "core.gardener.cloud", kind: "Shoot", versions: &["v1beta1"] };
//!
//! /// Only the fields that are needed. `View` adds the metadata.
//! #[derive(Clone, Debug, Deserialize)]
//! struct Shoot { spec: ShootSpec }
//!
//! pub async fn run(task: Task, settings: Settings) -> anyhow::Result<()> {
//!     let shoots: Objects<Shoot> = task.require(SHOOT).await?;
//!     let quotas: Objects<Quota> = task.require(QUOTA).await?;
//!     let mut controller = Controller::new(&task, &shoots);
//!     let quotas = controller.watch(&quotas, |quota| shoots_under(quota));
//!     let (shoots, quotas) = (&shoots, &quotas);
//!     controller
//!         .run(|shoot, pass| async move {
//!             shoots.patch(&shoot, plan(&shoot, quotas)?).await?;
//!             pass.inform("Patched", "what happened, for the object's owner");
//!             Ok(Action::await_change())
//!         })
//!         .await
//! }
//! ```
//!
//! - [`Task`] finds APIs and registers metrics.
//! - [`Objects`] reads and writes one kind, as [`View`]s. Its writes are guarded, and skipped in a dry run.
//! - [`Controller`] watches, and runs one [`Pass`] at a time over each object, retrying those that fail.
//! - [`Pass`] reports: Events that are not repeated, and gauges that follow the object.

#[cfg(feature = "aws")]
pub mod aws;
mod azure;
mod execution;
mod quota;

mod apis;
mod cache;
mod controller;
mod metrics;
mod objects;
mod pass;
mod task;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::runtime::controller::Action;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::apis::Kind;
use self::cache::{Cache, Key};
use self::controller::Controller;
use self::metrics::Instruments;
use self::objects::{ApiError, Objects};
use self::pass::{Failure, Pass};
use self::task::Task;
use self::view::View;
use crate::cluster::events::Events;
use crate::cluster::lease::Candidate;
pub use crate::cluster::lease::Election;
use crate::config::Reconcilers;
use crate::inventory::Inventory;
use crate::telemetry::Metrics;

/// An enabled reconciler with its settings.
#[derive(Clone)]
struct Reconciler {
    /// Its key in the configuration, and its label in logs and metrics.
    name: &'static str,
    dry_run: bool,
    run: Arc<dyn Fn(Task) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>,
}

impl Reconciler {
    fn new<S, F>(name: &'static str, dry_run: bool, settings: S, run: fn(Task, S) -> F) -> Self
    where
        S: Clone + Send + Sync + 'static,
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        Self { name, dry_run, run: Arc::new(move |task| run(task, settings.clone()).boxed()) }
    }
}

fn enabled(settings: Reconcilers) -> anyhow::Result<Vec<Reconciler>> {
    let Reconcilers { quota_expiry, aws_gc, azure_groups, deploy_items } = settings;
    let mut enabled = Vec::new();
    if quota_expiry.enabled {
        enabled.push(Reconciler::new("quotaExpiry", quota_expiry.dry_run, quota_expiry, quota::run));
    }
    if aws_gc.enabled {
        #[cfg(feature = "aws")]
        enabled.push(Reconciler::new("awsGC", aws_gc.dry_run, aws_gc, aws::run));
        #[cfg(not(feature = "aws"))]
        anyhow::bail!("reconcilers.awsGC is enabled, but this binary was built without the `aws` feature");
    }
    if azure_groups.enabled {
        enabled.push(Reconciler::new("azureGroups", azure_groups.dry_run, azure_groups, azure::run));
    }
    if deploy_items.enabled {
        enabled.push(Reconciler::new("deployItems", deploy_items.dry_run, deploy_items, execution::run));
    }
    Ok(enabled)
}

/// Fails if one is enabled that this binary lacks.
pub fn any_enabled(settings: &Reconcilers) -> anyhow::Result<bool> {
    Ok(!enabled(settings.clone())?.is_empty())
}

/// Runs the enabled reconcilers whenever this replica leads. Returns after `stop`, with the Lease released.
/// The only error is one of start-up, such as `awsGC` in a build without AWS.
pub async fn run(
    settings: Reconcilers,
    election: Election,
    inventory: Inventory,
    events: Events,
    metrics: Metrics,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let reconcilers = enabled(settings)?;
    if reconcilers.is_empty() {
        stop.cancelled().await;
        return Ok(());
    }
    let instruments = Arc::new(Instruments::new(metrics));
    let mut candidate = Candidate::new(inventory.client().clone(), election);
    while let Some(tenure) = stop.run_until_cancelled(candidate.acquire()).await {
        tracing::info!("started leading");
        instruments.leader.set(1);
        let mut running = JoinSet::new();
        for reconciler in &reconcilers {
            let task = Task::new(reconciler, inventory.clone(), events.clone(), instruments.clone(), tenure.clone());
            running.spawn(task.supervise(reconciler.clone()));
        }
        stop.run_until_cancelled(candidate.hold(&tenure)).await;
        running.shutdown().await;
        instruments.leader.set(0);
        tracing::info!("stopped leading");
    }
    candidate.release().await;
    Ok(())
}
