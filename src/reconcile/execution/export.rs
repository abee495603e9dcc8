//! The DataObject through which an Execution hands its items' exports to its Installation.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use kube::api::ObjectMeta;
use serde_json::Value;

use super::api::{Execution, adopt, owner_reference};
use super::{names, yaml};

/// The key of an item's export Secret.
pub const SECRET_KEY: &str = "config";
const PREFIX: &str = "data.landscaper.gardener.cloud";

/// One item's export: a mapping, or null.
pub fn parse(content: &[u8]) -> Result<Value, String> {
    match yaml::parse(content)? {
        value @ (Value::Null | Value::Object(_)) => Ok(value),
        _ => Err("it is not a mapping".to_owned()),
    }
}

/// The metadata of the DataObject whose data has this `hash`. What others added to the `existing` one stays.
pub fn metadata(execution: &Execution, existing: Option<&ObjectMeta>, hash: String) -> ObjectMeta {
    let mut metadata = existing.cloned().unwrap_or_default();
    metadata.name = Some(names::data_object(execution.name()));
    let labels = metadata.labels.get_or_insert_default();
    for key in ["context", "source"] {
        labels.insert(format!("{PREFIX}/{key}"), names::export_source(execution.name()));
    }
    for key in ["key", "sourceType", "index", "targetmapkey", "jobid"] {
        labels.remove(&format!("{PREFIX}/{key}"));
    }
    metadata.annotations.get_or_insert_default().insert(format!("{PREFIX}/hash"), hash);
    adopt(&mut metadata, owner_reference(execution), execution.namespace());
    metadata
}

pub fn hash(data: &Value) -> String {
    data_encoding::HEXLOWER.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, go_json(data, "\n").as_bytes()).as_ref())
}

/// What Go's `json.MarshalIndent` gives, which is what Landscaper hashes. `newline` carries the indent.
fn go_json(value: &Value, newline: &str) -> String {
    let inner = || format!("{newline}  ");
    let block = |open, entries: Vec<String>, close| {
        format!("{open}{}{}{newline}{close}", inner(), entries.join(&format!(",{}", inner())))
    };
    match value {
        Value::Array(list) if !list.is_empty() => block('[', list.iter().map(|v| go_json(v, &inner())).collect(), ']'),
        Value::Object(map) if !map.is_empty() => {
            let entries = map.iter().map(|(key, v)| format!("{}: {}", go_string(key), go_json(v, &inner())));
            block('{', entries.collect(), '}')
        }
        Value::String(text) => go_string(text),
        other => other.as_f64().map_or_else(|| other.to_string(), go_number),
    }
}

fn go_string(text: &str) -> String {
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(Value::from(text).to_string(), escape)
}

fn go_number(number: f64) -> String {
    match number.abs() {
        1e21.. => format!("{number:e}").replace('e', "e+"),
        size if size > 0.0 && size < 1e-6 => format!("{number:e}"),
        _ => number.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::execution;
    use super::*;

    #[test]
    fn hashes_are_the_ones_that_landscaper_computes() {
        assert_eq!(hash(&json!({})), "bf21a9e8fbc5a3846fb05b4fa0859e0917b2202f");
        assert_eq!(hash(&json!({"a": null})), "a84fd4b7a91ccf02f8b15f0a6c0c50238294c509");
        assert_eq!(hash(&json!({"b": null, "a": {"k": "v"}})), "8f94dfff9ba1df72aaaade0cee7961c8e630ad44");
    }

    #[test]
    fn the_hashed_text_has_gos_escapes_and_numbers() {
        let data = json!({"<&>": ["\u{2028}é\n", 1.0, 0.5, 1e20, 1e21, 1.5e-7, 9_007_199_254_740_993_u64, [], true]});
        let lines = [
            r#""\u2028é\n""#,
            "1",
            "0.5",
            "100000000000000000000",
            "1e+21",
            "1.5e-7",
            "9007199254740992",
            "[]",
            "true",
        ];
        let expected = format!("{{\n  \"\\u003c\\u0026\\u003e\": [\n    {}\n  ]\n}}", lines.join(",\n    "));
        assert_eq!(go_json(&data, "\n"), expected);
    }

    #[test]
    fn an_export_is_a_mapping_or_nothing() {
        assert_eq!(parse(b""), Ok(Value::Null));
        assert_eq!(parse(b"null"), Ok(Value::Null));
        assert_eq!(parse(b"port: 443\n"), Ok(json!({"port": 443})));
        assert!(parse(b"[1]").is_err() && parse(b"text").is_err() && parse(b"{a").is_err());
    }

    #[test]
    fn json_exports_keep_every_value_and_large_integers_exactly() {
        let export = json!({
            "big": 9_007_199_254_740_993_u64, "least": i64::MIN, "floats": [0.1, 1e21, -1.5e-7], "<<": {"a": 1},
            "texts": ["true", "no", "1", "null", "~", "", "0x10", ".inf", "😀\t\u{0}\\/"], "null": null, "1": {},
        });
        assert_eq!(parse(export.to_string().as_bytes()), Ok(export));
    }

    #[test]
    fn an_existing_data_object_loses_only_landscapers_stale_labels() {
        let labels = json!({"data.landscaper.gardener.cloud/jobid": "old", "team": "a"});
        let existing = serde_json::from_value(json!({"labels": labels})).unwrap();
        let metadata = metadata(&execution(json!({})), Some(&existing), String::new());
        let labels = json!({
            "data.landscaper.gardener.cloud/context": "Exec.test",
            "data.landscaper.gardener.cloud/source": "Exec.test",
            "team": "a",
        });
        assert_eq!(json!(metadata.labels), labels);
        assert_eq!(metadata.owner_references.unwrap()[0].controller, None);
    }
}
