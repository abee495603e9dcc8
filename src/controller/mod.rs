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
//!     let mut controller = Controller::filtered(&task, &shoots.in_namespaces(&settings.namespaces), matters);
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
//! - [`Pass`] reports: Events for what is new, warnings that stand, and gauges that follow the object.

mod apis;
pub mod cache;
mod error;
mod leader;
mod lease;
pub mod malformed;
mod metrics;
mod objects;
mod orphaning;
mod pass;
mod passes;
pub mod shared;
mod task;
#[cfg(test)]
pub mod tests;
pub mod view;
mod warnings;
mod watch;

pub use kube::runtime::controller::Action;

pub use self::apis::Kind;
pub use self::cache::{Cache, Key};
pub use self::error::ApiError;
pub use self::leader::run;
pub use self::lease::Election;
pub use self::objects::Objects;
pub use self::orphaning::Orphanings;
pub use self::pass::{Failure, Pass};
pub use self::passes::Controller;
pub use self::task::{ClusterAccess, Reconciler, Task};
pub use self::view::View;
