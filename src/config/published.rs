//! The configuration as the chart publishes it, in two annotations of the webhook configuration.

use std::collections::BTreeMap;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Map, Value};

/// The key `protection`. Released CLIs refuse keys that they do not know, so its shape is frozen.
pub const PROTECTION: &str = "holdfast.dev/protection";
/// The other top-level keys that matter outside the server.
const SETTINGS: &str = "holdfast.dev/settings";

/// Both annotations, as the one document that they were cut from.
pub fn document(annotations: &BTreeMap<String, String>) -> Result<Value, Error> {
    let text = |key| annotations.get(key).map_or("{}", String::as_str);
    let mut document: Map<_, _> = serde_json::from_str(text(SETTINGS))?;
    document.insert("protection".to_owned(), serde_json::from_str(text(PROTECTION))?);
    Ok(document.into())
}

/// Skips the keys that a later release added, at any depth.
pub fn known_part<T: DeserializeOwned>(document: Value) -> Result<T, Error> {
    T::deserialize(Lenient(document))
}

struct Lenient(Value);

impl<'de> Deserializer<'de> for Lenient {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(Self))),
            Value::Object(map) => visitor.visit_map(MapDeserializer::new(map.into_iter().map(|(k, v)| (k, Self(v))))),
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if let Value::Object(map) = &mut self.0 {
            map.retain(|key, _| fields.contains(&key.as_str()));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit unit_struct newtype_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Lenient {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn keys_of_a_later_release_are_skipped_at_any_depth() {
        let protection =
            r#"{"mode": "warn", "later": 1, "rules": [{"name": "r", "resources": ["pods"], "later": {}}]}"#;
        let settings = r#"{"later": true, "copiedLabels": ["things.example.com"]}"#;
        let annotations = [(PROTECTION, protection), (SETTINGS, settings)].map(|(k, v)| (k.to_owned(), v.to_owned()));
        let document = document(&annotations.into()).unwrap();

        let expected =
            "{protection: {mode: warn, rules: [{name: r, resources: [pods]}]}, copiedLabels: [things.example.com]}";
        assert!(serde_json::from_value::<Config>(document.clone()).is_err());
        assert_eq!(known_part::<Config>(document).unwrap(), Config::parse(expected).unwrap());
    }
}
