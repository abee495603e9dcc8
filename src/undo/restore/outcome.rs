//! The result of restoring one object.

use kube::api::ObjectMeta;

/// What became of one step.
#[derive(Debug, Default)]
pub struct StepResult {
    /// This run created or finished it.
    pub restored: bool,
    pub failure: Option<String>,
    pub notes: Vec<String>,
    /// The object that undo made, in this run or an earlier one.
    pub(super) live: Option<Box<ObjectMeta>>,
    /// It is missing, and another run may yet create it.
    pub(super) awaited: bool,
    /// This run has no more to do for it.
    pub(super) settled: bool,
}
