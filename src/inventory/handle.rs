//! The inventory as the rest of the server uses it.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use kube::Client;
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::contents::{Rounds, instances};
use super::definitions::Definitions;
use super::follower;
use super::health::Health;
use super::live::{Live, gap};
use super::shared::Shared;
use crate::guard::{Policy, Shape};
use crate::model::{Facts, Gap, Need, Object, Obstacle, Role};
use crate::server::metrics::Metrics;

/// Short enough for the entries that have 2 s, which see every deletion of a resource that a rule names.
const NAMESPACE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Inventory {
    shared: Arc<Shared>,
    rounds: Arc<Rounds>,
}

impl Inventory {
    pub fn new(client: Client, policy: Arc<Policy>, metrics: &Metrics) -> Self {
        let shared = Shared {
            client,
            policy,
            catalog: ArcSwap::default(),
            definitions: Definitions::default(),
            index: RwLock::default(),
            health: Health::new(metrics),
            shape: watch::Sender::default(),
            apis_changed: Notify::new(),
            progressed: Notify::new(),
            synced: CancellationToken::new(),
        };
        Self { shared: Arc::new(shared), rounds: Arc::default() }
    }

    /// Follows the cluster until dropped. It fails only if a watch panics.
    pub async fn run(self) -> anyhow::Result<()> {
        follower::run(self.shared).await
    }

    /// Resolves once every watch has listed its resource or given up on it.
    pub async fn synced(&self) {
        self.shared.synced.cancelled().await;
    }

    pub fn has_synced(&self) -> bool {
        self.shared.synced.is_cancelled()
    }

    /// Whether the API server has stopped accepting this replica's token.
    pub fn is_locked_out(&self) -> bool {
        self.shared.health.is_locked_out()
    }

    /// Whether the watches are current, and show nothing that hangs on the object with this UID. No API call.
    pub fn is_childless(&self, uid: &str) -> bool {
        !self.shared.health.is_behind() && !self.shared.index.read().has_dependents(uid)
    }

    pub fn shape(&self) -> watch::Receiver<Shape> {
        self.shared.shape.subscribe()
    }

    pub fn policy(&self) -> &Policy {
        &self.shared.policy
    }

    pub fn client(&self) -> &Client {
        &self.shared.client
    }

    /// Meets the needs that are about objects in the cluster. What it has read stays in `facts` if it is dropped.
    pub async fn fetch(&self, root: &Object, needs: &[Need], facts: &mut Facts) {
        let catalog = self.shared.catalog.load_full();
        let mut live = self.shared.live(&catalog);
        for need in needs {
            match need {
                Need::Contents(namespace) => self.rounds.contents(&self.shared, namespace, facts).await,
                Need::Instances(resource) => instances(&self.shared, resource, facts).await,
                Need::Dependents => self.dependents(live, root, facts).await,
                // The watch's last word stands in, should the live read fail.
                Need::Namespace(name) => {
                    if let Some(watched) = self.shared.index.read().namespace(name) {
                        facts.graph.insert(watched);
                        live.timeout = NAMESPACE_PATIENCE;
                    }
                }
                _ => {}
            }
        }
        live.fetch(needs, facts).await;
    }

    async fn dependents(&self, live: Live<'_>, root: &Object, facts: &mut Facts) {
        facts.gaps.extend(self.shared.health.behind().into_iter().map(|what| Gap {
            need: Need::Dependents,
            what,
            obstacle: Obstacle::Behind,
            cause: "its watch has lost touch".to_owned(),
            held_protected: false,
        }));
        // Any other namespace is known only for its labels.
        let below = facts.graph.objects().filter(|it| it.role() != Role::Namespace || it.uid() == root.uid());
        let Some(mut reach) = self.shared.index.read().reach(below.map(Arc::as_ref)) else { return };
        facts.strictest_dependent = Some(reach.strictest);
        for pointers in [&mut reach.leaves, &mut reach.branches] {
            pointers.retain(|pointer| !facts.graph.knows(&pointer.uid));
        }
        let (leaves, branches) = futures::join!(live.read(reach.leaves, true), live.read(reach.branches, false));
        for (resource, error) in [leaves.store(facts), branches.store(facts)].into_iter().flatten() {
            facts.gaps.push(gap(&Need::Dependents, &resource.name, &error));
        }
    }
}
