//! Reads objects of any resource as [`Object`]s. Only metadata crosses the wire, except for volumes, whose
//! claim and reclaim policy matter.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeSpec, PersistentVolumeStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{DynamicObject, ListParams, PartialObjectMeta};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use serde::de::DeserializeOwned;

use super::client::{status_code, within};
use super::discovery::Resource;
use crate::model::GroupResource;
use crate::model::{Annotations, Claim, Metadata, Object, Owner, Role, Volume};

const PAGE: u32 = 500;
/// How often a call is repeated when the API server asks for patience, as it does while a new CRD's cache fills.
const RETRIES: u32 = 3;

/// Reads one resource.
pub struct Reader<'a> {
    pub client: &'a Client,
    pub resource: &'a Arc<Resource>,
    /// For each call.
    pub timeout: Duration,
}

impl Reader<'_> {
    pub async fn get(&self, namespace: Option<&str>, name: &str) -> kube::Result<Option<Object>> {
        match Role::of(&self.resource.name) {
            Role::Volume => self.get_from(&Api::<PersistentVolume>::all(self.client.clone()), name).await,
            _ => self.get_from(&self.metadata_api(namespace), name).await,
        }
    }

    /// Every page. A resource that is not found has no objects.
    pub async fn list(&self, namespace: Option<&str>, selector: Option<&str>) -> kube::Result<Vec<Object>> {
        none_if_not_found(self.list_any(namespace, &[selector.map(str::to_owned)]).await)
    }

    /// The objects that match any of `selectors`, each once. A resource that is not found is an error.
    pub async fn list_any(&self, namespace: Option<&str>, selectors: &[Option<String>]) -> kube::Result<Vec<Object>> {
        let mut objects = Vec::new();
        for selector in selectors {
            let selector = selector.as_deref();
            objects.extend(match Role::of(&self.resource.name) {
                Role::Volume => self.list_from(&Api::<PersistentVolume>::all(self.client.clone()), selector).await?,
                _ => self.list_from(&self.metadata_api(namespace), selector).await?,
            });
        }
        objects.sort_by(|a, b| (a.namespace(), a.name()).cmp(&(b.namespace(), b.name())));
        objects.dedup_by(|a, b| a.uid() == b.uid());
        Ok(objects)
    }

    /// Lists in pages, then watches, in every namespace.
    pub fn watch(&self, selector: Option<&str>) -> BoxStream<'static, watcher::Result<Event<Object>>> {
        match Role::of(&self.resource.name) {
            Role::Volume => self.watch_from(Api::<PersistentVolume>::all(self.client.clone()), selector),
            _ => self.watch_from(self.metadata_api(None), selector),
        }
    }

    fn metadata_api(&self, namespace: Option<&str>) -> Api<PartialObjectMeta<DynamicObject>> {
        match namespace.filter(|_| self.resource.namespaced) {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &self.resource.api()),
            None => Api::all_with(self.client.clone(), &self.resource.api()),
        }
    }

    async fn get_from<K: Readable>(&self, api: &Api<K>, name: &str) -> kube::Result<Option<Object>> {
        match self.patiently(|| api.get(name)).await {
            Err(error) if status_code(&error) == Some(404) => Ok(None),
            found => found.map(|found| Some(found.into_object(self.resource))),
        }
    }

    async fn list_from<K: Readable>(&self, api: &Api<K>, selector: Option<&str>) -> kube::Result<Vec<Object>> {
        let mut params =
            ListParams { label_selector: selector.map(str::to_owned), ..ListParams::default().limit(PAGE) };
        let mut objects = Vec::new();
        loop {
            let page = self.patiently(|| api.list(&params)).await?;
            objects.extend(page.items.into_iter().map(|item| item.into_object(self.resource)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    fn watch_from<K: Readable>(
        &self,
        api: Api<K>,
        selector: Option<&str>,
    ) -> BoxStream<'static, watcher::Result<Event<Object>>> {
        let config = watcher::Config { label_selector: selector.map(str::to_owned), ..Default::default() };
        let resource = self.resource.clone();
        let convert = move |event: Event<K>| match event {
            Event::Init => Event::Init,
            Event::InitApply(it) => Event::InitApply(it.into_object(&resource)),
            Event::InitDone => Event::InitDone,
            Event::Apply(it) => Event::Apply(it.into_object(&resource)),
            Event::Delete(it) => Event::Delete(it.into_object(&resource)),
        };
        watcher::watcher(api, config.page_size(PAGE)).map_ok(convert).boxed()
    }

    async fn patiently<T, F: Future<Output = kube::Result<T>>>(&self, call: impl Fn() -> F) -> kube::Result<T> {
        for attempt in 0..RETRIES {
            match within(self.timeout, call()).await {
                Err(error) if status_code(&error) == Some(429) => {}
                answer => return answer,
            }
            tokio::time::sleep(Duration::from_millis(100 << attempt)).await;
        }
        within(self.timeout, call()).await
    }
}

pub fn none_if_not_found(listed: kube::Result<Vec<Object>>) -> kube::Result<Vec<Object>> {
    listed.or_else(|error| if status_code(&error) == Some(404) { Ok(Vec::new()) } else { Err(error) })
}

trait Readable: kube::Resource + DeserializeOwned + Clone + std::fmt::Debug + Send + Sync + 'static {
    fn into_object(self, resource: &Resource) -> Object;
}

impl Readable for PartialObjectMeta<DynamicObject> {
    fn into_object(self, resource: &Resource) -> Object {
        from_metadata(resource.name.clone(), &resource.kind, self.metadata)
    }
}

impl Readable for PersistentVolume {
    fn into_object(self, resource: &Resource) -> Object {
        let volume = volume(self.spec.unwrap_or_default(), self.status.unwrap_or_default());
        Object { volume: Some(volume), ..from_metadata(resource.name.clone(), &resource.kind, self.metadata) }
    }
}

pub fn from_metadata(resource: GroupResource, kind: &str, metadata: ObjectMeta) -> Object {
    let mut annotations = metadata.annotations.unwrap_or_default();
    let owners = metadata.owner_references.into_iter().flatten().map(|owner| Owner {
        api_version: owner.api_version,
        kind: owner.kind,
        name: owner.name,
        uid: owner.uid,
        controller: owner.controller.unwrap_or_default(),
    });
    let metadata = Metadata {
        name: metadata.name.unwrap_or_default(),
        generate_name: metadata.generate_name,
        namespace: metadata.namespace,
        uid: metadata.uid.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        annotations: Annotations {
            reason: annotations.remove(Annotations::REASON),
            confirmation: annotations.remove(Annotations::CONFIRMATION),
            confirmed_by: annotations.remove(Annotations::CONFIRMED_BY),
            gardener_confirmation: annotations.remove(Annotations::GARDENER_CONFIRMATION),
        },
        owners: owners.collect(),
        finalizers: metadata.finalizers.unwrap_or_default(),
        deletion_timestamp: metadata.deletion_timestamp.map(|time| time.0),
    };
    Object { resource, kind: kind.to_owned(), metadata, volume: None }
}

pub fn volume(spec: PersistentVolumeSpec, status: PersistentVolumeStatus) -> Volume {
    let released = matches!(status.phase.as_deref(), Some("Released" | "Failed"));
    // A reference without a UID only reserves the volume for a claim.
    let claim = spec
        .claim_ref
        .filter(|_| !released)
        .and_then(|claim| Some(Claim { namespace: claim.namespace?, name: claim.name?, uid: claim.uid? }));
    Volume { claim, erases: matches!(spec.persistent_volume_reclaim_policy.as_deref(), Some("Delete" | "Recycle")) }
}
