//! Azure resource groups of Cluster API clusters, through Azure Service Operator's objects.
//!
//! A *cluster* here is an AzureCluster or an AzureManagedControlPlane. It names one or two groups. Each has
//! a ResourceGroup object, and deleting that object destroys the group and all in it, unless its reconcile
//! policy says otherwise. Beside CAPZ, Holdfast only reports what a deletion would do. A cluster that is
//! `managed-by: holdfast` has its groups created, adopted and deleted as well.
//!
//! `survey` reads an `Estate` and `Facts`. From those, `fate` says what must stay, `plan` (with `provision`
//! and `teardown`) what to write, and `report` what to tell. `controller` does both.

mod aso;
mod cluster;
mod controller;
mod estate;
mod fate;
mod plan;
mod provision;
mod report;
mod step;
mod survey;
mod teardown;
#[cfg(test)]
mod tests;
mod vicinity;

pub use controller::run;
