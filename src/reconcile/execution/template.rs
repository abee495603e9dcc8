//! An Execution's templates: unpacked within limits, then checked as a whole before anything is created.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::api::{Execution, ExecutionSpec, OnDelete, Reference, null_as_default};
use super::deployer_config::DeployerConfig;
use super::job_error::JobError;
use super::timeout::Timeout;
use super::{blocking, graph, names};
use crate::model::syntax;

const DECOMPRESSED_LIMIT: usize = 16 << 20;
const TEMPLATE_LIMIT: usize = 5000;
/// `dependsOn` becomes an annotation, and an object has 256 KiB for all of those.
const DEPENDS_ON_LIMIT: usize = 200 << 10;
/// For the labels and dependencies of all templates. Parsed, short strings take over ten times their text.
const STRINGS_LIMIT: usize = 2 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    pub name: String,
    #[serde(rename = "type")]
    pub deployer: String,
    pub config: Option<DeployerConfig>,
    pub target: Option<Reference>,
    #[serde(deserialize_with = "null_as_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "null_as_default")]
    pub depends_on: Vec<String>,
    pub timeout: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    pub update_on_change_only: bool,
    pub on_delete: Option<OnDelete>,
}

impl Template {
    pub fn target_name(&self) -> Option<&str> {
        self.target.as_ref().map(|target| target.name.as_str()).filter(|name| !name.is_empty())
    }

    /// The Target whose Shoot decides whether this item is uninstalled.
    pub fn deciding_target(&self) -> Option<&str> {
        self.target_name().filter(|_| self.on_delete.is_some_and(|on| on.skip_uninstall_if_cluster_removed))
    }

    pub fn config(&self) -> Result<Option<DeployerConfig>, String> {
        self.config.as_ref().map(DeployerConfig::checked).transpose()
    }

    pub fn timeout(&self) -> Result<Option<Timeout>, String> {
        self.timeout.as_deref().map(str::parse).transpose()
    }

    fn problems(&self) -> impl Iterator<Item = String> {
        let named = syntax::is_object_name(&self.name) && syntax::is_label_value(&self.name);
        let depends_on_bytes: usize = self.depends_on.iter().map(|name| name.len() + 1).sum();
        let fields = [
            (!named).then(|| "the name must be 1 to 63 of a-z, 0-9, '-' and '.', as in a DNS name".to_owned()),
            self.deployer.is_empty().then(|| "the type is empty".to_owned()),
            (depends_on_bytes > DEPENDS_ON_LIMIT).then(|| format!("dependsOn is longer than {DEPENDS_ON_LIMIT} bytes")),
            self.config().err(),
            self.timeout().err(),
        ];
        let labels =
            self.labels.iter().filter(|(key, value)| !syntax::is_label_key(key) || !syntax::is_label_value(value));
        let labels = labels.map(|(key, _)| format!("the label {key:?} has an invalid key or value"));
        fields.into_iter().flatten().chain(labels)
    }
}

/// Those parts of a template that are parsed into many strings, still as text.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Strings<'a> {
    #[serde(borrow)]
    labels: Option<&'a RawValue>,
    #[serde(borrow)]
    depends_on: Option<&'a RawValue>,
}

/// [`read`], on a thread that may block.
pub async fn load(execution: &Execution) -> Result<Vec<Template>, JobError> {
    let execution = execution.clone();
    blocking::run(move || read(&execution)).await
}

/// The Execution's templates: uniquely named, free of cycles, and each fit to become a DeployItem.
pub fn read(execution: &Execution) -> Result<Vec<Template>, JobError> {
    let templates = decode(&execution.spec).map_err(|problem| JobError::new("UnreadableDeployItems", problem))?;
    validate(execution.name(), &templates)?;
    Ok(templates)
}

fn decode(spec: &ExecutionSpec) -> Result<Vec<Template>, String> {
    match (spec.deploy_items_compressed.as_str(), &spec.deploy_items) {
        ("", None) => Ok(Vec::new()),
        ("", Some(plain)) => parse(plain.get().as_bytes()).map_err(|problem| format!("spec.deployItems {problem}")),
        (compressed, _) => decompress(compressed)
            .and_then(|json| parse(&json))
            .map_err(|problem| format!("spec.deployItemsCompressed {problem}")),
    }
}

