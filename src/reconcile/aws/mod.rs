//! Deletes what a Cluster API cluster leaves behind in AWS.
//!
//! One pass is [`survey`] (read everything, or fail), [`plan`] (a pure verdict for each resource) and
//! [`sweep`] (delete in order). Nothing is carried from one pass to the next, and the work is done when
//! a plan is clean. `holdfast gc aws` runs passes by itself. The reconciler runs them once `gate` and
//! `clearance` agree that the cluster has stopped.

mod account;
mod api;
mod arn;
mod clearance;
mod controller;
mod failure;
mod gate;
mod identity;
mod ownership;
mod plan;
mod resource;
mod survey;
mod sweep;

pub use account::{Account, Login};
pub(super) use controller::run;
pub use failure::Failure;
pub use plan::{Entry, Plan, Verdict, plan};
pub use resource::{ControlPlane, Target, Tasks};
pub use survey::survey;
pub use sweep::{Outcome, sweep};
