//! From a census to its risks, worst first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use super::census::{Census, Tally};
use super::risk::{Cover, Risk, Subject, Topic};
use crate::cli::output;
use crate::model::{GroupResource, Loss, Safeguard, counted};
use crate::report::causes::Identity;

/// What is least covered comes first, and of that the largest. False comfort comes last.
pub fn rank(census: &Census) -> Vec<Risk> {
    let mut risks = [data, infrastructure, kinds, unprotected_claims, near_misses, idle_rules, not_enforced]
        .into_iter()
        .flat_map(|find| find(census))
        .collect::<Vec<_>>();
    risks.sort_by(|a, b| (severity(a), &a.subject).cmp(&(severity(b), &b.subject)));
    risks
}

fn severity(risk: &Risk) -> impl Ord + use<> {
    let Loss { bytes, volumes, nodes, finalized, namespaces, instances } = risk.loss;
    let size = (bytes, volumes, nodes, finalized, namespaces);
    (risk.is_false_comfort(), risk.covered_by, Reverse(size), risk.finding, Reverse(instances))
}

/// The volumes that are erased with their claims, under the topmost owner of each claim.
fn data(census: &Census) -> Vec<Risk> {
    let mut owners: BTreeMap<&Identity, (Loss, Cover)> = BTreeMap::new();
    for claim in &census.claims {
        let Some((bytes, age)) = census.erased_with(claim) else { continue };
        let undo = census.policy.undo();
        let kept = undo.keeps_volumes() && age >= undo.volumes.min_age.signed();
        let owner = census.holders(&claim.identity).pop().unwrap_or(&claim.identity);
        let (loss, cover) = owners.entry(owner).or_insert((Loss::default(), Cover::Protection));
        *loss += Loss::of_volume(bytes);
        *cover = Cover::strongest(census.protects(claim), false, kept).min(*cover);
    }
    let risk = |(owner, (loss, cover)): (&Identity, _)| {
        Risk::of_losing(Topic::Data, Subject::Object(owner.clone()), loss, cover)
    };
    owners.into_iter().map(risk).collect()
}

/// The topmost owners of Nodes and namespaces.
fn infrastructure(census: &Census) -> Vec<Risk> {
    let nodes = census.nodes.iter().map(|(uid, counts)| {
        (uid, usize::from(*counts), Tally { loss: Loss { nodes: 1, ..Loss::default() }, ..Tally::default() })
    });
    let namespaces = census.namespaces.iter().map(|(name, (identity, _))| {
        let mut tally = census.contents.get(name).copied().unwrap_or_default();
        tally.loss.namespaces = 1;
        (&identity.uid, 0, tally)
    });

    let mut owners: BTreeMap<&Identity, (Tally, usize)> = BTreeMap::new();
    for (uid, old_nodes, tally) in nodes.chain(namespaces) {
        let Some(top) = census.ancestors(uid).last() else { continue };
        let mut chain = census.ancestors(uid).map(|it| &it.uid).chain([uid]);
        let (total, all_old_nodes) = owners.entry(top).or_default();
        total.add(tally);
        total.any_protected |= chain.any(|uid| census.protected.contains(uid));
        *all_old_nodes += old_nodes;
    }
    let risk = |(owner, (tally, old_nodes)): (&Identity, (Tally, usize))| {
        let safeguard = census.enforces(Safeguard::OwnersOfInfrastructure) && (old_nodes > 1 || tally.safeguarded);
        let Loss { nodes, volumes, finalized, .. } = tally.loss;
        let undo = census.policy.undo().enabled && nodes + volumes + finalized == 0;
        let cover = Cover::strongest(tally.any_protected, safeguard, undo);
        Risk::of_losing(Topic::Infrastructure, Subject::Object(owner.clone()), tally.loss, cover)
    };
    owners.into_iter().map(risk).collect()
}

