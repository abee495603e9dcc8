//! Leaves a cluster's Azure resources to the reconciler that manages them.
//!
//! In a foreground deletion, or that of a namespace, Kubernetes deletes a cluster's objects without waiting for its
//! finalizer. The operator would then destroy a group whose Cluster still lives, or whose machines still run. So those
//! controllers are put off, until the reconciler has deleted the object itself or set it aside.

use crate::model::azure::{CLUSTER_GROUP, FINALIZER};
use crate::model::{Facts, Need, Obstacle, Parent, Review};

/// The cluster that must be read before this deletion can go ahead.
pub fn cluster(review: &Review) -> Option<Parent> {
    let Review { subject, actor, .. } = review;
    let matters = subject.azure.is_some() && !subject.is_terminating() && actor.carries_deletions_on();
    matters.then(|| subject.owners().find(|it| it.owner.controller && it.owner.group() == CLUSTER_GROUP))?
}

/// Why the deletion must wait.
pub fn postponed(review: &Review, facts: &Facts) -> Option<String> {
    let parent = cluster(review)?;
    let is_held = match facts.graph.get(&parent.owner.uid) {
        Some(cluster) => cluster.has_finalizer(FINALIZER),
        // A read that is forbidden would put the deletion off for good.
        None => facts.gaps.iter().any(|it| it.obstacle == Obstacle::Failed && it.need == Need::Owner(parent.clone())),
    };
    let (kind, name) = (parent.owner.kind.escape_debug(), parent.owner.name.escape_debug());
    is_held.then(|| format!("Holdfast has yet to decide whether this goes with {kind} {name}"))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::examples::{COLLECTOR, deleting, facts, judge, object};
    use super::*;
    use crate::model::{Gap, Mode, Object};

    fn cluster_and_group() -> (Object, Object) {
        let mut cluster = object("azureclusters.infrastructure.cluster.x-k8s.io", "a/infra");
        cluster.metadata.finalizers.push(FINALIZER.to_owned());
        let group = object("resourcegroups.resources.azure.com", "a/rg").controlled_by(&cluster);
        (cluster, Object { azure: Some(Arc::default()), ..group })
    }

    #[test]
    fn only_kubernetes_controllers_wait_and_only_for_a_cluster_that_holdfast_holds() {
        let (held, group) = cluster_and_group();
        let passes = |user, around: &[&Object]| {
            judge("", &deleting(user, &group), &facts(around.iter().copied())).allows(Mode::Enforce)
        };
        assert!(!passes(COLLECTOR, &[&held]));
        assert!(!passes("system:serviceaccount:kube-system:namespace-controller", &[&held]));
        assert!(passes("system:serviceaccount:holdfast:holdfast", &[&held]));
        assert!(passes(COLLECTOR, &[&object("azureclusters.infrastructure.cluster.x-k8s.io", "a/infra")]));
        assert!(passes(COLLECTOR, &[]));
    }

    #[test]
    fn a_read_that_may_succeed_next_time_is_waited_for() {
        let review = deleting(COLLECTOR, &cluster_and_group().1);
        for (obstacle, waits) in [(Obstacle::Failed, true), (Obstacle::Forbidden, false)] {
            let need = Need::Owner(cluster(&review).unwrap());
            let gap = Gap { need, what: String::new(), obstacle, cause: String::new(), held_protected: false };
            assert_eq!(postponed(&review, &Facts { gaps: vec![gap], ..Facts::default() }).is_some(), waits);
        }
    }
}
