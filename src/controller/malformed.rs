//! An object that does not fit its view. It must neither fail the list that it is in, nor pass for absent.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::error::ApiError;
use super::view::{Body, View};
use crate::cluster::events::{Event, Severity};

#[derive(Clone)]
pub struct Malformed {
    pub object: View<()>,
    /// The field at fault. serde's own message would quote its value.
    field: String,
    /// Its strings in lowercase, split at slashes.
    words: HashSet<String>,
}

impl Malformed {
    /// Whether `name` is anywhere in it, alone or as a part of a path. If not, it cannot refer to what has that name.
    pub fn mentions(&self, name: &str) -> bool {
        self.words.contains(&name.to_lowercase())
    }

    /// For a pass to which it could matter.
    pub fn error(&self, kind: &str) -> ApiError {
        ApiError::saying(format!("read a {kind}"), self.to_string())
    }

    pub(super) fn warning(&self, resource: &ApiResource) -> Event {
        Event {
            regarding: self.object.object_ref(resource),
            severity: Severity::Warning,
            reason: "Malformed",
            action: "Reconcile",
            note: format!(
                "Holdfast cannot read {}. It leaves this object alone, and deletes nothing that the object may need",
                self.field
            ),
        }
    }
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = format!("{}/{}", self.object.namespace(), self.object.name());
        write!(f, "{} is malformed at {}", path.trim_start_matches('/'), self.field)
    }
}

impl fmt::Debug for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One object as the API server sent it. kube's `DeserializeGuard` would build a tree of every field first.
#[derive(Clone, Debug)]
pub struct Parsed<T>(pub Result<View<T>, Box<Malformed>>);

impl<'de, T: Body> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let text = raw.get();
        if let Ok(view) = serde_json::from_str(text) {
            return Ok(Self(Ok(view)));
        }
        // Tracking the path costs an allocation for each key, so only a failure pays for it.
        let tracked = serde_path_to_error::deserialize::<_, View<T>>(&mut serde_json::Deserializer::from_str(text));
        let path = tracked.err().filter(|error| error.path().iter().len() > 0).map(|error| error.path().to_string());
        let View { metadata, .. } = serde_json::from_str::<View<IgnoredAny>>(text).map_err(D::Error::custom)?;
        Ok(Self(Err(Box::new(Malformed {
            object: View { metadata, body: () },
            field: path.unwrap_or_else(|| "its top level".to_owned()),
            words: text.split(['"', '/']).map(str::to_lowercase).collect(),
        }))))
    }
}

impl<T> Resource for Parsed<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        View::<T>::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        View::<T>::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        View::<T>::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        View::<T>::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|malformed| &malformed.object.metadata, |view| &view.metadata)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(|malformed| &mut malformed.object.metadata, |view| &mut view.metadata)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[derive(Clone, Debug, Deserialize)]
    struct Disk {
        spec: BTreeMap<String, u32>,
    }

    #[test]
    fn a_malformed_object_names_its_field_but_not_the_value_and_spares_its_neighbours() {
        let list = r#"[{"spec": {"size": "/groups/Prod/hunter2"}, "metadata": {"namespace": "a", "name": "bad"}},
                       {"spec": {"size": 3}, "metadata": {"name": "good"}}]"#;
        let [Parsed(bad), Parsed(good)] = serde_json::from_str::<[Parsed<Disk>; 2]>(list).unwrap();
        assert_eq!(good.unwrap().spec["size"], 3);
        let bad = bad.unwrap_err();
        assert_eq!(format!("{bad:?}"), "a/bad is malformed at spec.size");
        assert!(bad.mentions("PROD") && bad.mentions("bad") && !bad.mentions("pro"));
    }
}
