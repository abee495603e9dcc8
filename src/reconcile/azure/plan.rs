//! What to write next for one cluster.

use serde_json::json;

use super::aso::{POLICY, PRE_PAUSE_POLICY, ReconcilePolicy};
use super::cluster::{BLOCK_MOVE, FINALIZER, Manager};
use super::retention::{RetainReason, Situation};
use super::shield::shield_all;
use super::step::{Plan, Readiness, Step, Write, few};
use super::{provision, teardown};

pub fn plan(situation: Situation<'_>) -> Plan<'_> {
    let cluster = situation.cluster;
    let (held, managed) = (cluster.has_finalizer(FINALIZER), cluster.manager() == Manager::Holdfast);
    match (cluster.is_terminating(), held, managed) {
        (true, true, _) => deleting(situation),
        (false, _, true) => living(situation),
        (false, true, false) => hand_back(situation),
        (true, false, _) | (false, false, false) => Plan::default(),
    }
}

fn living(situation: Situation<'_>) -> Plan<'_> {
    let cluster = situation.cluster;
    if situation.is_paused() || situation.is_moving() {
        return pause(situation).into();
    }
    let Some(cluster_name) = cluster.cluster_name() else {
        let waiting = Readiness::Creating("waiting for a Cluster to own this object".to_owned());
        return Plan { readiness: Some(waiting), ..Plan::default() };
    };
    let resumed = resume(situation);
    let mut plan = if resumed.is_empty() { provision::plan(situation, cluster_name) } else { resumed.into() };

    // Both come before the first group: it must never exist unguarded.
    let hold = (!cluster.has_finalizer(FINALIZER))
        .then(|| Step::new(Write::Hold, "Managing", "manage this cluster's resource groups"));
    let block = cluster.annotation(BLOCK_MOVE).is_none().then(|| {
        Step::new(Write::BlockMove(true), "MoveBlocked", "make clusterctl move wait until the groups are paused")
    });
    plan.steps.splice(..0, hold.into_iter().chain(block));
    plan
}

fn deleting(situation: Situation<'_>) -> Plan<'_> {
    let cluster = situation.cluster;
    if situation.is_moving() {
        return teardown::retain_all(situation, &RetainReason::Moving);
    }
    if cluster.manager() != Manager::Holdfast {
        return teardown::retain_all(situation, &RetainReason::OptedOut);
    }
    if cluster.is_orphaning() {
        return teardown::retain_all(situation, &RetainReason::Orphaning);
    }
    let waiting = |steps, what| Plan { steps, readiness: Some(Readiness::Deleting(what)), ..Plan::default() };
    if situation.is_paused() {
        return waiting(pause(situation), "waiting until the cluster is unpaused".to_owned());
    }
    if cluster.cluster_name().is_none() {
        return teardown::retain_all(situation, &RetainReason::Nameless);
    }
    let resumed = resume(situation);
    if !resumed.is_empty() {
        return resumed.into();
    }
    if !situation.facts.machines.is_empty() {
        return waiting(shield_all(situation), format!("waiting for {} to go", few(&situation.facts.machines)));
    }
    if let Some(owner) = situation.awaited_owner() {
        return waiting(shield_all(situation), format!("waiting until the Cluster {owner} is deleted too"));
    }
    teardown::plan(situation)
}

/// Whoever manages the cluster now finds its groups as they are.
fn hand_back(situation: Situation<'_>) -> Plan<'_> {
    let cluster = situation.cluster;
    let unblock = cluster.annotation(BLOCK_MOVE).map(|_| unblock_move());
    let release = Step::new(Write::Release, "Released", "stop managing this cluster's resource groups");
    unblock.into_iter().chain([release]).collect::<Vec<_>>().into()
}

fn unblock_move<'a>() -> Step<'a> {
    Step::new(Write::BlockMove(false), "MoveUnblocked", "let clusterctl move go ahead")
}

/// Stops the operator from writing, so that two management clusters never do at once.
fn pause(situation: Situation<'_>) -> Vec<Step<'_>> {
    let parked = situation.owned().filter_map(|resource| {
        let current = resource.annotation(POLICY).unwrap_or_default();
        let saved = match (resource.policy(), resource.annotation(PRE_PAUSE_POLICY)) {
            (ReconcilePolicy::Skip, Some(_)) => return None,
            // A wish to keep the resource counts even if it was made during the pause.
            (ReconcilePolicy::DetachOnDelete, _) | (_, None) => current,
            (_, Some(saved)) => saved,
        };
        let annotations = json!({ POLICY: "skip", PRE_PAUSE_POLICY: saved });
        Some(Step::annotate(resource, annotations, "Paused", format!("pause {resource}")))
    });
    parked.chain(situation.cluster.annotation(BLOCK_MOVE).map(|_| unblock_move())).collect()
}

fn resume(situation: Situation<'_>) -> Vec<Step<'_>> {
    let restored = situation.owned().filter_map(|resource| {
        let saved = resource.annotation(PRE_PAUSE_POLICY)?;
        let mut annotations = json!({ PRE_PAUSE_POLICY: null });
        if resource.policy() == ReconcilePolicy::Skip {
            annotations[POLICY] = json!((!saved.is_empty()).then_some(saved));
        }
        Some(Step::annotate(resource, annotations, "Resumed", format!("resume {resource}")))
    });
    restored.collect()
}
