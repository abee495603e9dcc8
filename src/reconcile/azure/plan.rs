//! What to write next for one cluster.

use serde_json::json;

use super::aso::{ADOPTED, POLICY, PRE_PAUSE_POLICY, Policy, Resource, SHIELDED, STATE};
use super::cluster::{BLOCK_MOVE, FINALIZER, Manager};
use super::fate::{Keep, Situation};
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
        return teardown::retain_all(situation, &Keep::Moving);
    }
    if cluster.manager() != Manager::Holdfast {
        return teardown::retain_all(situation, &Keep::OptedOut);
    }
    if cluster.has_finalizer("orphan") {
        return teardown::retain_all(situation, &Keep::Orphaning);
    }
    let waiting = |steps, what| Plan { steps, readiness: Some(Readiness::Deleting(what)), ..Plan::default() };
    if situation.is_paused() {
        return waiting(pause(situation), "waiting until the cluster is unpaused".to_owned());
    }
    if cluster.cluster_name().is_none() {
        return teardown::retain_all(situation, &Keep::Nameless);
    }
    let resumed = resume(situation);
    if !resumed.is_empty() {
        return resumed.into();
    }
    if !situation.facts.machines.is_empty() {
        let shields = situation.owned().filter_map(|resource| shield(situation, resource)).collect();
        return waiting(shields, format!("waiting for {} to go", few(&situation.facts.machines)));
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
            (Policy::Skip, Some(_)) => return None,
            // A wish to keep the resource counts even if it was made during the pause.
            (Policy::DetachOnDelete, _) | (_, None) => current,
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
        if resource.policy() == Policy::Skip {
            annotations[POLICY] = json!((!saved.is_empty()).then_some(saved));
        }
        Some(Step::annotate(resource, annotations, "Resumed", format!("resume {resource}")))
    });
    restored.collect()
}

/// A foreground deletion, or that of the namespace, deletes the objects without waiting for any finalizer.
/// So what others depend on is set to `detach-on-delete` ahead of time, and set back when they no longer do.
pub fn shield<'a>(situation: Situation<'a>, resource: &'a Resource) -> Option<Step<'a>> {
    let shielded = resource.annotation(STATE) == Some(SHIELDED);
    if !situation.lets_go(resource, resource.intended_policy()) {
        let note = format!("leave the reconcile policy of {resource} as it was set");
        return shielded.then(|| Step::annotate(resource, json!({ STATE: ADOPTED }), "Unshielded", note));
    }
    match situation.collateral(resource) {
        Some(why) if situation.lets_go(resource, resource.policy()) => {
            let note = format!("set {resource} to detach-on-delete, because {why}");
            Some(Step::annotate(resource, json!({ POLICY: "detach-on-delete", STATE: SHIELDED }), "Shielded", note))
        }
        None if shielded => {
            let note = format!("set {resource} back to manage, because nothing else depends on it");
            let patch = json!({ "metadata": { "annotations": { POLICY: "manage", STATE: ADOPTED } } });
            Some(Step::new(Write::Unshield(resource, patch), "Unshielded", note))
        }
        _ => None,
    }
}
