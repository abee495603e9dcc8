//! Decodes an AdmissionReview in one pass. Objects stay borrowed text until a verdict needs them.

use std::borrow::Cow;
use std::sync::Arc;

use axum::http::HeaderValue;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::cluster::objects;
use crate::guard::{Actor, LABEL};
use crate::model::{GroupResource, or_default};
use crate::model::{Metadata, Object, Role};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize)]
pub enum Version {
    #[default]
    #[serde(rename = "admission.k8s.io/v1")]
    V1,
    #[serde(rename = "admission.k8s.io/v1beta1")]
    V1Beta1,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

pub struct Request<'a> {
    pub version: Version,
    pub uid: Cow<'a, str>,
    pub operation: Operation,
    pub resource: GroupResource,
    pub resource_version: Cow<'a, str>,
    pub kind: Cow<'a, str>,
    /// Empty for the items of a DELETECOLLECTION.
    pub name: Cow<'a, str>,
    pub namespace: Cow<'a, str>,
    pub actor: Actor<'a>,
    pub dry_run: bool,
    pub asks_to_orphan: Option<bool>,
    old: Sent<'a>,
    new: Sent<'a>,
}

/// An object in a request. It may be undecodable without spoiling a review that does not look at it.
type Sent<'a> = Option<Result<WireObject<'a>, String>>;

pub struct Body<'a> {
    pub object: Arc<Object>,
    /// The volume that a claim names.
    pub bound_volume: Option<String>,
    items: Option<&'a RawValue>,
}

#[derive(Debug)]
pub struct Malformed {
    pub version: Version,
    pub uid: String,
    pub cause: String,
}

pub fn decode<'a>(content_type: Option<&HeaderValue>, body: &'a [u8]) -> Result<Request<'a>, Malformed> {
    let media_type = content_type.and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|it| it.trim().eq_ignore_ascii_case("application/json")) {
        return Err(malformed(b"", "the Content-Type must be application/json".to_owned()));
    }
    let text = std::str::from_utf8(body).map_err(|error| malformed(b"", format!("the body is not UTF-8: {error}")))?;
    if let Ok(review) = serde_json::from_str::<Review<WireObject>>(text) {
        return Ok(review.into_request(Ok));
    }
    // Again with the objects left raw, to tell a bad object from a bad review.
    match serde_json::from_str::<Review<&RawValue>>(text) {
        Ok(review) => Ok(review.into_request(parse)),
        Err(error) => Err(malformed(body, format!("the body is not an AdmissionReview: {}", explain(&error)))),
    }
}

/// Echoes the version and UID if they can be made out, or the API server would hide the cause.
fn malformed(body: &[u8], cause: String) -> Malformed {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Outline {
        api_version: Version,
        request: Identified,
    }
    #[derive(Default, Deserialize)]
    struct Identified {
        uid: String,
    }
    let outline: Outline = serde_json::from_slice(body).unwrap_or_default();
    Malformed { version: outline.api_version, uid: outline.request.uid, cause }
}

/// serde quotes the value that it did not expect, which may be part of an object's body.
fn explain(error: &serde_json::Error) -> String {
    let text = error.to_string();
    match text.rsplit_once(", expected ") {
        Some((_, expected)) => format!("expected {expected}"),
        None => text,
    }
}

fn parse<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> Result<T, String> {
    serde_json::from_str(raw.get()).map_err(|error| format!("cannot decode the object: {}", explain(&error)))
}

fn parse_or_default<'a, T: Deserialize<'a> + Default>(raw: Option<&'a RawValue>) -> Result<T, String> {
    raw.map_or_else(|| Ok(T::default()), parse)
}

impl<'a> Request<'a> {
    pub fn has_old(&self) -> bool {
        self.old.is_some()
    }

    pub fn old_object(&self) -> Result<Body<'a>, String> {
        self.read(&self.old)
    }

    pub fn new_object(&self) -> Result<Body<'a>, String> {
        self.read(&self.new)
    }

    /// The old object's UID, if a glance shows that it lacks Holdfast's label. Allocates nothing.
    pub fn unlabelled_uid(&self) -> Option<&str> {
        let metadata = self.old.as_ref()?.as_ref().ok()?.metadata.as_ref()?;
        // An escape could spell the label another way.
        let maybe_labelled = metadata.labels.is_some_and(|raw| raw.get().contains(LABEL) || raw.get().contains('\\'));
        Some(&*metadata.uid.0).filter(|uid| !uid.is_empty() && !maybe_labelled)
    }

    fn read(&self, sent: &Sent<'a>) -> Result<Body<'a>, String> {
        let object = sent.as_ref().ok_or("no object found in admission request")?.as_ref()?;
        object.read(&self.resource, &self.kind)
    }
}

