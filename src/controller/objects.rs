//! Live reads and guarded writes of one kind.
//!
//! Every call has a deadline. A write names the UID and resourceVersion that were read, so it fails
//! with a conflict if the object changed or was recreated since. In a dry run a write is skipped and
//! succeeds. An empty namespace means a cluster-scoped object, or every namespace in a list.

use std::marker::PhantomData;
use std::time::Duration;

use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions};

use kube::{Api, Resource};
use serde_json::{Value, json};

use super::view::Body;
use super::{Task, View};
use crate::cluster::client::{describe, status_code, within};

/// Longer than a webhook may take, so that its verdict arrives.
const TIMEOUT: Duration = Duration::from_secs(35);
const PAGE: u32 = 500;
/// How the API server introduces a denial by one of Holdfast's webhooks, which are named `<entry>.holdfast.dev`.
pub const OWN_DENIAL: &str = ".holdfast.dev\" denied the request: ";

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {message}")]
pub struct ApiError {
    action: String,
    /// The HTTP status, if the API server answered.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    pub fn new(action: String, error: &kube::Error) -> Self {
        let mut message = describe(error);
        // Its later lines hold the current time, which would make every retry a new Event.
        if message.contains(OWN_DENIAL) {
            message.truncate(message.find('\n').unwrap_or(message.len()));
        }
        Self { action, code: status_code(error), message }
    }

    /// The object changed since it was read, or already exists.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409)
    }
}

#[derive(Clone)]
pub struct Objects<T> {
    task: Task,
    pub resource: ApiResource,
    /// Narrows watches. Empty means every namespace.
    pub(super) watched_namespace: String,
    /// Narrows watches. Empty means every object.
    pub(super) watched_labels: String,
    body: PhantomData<fn() -> T>,
}

impl<T> Objects<T> {
    pub(super) fn new(task: Task, resource: ApiResource) -> Self {
        Self { task, resource, watched_namespace: String::new(), watched_labels: String::new(), body: PhantomData }
    }

    /// Narrows what a `Controller` watches to one namespace and a label selector. Either may be empty.
    pub fn watching(&self, namespace: &str, labels: &str) -> Self {
        let all = Self::new(self.task.clone(), self.resource.clone());
        Self { watched_namespace: namespace.to_owned(), watched_labels: labels.to_owned(), ..all }
    }

    pub fn api<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>,
    {
        match namespace {
            "" => Api::all_with(self.task.client.clone(), &self.resource),
            _ => Api::namespaced_with(self.task.client.clone(), namespace, &self.resource),
        }
    }

    async fn call<R>(
        &self,
        verb: &str,
        (namespace, name): (&str, &str),
        call: impl Future<Output = kube::Result<R>>,
    ) -> Result<R, ApiError> {
        within(TIMEOUT, call).await.map_err(|error| {
            let path = format!("{namespace}/{name}");
            let action = format!("{verb} {} {}", self.resource.kind, path.trim_matches('/'));
            ApiError::new(action.trim_end().to_owned(), &error)
        })
    }

    /// The one way to a write. `None` means that a dry run skipped it.
    async fn write<R>(
        &self,
        verb: &str,
        target: (&str, &str),
        call: impl Future<Output = kube::Result<R>>,
    ) -> Result<Option<R>, ApiError> {
        if self.task.dry_run {
            return Ok(None);
        }
        let leading = async {
            if self.task.leads() {
                call.await
            } else {
                Err(kube::Error::Service("this replica no longer leads".into()))
            }
        };
        self.call(verb, target, leading).await.map(Some)
    }
}

impl<T: Body> Objects<T> {
    /// `None` if there is no such object.
    pub async fn get(&self, namespace: &str, name: &str) -> Result<Option<View<T>>, ApiError> {
        self.call("read", (namespace, name), self.api(namespace).get_opt(name)).await
    }

