//! The verdict on an UPDATE: weakening protection needs a confirmation, and a confirmation must be honest.

use std::sync::Arc;

use jiff::Timestamp;

use super::confirmation::{self, CONTROLLER_GRACE, Occasion, Problem};
use super::policy::{LABEL, Policy, Protection, inherits_labels};
use super::verdict::{Act, Actor, Objection, Verdict};
use crate::config::Rule;
use crate::model::Graph;
use crate::model::{GroupResource, Level, Mode};
use crate::model::{Object, Role};

pub struct Update<'a> {
    pub old: &'a Arc<Object>,
    pub new: &'a Arc<Object>,
    pub actor: &'a Actor<'a>,
}

impl Update<'_> {
    /// For a namespace that leaves rules: the resources whose objects in it may lose protection.
    pub fn resources_uncovered<'p>(&self, policy: &'p Policy) -> Vec<&'p GroupResource> {
        let mut resources: Vec<_> = self.rules_left(policy).flat_map(|rule| &rule.resources).collect();
        resources.sort_unstable();
        resources.dedup();
        resources
    }

    /// Whether this takes a namespace out of rules, none of which is enforced.
    pub fn leaves_only_trials(&self, policy: &Policy) -> bool {
        self.rules_left(policy).map(|rule| rule.mode).max() == Some(Mode::Warn)
    }

    fn rules_left<'p>(&self, policy: &'p Policy) -> impl Iterator<Item = &'p Rule> {
        policy.rules().iter().filter(|rule| {
            self.old.role() == Role::Namespace
                && rule.namespace_selector.matches(&self.old.metadata.labels)
                && !rule.namespace_selector.matches(&self.new.metadata.labels)
        })
    }

    /// Whether the object carries a confirmation in the writer's name.
    pub fn is_signed_by_writer(&self) -> bool {
        self.new.metadata.annotations.confirmed_by.as_deref() == Some(&self.actor.username)
    }

    /// `graph` holds the object's namespace and ancestors, and what [`Self::resources_uncovered`] asks for.
    pub fn judge(&self, policy: &Policy, graph: &Graph, now: Timestamp) -> Verdict {
        let occasion = Occasion::new(&self.actor.username, now, policy.confirmation_ttl().signed());
        let mut verdict = Verdict::new(Act::Relabel);
        if !self.old.is_terminating() {
            let before = policy.protections(self.old, graph.namespace_labels(self.old));
            let after = policy.protections(self.new, graph.namespace_labels(self.new));
            verdict.warn_of_odd_label(&after);
            verdict.objection = self.objection(policy, graph, &occasion, &before, &after);

            let at_stake = match self.volume_change() {
                Some(act) => {
                    verdict.act = act;
                    before
                }
                None if self.is_adoption() => lost(before.into_iter().skip(1), &after),
                None => lost(before, &after),
            };
            verdict.weigh(self.old, &at_stake, |level| occasion.check(self.old, level), Vec::new);
        }

        let mut contents: Vec<_> = graph.objects().filter(|object| self.holds(object)).collect();
        contents.sort_unstable_by_key(|object| (&object.kind, object.name()));
        for object in contents {
            let before = policy.protections(object, Some(&self.old.metadata.labels));
            let at_stake = lost(before, &policy.protections(object, Some(&self.new.metadata.labels)));
            if !at_stake.is_empty() {
                verdict.act = Act::RelabelNamespace;
            }
            verdict.weigh(object, &at_stake, |level| occasion.check(object, level), || vec![self.old.clone()]);
        }
        verdict
    }

    fn holds(&self, object: &Object) -> bool {
        self.old.role() == Role::Namespace && object.namespace() == Some(self.old.name()) && !object.is_terminating()
    }

    fn volume_change(&self) -> Option<Act> {
        let (old, new) = (self.old.volume.as_ref()?, self.new.volume.as_ref()?);
        if new.erases && !old.erases {
            return Some(Act::ChangeReclaimPolicy);
        }
        // A reference to a claim that is gone, as in a restored manifest, gets an unbound volume reclaimed.
        let binds = self.actor.controller().is_some() || self.actor.username == "system:kube-scheduler";
        let at_risk = old.claim.is_some() || new.erases && !binds;
        (at_risk && old.claim != new.claim).then_some(Act::ChangeClaim)
    }

    /// A controller takes back what `--cascade=orphan` left, and the copied label goes quiet again.
    fn is_adoption(&self) -> bool {
        let handmade_pod = self.old.resource.is("", "pods") && self.old.metadata.generate_name.is_none();
        self.actor.controller().is_some()
            && !handmade_pod
            && self.old.label(LABEL).is_some_and(|value| value != "false" && self.new.label(LABEL) == Some(value))
            && !inherits_labels(self.old)
            && inherits_labels(self.new)
    }

    /// What is wrong with the confirmation that this write makes, changes or arms.
    fn objection(
        &self,
        policy: &Policy,
        graph: &Graph,
        occasion: &Occasion,
        before: &[Protection],
        after: &[Protection],
    ) -> Option<(Objection, Protection)> {
        let given = confirmation::given_at(self.new).ok()?;
        let (old, new) = (&self.old.metadata.annotations, &self.new.metadata.annotations);
        let written = old.confirmation != new.confirmation || old.confirmed_by != new.confirmed_by;
        if (written || before.is_empty())
            && confirmation::is_in_the_future(given, occasion.now)
            && let Some(protection) = after.iter().max_by_key(|it| it.mode)
        {
            return Some((Objection::FutureConfirmation, protection.clone()));
        }

        let confirmer = new.confirmed_by.as_ref()?;
        let with_grace = Occasion { grace: CONTROLLER_GRACE, ..occasion.clone() };
        let usable = !matches!(with_grace.check(self.new, Level::Single), Err(Problem::Lapsed(_)));
        let dual = strictest_dual(after);
        let armed = written || usable && dual.as_ref().map(|it| it.mode) > strictest_dual(before).map(|it| it.mode);
        let owners = &self.new.metadata.owners;
        if !self.is_signed_by_writer() {
            // Relabelling the namespace could bring the object under a dual rule with no review of the object.
            let protection = dual.or_else(|| dual_rule_for(policy, &self.new.resource))?;
            armed.then(|| (Objection::SignedForAnother(confirmer.clone()), protection))
        } else if usable && !owners.is_empty() && *owners != self.old.metadata.owners {
            Some((Objection::OwnersChangedByConfirmer, dual?))
        } else {
            (armed && graph.is_abandoned(self.new)).then_some((Objection::Abandoned, dual?))
        }
    }
}