impl Body<'_> {
    /// The objects in a List, or `None` if this is not one.
    pub fn list_items(&self) -> Option<Result<Vec<Self>, String>> {
        // A kind such as AccessList is an object in its own right, and has a name.
        let kind = self.object.kind.strip_suffix("List").filter(|_| self.object.name().is_empty())?;
        let items = parse_or_default::<Vec<WireObject>>(self.items);
        Some(items.and_then(|items| items.iter().map(|item| item.read(&self.object.resource, kind)).collect()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<'a, O> {
    api_version: Version,
    #[serde(rename = "kind")]
    _kind: ReviewKind,
    #[serde(borrow)]
    request: WireRequest<'a, O>,
}

#[derive(Deserialize)]
enum ReviewKind {
    AdmissionReview,
}

/// Borrowed unless it has escapes.
#[derive(Default, Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "O: Deserialize<'de>, 'de: 'a"))]
struct WireRequest<'a, O> {
    uid: Text<'a>,
    operation: Operation,
    #[serde(default)]
    resource: WireType<'a>,
    #[serde(default)]
    kind: WireType<'a>,
    #[serde(default)]
    name: Text<'a>,
    #[serde(default)]
    namespace: Text<'a>,
    #[serde(default)]
    user_info: WireUser<'a>,
    dry_run: Option<bool>,
    options: Option<WireOptions>,
    old_object: Option<O>,
    object: Option<O>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct WireType<'a> {
    group: Text<'a>,
    version: Text<'a>,
    resource: Text<'a>,
    kind: Text<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct WireUser<'a> {
    username: Text<'a>,
    #[serde(deserialize_with = "or_default")]
    groups: Vec<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireOptions {
    propagation_policy: Option<Propagation>,
    orphan_dependents: Option<bool>,
}

#[derive(PartialEq, Deserialize)]
enum Propagation {
    Orphan,
    Background,
    Foreground,
}

#[derive(Deserialize)]
#[serde(expecting = "an object", bound(deserialize = "'de: 'a"))]
struct WireObject<'a> {
    #[serde(default)]
    kind: Text<'a>,
    metadata: Option<WireMetadata<'a>>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    items: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct WireMetadata<'a> {
    name: Text<'a>,
    uid: Text<'a>,
    namespace: Option<&'a RawValue>,
    generate_name: Option<&'a RawValue>,
    labels: Option<&'a RawValue>,
    annotations: Option<&'a RawValue>,
    owner_references: Option<&'a RawValue>,
    finalizers: Option<&'a RawValue>,
    deletion_timestamp: Option<&'a RawValue>,
}

impl<'a, O> Review<'a, O> {
    fn into_request(self, read: impl Fn(O) -> Result<WireObject<'a>, String>) -> Request<'a> {
        let wire = self.request;
        let resource = GroupResource::new(&wire.resource.group.0, &wire.resource.resource.0);
        let (old, new) = (wire.old_object.map(&read), wire.object.map(&read));
        let asks_to_orphan = wire.options.and_then(|options| {
            options.orphan_dependents.or(options.propagation_policy.map(|policy| policy == Propagation::Orphan))
        });
        let groups = wire.user_info.groups.into_iter().map(|group| group.0).collect();
        Request {
            version: self.api_version,
            uid: wire.uid.0,
            operation: wire.operation,
            resource,
            resource_version: wire.resource.version.0,
            kind: wire.kind.kind.0,
            name: wire.name.0,
            namespace: wire.namespace.0,
            actor: Actor { username: wire.user_info.username.0, groups },
            dry_run: wire.dry_run.unwrap_or_default(),
            asks_to_orphan,
            old,
            new,
        }
    }
}

impl<'a> WireObject<'a> {
    fn read(&self, resource: &GroupResource, requested_kind: &str) -> Result<Body<'a>, String> {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct ClaimSpec {
            volume_name: Option<String>,
        }

        if self.metadata.is_none() && self.kind.0.is_empty() {
            return Err("cannot decode the object: it has neither kind nor metadata".to_owned());
        }
        let kind = if self.kind.0.is_empty() { requested_kind } else { &self.kind.0 }.to_owned();
        let metadata = self.metadata.as_ref().map_or_else(|| Ok(Metadata::default()), WireMetadata::read)?;
        let mut object = Object { resource: resource.clone(), kind, metadata, volume: None };
        let mut bound_volume = None;
        match object.role() {
            Role::Volume => {
                object.volume = Some(objects::volume(parse_or_default(self.spec)?, parse_or_default(self.status)?))
            }
            Role::Claim => {
                bound_volume = parse_or_default::<ClaimSpec>(self.spec)?.volume_name.filter(|it| !it.is_empty())
            }
            _ => {}
        }
        Ok(Body { object: Arc::new(object), bound_volume, items: self.items })
    }
}

impl WireMetadata<'_> {
    fn read(&self) -> Result<Metadata, String> {
        Ok(Metadata {
            name: self.name.0.to_string(),
            generate_name: parse_or_default(self.generate_name)?,
            namespace: parse_or_default(self.namespace)?,
            uid: self.uid.0.to_string(),
            labels: parse_or_default(self.labels)?,
            annotations: parse_or_default(self.annotations)?,
            owners: parse_or_default(self.owner_references)?,
            finalizers: parse_or_default(self.finalizers)?,
            deletion_timestamp: parse_or_default(self.deletion_timestamp)?,
        })
    }
}
