//! What a plan consists of.

use serde_json::{Value, json};

use super::aso::AsoObject;
use super::cluster::{Cluster, Manager};
use crate::report::prose::first_few;

/// Steps are taken in order, and the first that fails ends the pass.
#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub steps: Vec<Step<'a>>,
    /// Set once the steps are taken.
    pub readiness: Option<Readiness>,
    /// Groups that pruning leaves alone, each with the reason.
    pub unpruned: Vec<String>,
}

#[derive(Debug)]
pub struct Step<'a> {
    pub write: Write<'a>,
    /// The reason and the note of its Event.
    pub reason: &'static str,
    pub note: String,
}

#[derive(Debug)]
pub enum Write<'a> {
    /// Add the finalizer to the cluster.
    Hold,
    /// Remove it.
    Release,
    /// Add or remove the annotation that makes `clusterctl move` wait.
    BlockMove(bool),
    CreateGroup(Value),
    /// A JSON merge patch.
    Patch(&'a AsoObject, Value),
    /// A patch after which deleting the object destroys the resource again.
    Unshield(&'a AsoObject, Value),
    Delete(&'a AsoObject),
}

impl Plan<'_> {
    /// Whether a mistake in it could cost a resource, so that it must rest on live reads of everything.
    pub fn is_irreversible(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.write, Write::Unshield(..) | Write::Delete(_) | Write::Release))
    }
}

impl<'a> Step<'a> {
    pub fn new(write: Write<'a>, reason: &'static str, note: impl Into<String>) -> Self {
        Self { write, reason, note: note.into() }
    }

    /// Sets annotations. `null` removes one.
    pub fn annotate(resource: &'a AsoObject, annotations: Value, reason: &'static str, note: String) -> Self {
        Self::new(Write::Patch(resource, json!({ "metadata": { "annotations": annotations } })), reason, note)
    }
}

impl<'a> From<Vec<Step<'a>>> for Plan<'a> {
    fn from(steps: Vec<Step<'a>>) -> Self {
        Self { steps, ..Self::default() }
    }
}

/// The `ResourceGroupReady` condition. Of several, the greatest is reported: an error outranks progress.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Ready,
    Creating(String),
    Deleting(String),
    Deleted(String),
    Failed(String),
    DeletionFailed(String),
}

impl Readiness {
    const TYPE: &str = "ResourceGroupReady";
    /// Well within what the CRDs allow a message.
    const MESSAGE_LIMIT: usize = 2048;

    /// After a write that failed. The condition of a cluster that is being handed back is no longer Holdfast's.
    pub fn after_failure(cluster: &Cluster, error: String) -> Option<Self> {
        let failed = if cluster.is_terminating() { Self::DeletionFailed } else { Self::Failed };
        (cluster.manager() == Manager::Holdfast).then(|| failed(error))
    }

    /// `conditions` with this one set, or `None` if it is set already.
    pub fn set_in(&self, conditions: &[Value], now: jiff::Timestamp) -> Option<Vec<Value>> {
        let unready = |reason, severity, message: &str| {
            let message = &message[..message.floor_char_boundary(Self::MESSAGE_LIMIT)];
            json!({ "type": Self::TYPE, "status": "False", "reason": reason, "severity": severity, "message": message })
        };
        let mut wanted = match self {
            Self::Ready => json!({ "type": Self::TYPE, "status": "True" }),
            Self::Creating(message) => unready("Creating", "Info", message),
            Self::Deleting(message) => unready("Deleting", "Info", message),
            Self::Deleted(message) => unready("Deleted", "Info", message),
            Self::Failed(message) => unready("Failed", "Error", message),
            Self::DeletionFailed(message) => unready("DeletionFailed", "Error", message),
        };
        let current = conditions.iter().find(|condition| condition["type"] == Self::TYPE);
        wanted["lastTransitionTime"] = match current {
            Some(current) if current["status"] == wanted["status"] => current["lastTransitionTime"].clone(),
            _ => format!("{now:.0}").into(),
        };
        let others = conditions.iter().filter(|condition| condition["type"] != Self::TYPE);
        (current != Some(&wanted)).then(|| others.cloned().chain([wanted]).collect())
    }
}

/// The first few names in order, and a count of the rest.
pub fn few(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    names.sort();
    first_few(names, ", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_condition_keeps_its_neighbours_and_its_time() {
        let (noon, later) = ("2026-01-01T12:00:00.5Z".parse().unwrap(), "2026-01-01T13:00:00Z".parse().unwrap());
        let other = json!({"type": "VNetReady", "status": "True", "extra": 1});
        let creating = Readiness::Creating("a".into()).set_in(std::slice::from_ref(&other), noon).unwrap();
        assert_eq!(Readiness::Creating("a".into()).set_in(&creating, later), None);

        let failed = Readiness::Failed("é".repeat(20_000)).set_in(&creating, later).unwrap();
        assert_eq!(failed[0], other);
        assert_eq!(failed[1]["lastTransitionTime"], "2026-01-01T12:00:00Z");
        assert_eq!(failed[1]["message"].as_str().unwrap().len(), 2048);

        let ready = Readiness::Ready.set_in(&failed, later).unwrap();
        let expected =
            json!({"type": "ResourceGroupReady", "status": "True", "lastTransitionTime": "2026-01-01T13:00:00Z"});
        assert_eq!(ready, [other, expected]);
    }

    #[test]
    fn long_lists_are_counted() {
        assert_eq!(few(["b", "a"]), "a, b");
        assert_eq!(few(["e", "d", "c", "b", "a"]), "a, b, c, and 2 more");
    }
}
