//! The requests that must reach Holdfast, beyond those that the chart's fixed entries send in any cluster.

use std::collections::{BTreeMap, BTreeSet};

use super::policy::Policy;
use crate::config::{Rule, Selector};
use crate::model::{GroupResource, Mode, Role};

/// What entries depend on in the cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    /// Every resource whose objects can be deleted.
    pub resources: BTreeSet<GroupResource>,
    /// The UIDs of the [high-churn](is_high_churn) objects that something protected hangs on.
    pub churning_owners: BTreeMap<GroupResource, BTreeSet<String>>,
}

#[derive(Debug, PartialEq)]
pub enum Interest<'a> {
    /// Deleting or weakening what enforced rules cover. It fails closed.
    Covered { rule: &'a Rule, resources: BTreeSet<&'a GroupResource> },
    /// Relabelling a namespace out of an enforced rule. It fails closed.
    NamespaceLeaves(Vec<&'a Selector>),
    /// Updates that may weaken any rule, or sign a confirmation under one.
    Updates { resources: BTreeSet<GroupResource>, selectors: Vec<&'a Selector> },
    /// Deletions of high-churn kinds: every object of `whole`, and the owners.
    Churn { whole: BTreeSet<&'a GroupResource>, owners: BTreeMap<&'a GroupResource, &'a BTreeSet<String>> },
    /// Deleting a labelled object, where entries may not use a wildcard to fail closed.
    Labelled(BTreeSet<&'a GroupResource>),
}

/// More owners of one kind than this are not told apart.
const MOST_OWNERS: usize = 200;

/// Kinds that come and go all day. The chart's `owners` entry leaves out their deletions, but for dry runs.
pub fn is_high_churn(resource: &GroupResource) -> bool {
    matches!(
        (resource.group.as_str(), resource.plural.as_str()),
        ("", "pods" | "events" | "endpoints")
            | ("apps", "replicasets")
            | ("events.k8s.io", "events")
            | ("coordination.k8s.io", "leases")
            | ("discovery.k8s.io", "endpointslices")
    )
}

/// A managed cluster must be able to delete these while it has no nodes.
fn is_needed_to_stop_a_cluster(resource: &GroupResource) -> bool {
    resource.is("", "nodes")
        || resource.is("coordination.k8s.io", "leases")
        || resource.group == "rbac.authorization.k8s.io" && resource.plural.starts_with("cluster")
}

pub fn interests<'a>(policy: &'a Policy, shape: &'a Shape) -> Vec<Interest<'a>> {
    let enforced = || policy.rules().iter().filter(|rule| rule.mode.min(policy.mode()) == Mode::Enforce);

    // Rules with the same selectors share an entry, which is named after the first.
    let mut covered: BTreeMap<_, (&Rule, BTreeSet<_>)> = BTreeMap::new();
    for rule in enforced() {
        let selectors = (rule.namespace_selector.to_string(), rule.object_selector.to_string());
        covered.entry(selectors).or_insert((rule, BTreeSet::new())).1.extend(&rule.resources);
    }
    let mut interests: Vec<_> =
        covered.into_values().map(|(rule, resources)| Interest::Covered { rule, resources }).collect();

    let leaves: Vec<_> = enforced().map(|rule| &rule.namespace_selector).filter(|it| !it.selects_all()).collect();
    interests.extend((!leaves.is_empty()).then_some(Interest::NamespaceLeaves(leaves)));

    let ruled = || policy.rules().iter().flat_map(|rule| &rule.resources);
    let by_namespace = policy.rules().iter().any(|rule| !rule.namespace_selector.selects_all());
    let resources: BTreeSet<_> =
        ruled().cloned().chain(by_namespace.then(|| GroupResource::new("", "namespaces"))).collect();
    let selectors = policy.rules().iter().flat_map(|rule| [&rule.namespace_selector, &rule.object_selector]).collect();
    interests.extend((!resources.is_empty()).then_some(Interest::Updates { resources, selectors }));

    let (owners, crowds): (BTreeMap<_, _>, BTreeMap<_, _>) =
        shape.churning_owners.iter().partition(|(_, uids)| uids.len() <= MOST_OWNERS);
    let whole: BTreeSet<_> = ruled().filter(|it| is_high_churn(it)).chain(crowds.into_keys()).collect();
    interests.extend((!whole.is_empty() || !owners.is_empty()).then_some(Interest::Churn { whole, owners }));

    let is_root = |resource| matches!(Role::of(resource), Role::Namespace | Role::Definition | Role::Claim);
    let labelled = shape.resources.iter().filter(|it| !is_needed_to_stop_a_cluster(it) && !is_root(it));
    interests.push(Interest::Labelled(labelled.collect()));
    interests
}
