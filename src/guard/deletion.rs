//! The verdict on a DELETE.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::confirmation::{CONTROLLER_GRACE, Occasion};
use super::policy::{Policy, Protection, Source};
use super::verdict::{Act, Actor, Objection, Outcome, Verdict};
use crate::model::Graph;
use crate::model::{Level, Mode};
use crate::model::{Object, Role};

pub struct Deletion<'a> {
    pub root: &'a Arc<Object>,
    pub actor: &'a Actor<'a>,
    /// Whether the request asks to orphan the root's dependents, if it says.
    pub asks_to_orphan: Option<bool>,
}

impl Deletion<'_> {
    /// As the API server decides it: the request, then a finalizer set earlier, then the kind's default.
    pub fn orphans(&self) -> bool {
        let root = self.root;
        let by_default = root.resource.is("batch", "jobs") || root.resource.is("", "replicationcontrollers");
        let unasked = root.has_finalizer("orphan") || by_default && !root.has_finalizer("foregroundDeletion");
        self.asks_to_orphan.unwrap_or(unasked)
    }

    /// Whether this is a controller clearing up after a root that is gone, which left no time to judge by.
    fn finishes_another(&self) -> bool {
        // Each CSI driver deletes released volumes under a ServiceAccount of its own.
        let reclaims = self.root.volume.as_ref().is_some_and(|volume| volume.erases && volume.claim.is_none());
        matches!(self.actor.controller(), Some("" | "generic-garbage-collector" | "persistent-volume-binder"))
            || reclaims && self.actor.username.starts_with("system:serviceaccount:")
    }

    pub fn judge(&self, policy: &Policy, graph: &Graph, now: Timestamp) -> Verdict {
        let mut verdict = Verdict::new(Act::Delete);
        if self.root.is_terminating() {
            return verdict;
        }
        let mut occasion = Occasion::new(&self.actor.username, now, policy.confirmation_ttl().signed());
        for (ancestor, begun) in graph.deletions_begun(self.root) {
            // The collector may have begun it on its grace, and then others must be able to finish.
            let grace = if graph.is_abandoned(ancestor) { CONTROLLER_GRACE } else { SignedDuration::ZERO };
            occasion.begun.push(begun.saturating_sub(grace).unwrap_or(begun));
        }
        if self.finishes_another() {
            occasion.grace = CONTROLLER_GRACE;
        }

        let mut stragglers = 0;
        let cascade = graph.cascade(self.root, self.orphans());
        for (position, object) in cascade.objects().enumerate().filter(|(_, object)| !object.is_terminating()) {
            let mut protections = policy.protections(object, graph.namespace_labels(object));
            if position == 0 {
                verdict.warn_of_odd_label(&protections);
            } else {
                let sticks = |it: &Protection| {
                    !it.cascade && it.mode == Mode::Enforce && occasion.check(object, it.level).is_err()
                };
                stragglers += usize::from(protections.iter().any(sticks));
                protections.retain(|protection| protection.cascade);
            }
            verdict.weigh(object, &protections, |level| occasion.check(object, level), || cascade.path_to(position));
        }
        if stragglers > 0 && self.root.role() == Role::Namespace && verdict.outcome() != Outcome::Denied {
            verdict.warnings.push(format!(
                "the namespace stays Terminating until what rules without cascade protect is confirmed ({stragglers} in all)"
            ));
        }
        verdict
    }

    pub fn takes_holdfasts_namespace(&self, policy: &Policy) -> bool {
        self.root.role() == Role::Namespace && self.root.name() == policy.installation().namespace
    }
}

