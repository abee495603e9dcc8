//! Whether the webhook configurations are still as the chart rendered them.
//!
//! The chart notes in an annotation what each entry should be, so the entries are written down only there. The second
//! configuration need only exist: the registrar puts its entries right again.

use std::collections::BTreeMap;
use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use data_encoding::HEXLOWER;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingWebhook as Entry, ValidatingWebhookConfiguration as Configuration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde::Deserialize;

use super::entries::STAND_IN;
use crate::config::{Config, published};

const RENDERED: &str = "holdfast.dev/entries";

#[derive(Deserialize)]
struct Rendered {
    closed: bool,
    /// The start of [`scope`].
    scope: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Drift {
    Missing { configuration: String },
    Changed { configuration: String, entry: String, edit: Edit },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    Removed,
    FailsOpen,
    SkipsNamespaces,
    OtherRequests,
}

/// The lasting configurations of an installation, the floor first. The handover comes and goes, so it is not checked.
pub fn names(floor: &str) -> [String; 3] {
    ["", "-runtime", "-volumes"].map(|suffix| format!("{floor}{suffix}"))
}

/// The first release's chart does not say what it rendered.
pub fn is_checkable(floor: &Configuration) -> bool {
    floor.annotations().contains_key(RENDERED)
}

/// `found` may hold other configurations too.
pub fn find(floor: &str, found: &[Configuration]) -> Vec<Drift> {
    let named = |name: &str| found.iter().find(|it| it.name_any() == name);
    let expected = match named(floor) {
        Some(floor) if is_checkable(floor) => {
            let config = published::document(floor.annotations()).and_then(published::known_part::<Config>);
            if config.is_ok_and(|config| config.undo.keeps_volumes()) { 3 } else { 2 }
        }
        _ => 1,
    };
    let drift = |name: String| named(&name).map_or_else(|| vec![Drift::Missing { configuration: name }], changes);
    names(floor).into_iter().take(expected).flat_map(drift).collect()
}

fn changes(configuration: &Configuration) -> Vec<Drift> {
    let rendered = configuration.annotations().get(RENDERED).and_then(|text| serde_json::from_str(text).ok());
    let rendered: BTreeMap<String, Rendered> = rendered.unwrap_or_default();
    let mut drift = Vec::new();
    for (name, rendered) in rendered {
        let entry = configuration.webhooks.iter().flatten().find(|entry| entry.name == name);
        let changed = |edit| Drift::Changed { configuration: configuration.name_any(), entry: name.clone(), edit };
        drift.extend(entry.map_or(vec![Edit::Removed], |entry| edits(entry, &rendered)).into_iter().map(changed));
    }
    drift
}

fn edits(entry: &Entry, rendered: &Rendered) -> Vec<Edit> {
    let signs = [
        (Edit::FailsOpen, rendered.closed && entry.failure_policy.as_deref() == Some("Ignore")),
        (Edit::SkipsNamespaces, entry.namespace_selector.as_ref().is_some_and(|it| *it != LabelSelector::default())),
        (Edit::OtherRequests, !scope(entry).starts_with(&rendered.scope)),
    ];
    signs.into_iter().filter_map(|(edit, shows)| shows.then_some(edit)).collect()
}

/// A digest of which requests an entry sends, and where, as the chart's `holdfast.notingEntries` takes it.
fn scope(entry: &Entry) -> String {
    // The stand-in's selector is the registrar's to set.
    let objects = entry.object_selector.clone().filter(|_| entry.name != STAND_IN).unwrap_or_default();
    let mut conditions = entry.match_conditions.clone().unwrap_or_default();
    conditions.sort_by(|a, b| a.name.cmp(&b.name));
    let rules = entry.rules.as_deref().unwrap_or_default();
    let json = serde_json::to_vec(&(rules, objects, conditions, &entry.client_config.service));
    HEXLOWER.encode(digest(&SHA256, &json.unwrap_or_default()).as_ref())
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing { configuration } => write!(f, "the webhook configuration {configuration} is gone"),
            Self::Changed { configuration, entry, edit } => {
                let what = match edit {
                    Edit::Removed => "was removed",
                    Edit::FailsOpen => "was changed to fail open: its failurePolicy is Ignore",
                    Edit::SkipsNamespaces => "was changed to skip namespaces: it has a namespaceSelector",
                    Edit::OtherRequests => "was changed in its rules, objectSelector, matchConditions or Service",
                };
                write!(f, "the entry {entry} of the webhook configuration {configuration} {what}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn configuration(name: &str, annotations: Value, entries: &[Entry]) -> Configuration {
        let metadata = json!({"name": name, "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "webhooks": entries})).unwrap()
    }

    /// What is found once an entry that was rendered to fail closed has these fields.
    fn edits_of(name: &str, fields: Value) -> Vec<Edit> {
        let entry = Entry { name: name.to_owned(), failure_policy: Some("Fail".to_owned()), ..Entry::default() };
        let rendered = json!({name: {"closed": true, "scope": scope(&entry)[..8]}});
        let mut edited = json!(entry);
        edited.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let floor =
            configuration("h", json!({RENDERED: rendered.to_string()}), &[serde_json::from_value(edited).unwrap()]);
        let edit = |drift| if let Drift::Changed { edit, .. } = drift { edit } else { panic!("{drift}") };
        find("h", &[floor, configuration("h-runtime", json!({}), &[])]).into_iter().map(edit).collect()
    }

    #[test]
    fn each_way_to_weaken_an_entry_is_found() {
        let selector = json!({"matchLabels": {"a": "b"}});
        for (fields, edit) in [
            (json!({"name": "other"}), Edit::Removed),
            (json!({"failurePolicy": "Ignore"}), Edit::FailsOpen),
            (json!({"namespaceSelector": selector}), Edit::SkipsNamespaces),
            (json!({"objectSelector": selector}), Edit::OtherRequests),
            (json!({"clientConfig": {"service": {"namespace": "a", "name": "b"}}}), Edit::OtherRequests),
            (json!({"rules": [{"operations": ["CREATE"]}]}), Edit::OtherRequests),
            (json!({"matchConditions": [{"name": "never", "expression": "false"}]}), Edit::OtherRequests),
        ] {
            assert_eq!(edits_of("e", fields), [edit]);
        }
    }

    #[test]
    fn what_the_api_server_and_holdfast_fill_in_is_no_drift() {
        let filled = json!({"namespaceSelector": {}, "objectSelector": {}, "clientConfig": {"caBundle": "eA=="}});
        assert_eq!(edits_of("e", filled), []);
        assert_eq!(edits_of(STAND_IN, json!({"objectSelector": {"matchLabels": {"a": "b"}}})), []);
    }

    #[test]
    fn a_configuration_is_missed_only_if_the_chart_rendered_it() {
        let missed = |annotations: Option<Value>| {
            let found = Vec::from_iter(annotations.map(|annotations| configuration("h", annotations, &[])));
            find("h", &found).iter().map(|it| it.to_string().split(' ').nth(3).unwrap().to_owned()).collect::<Vec<_>>()
        };
        let with_undo = json!({RENDERED: "{}", "holdfast.dev/settings": r#"{"undo": {"enabled": true}}"#});
        assert_eq!(missed(None), ["h"]);
        assert_eq!(missed(Some(json!({}))), [""; 0]);
        assert_eq!(missed(Some(json!({RENDERED: "{}"}))), ["h-runtime"]);
        assert_eq!(missed(Some(with_undo)), ["h-runtime", "h-volumes"]);
    }
}
