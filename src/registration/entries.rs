//! Interests as webhook entries.
//!
//! Each is a copy of one of the floor's, so the Service, the caBundle, the timeouts and the conditions that hold for
//! every rule are written once, in the chart.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::admissionregistration::v1::{MatchCondition, RuleWithOperations, ValidatingWebhook as Entry};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::cel;
use crate::config::Selector;
use crate::guard::Interest;
use crate::model::{GroupResource, Role, Route};

/// The floor's entry for everything that enforced rules name. It is parked once the precise entries are written.
pub const STAND_IN: &str = "rules.holdfast.dev";
/// Names of the floor's match conditions.
const TOUCHES: &str = "touches-protection";
const NOT_CHURN: &str = "not-high-churn";

pub struct Floor<'a> {
    /// Fails closed, unless everything only warns.
    cascade: &'a Entry,
    /// Fails open.
    owners: &'a Entry,
    protected: &'a Entry,
    pub stand_in: &'a Entry,
    /// The updates that the floor sends.
    touches: &'a str,
}

impl<'a> Floor<'a> {
    /// `None` for the entries of a chart that leaves Holdfast nothing to write.
    pub fn of(entries: &'a [Entry]) -> Option<Self> {
        let named = |name: &str| entries.iter().find(|entry| entry.name == name);
        let updates = named("updates.holdfast.dev")?.match_conditions.as_ref()?;
        Some(Self {
            cascade: named("cascade.holdfast.dev")?,
            owners: named("owners.holdfast.dev")?,
            protected: named("protected.holdfast.dev")?,
            stand_in: named(STAND_IN)?,
            touches: &updates.iter().find(|condition| condition.name == TOUCHES)?.expression,
        })
    }

    pub fn has_ca_bundle(&self) -> bool {
        self.cascade.client_config.ca_bundle.is_some()
    }

    /// With `webhook.hibernationSafe`, only deletions of named resources may fail closed.
    fn is_hibernation_safe(&self) -> bool {
        self.protected.failure_policy != self.cascade.failure_policy
    }

    pub fn entry(&self, interest: &Interest) -> Option<Entry> {
        let has_volumes = |resource: &GroupResource| Role::of(resource) == Role::Volume;
        let entry = match interest {
            Interest::Covered { rule, resources } => {
                // The floor's `cascade` entry has the deletions of these, and fails closed.
                let deleted = resources.iter().copied().filter(|it| matches!(Role::of(it), Role::Plain | Role::Volume));
                let updated = resources.iter().copied().filter(|_| !self.is_hibernation_safe());
                let matters =
                    cel::relabelling_matters(&[&rule.object_selector], resources.iter().any(|it| has_volumes(it)));
                Entry {
                    rules: Some([rules("DELETE", deleted), rules("UPDATE", updated)].concat()),
                    namespace_selector: Some(selector(&rule.namespace_selector)),
                    object_selector: Some(selector(&rule.object_selector)),
                    ..with(
                        self.enforcing(&format!("{}.rules", rule.name), self.stand_in),
                        "relabelling-matters",
                        matters,
                    )
                }
            }
            Interest::NamespaceLeaves(_) if self.is_hibernation_safe() => return None,
            Interest::NamespaceLeaves(selectors) => Entry {
                rules: Some(rules("UPDATE", [&GroupResource::new("", "namespaces")])),
                ..with(self.enforcing("namespace-labels", self.stand_in), "may-leave-a-rule", cel::may_leave(selectors))
            },
            Interest::Updates { resources, selectors } => {
                let matters = cel::relabelling_matters(selectors, resources.iter().any(has_volumes));
                let entry = with(self.reporting("rule-updates", self.stand_in), "relabelling-matters", matters);
                let entry = with(entry, "no-other-entry", format!("!({})", self.touches));
                Entry { rules: Some(rules("UPDATE", resources)), ..entry }
            }
            Interest::Churn { whole, owners } => {
                let mut entry = self.reporting("high-churn", self.owners);
                // It takes only what `owners` leaves out, so that a request is reported once.
                let left_out = entry.match_conditions.iter_mut().flatten().filter(|it| it.name == NOT_CHURN);
                left_out
                    .for_each(|it| (it.name, it.expression) = ("high-churn".into(), format!("!({})", it.expression)));
                let uids = owners.values().copied().flatten().collect();
                let resources: BTreeSet<_> = whole.iter().chain(owners.keys()).copied().collect();
                Entry { rules: Some(rules("DELETE", resources)), ..with(entry, "matters", cel::deletes(whole, &uids)) }
            }
            Interest::Labelled(resources) if self.is_hibernation_safe() => Entry {
                rules: Some(rules("DELETE", resources.iter().copied())),
                object_selector: self.protected.object_selector.clone(),
                ..self.enforcing("labelled", self.protected)
            },
            Interest::Labelled(_) => return None,
        };
        entry.rules.as_ref().is_some_and(|rules| !rules.is_empty()).then_some(entry)
    }

    /// Fails closed. Another entry always gets the same request, and reports it.
    fn enforcing(&self, name: &str, conditions_of: &Entry) -> Entry {
        self.copy(name, self.cascade, conditions_of, Route::Enforce)
    }

    /// Fails open, and must get no request that an entry of the floor gets.
    fn reporting(&self, name: &str, conditions_of: &Entry) -> Entry {
        self.copy(name, self.owners, conditions_of, Route::General)
    }

    fn copy(&self, name: &str, pattern: &Entry, conditions_of: &Entry, route: Route) -> Entry {
        let mut entry = Entry {
            name: format!("{name}.holdfast.dev"),
            client_config: self.cascade.client_config.clone(),
            match_conditions: conditions_of.match_conditions.clone(),
            ..pattern.clone()
        };
        call(&mut entry, route);
        entry
    }
}

pub fn call(entry: &mut Entry, route: Route) {
    entry.client_config.service.iter_mut().for_each(|service| service.path = Some(route.path().to_owned()));
}

pub fn calls(entry: &Entry, route: Route) -> bool {
    entry.client_config.service.iter().any(|service| service.path.as_deref() == Some(route.path()))
}

fn with(mut entry: Entry, name: &str, expression: String) -> Entry {
    entry.match_conditions.get_or_insert_default().push(MatchCondition { name: name.to_owned(), expression });
    entry
}

fn selector(selector: &Selector) -> LabelSelector {
    LabelSelector { match_expressions: Some(selector.requirements()).filter(|it| !it.is_empty()), match_labels: None }
}

/// One for each API group.
fn rules<'a>(operation: &str, resources: impl IntoIterator<Item = &'a GroupResource>) -> Vec<RuleWithOperations> {
    // Labels can be written through /status and /finalize too.
    let suffix = if operation == "UPDATE" { "/*" } else { "" };
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for GroupResource { group, plural } in resources {
        groups.entry(group.clone()).or_default().push(format!("{plural}{suffix}"));
    }
    let rule = |(group, resources)| RuleWithOperations {
        api_groups: Some(vec![group]),
        api_versions: Some(vec!["*".to_owned()]),
        operations: Some(vec![operation.to_owned()]),
        resources: Some(resources),
        scope: Some("*".to_owned()),
    };
    groups.into_iter().map(rule).collect()
}
