//! The match conditions that depend on rules. They may let too much through, never too little: the server judges.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Selector;
use crate::model::{Annotations, GroupResource};

/// What selectors ask of one label.
#[derive(Default)]
struct Asked {
    one_of: BTreeSet<String>,
    none_of: BTreeSet<String>,
    present: bool,
    absent: bool,
}

/// An update stops meeting some requirement of these selectors. It has one test for each label, however many
/// selectors there are, since the API server evaluates it for every update of their resources.
pub fn may_leave(selectors: &[&Selector]) -> String {
    let mut labels: BTreeMap<String, Asked> = BTreeMap::new();
    for requirement in selectors.iter().flat_map(|selector| selector.requirements()) {
        let (asked, values) = (labels.entry(requirement.key).or_default(), requirement.values.unwrap_or_default());
        match requirement.operator.as_str() {
            "In" => asked.one_of.extend(values),
            "NotIn" => asked.none_of.extend(values),
            "Exists" => asked.present = true,
            _ => asked.absent = true,
        }
    }
    any(labels.iter().map(|(key, asked)| {
        // No label's value is a space.
        let [old, new] =
            ["oldObject", "object"].map(|it| format!("{it}.metadata.?labels[?{}].orValue(' ')", text(key)));
        let broken = [
            (!asked.one_of.is_empty()).then(|| format!("{old} in {}", text(&asked.one_of))),
            (!asked.none_of.is_empty()).then(|| format!("{new} in {}", text(&asked.none_of))),
            asked.present.then(|| format!("{new} == ' '")),
            asked.absent.then(|| format!("{old} == ' '")),
        ];
        format!("{old} != {new} && ({})", any(broken.into_iter().flatten()))
    }))
}

/// The chart's conditions send every change of labels. This narrows that to those which can matter.
pub fn relabelling_matters(selectors: &[&Selector], of_volumes: bool) -> String {
    let tests = [
        "request.operation != 'UPDATE'".to_owned(),
        "object.metadata.?labels == oldObject.metadata.?labels".to_owned(),
        format!("object.metadata.?annotations[?'{}'].hasValue()", Annotations::CONFIRMATION),
        // No rule covers Holdfast's own objects.
        "object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'holdfast'".to_owned(),
        may_leave(selectors),
    ];
    let volume = "request.resource.resource == 'persistentvolumes' && object.?spec != oldObject.?spec";
    any(tests.into_iter().chain(of_volumes.then(|| volume.to_owned())))
}

/// A real deletion of one of these resources or objects.
pub fn deletes(resources: &BTreeSet<&GroupResource>, uids: &BTreeSet<&String>) -> String {
    let names: Vec<_> = resources.iter().map(|it| format!("{}.{}", it.plural, it.group)).collect();
    format!(
        "!request.?dryRun.orValue(false) && (request.resource.resource + '.' + request.resource.group in {} \
         || oldObject.metadata.?uid.orValue('') in {})",
        text(&names),
        text(uids)
    )
}

fn any(tests: impl Iterator<Item = String>) -> String {
    tests.reduce(|all, test| format!("{all} || {test}")).unwrap_or_else(|| "false".to_owned())
}

/// JSON's strings, and lists of them, are CEL's too.
fn text(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
