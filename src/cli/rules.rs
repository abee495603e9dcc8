//! Rules as the commands print them, for the chart's values.

use std::collections::HashSet;

use serde_json::{Value, json};

pub fn in_namespaces<'a>(names: impl IntoIterator<Item = &'a str>) -> Value {
    let values = Vec::from_iter(names);
    json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": values}]})
}

pub fn claims_in<'a>(name: &str, namespaces: impl IntoIterator<Item = &'a str>) -> Value {
    json!({"name": name, "resources": ["persistentvolumeclaims"], "namespaceSelector": in_namespaces(namespaces)})
}

/// Holdfast does not start with two rules of one name, so a name that is taken gets a number.
pub fn name_apart<'a>(rules: &mut [Value], taken: impl IntoIterator<Item = &'a str>) {
    let mut taken: HashSet<_> = taken.into_iter().map(str::to_owned).collect();
    for rule in rules {
        let stem = rule["name"].as_str().unwrap_or_default().to_owned();
        let mut names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem:.56}-{number}")));
        rule["name"] = names.find(|name| taken.insert(name.clone())).into();
    }
}

/// Every string is quoted, so that Helm does not read a namespace called `no` or `1e3` as something else.
pub fn as_values(rules: &[Value]) -> String {
    let mut text = format!("protection:\n  rules:{}\n", if rules.is_empty() { " []" } else { "" });
    for rule in rules {
        text += &format!("    - name: {}\n", rule["name"]);
        let mut fields: Vec<_> = rule.as_object().into_iter().flatten().filter(|(key, _)| *key != "name").collect();
        fields.sort_by_key(|(key, _)| *key != "resources");
        text.extend(fields.into_iter().map(|(key, value)| format!("      {key}: {}\n", flow(value))));
    }
    text
}

fn flow(value: &Value) -> String {
    let joined = |parts: Vec<String>| parts.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", joined(items.iter().map(flow).collect())),
        Value::Object(map) => {
            format!("{{{}}}", joined(map.iter().map(|(key, it)| format!("{}: {}", json!(key), flow(it))).collect()))
        }
        scalar => scalar.to_string(),
    }
}
