//! Which objects are protected, by the label and by rules.
//!
//! The chart's match conditions (`_conditions.tpl`) mirror the tests in this file.

use std::fmt;

use super::verdict::Actor;
use crate::config::{self, Duration, Rule};
use crate::model::{GroupResource, Labels, Level, Mode};
use crate::model::{Object, Role};

pub const LABEL: &str = "holdfast.dev/protected";

/// Where this Holdfast runs, so that it cannot lock itself out.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    pub namespace: String,
    pub webhook_configuration: String,
    pub tls_secret: String,
}

/// One reason why an object needs a confirmation.
#[derive(Clone, Debug, PartialEq)]
pub struct Protection {
    pub source: Source,
    pub level: Level,
    pub mode: Mode,
    /// Whether deletions that only reach the object are refused too.
    pub cascade: bool,
}

impl Protection {
    /// The confirmations that satisfy all of `protections`. `dual` does for `single`, but neither does for an
    /// enforced `gardener` while it is itself only on trial.
    pub fn levels_to_confirm(protections: &[Self]) -> Vec<Level> {
        let strictest = protections.iter().map(|it| it.level).max();
        let enforced = protections.iter().map(|it| (it.mode, it.level)).max().map(|(_, level)| level);
        strictest.into_iter().chain(enforced.filter(|&it| it == Level::Gardener && enforced != strictest)).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// With the label's value.
    Label(String),
    Rule(String),
    Gardener,
}

impl Source {
    /// For logs and metrics. No rule's name has a dot.
    pub fn rule(&self) -> &str {
        match self {
            Self::Label(_) => LABEL,
            Self::Rule(name) => name,
            Self::Gardener => "gardener.cloud",
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(value) => write!(f, "label {LABEL}={}", value.escape_debug()),
            Self::Rule(name) => write!(f, "rule {name}"),
            Self::Gardener => f.write_str("Gardener's deletion protection"),
        }
    }
}

#[derive(Default)]
pub struct Policy {
    settings: config::Protection,
    installation: Installation,
}

impl Policy {
    pub fn new(settings: config::Protection, installation: Installation) -> Self {
        Self { settings, installation }
    }

    pub fn mode(&self) -> Mode {
        self.settings.mode
    }

    pub fn confirmation_ttl(&self) -> Duration {
        self.settings.confirmation_ttl
    }

    pub fn includes_gardener(&self) -> bool {
        self.settings.gardener
    }

    pub fn installation(&self) -> &Installation {
        &self.installation
    }

    pub fn rules(&self) -> &[Rule] {
        &self.settings.rules
    }

    pub fn rules_for(&self, resource: &GroupResource) -> impl Iterator<Item = &Rule> {
        self.settings.rules.iter().filter(|rule| rule.resources.contains(resource))
    }

    pub fn exempts(&self, actor: &Actor) -> bool {
        let exempt = &self.settings.exempt;
        exempt.users.iter().any(|user| *user == actor.username)
            || exempt.groups.iter().any(|group| actor.groups.iter().any(|member_of| member_of == group))
    }

    /// Whether Holdfast reads this resource to follow cascades.
    pub fn watches(&self, resource: &GroupResource) -> bool {
        let chosen = &self.settings.watched_resources;
        // Events expire unreviewed, and nobody owns through them.
        let automatic = chosen.is_empty() && !resource.is("", "events") && !resource.is("events.k8s.io", "events");
        automatic
            || chosen.contains(resource)
            || Role::of(resource) != Role::Plain
            || self.rules_for(resource).next().is_some()
    }

    /// Every protection of `object`, the label's first. `namespace` holds the labels of the namespace around it; when they are
    /// not known, namespace selectors count as matching.
    pub fn protections(&self, object: &Object, namespace: Option<&Labels>) -> Vec<Protection> {
        let by_label = effective_label(object).map(|value| Protection {
            source: Source::Label(value.to_owned()),
            level: if value == "dual" { Level::Dual } else { Level::Single },
            mode: self.mode(),
            cascade: true,
        });
        let by_rules = self.rules_covering(object, namespace).map(|rule| self.protection_by(rule));
        by_label.into_iter().chain(by_rules).collect()
    }