fn decompress(base64: &str) -> Result<Vec<u8>, String> {
    let gzip = data_encoding::BASE64_MIME_PERMISSIVE.decode(base64.as_bytes());
    let gzip = gzip.map_err(|error| format!("is not base64: {error}"))?;
    let mut json = Vec::new();
    let mut reader = flate2::read::MultiGzDecoder::new(gzip.as_slice()).take(DECOMPRESSED_LIMIT as u64 + 1);
    reader.read_to_end(&mut json).map_err(|error| format!("is not gzip: {error}"))?;
    if json.len() > DECOMPRESSED_LIMIT {
        return Err(format!("expands to more than {} MiB", DECOMPRESSED_LIMIT >> 20));
    }
    Ok(json)
}

fn parse(json: &[u8]) -> Result<Vec<Template>, String> {
    // serde's own message quotes the value, and a spec may hold credentials.
    let malformed = |error: serde_json::Error| {
        format!("is not a JSON list of templates (line {}, column {})", error.line(), error.column())
    };
    // Counting takes no memory, so a list of millions is refused before it is built.
    let count = serde_json::from_slice::<Vec<IgnoredAny>>(json).map_err(malformed)?.len();
    if count > TEMPLATE_LIMIT {
        return Err(format!("has {count} items; the limit is {TEMPLATE_LIMIT}"));
    }
    let strings: Vec<Strings> = serde_json::from_slice(json).map_err(malformed)?;
    let size: usize = strings.iter().flat_map(|t| [t.labels, t.depends_on]).flatten().map(|raw| raw.get().len()).sum();
    if size > STRINGS_LIMIT {
        return Err(format!("has more than {} MiB of labels and dependsOn", STRINGS_LIMIT >> 20));
    }
    serde_json::from_slice(json).map_err(malformed)
}

fn validate(execution: &str, templates: &[Template]) -> Result<(), JobError> {
    if !syntax::is_label_value(&names::export_source(execution)) {
        let limit = syntax::LABEL_LIMIT - names::export_source("").len();
        let message = format!("the Execution's name is longer than {limit} characters, so no label can hold it");
        return Err(JobError::new("InvalidExecutionName", message));
    }
    let malformed = templates.iter().flat_map(|t| t.problems().map(|problem| format!("item {:?}: {problem}", t.name)));
    refuse("InvalidDeployItem", malformed)?;

    let mut index = HashMap::new();
    let repeated = templates.iter().enumerate().filter(|(at, t)| index.insert(t.name.as_str(), *at).is_some());
    refuse("DuplicateDeployItem", repeated.map(|(_, t)| format!("item {:?} appears more than once", t.name)))?;

    let unknown = templates.iter().flat_map(|t| {
        let unknown = t.depends_on.iter().filter(|name| !index.contains_key(name.as_str()));
        unknown.map(|name| format!("item {:?} depends on {name:?}, which is not in the spec", t.name))
    });
    refuse("DependentDeployItemNotFound", unknown)?;

    let edges: Vec<Vec<_>> =
        templates.iter().map(|t| t.depends_on.iter().map(|n| index[n.as_str()]).collect()).collect();
    let cycle = graph::cycle(&edges).map(|cycle| {
        let names: Vec<_> = cycle.iter().chain(cycle.first()).map(|&at| templates[at].name.as_str()).collect();
        format!("items depend on each other in a cycle: {}", names.join(" -> "))
    });
    refuse("DependencyCycle", cycle.into_iter())
}

