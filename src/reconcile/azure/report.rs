//! What deleting a cluster would do to its groups, and what its owner should know before that.

use jiff::{SignedDuration, Timestamp};

use super::aso::{AsoObject, POLICY, PRE_PAUSE_POLICY, ReconcilePolicy};
use super::cluster::{CAPZ_AKS_FINALIZER, FINALIZER, MANAGED_BY, Manager};
use super::retention::{RetainReason, Situation};
use super::step::few;
use super::teardown::deletion_failure;

/// Azure takes a quarter of an hour over a full group.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(30);

#[derive(Debug)]
pub struct Forecast<'a> {
    pub group: &'a AsoObject,
    pub owned: bool,
    /// `None` means that the group would be destroyed.
    pub keep: Option<RetainReason>,
    pub note: String,
}

#[derive(Debug)]
pub struct Hazard {
    pub reason: &'static str,
    pub note: String,
}

fn groups(situation: Situation<'_>) -> impl Iterator<Item = &AsoObject> {
    situation.named_groups().chain(situation.unnamed_groups())
}

pub fn forecasts(situation: Situation<'_>) -> Vec<Forecast<'_>> {
    let forecast = |group| {
        let (owned, keep) = (situation.owns(group), keep(situation, group));
        let policy = group.resumed_policy();
        let effective = policy.effective(situation.facts.namespace_policy);
        let outcome = match &keep {
            None => format!("destroys the Azure group {:?} and all in it", group.azure_name()),
            Some(why) => format!("retains the Azure group {:?}, because {why}", group.azure_name()),
        };
        let note = format!(
            "Deleting this cluster {outcome} (ResourceGroup {}: {}, policy {}{})",
            group.name(),
            if owned { "owned" } else { "foreign" },
            policy.name(),
            if effective == policy { String::new() } else { format!(", taken as {}", effective.name()) },
        );
        Forecast { group, owned, keep, note }
    };
    // Until Azure has a group that Holdfast is creating, "retained" would be true and would mislead.
    let managing = situation.cluster.manager() == Manager::Holdfast;
    let is_new = |group: &AsoObject| managing && situation.owns(group) && group.status.id.is_none();
    groups(situation).filter(|group| !is_new(group)).map(forecast).collect()
}

fn keep(situation: Situation<'_>, group: &AsoObject) -> Option<RetainReason> {
    let cluster = situation.cluster;
    let refers_to = |uid: &str| group.owners().iter().any(|owner| owner.uid == uid);
    // Kubernetes collects an object with its owner, controller or not. Holdfast cuts only the references to it.
    let deleted = cluster.owner().is_some_and(|owner| refers_to(&owner.uid));
    let held = cluster.has_finalizer(FINALIZER);
    let deleted = match cluster.manager() {
        Manager::Holdfast if held && situation.owns(group) => return situation.reason_to_retain(group),
        Manager::Holdfast if held => deleted,
        _ => deleted || situation.owns(group) || refers_to(cluster.uid()),
    };
    let policy = group.resumed_policy();
    if !deleted {
        Some(RetainReason::Foreign)
    } else if !policy.destroys(situation.facts.namespace_policy) {
        Some(RetainReason::Policy(policy.effective(situation.facts.namespace_policy)))
    } else {
        let protected = || RetainReason::Protected("Holdfast refuses its deletion until that is confirmed".to_owned());
        (group.has_protection_label() && !situation.facts.only_warns).then(protected)
    }
}

pub fn hazards(situation: Situation<'_>, now: Timestamp) -> Vec<Hazard> {
    let (cluster, facts) = (situation.cluster, situation.facts);
    let mut hazards = Vec::new();
    let mut warn = |reason, note: String| hazards.push(Hazard { reason, note });

    for group in groups(situation) {
        group_hazards(situation, group, &mut warn);
    }
    if let [main, network] = &cluster.group_specs()[..]
        && main.object_name == network.object_name
        && situation.group(main).is_none()
    {
        warn("NameCollision", collision(&main.azure_name, &network.azure_name, &main.object_name));
    }
    for spec in cluster.group_specs() {
        if let Some(flaw) = spec.flaw() {
            warn("InvalidGroupName", format!("The group name {:?} {flaw}", spec.azure_name));
        }
    }
    for group in situation.unnamed_groups().filter(|_| cluster.manager() == Manager::Capz) {
        let loss = if keep(situation, group).is_none() { ", which destroys the Azure group" } else { "" };
        warn("GroupNoLongerNamed", format!("The spec no longer names {group}. CAPZ will delete it{loss}"));
    }
    for secret in &facts.missing_secrets {
        let note = format!("The operator can neither change nor delete anything without the Secret {secret:?}");
        warn("CredentialMissing", note);
    }
    if facts.move_misses_groups && situation.dependents().next().is_some() {
        let note = "clusterctl move would leave the ResourceGroups behind: their CRD lacks the label \
                    clusterctl.cluster.x-k8s.io";
        warn("MoveMissesGroups", note.to_owned());
    }
    if cluster.asks_for_holdfast() && cluster.manager() == Manager::Capz {
        let note = format!("Holdfast only observes while CAPZ holds its finalizer {CAPZ_AKS_FINALIZER}");
        warn("StillManagedByCAPZ", note);
    }
    if let Some(blocker) = stuck_on(situation, now) {
        warn("DeletionStuck", format!("The deletion is held up by {blocker}"));
    }
    hazards
}

fn collision(one: &str, other: &str, object: &str) -> String {
    format!("The Azure groups {one:?} and {other:?} both need the object name {object}")
}

fn group_hazards(situation: Situation<'_>, group: &AsoObject, warn: &mut impl FnMut(&'static str, String)) {
    let (cluster, name) = (situation.cluster, group.azure_name());
    if let Some(other) = situation.collision(group) {
        warn("NameCollision", collision(name, &other, group.name()));
    }

    let destroyed = keep(situation, group).is_none();
    if destroyed || (situation.owns(group) && group.intended_policy() == ReconcilePolicy::Manage) {
        let outcome = if destroyed { "Deleting this cluster destroys" } else { "This cluster owns" };
        if let Some(other) = situation.topology.sharer(cluster, group) {
            warn("GroupShared", format!("{outcome} the Azure group {name:?}, which {other} also uses"));
        }
        let mut foreign = situation.topology.contents(group);
        foreign.retain(|inside| !situation.owns(inside) && !situation.is_agent_pool(inside));
        if !foreign.is_empty() {
            warn("ForeignResources", format!("{outcome} the Azure group {name:?}, which holds {}", few(foreign)));
        }
    }

    let policy = group.resumed_policy();
    if matches!(policy, ReconcilePolicy::Absent | ReconcilePolicy::Unknown)
        && policy.destroys(situation.facts.namespace_policy)
    {
        let note = format!("{group} has no valid {POLICY}. It is not managed, yet deleting it destroys {name:?}");
        warn("PolicyUnset", note);
    }

    // Holdfast itself restores a saved policy, and overwrites none.
    if cluster.manager() == Manager::Capz && situation.owns(group) && !situation.is_paused() {
        if group.annotation(PRE_PAUSE_POLICY).is_some() {
            warn(
                "StalePause",
                format!("{group} still has a policy saved by a pause, though the cluster is not paused"),
            );
        } else if !destroyed
            && policy != ReconcilePolicy::Manage
            && cluster.cluster_name().is_some_and(|c| group.is_tagged_for(c))
        {
            warn(
                "PolicyWillBeReset",
                format!("CAPZ will set {group} to manage, because Azure shows it tagged as owned"),
            );
        }
    }
}

fn stuck_on(situation: Situation<'_>, now: Timestamp) -> Option<String> {
    let since = situation.cluster.metadata.deletion_timestamp.as_ref()?.0;
    let failures = situation.dependents().filter_map(|r| Some(format!("{r}: {}", deletion_failure(r)?)));
    if let Some(failure) = failures.min() {
        return Some(failure);
    }
    if let Some(owner) = situation.awaited_owner() {
        let way_out = format!("To let this object go and keep the groups, remove its annotation {MANAGED_BY}");
        return Some(format!("the Cluster {owner}, which is not being deleted. {way_out}"));
    }
    (now.duration_since(since) >= STUCK_AFTER).then(|| {
        let going: Vec<&AsoObject> = situation.dependents().filter(|resource| resource.is_terminating()).collect();
        if situation.is_paused() {
            "the cluster's pause".to_owned()
        } else if !situation.facts.machines.is_empty() {
            few(&situation.facts.machines)
        } else if !going.is_empty() {
            few(going)
        } else {
            format!("the finalizers {}", few(situation.cluster.metadata.finalizers.iter().flatten()))
        }
    })
}
