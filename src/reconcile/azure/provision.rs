//! A living cluster's groups: create, adopt, tag and prune.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::aso::{self, ADOPTED, AsoObject, LAST_APPLIED_TAGS, POLICY, ReconcilePolicy, STATE};
use super::cluster::{CLUSTER_NAME, GroupSpec, same_name};
use super::retention::Situation;
use super::shield::{shield, shield_all};
use super::step::{Plan, Readiness, Step, Write, few};

const ROLE_TAG: &str = "sigs.k8s.io_cluster-api-provider-azure_role";
const NOT_FOUND: &str = "AzureResourceNotFound";
/// A tag in the spec, until the group is adopted. Adding it makes a new generation.
const RECHECK_TAG: &str = "holdfast.dev_recheck";

type Tags = BTreeMap<String, String>;

pub fn plan<'a>(situation: Situation<'a>, cluster_name: &'a str) -> Plan<'a> {
    let groups = Groups { situation, cluster_name };
    let specs = situation.cluster.group_specs();
    let mut steps = shield_all(situation);
    let mut readiness = Readiness::Ready;

    for spec in &specs {
        if let Some(flaw) = groups.flaw(spec, &specs) {
            readiness = readiness.max(Readiness::Failed(format!("the group name {:?} {flaw}", spec.azure_name)));
            continue;
        }
        let group = situation.group(spec);
        let step = match group {
            None => Some(groups.create(spec)),
            Some(group) if group.is_terminating() => None,
            // A second patch would only conflict with the first, whose result brings the next pass.
            Some(group) if situation.owns(group) && shield(situation, group).is_some() => None,
            Some(group) if situation.owns(group) => {
                groups.give_credential(group).or_else(|| groups.adopt(group)).or_else(|| groups.retag(spec, group))
            }
            Some(group) => groups.take_over(group),
        };
        readiness = readiness.max(match group {
            Some(group) if step.is_none() => groups.readiness(group),
            _ => Readiness::Creating(format!("waiting for the group {:?}", spec.azure_name)),
        });
        steps.extend(step);
    }

    let mut unpruned = Vec::new();
    let settled = steps.is_empty() && readiness == Readiness::Ready;
    for group in situation.unnamed_groups().filter(|_| situation.prune && settled) {
        match groups.reason_not_to_prune(group) {
            Some(why) => unpruned.push(format!("{group} is not pruned, because {why}")),
            None => {
                let note = format!("delete {group}, which the spec no longer names, and with it the Azure group");
                steps.push(Step::new(Write::Delete(group), "Pruned", note));
            }
        }
    }
    Plan { steps, readiness: Some(readiness), unpruned }
}

#[derive(Clone, Copy)]
struct Groups<'a> {
    situation: Situation<'a>,
    cluster_name: &'a str,
}

impl<'a> Groups<'a> {
    fn flaw(self, spec: &GroupSpec, specs: &[GroupSpec]) -> Option<String> {
        let namesakes = specs.iter().filter(|other| other.object_name == spec.object_name);
        let existing = self.situation.group(spec).map(AsoObject::azure_name);
        let mut rivals = namesakes.map(|other| other.azure_name.as_str()).chain(existing);
        let rival = rivals.find(|rival| !same_name(rival, &spec.azure_name));
        let collision = rival.map(|rival| format!("and {rival:?} both need the object name {}", spec.object_name));
        spec.flaw().map(str::to_owned).or(collision)
    }

    /// The tags that say whose group it is. `additionalTags` cannot change them.
    fn fixed_tags(self, spec: &GroupSpec) -> Tags {
        let tags = [(&*aso::owned_tag(self.cluster_name), "owned"), (ROLE_TAG, "common"), ("Name", &spec.azure_name)];
        tags.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
    }

    fn additional_tags(self, spec: &GroupSpec) -> Tags {
        let (fixed, mut tags) = (self.fixed_tags(spec), self.situation.cluster.spec.additional_tags.clone());
        tags.retain(|key, _| !fixed.keys().any(|fixed| same_name(fixed, key)));
        tags
    }

    fn credential(self) -> String {
        format!("{}-aso-secret", self.cluster_name)
    }

    /// Without one, the operator would write with its default credential, perhaps in another subscription.
    fn give_credential(self, group: &'a AsoObject) -> Option<Step<'a>> {
        if group.annotation(aso::CREDENTIAL).is_some_and(|name| !name.is_empty()) {
            return None;
        }
        let mut patch = json!({ "metadata": { "annotations": { aso::CREDENTIAL: self.credential() } } });
        // That the default credential found no group says nothing about the cluster's subscription.
        if group.annotation(STATE).is_none() && group.policy() == ReconcilePolicy::Skip && group.status.id.is_none() {
            patch["spec"] = json!({ "tags": { RECHECK_TAG: "true" } });
        }
        let note = format!("have the operator use the Secret {} for {group}", self.credential());
        Some(Step::new(Write::Patch(group, patch), "CredentialSet", note))
    }

    /// With `skip`, so that the operator only looks whether the group exists.
    fn create(self, spec: &GroupSpec) -> Step<'a> {
        let cluster = self.situation.cluster;
        let additional = self.additional_tags(spec);
        let last_applied = json!(additional).to_string();
        let tags: Tags = additional.into_iter().chain(self.fixed_tags(spec)).collect();
        let group = json!({
            "metadata": {
                "namespace": cluster.namespace(),
                "name": spec.object_name,
                "labels": { CLUSTER_NAME: self.cluster_name },
                "annotations": {
                    POLICY: "skip",
                    aso::CREDENTIAL: self.credential(),
                    LAST_APPLIED_TAGS: last_applied,
                },
                "ownerReferences": [cluster.as_controller()],
            },
            "spec": { "azureName": spec.azure_name, "location": cluster.spec.location, "tags": tags },
        });
        let note = format!("create ResourceGroup {} for the group {:?}", spec.object_name, spec.azure_name);
        Step::new(Write::CreateGroup(group), "Created", note)
    }

