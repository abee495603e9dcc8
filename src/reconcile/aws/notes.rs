//! What a cluster's Events say about a plan and a sweep.

use std::collections::BTreeMap;
use std::time::Duration;

use super::error::Class;
use super::ownership::Spared;
use super::plan::{Plan, PlannedAction};
use super::resource::{AwsResource, ResourceKind};
use super::sweep::SweepResult;
use crate::controller::{Failure, Pass};
use crate::report::prose::first_few;

/// AWS may keep a deleted balancer's interfaces this long.
const LONGEST_LINGERING: Duration = Duration::from_secs(60 * 60);
/// By then, a refusal that nothing in the plan explains is not mere lag.
const LONGEST_LAG: Duration = Duration::from_secs(30);

/// `age` is that of the cluster's deletion.
pub fn report(plan: &Plan, age: Duration, pass: &Pass) {
    let (mut waiting, mut blocked, mut spared, mut volumes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for entry in &plan.entries {
        let resource = &entry.resource;
        match &entry.action {
            PlannedAction::Delete | PlannedAction::Spare(Spared::OtherVpc(_) | Spared::Capa | Spared::UnknownKind) => {}
            PlannedAction::Wait(why) if age < LONGEST_LINGERING => waiting.push(format!("{resource}: {why}")),
            PlannedAction::Wait(why) | PlannedAction::Blocked(why) => blocked.push(format!("{resource}: {why}")),
            PlannedAction::Spare(why) if resource.kind == ResourceKind::Volume => {
                volumes.push(format!("{resource}: {why}"))
            }
            PlannedAction::Spare(why) => spared.push(format!("{resource}: {why}")),
        }
    }
    for (reason, notes) in [("CollectionWaiting", waiting), ("ResourcesSpared", spared), ("VolumesSpared", volumes)] {
        if !notes.is_empty() {
            pass.inform(reason, first_few(notes, "; "));
        }
    }
    if !blocked.is_empty() {
        pass.warn("CollectionBlocked", first_few(blocked, "; "));
    }
}

/// What is merely in use is waited for. Any other failure fails the pass, which is retried with backoff.
pub fn conclude(outcomes: &[(AwsResource, SweepResult)], age: Duration, pass: &Pass) -> Result<(), Failure> {
    let (mut deleted, mut in_use, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (resource, outcome) in outcomes {
        match outcome {
            SweepResult::Deleted => deleted.push(resource),
            SweepResult::Failed(error) if error.class != Class::InUse => failed.push(format!("{resource}: {error}")),
            _ => in_use.push(format!("{resource}: {outcome}")),
        }
    }
    // Calls end in any order, and the same note must not become a new Event.
    in_use.sort();
    failed.sort();
    if !deleted.is_empty() {
        pass.inform("ResourcesDeleted", format!("Deleted {}", tally(&deleted)));
    }
    if !in_use.is_empty() && deleted.is_empty() && age >= LONGEST_LAG {
        pass.warn("CollectionBlocked", first_few(&in_use, "; "));
    } else if !in_use.is_empty() {
        pass.inform("CollectionWaiting", first_few(&in_use, "; "));
    }
    if failed.is_empty() { Ok(()) } else { Err(Failure { reason: "CollectionFailed", note: first_few(failed, "; ") }) }
}

/// Such as `2 network-load-balancer, 1 security-group`.
pub fn tally(resources: &[&AwsResource]) -> String {
    let mut counts: BTreeMap<ResourceKind, usize> = BTreeMap::new();
    for resource in resources {
        *counts.entry(resource.kind).or_default() += 1;
    }
    let counts: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {}", kind.as_str())).collect();
    if counts.is_empty() { "nothing".to_owned() } else { counts.join(", ") }
}