    /// Every page, or an error. `labels` is a selector, and may be empty.
    pub async fn list(&self, namespace: &str, labels: &str) -> Result<Vec<View<T>>, ApiError> {
        let (api, mut all) = (self.api::<View<T>>(namespace), Vec::new());
        let mut params = ListParams::default().labels(labels).limit(PAGE);
        loop {
            let page = self.call("list", (namespace, ""), api.list(&params)).await?;
            all.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Sends a JSON merge patch, in which `null` removes a key. Returns the object as it is afterwards.
    pub async fn patch(&self, object: &View<T>, patch: Value) -> Result<View<T>, ApiError> {
        let (api, params, patch) = (self.api(object.namespace()), PatchParams::default(), guarded(object, patch));
        let patched = self.write("patch", target(object), api.patch(object.name(), &params, &patch)).await?;
        Ok(patched.unwrap_or_else(|| object.clone()))
    }

    /// Merges `status` into the object's status.
    pub async fn patch_status(&self, object: &View<T>, status: Value) -> Result<View<T>, ApiError> {
        let (api, params) = (self.api(object.namespace()), PatchParams::default());
        let patch = guarded(object, json!({ "status": status }));
        let call = api.patch_status(object.name(), &params, &patch);
        Ok(self.write("patch the status of", target(object), call).await?.unwrap_or_else(|| object.clone()))
    }

    /// Writes only if the finalizer is missing.
    pub async fn add_finalizer(&self, object: &View<T>, finalizer: &str) -> Result<View<T>, ApiError> {
        if object.has_finalizer(finalizer) {
            return Ok(object.clone());
        }
        let held: Vec<&str> =
            object.metadata.finalizers.iter().flatten().map(String::as_str).chain([finalizer]).collect();
        self.patch(object, json!({ "metadata": { "finalizers": held } })).await
    }

    /// Writes only if the finalizer is there.
    pub async fn remove_finalizer(&self, object: &View<T>, finalizer: &str) -> Result<(), ApiError> {
        if !object.has_finalizer(finalizer) {
            return Ok(());
        }
        let held: Vec<&String> =
            object.metadata.finalizers.iter().flatten().filter(|held| *held != finalizer).collect();
        unless_gone(self.patch(object, json!({ "metadata": { "finalizers": held } })).await)
    }

    /// Creates `object`, adding its `apiVersion` and `kind`. `None` in a dry run.
    pub async fn create(&self, mut object: Value) -> Result<Option<View<T>>, ApiError> {
        object["apiVersion"] = self.resource.api_version.as_str().into();
        object["kind"] = self.resource.kind.as_str().into();
        let text = |key| object["metadata"][key].as_str().unwrap_or_default();
        let (namespace, name) = (text("namespace"), text("name"));
        let call = async {
            let body = serde_json::to_vec(&object).map_err(kube::Error::SerdeError)?;
            let request = self.request(namespace).create(&PostParams::default(), body);
            self.task.client.request(request.map_err(kube::Error::BuildRequest)?).await
        };
        self.write("create", (namespace, name), call).await
    }

    /// Reads the whole object, lets `edit` change it, and writes it back. For values that a merge patch
    /// cannot express, such as nulls.
    pub async fn replace(&self, object: &View<T>, edit: impl FnOnce(&mut Value)) -> Result<View<T>, ApiError> {
        if self.task.dry_run {
            return Ok(object.clone());
        }
        let api = self.api::<DynamicObject>(object.namespace());
        let whole = self.call("read", target(object), api.get(object.name())).await?;
        let call = async {
            let mut whole = serde_json::to_value(whole).map_err(kube::Error::SerdeError)?;
            edit(&mut whole);
            pin_to(object, &mut whole);
            let body = serde_json::to_vec(&whole).map_err(kube::Error::SerdeError)?;
            let request = self.request(object.namespace()).replace(object.name(), &PostParams::default(), body);
            self.task.client.request(request.map_err(kube::Error::BuildRequest)?).await
        };
        Ok(self.write("update", target(object), call).await?.unwrap_or_else(|| object.clone()))
    }

    /// Succeeds if the object is already gone.
    pub async fn delete(&self, object: &View<T>) -> Result<(), ApiError> {
        self.send_delete(object, false).await
    }

    /// Asks the API server whether [`Objects::delete`] would pass, and deletes nothing. That takes the
    /// right to delete, which a reconciler in a dry run lacks, so it then succeeds unasked.
    pub async fn rehearse_delete(&self, object: &View<T>) -> Result<(), ApiError> {
        self.send_delete(object, true).await
    }

    async fn send_delete(&self, object: &View<T>, dry_run: bool) -> Result<(), ApiError> {
        let (uid, resource_version) = (object.metadata.uid.clone(), object.metadata.resource_version.clone());
        // kube sends these as the body, which is the only place where the API server heeds `dryRun`.
        let params = DeleteParams {
            dry_run,
            preconditions: Some(Preconditions { uid, resource_version }),
            ..DeleteParams::default()
        };
        let api = self.api::<DynamicObject>(object.namespace());
        unless_gone(self.write("delete", target(object), api.delete(object.name(), &params)).await)
    }

    fn request(&self, namespace: &str) -> kube::core::Request {
        kube::core::Request::new(self.api::<DynamicObject>(namespace).resource_url())
    }
}

fn target<T>(object: &View<T>) -> (&str, &str) {
    (object.namespace(), object.name())
}

fn pin_to<T>(object: &View<T>, write: &mut Value) {
    write["metadata"]["uid"] = json!(object.metadata.uid);
    write["metadata"]["resourceVersion"] = json!(object.metadata.resource_version);
}

fn guarded<T>(object: &View<T>, mut patch: Value) -> Patch<Value> {
    pin_to(object, &mut patch);
    Patch::Merge(patch)
}

fn unless_gone<R>(written: Result<R, ApiError>) -> Result<(), ApiError> {
    match written {
        Err(error) if error.code != Some(404) => Err(error),
        _ => Ok(()),
    }
}
