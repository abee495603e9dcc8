//! A deployer's configuration. It is kept as JSON text, because parsed it is up to a hundred times larger.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

/// The most that etcd stores in one object, by default.
pub const OBJECT_LIMIT: usize = 1536 << 10;
/// Objects and arrays are what costs memory.
pub const CONTAINER_LIMIT: usize = 50_000;
/// An update reads the config inside its DeployItem, and serde_json reads 127 levels in all.
const DEPTH_LIMIT: usize = 100;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub struct DeployerConfig(Box<RawValue>);

impl DeployerConfig {
    pub fn size(&self) -> usize {
        self.0.get().len()
    }

    /// As the API server would store it, or why it would not.
    pub fn checked(&self) -> Result<Self, String> {
        let mut value = self.parse()?;
        let has = |key| value.get(key).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
        if !has("apiVersion") || !has("kind") {
            return Err("the config needs apiVersion and kind".to_owned());
        }
        store_numbers(&mut value);
        to_raw_value(&value).map(Self).map_err(|error| error.to_string())
    }

    fn parse(&self) -> Result<Value, String> {
        if self.size() > OBJECT_LIMIT {
            return Err(format!("the config is larger than {OBJECT_LIMIT} bytes"));
        }
        let Containers { count, depth } = containers(self.0.get());
        if depth > DEPTH_LIMIT {
            return Err(format!("the config is nested deeper than {DEPTH_LIMIT} levels"));
        }
        if count > CONTAINER_LIMIT {
            return Err(format!("the config has more than {CONTAINER_LIMIT} objects and arrays"));
        }
        serde_json::from_str(self.0.get()).map_err(|error| format!("the config is unreadable: {error}"))
    }
}

/// By meaning: key order and escapes do not count.
impl PartialEq for DeployerConfig {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get() || self.parse().is_ok_and(|value| other.parse() == Ok(value))
    }
}

/// How many objects and arrays there are, and how deep they nest.
#[derive(Default)]
pub struct Containers {
    pub count: usize,
    depth: usize,
}

pub fn containers(json: &str) -> Containers {
    let (mut found, mut open, mut quoted, mut bytes) = (Containers::default(), 0_usize, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted => {
                open += 1;
                found = Containers { count: found.count + 1, depth: found.depth.max(open) };
            }
            b'}' | b']' if !quoted => open = open.saturating_sub(1),
            _ => {}
        }
    }
    found
}

/// The API server stores 1.0 as 1, and then counts the next 1.0 as a change.
fn store_numbers(value: &mut Value) {
    match value {
        Value::Array(list) => list.iter_mut().for_each(store_numbers),
        Value::Object(map) => map.values_mut().for_each(store_numbers),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().and_then(|float| float.to_string().parse::<i64>().ok()) {
                *number = whole.into();
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(value: &str) -> DeployerConfig {
        serde_json::from_str(&format!(r#"{{"apiVersion":"x/v1","kind":"C","value":{value}}}"#)).unwrap()
    }

    #[test]
    fn spelling_does_not_make_configs_differ() {
        assert_eq!(config(r#"{"a":"\u003c","b":1}"#), config(r#"{ "b": 1.0, "a": "<" }"#).checked().unwrap());
        assert_ne!(config("9007199254740993"), config("9007199254740992").checked().unwrap());
    }

    #[test]
    fn a_config_is_limited_in_size_and_structure_but_braces_in_text_are_text() {
        let problem = |value: String| config(&value).checked().unwrap_err();
        assert!(problem(format!("{:?}", "x".repeat(OBJECT_LIMIT))).contains("is larger than"));
        assert!(problem(format!("[{}0]", "{},".repeat(CONTAINER_LIMIT))).contains("objects and arrays"));
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(problem(nested(DEPTH_LIMIT)).contains("nested deeper"));
        let item = format!(r#"{{"spec":{{"config":{}}}}}"#, config(&nested(DEPTH_LIMIT - 1)).checked().unwrap().0);
        assert!(serde_json::from_str::<Value>(&item).is_ok());
        assert!(config(&format!("{:?}", "\"{{[\\".repeat(CONTAINER_LIMIT))).checked().is_ok());
    }
}
