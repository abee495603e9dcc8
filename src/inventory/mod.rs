//! What is protected, and what reaches it.
//!
//! Watches keep an [`index`] of protected objects and their ancestors. It only says where to look: a review
//! that may reach something protected reads those objects live ([`lookup`]), so a verdict never rests on a
//! stale label or confirmation.

mod follower;
mod health;
mod index;
mod live;
mod lookup;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use kube::Client;
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::cluster::client::within;
use crate::cluster::discovery::{Catalog, Resource};
use crate::cluster::objects::Reader;
use crate::guard::deletion::Deletion;
use crate::guard::{Actor, Blocker, Policy};
use crate::model::Object;
use crate::server::metrics::Metrics;
use health::Health;
use index::Index;
pub use lookup::Lookup;

/// For one call to the API server. A review's own deadline may cut it shorter.
const CALL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Inventory(Arc<Shared>);

struct Shared {
    client: Client,
    policy: Arc<Policy>,
    catalog: ArcSwap<Catalog>,
    index: RwLock<Index>,
    health: Health,
    /// A CRD or an APIService changed.
    apis_changed: Notify,
    /// A watch settled, or the index has heard of an owner that it lacks.
    progressed: Notify,
    synced: CancellationToken,
}

impl Inventory {
    pub fn new(client: Client, policy: Arc<Policy>, metrics: &Metrics) -> Self {
        Self(Arc::new(Shared {
            client,
            policy,
            catalog: ArcSwap::default(),
            index: RwLock::default(),
            health: Health::new(metrics),
            apis_changed: Notify::new(),
            progressed: Notify::new(),
            synced: CancellationToken::new(),
        }))
    }

    /// Follows the cluster until dropped. It fails only if a watch panics.
    pub async fn run(self) -> anyhow::Result<()> {
        follower::run(self.0).await
    }

    /// Resolves once every watch has listed its resource or given up on it.
    pub async fn synced(&self) {
        self.0.synced.cancelled().await;
    }

    /// Whether anything in the index hangs on the object with this UID. No API call.
    pub fn has_dependents(&self, uid: &str) -> bool {
        self.0.index.read().has_dependents(uid)
    }

    /// Starts the live reads for one review.
    pub fn lookup(&self) -> Lookup<'_> {
        Lookup::new(&self.0)
    }

    /// An object in any mode that lacks a confirmation and would be destroyed with `root`.
    pub async fn blocker_below(&self, root: Object) -> anyhow::Result<Option<Blocker>> {
        self.synced().await;
        let (root, mut lookup) = (&Arc::new(root), self.lookup());
        lookup.cascade(root, false, None).await?;
        let deletion = Deletion { root, actor: &Actor::default(), asks_to_orphan: Some(false) };
        let verdict = deletion.judge(&self.0.policy, &lookup.graph, Timestamp::now());
        Ok(verdict.blockers.into_iter().find(|blocker| !blocker.via.is_empty()))
    }

    pub fn policy(&self) -> &Policy {
        &self.0.policy
    }

    pub fn client(&self) -> &Client {
        &self.0.client
    }
}

impl Shared {
    fn reader<'a>(&'a self, resource: &'a Arc<Resource>) -> Reader<'a> {
        Reader { client: &self.client, resource, timeout: CALL_TIMEOUT }
    }

    fn watches(&self, resource: &Resource) -> bool {
        resource.stored && self.policy.watches(&resource.name)
    }

    async fn discover(&self) -> kube::Result<Arc<Catalog>> {
        let catalog = Arc::new(within(CALL_TIMEOUT, Catalog::discover(&self.client)).await?);
        self.catalog.store(catalog.clone());
        Ok(catalog)
    }
}
