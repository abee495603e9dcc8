//! A small typed view of another project's object.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// kubectl keeps a copy of the whole object in this annotation.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// What a struct needs in order to be the body of a [`View`].
pub trait Body: DeserializeOwned + Clone + fmt::Debug + Send + Sync + 'static {}

impl<T: DeserializeOwned + Clone + fmt::Debug + Send + Sync + 'static> Body for T {}

/// An object's metadata, and those of its other top-level fields that `T` names. It derefs to `T`.
///
/// It cannot be serialized: writing a part back would drop the rest. An object that does not fit `T`
/// is malformed and left alone, so `T` should require no more than the API's schema does.
#[derive(Clone, Debug, Default)]
pub struct View<T> {
    /// Without managed fields and kubectl's last applied configuration, which are most of its size.
    pub metadata: ObjectMeta,
    pub body: T,
}

impl<T> View<T> {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Empty for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.metadata.finalizers.iter().flatten().any(|held| held == finalizer)
    }

    /// A rule can protect an object too: see `Objects::protection`.
    pub fn has_protection_label(&self) -> bool {
        self.label(crate::model::LABEL).is_some_and(|value| value != "false")
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}

impl<T> Deref for View<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T> kube::Resource for View<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

// `#[serde(flatten)]` would do, but it builds a tree of every field that `T` then skips.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for View<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ViewVisitor(PhantomData))
    }
}

struct ViewVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ViewVisitor<T> {
    type Value = View<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<View<T>, A::Error> {
        let mut metadata = ObjectMeta::default();
        let body = T::deserialize(MapAccessDeserializer::new(BesideMetadata { fields, metadata: &mut metadata }))?;
        metadata.managed_fields = None;
        if let Some(annotations) = &mut metadata.annotations {
            annotations.remove(LAST_APPLIED);
        }
        Ok(View { metadata, body })
    }
}

/// Hands on every field but `metadata`, which it keeps.
struct BesideMetadata<'a, A> {
    fields: A,
    metadata: &'a mut ObjectMeta,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for BesideMetadata<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        while let Some(key) = self.fields.next_key::<String>()? {
            if key != "metadata" {
                return seed.deserialize(key.into_deserializer()).map(Some);
            }
            *self.metadata = self.fields.next_value()?;
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.fields.next_value_seed(seed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Debug, Deserialize)]
    struct Disk {
        size: u32,
    }

    #[test]
    fn a_view_keeps_its_fields_and_the_metadata_but_not_their_bulk() {
        let metadata = json!({
            "name": "a",
            "annotations": {"team": "blue", LAST_APPLIED: "{}"},
            "managedFields": [{"manager": "kubectl"}],
        });
        for text in [
            format!(r#"{{"metadata": {metadata}, "other": [{{}}], "size": 3}}"#),
            format!(r#"{{"size": 3, "other": null, "metadata": {metadata}}}"#),
        ] {
            let view: View<Disk> = serde_json::from_str(&text).unwrap();
            assert_eq!(view.size, 3);
            assert_eq!(json!(view.metadata), json!({"name": "a", "annotations": {"team": "blue"}}));
        }
    }
}