/// Kinds whose objects have an operator's finalizer, and CRDs in use.
fn kinds(census: &Census) -> Vec<Risk> {
    let mut risks = Vec::new();
    for (resource, tally) in &census.kinds {
        let Tally { loss, any_protected, safeguarded } = tally.all;
        let kind = || Subject::Kind { resource: resource.to_string(), kind: tally.kind.clone() };
        if loss.finalized > 0 {
            let loss = Loss { finalized: loss.finalized, ..Loss::default() };
            risks.push(Risk::of_losing(
                Topic::Finalizers,
                kind(),
                loss,
                Cover::strongest(tally.exposed == 0, false, false),
            ));
        }
        if census.is_custom(resource) {
            let definition = census.definitions.get(resource);
            let protected = any_protected || definition.is_some_and(|it| census.protected.contains(&it.uid));
            let undo = census.policy.undo();
            let undo = undo.enabled && !undo.exclude.contains(resource) && loss.finalized == 0;
            let subject = definition.cloned().map_or_else(kind, Subject::Object);
            risks.push(Risk::of_losing(Topic::CrdInUse, subject, loss, Cover::strongest(protected, safeguarded, undo)));
        }
    }
    risks
}

fn unprotected_claims(census: &Census) -> Vec<Risk> {
    let mut owners: BTreeMap<&Identity, usize> = BTreeMap::new();
    for claim in census.claims.iter().filter(|claim| !census.protects(claim)) {
        let mut users = census.holders(&claim.identity).into_iter().take(1).chain(&claim.mounted_by);
        if let Some(owner) = users.find_map(|it| census.protector(it)).or_else(|| census.protected_namespace(claim)) {
            *owners.entry(owner).or_default() += 1;
        }
    }
    let risk = |(owner, claims): (&Identity, usize)| {
        let message = format!("{} is protected, but not its {}", output::identity(owner), counted(claims, "claim"));
        Risk::false_comfort(Topic::UnprotectedClaims, Subject::Object(owner.clone()), message)
    };
    owners.into_iter().map(risk).collect()
}

/// A slip in a template is told once, of the topmost owner, and not of each Pod.
fn near_misses(census: &Census) -> Vec<Risk> {
    let mut slips: BTreeMap<_, _> = census.near_misses.iter().map(|(object, slip)| (object, slip)).collect();
    let is_labelled = |it: &Identity| census.protected.contains(&it.uid) || census.unenforced.contains(&it.uid);
    for (uid, slip) in census.copied_near_misses.iter().filter(|(uid, _)| !census.ancestors(uid).any(is_labelled)) {
        if let Some(owner) = census.ancestors(uid).last() {
            slips.entry(owner).or_insert(slip);
        }
    }
    let risk = |(object, slip): (&Identity, &String)| {
        let message = format!("{} has {slip}", output::identity(object));
        Risk::false_comfort(Topic::NearMiss, Subject::Object(object.clone()), message)
    };
    slips.into_iter().map(risk).collect()
}

/// In one namespace, only a rule for resources that the cluster lacks is known to match nothing.
fn idle_rules(census: &Census) -> Vec<Risk> {
    let mut risks = Vec::new();
    for rule in census.policy.rules() {
        let unserved: Vec<_> = rule.resources.iter().filter(|it| !census.serves(it)).collect();
        let resources: HashSet<GroupResource> = rule.resources.iter().cloned().collect();
        let seen_whole = census.scope.is_none() && census.unread.is_disjoint(&resources);
        let idle = unserved.len() == rule.resources.len() || seen_whole && !census.matched_rules.contains(&rule.name);
        let message = match (idle, unserved.first()) {
            (true, None) => format!("rule {} matches nothing", rule.name),
            (true, Some(resource)) => format!("rule {} matches nothing: the cluster has no {resource}", rule.name),
            (false, Some(resource)) => format!("rule {} names {resource}, which the cluster does not have", rule.name),
            (false, None) => continue,
        };
        risks.push(Risk::false_comfort(Topic::IdleRule, Subject::Rule { rule: rule.name.clone() }, message));
    }
    risks
}

fn not_enforced(census: &Census) -> Vec<Risk> {
    let objects = counted(census.unenforced.len(), "object");
    let message = match census.absent {
        true => format!("Holdfast is not installed, so the label on {objects} protects nothing"),
        false => format!("the protection of {objects} is in warn mode, and refuses nothing"),
    };
    let risk = Risk::false_comfort(Topic::NotEnforced, Subject::Installation {}, message);
    let unenforceable = census.unenforceable.iter().map(|object| {
        let message = format!("Kubernetes asks no webhook before it deletes {}", output::identity(object));
        Risk::false_comfort(Topic::NotEnforced, Subject::Object(object.clone()), message)
    });
    (!census.unenforced.is_empty()).then_some(risk).into_iter().chain(unenforceable).collect()
}