/// Creating an object weakens nothing, and no confirmation can know its UID yet.
pub fn judge_creation(policy: &Policy, object: &Object) -> Verdict {
    let mut verdict = Verdict::new(Act::Relabel);
    verdict.warn_of_odd_label(&policy.protections(object, None));
    verdict
}

/// The protections of `before` that nothing in `after` makes up for.
fn lost(before: impl IntoIterator<Item = Protection>, after: &[Protection]) -> Vec<Protection> {
    let kept = |old: &Protection| {
        after.iter().any(|new| new.level >= old.level && new.mode >= old.mode && new.cascade >= old.cascade)
    };
    before.into_iter().filter(|old| !kept(old)).collect()
}

fn strictest_dual(protections: &[Protection]) -> Option<Protection> {
    protections.iter().filter(|it| it.level == Level::Dual).max_by_key(|it| it.mode).cloned()
}

fn dual_rule_for(policy: &Policy, resource: &GroupResource) -> Option<Protection> {
    let dual = policy.rules_for(resource).filter(|rule| rule.confirmation == Level::Dual);
    dual.max_by_key(|rule| rule.mode).map(|rule| policy.protection_by(rule))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::Outcome::{self, Allowed, Confirmed, Denied};
    use crate::guard::examples::{actor, graph, minutes, object, policy};

    fn judge(settings: &str, user: &str, old: &Object, new: Object, graph: &Graph) -> Verdict {
        let update = Update { old: &Arc::new(old.clone()), new: &Arc::new(new), actor: &actor(user) };
        update.judge(&policy(settings), graph, minutes(0))
    }

    fn alice_writes(old: &Object, change: impl FnOnce(Object) -> Object) -> Outcome {
        judge("", "alice", old, change(old.clone()), &Graph::default()).outcome()
    }

    #[test]
    fn lowering_the_label_needs_the_confirmation_that_deleting_does() {
        let single = object("secrets", "a/x").protected("true");
        assert_eq!(alice_writes(&single, |it| it.protected("dual")), Allowed);
        assert_eq!(alice_writes(&single, |it| it.protected("false")), Denied);
        assert_eq!(alice_writes(&single, |it| it.protected("false").confirmed(0)), Denied);
        assert_eq!(alice_writes(&single.clone().confirmed(0), |it| it.protected("false")), Confirmed);

        let dual = single.protected("dual").confirmed(0);
        assert_eq!(alice_writes(&dual.clone().signed("alice"), |it| it.protected("true")), Denied);
        assert_eq!(alice_writes(&dual.signed("bob"), |it| it.protected("true")), Confirmed);
    }

    #[test]
    fn a_label_may_go_where_a_rule_protects_as_well() {
        let old = object("secrets", "a/x").protected("true");
        let unlabel = |rule| judge(rule, "alice", &old, old.clone().protected("false"), &Graph::default()).outcome();
        assert_eq!(unlabel("rules: [{name: r, resources: [secrets]}]"), Allowed);
        assert_eq!(unlabel("rules: [{name: r, resources: [secrets], cascade: false}]"), Denied);
        assert_eq!(unlabel("rules: [{name: r, resources: [secrets], mode: warn}]"), Denied);
    }

    #[test]
    fn only_a_controller_may_quiet_a_label_by_adoption_and_only_on_a_pod_that_one_made() {
        let (set, controller) = (object("statefulsets.apps", "a/web"), "system:serviceaccount:kube-system:any");
        let adopt = |user, pod: &Object| judge("", user, pod, pod.clone().controlled_by(&set), &Graph::default());
        let mut pod = object("pods", "a/web-0").protected("true");
        assert_eq!(adopt(controller, &pod).outcome(), Denied);
        pod.metadata.generate_name = Some("web-".into());
        assert_eq!(adopt(controller, &pod).outcome(), Allowed);
        assert_eq!(adopt("alice", &pod).outcome(), Denied);
    }

    #[test]
    fn a_volume_keeps_its_policy_and_its_claim() {
        let (claim, other) = (object("persistentvolumeclaims", "a/x"), object("persistentvolumeclaims", "a/y"));
        let retained = object("persistentvolumes", "disk").protected("true").bound_to(&claim, false);
        assert_eq!(alice_writes(&retained, |it| it.bound_to(&claim, true)), Denied);
        assert_eq!(alice_writes(&retained, |it| it.bound_to(&other, false)), Denied);
        assert_eq!(alice_writes(&retained.bound_to(&claim, true), |it| it.bound_to(&claim, false)), Allowed);
    }

    #[test]
    fn a_namespace_leaves_a_rule_only_with_its_contents_confirmed() {
        let rules = "rules: [{name: r, resources: [secrets], namespaceSelector: {matchLabels: {env: prod}}}]";
        let namespace = object("namespaces", "a").labelled("env", "prod");
        let relabel = |inside: Object| {
            judge(rules, "alice", &namespace, namespace.clone().labelled("env", "dev"), &graph([&inside])).outcome()
        };
        assert_eq!(relabel(object("secrets", "a/x")), Denied);
        assert_eq!(relabel(object("secrets", "a/x").confirmed(0)), Confirmed);
        assert_eq!(relabel(object("secrets", "a/x").protected("true")), Allowed);
    }

    #[test]
    fn one_enforced_rule_among_those_that_a_namespace_leaves_makes_it_no_trial() {
        let old = &Arc::new(object("namespaces", "a").labelled("env", "prod"));
        let update = Update { old, new: &Arc::new(object("namespaces", "a")), actor: &actor("alice") };
        let rule = |mode| {
            format!(
                "{{name: {mode}, mode: {mode}, resources: [pods], namespaceSelector: {{matchLabels: {{env: prod}}}}}}"
            )
        };
        let is_trial = |rules: &[String]| update.leaves_only_trials(&policy(&format!("rules: [{}]", rules.join(", "))));
        assert!(is_trial(&[rule("warn")]));
        assert!(!is_trial(&[rule("warn"), rule("enforce")]) && !is_trial(&[]));
    }

    #[test]
    fn a_future_confirmation_is_refused_when_written() {
        let secret = object("secrets", "a/x").protected("true");
        assert_eq!(alice_writes(&secret, |it| it.confirmed(1)), Allowed);
        assert_eq!(alice_writes(&secret, |it| it.confirmed(2)), Denied);
    }

    #[test]
    fn no_order_of_writes_signs_for_another() {
        let dual = object("secrets", "a/x").protected("dual");
        assert_eq!(alice_writes(&dual, |it| it.confirmed(0).signed("alice")), Allowed);
        assert_eq!(alice_writes(&dual, |it| it.confirmed(0).signed("bob")), Denied);
        assert_eq!(alice_writes(&dual.clone().signed("bob"), |it| it.confirmed(0)), Denied);
        assert_eq!(alice_writes(&dual.clone().confirmed(0), |it| it.signed("bob")), Denied);
        assert_eq!(alice_writes(&dual.clone().confirmed(-99).signed("bob"), |it| it.confirmed(0)), Denied);

        let single = dual.protected("true").signed("bob");
        assert_eq!(alice_writes(&single.clone().confirmed(0), |it| it.protected("dual")), Denied);
        assert_eq!(alice_writes(&single.confirmed(-99), |it| it.protected("dual")), Allowed);
    }

    #[test]
    fn a_signature_is_checked_wherever_a_dual_rule_could_come_to_apply() {
        let rules =
            "rules: [{name: r, resources: [secrets], confirmation: dual, objectSelector: {matchLabels: {a: b}}}]";
        let secret = object("secrets", "a/x");
        for minute in [0, 5] {
            let forged = secret.clone().confirmed(minute).signed("bob");
            assert_eq!(judge(rules, "alice", &secret, forged, &Graph::default()).outcome(), Denied);
        }
    }

    #[test]
    fn the_confirmer_cannot_hand_a_dual_object_to_the_collector_in_either_order() {
        let missing = object("configmaps", "a/missing");
        let dual = object("secrets", "a/x").protected("dual");
        let confirmed = dual.clone().confirmed(0).signed("alice");
        assert_eq!(alice_writes(&confirmed, |it| it.owned_by(&missing)), Denied);

        let parent = object("configmaps", "a/parent").owned_by(&missing);
        let mut around = graph([&parent]);
        let confirm = |around: &Graph| {
            judge("", "alice", &dual.clone().owned_by(&parent), confirmed.clone().owned_by(&parent), around).outcome()
        };
        assert_eq!(confirm(&around), Allowed);
        around.mark_gone(missing.uid());
        assert_eq!(confirm(&around), Denied);
    }
}
