//! A deployer's configuration. It is kept as JSON text, because parsed it is up to a hundred times larger.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::api::OBJECT_LIMIT;

/// Objects and arrays are what costs memory.
const CONTAINER_LIMIT: usize = 50_000;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Config(Box<RawValue>);

impl Config {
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
        if containers(self.0.get()) > CONTAINER_LIMIT {
            return Err(format!("the config has more than {CONTAINER_LIMIT} objects and arrays"));
        }
        serde_json::from_str(self.0.get()).map_err(|error| format!("the config is unreadable: {error}"))
    }
}

/// By meaning: key order and escapes do not count.
impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get() || self.parse().is_ok_and(|value| other.parse() == Ok(value))
    }
}

fn containers(json: &str) -> usize {
    let (mut count, mut quoted, mut bytes) = (0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted => count += 1,
            _ => {}
        }
    }
    count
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

    fn config(value: &str) -> Config {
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
        assert!(problem(format!("{}{}", "[".repeat(200), "]".repeat(200))).contains("recursion limit"));
        assert!(config(&format!("{:?}", "\"{{[\\".repeat(CONTAINER_LIMIT))).checked().is_ok());
    }
}