    /// Early CAPZ marked its objects with a label, and no owner.
    fn take_over(self, group: &'a AsoObject) -> Option<Step<'a>> {
        let cluster = self.situation.cluster;
        let unclaimed = group.controller().is_none() && group.annotation(STATE).is_none();
        (unclaimed && group.label(aso::LEGACY_OWNER) == Some(self.cluster_name)).then(|| {
            let others = group.owners().iter().filter(|owner| owner.uid != cluster.uid()).cloned();
            let owners: Vec<_> = others.chain([cluster.as_controller()]).collect();
            let patch = json!({ "metadata": { "ownerReferences": owners } });
            Step::new(Write::Patch(group, patch), "TakenOver", format!("take over {group}, which has CAPZ's old label"))
        })
    }

    /// Happens once, so that a policy that somebody sets later stands.
    fn adopt(self, group: &'a AsoObject) -> Option<Step<'a>> {
        if group.annotation(STATE).is_some() {
            return None;
        }
        if group.policy() != ReconcilePolicy::Skip {
            let note = format!("adopt {group} with the reconcile policy that it has");
            let mut patch = json!({ "metadata": { "annotations": { STATE: ADOPTED } } });
            if group.spec.tags.0.contains_key(RECHECK_TAG) {
                patch["spec"] = json!({ "tags": { RECHECK_TAG: null } });
            }
            return Some(Step::new(Write::Patch(group, patch), "Adopted", note));
        }
        let why = if group.is_tagged_for(self.cluster_name) {
            "is tagged as this cluster's"
        } else if group.status.id.is_none() && group.ready().is_some_and(|ready| ready.reason == NOT_FOUND) {
            "does not exist yet"
        } else {
            return None;
        };
        // The operator is about to replace Azure's tags with the spec's.
        let mut found = group.status.tags.0.clone();
        found.retain(|key, _| !group.spec.tags.0.keys().any(|ours| same_name(ours, key)));
        let annotations = json!({ POLICY: "manage", STATE: ADOPTED });
        let mut patch = json!({ "metadata": { "annotations": annotations }, "spec": { "tags": found } });
        patch["spec"]["tags"][RECHECK_TAG] = Value::Null;
        Some(Step::new(Write::Patch(group, patch), "Adopted", format!("manage {group}, whose Azure group {why}")))
    }

    /// Removes only tags that an earlier `additionalTags` put there.
    fn retag(self, spec: &GroupSpec, group: &'a AsoObject) -> Option<Step<'a>> {
        let (wanted, fixed) = (self.additional_tags(spec), self.fixed_tags(spec));
        let recorded = group.annotation(LAST_APPLIED_TAGS).and_then(|text| serde_json::from_str(text).ok());
        let applied: Tags = recorded.unwrap_or_default();
        let dropped = applied.keys().filter(|key| !wanted.contains_key(*key) && !fixed.contains_key(*key));
        let changed = wanted.iter().filter(|(key, value)| group.spec.tags.0.get(*key) != Some(value));
        let tags: Map<String, Value> = dropped
            .map(|key| (key.clone(), Value::Null))
            .chain(changed.map(|(key, value)| (key.clone(), json!(value))))
            .collect();
        (!tags.is_empty() || applied != wanted).then(|| {
            let annotations = json!({ LAST_APPLIED_TAGS: json!(wanted).to_string() });
            let patch = json!({ "metadata": { "annotations": annotations }, "spec": { "tags": tags } });
            Step::new(Write::Patch(group, patch), "Tagged", format!("update the tags of {group}"))
        })
    }

    fn readiness(self, group: &AsoObject) -> Readiness {
        let waiting = Readiness::Creating(format!("waiting for the group {:?}", group.azure_name()));
        match group.ready() {
            _ if group.is_terminating() => waiting,
            _ if !self.situation.owns(group) => Readiness::Ready,
            Some(ready) if ready.status == "True" => Readiness::Ready,
            // A change of policy leaves the generation alone, so the finding from before adoption lingers.
            Some(ready) if ready.reason == NOT_FOUND && group.policy() != ReconcilePolicy::Skip => waiting,
            Some(ready) if ready.reason != "Reconciling" => {
                Readiness::Failed(format!("{group}: {}: {}", ready.reason, ready.message))
            }
            _ => waiting,
        }
    }

    fn reason_not_to_prune(self, group: &AsoObject) -> Option<String> {
        let (contents, machines) = (self.situation.topology.contents(group), &self.situation.facts.machines);
        (self.situation.reason_to_keep(group).map(|why| why.to_string()))
            .or_else(|| (!contents.is_empty()).then(|| format!("it holds {}", few(contents))))
            .or_else(|| (!machines.is_empty()).then(|| "the cluster has machines, which may run in it".to_owned()))
    }
}