    pub(super) fn protection_by(&self, rule: &Rule) -> Protection {
        Protection {
            source: Source::Rule(rule.name.clone()),
            level: rule.confirmation,
            mode: rule.mode.min(self.mode()),
            cascade: rule.cascade,
        }
    }

    /// Whether the labels of its namespace have a say in `object`'s protection.
    pub fn depends_on_namespace(&self, object: &Object) -> bool {
        object.namespace().is_some()
            && self.rules_covering(object, None).any(|rule| !rule.namespace_selector.selects_all())
    }

    /// The strictest mode in which `object` could stand in the way of another object's deletion.
    pub fn may_block_cascades(&self, object: &Object) -> Option<Mode> {
        let cascading = self.protections(object, None).into_iter().filter(|protection| protection.cascade);
        cascading.map(|protection| protection.mode).max().filter(|_| !object.is_terminating())
    }

    /// Label selectors whose union holds every protected object of `resource`. `None` selects everything.
    pub fn selectors(&self, resource: &GroupResource) -> Vec<Option<String>> {
        let mut selectors = vec![Some(format!("{LABEL},{LABEL}!=false"))];
        for rule in self.rules_for(resource) {
            if rule.object_selector.selects_all() {
                return vec![None];
            }
            selectors.push(Some(rule.object_selector.to_string()));
        }
        selectors
    }

    fn rules_covering<'a>(
        &'a self,
        object: &'a Object,
        namespace: Option<&'a Labels>,
    ) -> impl Iterator<Item = &'a Rule> {
        let labels = &object.metadata.labels;
        let namespace = if object.role() == Role::Namespace { Some(labels) } else { object.namespace().and(namespace) };
        self.rules_for(&object.resource).filter(move |rule| {
            rule.object_selector.matches(labels)
                && namespace.is_none_or(|labels| rule.namespace_selector.matches(labels))
                && !self.is_needed_to_recover(object)
        })
    }

    /// Holdfast's own objects and Helm's release records. A rule over them could outlive any way to fix it.
    fn is_needed_to_recover(&self, object: &Object) -> bool {
        let here = object.namespace() == Some(&self.installation.namespace);
        let rbac =
            ["clusterroles", "clusterrolebindings"].map(|it| object.resource.is("rbac.authorization.k8s.io", it));
        let ours = object.label("app.kubernetes.io/name") == Some("holdfast") && (here || rbac.contains(&true));
        let certificate = here && object.name() == self.installation.tls_secret;
        ours || object.resource.is("", "secrets") && (certificate || object.name().starts_with("sh.helm.release.v1."))
    }
}

/// The label's value, unless it is `false` or a controller copied it.
fn effective_label(object: &Object) -> Option<&str> {
    object.label(LABEL).filter(|value| *value != "false" && !inherits_labels(object))
}

