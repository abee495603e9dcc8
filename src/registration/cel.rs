//! The match conditions that depend on rules. They may let too much through, never too little: the server judges.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::once;

use crate::config::Selector;
use crate::model::{Annotations, GroupResource};

/// Stands for a missing label. No label's value is a space.
const ABSENT: &str = " ";

/// An update stops meeting some requirement of these selectors. Labels and values are data in one test, since the API
/// server limits an expression's length.
pub fn may_leave(selectors: &[&Selector]) -> String {
    // For each label, the values that it must not lose, and those that it must not get.
    let [mut kept, mut barred]: [BTreeMap<String, BTreeSet<String>>; 2] = Default::default();
    for requirement in selectors.iter().flat_map(|selector| selector.requirements()) {
        let (labels, values) = match requirement.operator.as_str() {
            "In" => (&mut kept, requirement.values.unwrap_or_default()),
            "NotIn" => (&mut barred, requirement.values.unwrap_or_default()),
            "Exists" => (&mut barred, vec![ABSENT.to_owned()]),
            _ => (&mut kept, vec![ABSENT.to_owned()]),
        };
        labels.entry(requirement.key).or_default().extend(values);
    }
    let [old, new] = ["oldObject", "object"].map(|it| format!("{it}.metadata.?labels[?row[0]].orValue('{ABSENT}')"));
    let tables = [(kept, &old), (barred, &new)].into_iter().filter(|(labels, _)| !labels.is_empty());
    any(tables.map(|(labels, value)| {
        let rows: Vec<Vec<_>> = labels.iter().map(|(key, values)| once(key).chain(values).collect()).collect();
        format!("{}.exists(row, {old} != {new} && {value} in row)", text(&rows))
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