/// Without its Pods, a webhook configuration that fails closed would keep any namespace from being deleted.
pub fn refuse_own_namespace(policy: &Policy) -> Verdict {
    let protection = Protection {
        source: Source::Rule("holdfast.dev/self".into()),
        level: Level::Single,
        mode: policy.mode(),
        cascade: false,
    };
    Verdict { objection: Some((Objection::OwnNamespace, protection)), ..Verdict::new(Act::Delete) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::Outcome::{Allowed, Confirmed, Denied, Warned};
    use crate::guard::examples::{actor, graph, minutes, object, policy};

    const COLLECTOR: &str = "system:serviceaccount:kube-system:generic-garbage-collector";

    fn judge(settings: &str, user: &str, root: &Object, around: &[&Object]) -> Verdict {
        let deletion = Deletion { root: &Arc::new(root.clone()), actor: &actor(user), asks_to_orphan: None };
        deletion.judge(&policy(settings), &graph(around.iter().copied().chain([root])), minutes(0))
    }

    fn outcome(user: &str, root: &Object, around: &[&Object]) -> Outcome {
        judge("", user, root, around).outcome()
    }

    #[test]
    fn a_protected_object_needs_its_confirmation_unless_it_is_terminating() {
        let secret = object("secrets", "a/x");
        assert_eq!(outcome("alice", &secret, &[]), Allowed);
        let secret = secret.protected("true");
        assert_eq!(outcome("alice", &secret, &[]), Denied);
        assert_eq!(outcome(COLLECTOR, &secret, &[]), Denied);
        assert_eq!(outcome("alice", &secret.clone().confirmed(0), &[]), Confirmed);
        assert_eq!(outcome("alice", &secret.terminating(-1), &[]), Allowed);
    }

    #[test]
    fn the_strictest_enforced_rule_denies_and_a_stricter_one_in_warn_mode_warns() {
        let rules = "rules: [{name: r, resources: [secrets], confirmation: dual, mode: warn}]";
        let secret = object("secrets", "a/x").protected("true");
        assert_eq!(judge(rules, "alice", &secret, &[]).outcome(), Denied);
        assert_eq!(judge(rules, "alice", &secret.clone().confirmed(0), &[]).outcome(), Warned);
        assert_eq!(judge(rules, "alice", &secret.confirmed(0).signed("bob"), &[]).outcome(), Confirmed);
    }

    #[test]
    fn a_chain_of_every_edge_is_followed_and_reported() {
        let definition = object("customresourcedefinitions.apiextensions.k8s.io", "tenants.example.com");
        let tenant = object("tenants.example.com", "acme");
        let namespace = object("namespaces", "shop").owned_by(&tenant);
        let claim = object("persistentvolumeclaims", "shop/data");
        let volume = object("persistentvolumes", "disk").bound_to(&claim, true).protected("true");

        let verdict = judge("", "alice", &definition.confirmed(0), &[&tenant, &namespace, &claim, &volume]);
        let [blocker] = &verdict.blockers[..] else { panic!("{verdict:?}") };
        let via: Vec<_> = blocker.via.iter().map(|object| object.name()).collect();
        assert_eq!(via, ["tenants.example.com", "acme", "shop", "data"]);
        assert_eq!(outcome("alice", &claim, &[&volume.bound_to(&claim, false)]), Allowed);
    }

    #[test]
    fn a_rule_without_cascade_blocks_only_direct_deletions() {
        let rules = "rules: [{name: r, resources: [secrets], cascade: false}]";
        let secret = object("secrets", "a/x");
        assert_eq!(judge(rules, "alice", &object("namespaces", "a"), &[&secret]).outcome(), Allowed);
        assert_eq!(judge(rules, "alice", &secret, &[]).outcome(), Denied);
    }

    #[test]
    fn a_job_orphans_by_default() {
        let job = object("jobs.batch", "a/job");
        assert_eq!(outcome("alice", &job, &[&object("secrets", "a/x").owned_by(&job).protected("true")]), Allowed);
    }

    #[test]
    fn a_deletion_under_way_judges_confirmations_at_its_start() {
        let owner = object("configmaps", "a/owner");
        let secret = object("secrets", "a/x").owned_by(&owner).protected("true").confirmed(-600);
        for (begun, expected) in [(-590, Confirmed), (-580, Denied)] {
            assert_eq!(outcome("alice", &secret, &[&object("namespaces", "a").terminating(begun)]), expected);
            assert_eq!(outcome("alice", &secret, &[&owner.clone().terminating(begun)]), expected);
        }
    }

    #[test]
    fn a_namespace_that_the_collector_deleted_on_its_grace_drains() {
        let tenant = object("tenants.example.com", "acme");
        let secret = Arc::new(object("secrets", "a/x").protected("true").confirmed(-30));
        let mut around = graph([&object("namespaces", "a").owned_by(&tenant).terminating(-10)]);
        let deletion = Deletion { root: &secret, actor: &actor("alice"), asks_to_orphan: None };
        assert_eq!(deletion.judge(&policy(""), &around, minutes(0)).outcome(), Denied);
        around.mark_gone(tenant.uid());
        assert_eq!(deletion.judge(&policy(""), &around, minutes(0)).outcome(), Confirmed);
    }

    #[test]
    fn only_the_collector_and_volume_controllers_get_an_hours_grace() {
        let secret = |at| object("secrets", "a/x").protected("true").confirmed(at);
        assert_eq!(outcome(COLLECTOR, &secret(-74), &[]), Confirmed);
        assert_eq!(outcome(COLLECTOR, &secret(-75), &[]), Denied);
        assert_eq!(outcome("system:serviceaccount:kube-system:namespace-controller", &secret(-20), &[]), Denied);

        let claim = object("persistentvolumeclaims", "a/data");
        let mut volume = object("persistentvolumes", "disk").bound_to(&claim, true).protected("true").confirmed(-20);
        assert_eq!(outcome("system:serviceaccount:csi:provisioner", &volume, &[]), Denied);
        volume.volume.as_mut().unwrap().claim = None;
        assert_eq!(outcome("system:serviceaccount:csi:provisioner", &volume, &[]), Confirmed);
        assert_eq!(outcome("alice", &volume, &[]), Denied);
    }
}