fn refuse(reason: &'static str, problems: impl Iterator<Item = String>) -> Result<(), JobError> {
    let mut problems = problems.peekable();
    if problems.peek().is_some() { Err(JobError::listing(reason, problems)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use serde_json::{Value, json};

    use super::super::fixtures::{execution, template_json};
    use super::*;

    fn compressed(json: &[u8]) -> Value {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(json).unwrap();
        json!({"deployItemsCompressed": data_encoding::BASE64.encode(&gzip.finish().unwrap())})
    }

    fn names(spec: Value) -> Vec<String> {
        read(&execution(spec)).unwrap().into_iter().map(|template| template.name).collect()
    }

    #[track_caller]
    fn rejects(spec: Value, reason: &str, words: &str) {
        let failure = read(&execution(spec)).unwrap_err();
        assert!(failure.reason == reason && failure.message.contains(words), "{failure:?}");
    }

    #[test]
    fn a_spec_compressed_elsewhere_decodes_and_replaces_the_plain_list() {
        let vector = "H4sIAAAAAAACA4uuVspLzE1VslJKVNJRKqksADFz85Ozgbzk/Ly0zHQlq2qlxILMsNSi4sz8PKBshX6ZIVA2OzMvBchzBjLT8vPBqpSsDGtra2MBOK7p01QAAAA=";
        let spec = json!({"deployItemsCompressed": vector, "deployItems": [template_json("ignored", &[])]});
        let [template] = &read(&execution(spec)).unwrap()[..] else { panic!("not one template") };
        assert_eq!((template.name.as_str(), template.deployer.as_str()), ("a", "mock"));
        assert_eq!(json!(template.config), json!({"apiVersion": "x/v1", "kind": "C", "foo": {"a": 1}}));
    }

    #[test]
    fn plain_compressed_and_empty_specs_decode() {
        let list = json!([template_json("a", &[]), template_json("b", &["a"])]);
        assert_eq!(names(compressed(list.to_string().as_bytes())), ["a", "b"]);
        assert_eq!(names(json!({"deployItems": list, "deployItemsCompressed": ""})), ["a", "b"]);
        assert!(names(json!({})).is_empty() && names(compressed(b"[]")).is_empty());
    }

    #[test]
    fn null_stands_for_an_absent_field() {
        let mut template = template_json("a", &[]);
        for field in ["config", "labels", "dependsOn", "target", "timeout", "updateOnChangeOnly", "onDelete"] {
            template[field] = Value::Null;
        }
        assert_eq!(names(json!({"deployItems": [template]})), ["a"]);
    }

    #[test]
    fn bytes_that_are_no_template_list_are_refused_without_being_quoted() {
        rejects(json!({"deployItemsCompressed": "!"}), "UnreadableDeployItems", "is not base64");
        rejects(json!({"deployItemsCompressed": "bm90IGd6aXAgYXQgYWxs"}), "UnreadableDeployItems", "is not gzip");
        for json in ["", "null", "{}", "[1]", r#""hunter2""#, r#"[{"dependsOn":"hunter2"}]"#] {
            let failure = read(&execution(compressed(json.as_bytes()))).unwrap_err();
            assert!(failure.message.contains("not a JSON list") && !failure.message.contains("hunter2"), "{failure:?}");
        }
    }

    #[test]
    fn decompression_and_the_number_of_items_are_limited() {
        rejects(compressed(&vec![b' '; DECOMPRESSED_LIMIT + 1]), "UnreadableDeployItems", "more than 16 MiB");
        let many = format!("[{}{{}}]", "{},".repeat(TEMPLATE_LIMIT));
        rejects(compressed(many.as_bytes()), "UnreadableDeployItems", "has 5001 items");
    }

    #[test]
    fn labels_and_dependencies_are_limited_across_all_templates() {
        let half = |entry: &str| entry.repeat(STRINGS_LIMIT / 2 / entry.len() + 1);
        let json =
            format!(r#"[{{"dependsOn":[{}"a"]}},{{"labels":{{{}"a":""}}}}]"#, half(r#""a","#), half(r#""a":"","#));
        rejects(compressed(json.as_bytes()), "UnreadableDeployItems", "more than 2 MiB of labels and dependsOn");
    }

    #[test]
    fn an_item_that_kubernetes_would_reject_is_named() {
        for (field, value, words) in [
            ("name", json!(""), r#"item "": the name"#),
            ("name", json!("My_Item"), r#"item "My_Item": the name"#),
            ("name", json!("a".repeat(64)), "the name must be"),
            ("type", json!(""), r#"item "a": the type is empty"#),
            ("config", json!({"kind": "C"}), "needs apiVersion and kind"),
            ("timeout", json!("soon"), "the timeout"),
            ("labels", json!({"team": "a b"}), r#"the label "team""#),
            ("dependsOn", json!(vec!["b".repeat(63); 4000]), "dependsOn is longer"),
        ] {
            let mut template = template_json("a", &[]);
            template[field] = value;
            rejects(json!({"deployItems": [template]}), "InvalidDeployItem", words);
        }
    }

    #[test]
    fn duplicates_unknown_dependencies_and_cycles_are_named() {
        let spec = |items: &[(&str, &[&str])]| json!({"deployItems": items.iter().map(|(name, on)| template_json(name, on)).collect::<Vec<_>>()});
        rejects(spec(&[("a", &[]), ("a", &[])]), "DuplicateDeployItem", r#""a" appears more than once"#);
        rejects(spec(&[("a", &["x"])]), "DependentDeployItemNotFound", r#""a" depends on "x""#);
        rejects(spec(&[("a", &["b"]), ("b", &["c"]), ("c", &["b"])]), "DependencyCycle", ": b -> c -> b");
        rejects(spec(&[("a", &["a"])]), "DependencyCycle", ": a -> a");
    }

    #[test]
    fn an_execution_name_must_fit_the_export_label() {
        assert_eq!(validate(&"a".repeat(58), &[]), Ok(()));
        assert!(validate(&"a".repeat(59), &[]).unwrap_err().message.contains("longer than 58"));
    }
}
