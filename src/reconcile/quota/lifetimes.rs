//! The way from a Shoot through its binding to its Quotas, and back.

use std::sync::Arc;

use super::api::{Binding, CREDENTIALS_BINDING, QUOTA, Quota, SECRET_BINDING, Shoot};
use super::plan::{ExpiryError, Lifetime};
use crate::controller::view::Body;
use crate::controller::{ApiError, Cache, Controller, Failure, Key, Kind, Objects, Task, View};

#[derive(Clone, Copy)]
pub enum Freshness {
    /// Costs no API call.
    Cached,
    Live,
}

struct CachedKind<T: Body> {
    kind: Kind<'static>,
    live: Objects<T>,
    cache: Cache<T>,
}

impl<T: Body> CachedKind<T> {
    async fn read(&self, key: Key, freshness: Freshness) -> anyhow::Result<Arc<View<T>>> {
        let found = match freshness {
            Freshness::Cached => self.cache.get(&key),
            Freshness::Live => self.live.get(&key.namespace, &key.name).await?.map(Arc::new),
        };
        Ok(found.ok_or_else(|| Failure::from(ExpiryError::Missing { kind: self.kind, key }))?)
    }
}

pub struct Lifetimes {
    /// Older gardens have no CredentialsBindings, and SecretBindings are on their way out.
    bindings: Vec<CachedKind<Binding>>,
    quotas: CachedKind<Quota>,
}

impl Lifetimes {
    /// Has `controller` pass over a Shoot whenever its binding or one of its Quotas changes. Bindings lie in
    /// the Shoots' `namespaces`, but they may name a Quota in any.
    pub async fn watch(
        task: &Task,
        controller: &mut Controller<Shoot>,
        namespaces: &[String],
    ) -> Result<Self, ApiError> {
        let quotas = task.require(QUOTA).await?;
        let shoots = controller.cache().index(|shoot| shoot.binding().into_iter().map(|(_, key)| key).collect());
        let mut bindings = Vec::new();
        for kind in [SECRET_BINDING, CREDENTIALS_BINDING] {
            if let Some(live) = task.optional(kind).await? {
                let shoots = shoots.clone();
                let cache = controller
                    .watch(&live.in_namespaces(namespaces), move |binding| shoots.referring_to(&Key::of(binding)));
                bindings.push(CachedKind { kind, live, cache });
            }
        }
        let by_quota: Vec<_> = bindings.iter().map(|source| source.cache.index(View::<Binding>::quota_keys)).collect();
        let cache = controller.watch(&quotas, move |quota| {
            let bindings = by_quota.iter().flat_map(|index| index.referring_to(&Key::of(quota)));
            bindings.flat_map(|binding| shoots.referring_to(&binding)).collect()
        });
        Ok(Self { bindings, quotas: CachedKind { kind: QUOTA, live: quotas, cache } })
    }

    /// The shortest lifetime among the Shoot's Quotas, every one of which must be there and make sense.
    pub async fn of(&self, shoot: &View<Shoot>, freshness: Freshness) -> anyhow::Result<Option<Lifetime>> {
        let Some((kind, key)) = shoot.binding() else { return Ok(None) };
        let source = self.bindings.iter().find(|source| source.kind == kind);
        let binding = source.ok_or_else(|| Failure::from(ExpiryError::NotServed(kind)))?.read(key, freshness).await?;
        let mut lifetimes = Vec::new();
        for key in binding.quota_keys() {
            let quota = self.quotas.read(key, freshness).await?;
            lifetimes.extend(Lifetime::of(&quota).map_err(Failure::from)?);
        }
        Ok(lifetimes.into_iter().min())
    }
}
