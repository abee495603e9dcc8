//! Deletes what a Cluster API cluster leaves behind in AWS.
//!
//! One pass is [`snapshot`] (read everything, or fail), [`plan`] (decide about each resource) and
//! [`sweep`] (delete in order). Nothing is carried from one pass to the next, and the work is done when
//! a plan is clean. `holdfast gc aws` runs passes by itself. The reconciler runs them once `gate` and
//! `clearance` agree that the cluster has stopped.

mod account;
mod api;
mod arn;
mod clearance;
mod controller;
mod error;
mod gate;
mod identity;
mod notes;
mod ownership;
mod plan;
mod resource;
mod snapshot;
mod sweep;

pub use account::{Account, Login};
pub(super) use controller::run;
pub use error::AwsError;
pub use plan::{Plan, PlannedAction, PlannedResource, plan};
pub use resource::{ControlPlane, TargetCluster, Tasks};
pub use snapshot::snapshot;
pub use sweep::{SweepResult, sweep};
