//! The configuration's part of the chart's `values.schema.json`, made from the types that read it.
//!
//! That part is the top-level keys of the configuration, and the definitions whose names start with a capital.
//! The rest of the file is written by hand. `UPDATE_SCHEMA=1 cargo test config::schema` rewrites the file.
//!
//! The types here describe strings that Rust checks in code. A field names one with `schemars(with = "…")`.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?";
const LABEL_WORD: &str = "[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?";

#[derive(JsonSchema)]
#[schemars(extend("pattern" = format!("^{DNS_LABEL}$")))]
pub struct DnsLabel(#[expect(dead_code)] String);

#[derive(JsonSchema)]
#[schemars(extend("pattern" = format!(r"^({DNS_LABEL}(\.{DNS_LABEL})*/)?{LABEL_WORD}$")))]
pub struct LabelKey(#[expect(dead_code)] String);

#[derive(JsonSchema)]
#[schemars(extend("pattern" = format!("^({LABEL_WORD})?$")))]
pub struct LabelValue(#[expect(dead_code)] String);

pub struct Labels;

impl JsonSchema for Labels {
    fn schema_name() -> Cow<'static, str> {
        "Labels".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "propertyNames": generator.subschema_for::<LabelKey>(),
            "additionalProperties": generator.subschema_for::<LabelValue>(),
        })
    }
}

impl JsonSchema for crate::model::GroupResource {
    fn schema_name() -> Cow<'static, str> {
        "GroupResource".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let with_group = format!(r"^{DNS_LABEL}(\.{DNS_LABEL})+$");
        json_schema!({"anyOf": [{"type": "string", "pattern": with_group}, {"enum": Self::CORE}]})
    }
}

mod tests {
    use schemars::generate::SchemaSettings;
    use schemars::transform::RecursiveTransform;
    use serde_json::Value;

    use super::*;
    use crate::config::Config;

    const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/holdfast/values.schema.json");
    const WIDTH: usize = 120;

    /// Comments on Rust types are for programmers, and `values.yaml` has the defaults.
    fn without_notes(schema: &mut Schema) {
        for key in ["title", "description", "default", "format"] {
            schema.remove(key);
        }
    }

    fn with_current_types(mut file: Value) -> Value {
        // Helm 3 reads no later draft.
        let mut settings = SchemaSettings::draft07();
        settings.transforms.insert(0, Box::new(RecursiveTransform(without_notes)));
        let generated = settings.into_generator().into_root_schema_for::<Config>().to_value();

        file["definitions"].as_object_mut().unwrap().retain(|name, _| name.starts_with(char::is_lowercase));
        for part in ["properties", "definitions"] {
            file[part].as_object_mut().unwrap().extend(generated[part].as_object().unwrap().clone());
        }
        file
    }

    /// JSON with whatever fits on one line, so that the part written by hand stays easy to edit.
    fn layout(value: &Value, indent: usize, column: usize) -> String {
        let (open, close, members): (_, _, Vec<_>) = match value {
            Value::Object(map) => ('{', '}', map.iter().map(|(key, value)| (format!("{key:?}: "), value)).collect()),
            Value::Array(list) => ('[', ']', list.iter().map(|value| (String::new(), value)).collect()),
            scalar => return scalar.to_string(),
        };
        let inner = indent + 2;
        let members: Vec<_> = members
            .into_iter()
            .map(|(key, value)| format!("{key}{}", layout(value, inner, inner + key.len())))
            .collect();
        let line = format!("{open}{}{close}", members.join(", "));
        if column + line.len() < WIDTH && !line.contains('\n') {
            return line;
        }
        let lines: Vec<_> = members.iter().map(|member| format!("{:inner$}{member}", "")).collect();
        format!("{open}\n{}\n{:indent$}{close}", lines.join(",\n"), "")
    }

    #[test]
    fn the_charts_schema_follows_the_types() {
        let read = || serde_json::from_str::<Value>(&std::fs::read_to_string(PATH).unwrap()).unwrap();
        let current = with_current_types(read());
        if std::env::var_os("UPDATE_SCHEMA").is_some() {
            std::fs::write(PATH, layout(&current, 0, 0) + "\n").unwrap();
        }
        assert!(read() == current, "values.schema.json is out of date: run this test again with UPDATE_SCHEMA=1");
    }
}