/// Whether a controller makes and replaces this object from a template, labels included.
pub(super) fn inherits_labels(object: &Object) -> bool {
    let controller = object.metadata.owners.iter().find(|owner| owner.controller);
    match (object.resource.group.as_str(), object.resource.plural.as_str()) {
        ("", "endpoints") | ("discovery.k8s.io", "endpointslices") => true,
        ("", "pods") | ("apps", "replicasets" | "controllerrevisions") | ("batch", "jobs") => controller.is_some(),
        // An ephemeral claim is named <pod>-<volume>. A StatefulSet's is <template>-<pod>, and its Pod
        // also becomes its controller during a scale-down.
        ("", "persistentvolumeclaims") => controller.is_some_and(|owner| {
            owner.kind == "Pod"
                && object.name().starts_with(&format!("{}-", owner.name))
                && !object.name().ends_with(&format!("-{}", owner.name))
        }),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::examples::{object, policy};

    fn levels(policy: &Policy, object: &Object, namespace: &[(&str, &str)]) -> Vec<Level> {
        let labels = namespace.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        policy.protections(object, Some(&labels)).iter().map(|protection| protection.level).collect()
    }

    #[test]
    fn any_label_value_but_false_protects() {
        let levels = |value| levels(&policy(""), &object("configmaps", "a/x").protected(value), &[]);
        assert_eq!(levels("false"), []);
        assert_eq!(levels("dual"), [Level::Dual]);
        for value in ["true", "", "yes", "False", "Dual"] {
            assert_eq!(levels(value), [Level::Single], "{value:?}");
        }
    }

    #[test]
    fn labels_that_controllers_copy_are_ignored() {
        let pod = object("pods", "a/web-0");
        let protected = |it: Object| !levels(&policy(""), &it.protected("true"), &[]).is_empty();
        for resource in ["pods", "replicasets.apps", "controllerrevisions.apps", "jobs.batch"] {
            assert!(protected(object(resource, "a/x").owned_by(&pod)), "{resource}");
            assert!(!protected(object(resource, "a/x").controlled_by(&pod)), "{resource}");
        }
        assert!(!protected(object("endpoints", "a/x")));
        assert!(!protected(object("endpointslices.discovery.k8s.io", "a/x")));
        assert!(!protected(object("persistentvolumeclaims", "a/web-0-scratch").controlled_by(&pod)));
        assert!(protected(object("persistentvolumeclaims", "a/data-web-0").controlled_by(&pod)));
        assert!(protected(object("secrets", "a/x").controlled_by(&pod)));
    }

    #[test]
    fn a_rule_needs_its_resource_and_both_selectors_and_false_does_not_override_it() {
        let policy = policy(
            "rules: [{name: r, resources: [secrets, namespaces, nodes], confirmation: dual,
              namespaceSelector: {matchLabels: {env: prod}}, objectSelector: {matchLabels: {tier: db}}}]",
        );
        let secret = object("secrets", "a/x").labelled("tier", "db").protected("false");
        assert_eq!(levels(&policy, &secret, &[("env", "prod")]), [Level::Dual]);
        assert_eq!(levels(&policy, &secret, &[("env", "dev")]), []);
        assert_eq!(levels(&policy, &object("secrets", "a/x"), &[("env", "prod")]), []);

        let namespace = object("namespaces", "a").labelled("tier", "db");
        assert_eq!(levels(&policy, &namespace, &[("env", "prod")]), []);
        assert_eq!(levels(&policy, &namespace.labelled("env", "prod"), &[]), [Level::Dual]);
        assert_eq!(levels(&policy, &object("nodes", "n").labelled("tier", "db"), &[]), [Level::Dual]);
    }

    #[test]
    fn no_rule_covers_what_holdfast_needs_to_recover() {
        let policy = policy("rules: [{name: r, resources: [secrets, pods]}]");
        let covered = |object: Object| !levels(&policy, &object, &[]).is_empty();
        assert!(!covered(object("pods", "holdfast/x").labelled("app.kubernetes.io/name", "holdfast")));
        assert!(!covered(object("secrets", "holdfast/holdfast-tls")));
        assert!(!covered(object("secrets", "shop/sh.helm.release.v1.shop.v3")));
        assert!(covered(object("pods", "shop/x").labelled("app.kubernetes.io/name", "holdfast")));
        assert!(covered(object("secrets", "holdfast/other")));
    }

    #[test]
    fn a_stricter_rule_on_trial_does_not_hide_an_enforced_gardener_rule() {
        let needed = |mode| {
            let rules = format!(
                "rules: [{{name: a, resources: [secrets], confirmation: gardener}}, {{name: b, resources: [secrets], mode: {mode}}}]"
            );
            Protection::levels_to_confirm(&policy(&rules).protections(&object("secrets", "a/x"), None))
        };
        assert_eq!(needed("warn"), [Level::Single, Level::Gardener]);
        assert_eq!(needed("enforce"), [Level::Single]);
    }

    #[test]
    fn warn_mode_holds_for_every_rule() {
        let policy = policy("mode: warn, rules: [{name: r, resources: [secrets], mode: enforce}]");
        let protections = policy.protections(&object("secrets", "a/x").protected("true"), None);
        assert_eq!(protections.iter().map(|it| it.mode).collect::<Vec<_>>(), [Mode::Warn; 2]);
    }
}
