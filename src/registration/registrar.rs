//! Keeps the second webhook configuration filled.
//!
//! Every replica runs this. They agree, even in the middle of a rollout, because all take the rules from the floor's
//! annotation rather than from their own configuration. So no Lease is needed, and a replica can wait for its entries
//! before it becomes ready.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Configuration;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use prometheus_client::metrics::counter::Counter;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::entries::{Floor, STAND_IN, call, calls};
use crate::cluster::backoff::Backoff;
use crate::cluster::changes::changes;
use crate::cluster::client::{describe, within, won};
use crate::config::published;
use crate::guard::{Policy, Shape, interests};
use crate::inventory::Inventory;
use crate::model::Route;
use crate::server::metrics::Metrics;

/// The API server compiles every condition before it answers.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// The shortest time between two looks.
const PAUSE: Duration = Duration::from_millis(20);
/// Another replica's write is left alone for this long: its watches may just be ahead of this one's.
const DEFERENCE: Duration = Duration::from_secs(1);
/// The longest time between two looks, in case a watch is broken.
const RESYNC: Duration = Duration::from_secs(300);
/// The same, while a rollout replaces replicas that lack [`Route::Enforce`].
const DURING_ROLLOUT: Duration = Duration::from_secs(2);
/// The chart's label on Pods that have that route.
const REGISTERS: &str = "holdfast.dev/registers";
/// No object both has and lacks this label.
const PARKED: &str = "holdfast.dev/parked";

pub struct Registrar {
    configurations: Api<Configuration>,
    inventory: Inventory,
    errors: Counter,
    /// This replica's own certificate loop is about to fill in the caBundle.
    expects_ca_bundle: bool,
}

enum Progress {
    Done,
    /// Done, until the rollout ends.
    Provisional,
    /// Another writer came first.
    Outraced,
    AwaitingCaBundle,
}

impl Registrar {
    pub fn new(inventory: Inventory, expects_ca_bundle: bool, metrics: &Metrics) -> Self {
        let help = "Failed attempts to write Holdfast's own webhook entries";
        let errors = metrics.register("registration_errors", help, Counter::default());
        Self { configurations: Api::all(inventory.client().clone()), inventory, errors, expects_ca_bundle }
    }

    /// Runs until dropped. `settled` is cancelled once the entries are written, or have failed to be: a replica that
    /// cannot write them must still answer those that are there.
    pub async fn run(self, settled: CancellationToken) {
        self.inventory.synced().await;
        let (floor, second) = self.names();
        let mut floor = pin!(changes(self.configurations.clone(), floor).ready_chunks(64));
        let mut second = pin!(changes(self.configurations.clone(), second).ready_chunks(64));
        let (mut shapes, mut failures) = (self.inventory.shape(), 0);
        loop {
            let shape = shapes.borrow_and_update().clone();
            let progress = self.step(&shape).await;
            failures = if progress.is_ok() { 0 } else { failures + 1 };
            if matches!(progress, Ok(Progress::Done | Progress::Provisional) | Err(_)) {
                settled.cancel();
            }
            let wait = match progress {
                Ok(Progress::Done | Progress::AwaitingCaBundle) => RESYNC,
                Ok(Progress::Provisional) => DURING_ROLLOUT,
                Ok(Progress::Outraced) => Duration::ZERO,
                Err(error) => {
                    self.errors.inc();
                    tracing::warn!(error = format!("{error:#}"), "cannot write the entries for rules");
                    RETRY.after(failures)
                }
            };
            sleep(PAUSE).await;
            let mut due = Instant::now() + wait;
            loop {
                tokio::select! {
                    _ = floor.next() => break,
                    _ = shapes.changed() => break,
                    () = sleep_until(due) => break,
                    _ = second.next() => due = due.min(Instant::now() + DEFERENCE),
                }
            }
        }
    }

    fn names(&self) -> (String, String) {
        let floor = &self.inventory.policy().installation().webhook_configuration;
        (floor.clone(), format!("{floor}-runtime"))
    }

    /// Creates nothing: a configuration that somebody deleted stays deleted.
    async fn step(&self, shape: &Shape) -> anyhow::Result<Progress> {
        let (floor_name, second_name) = self.names();
        let (first, second) = futures::try_join!(self.read(&floor_name), self.read(&second_name))?;
        let Some(first) = first else { return Ok(Progress::Done) };
        let Some(floor) = Floor::of(first.webhooks.as_deref().unwrap_or_default()) else { return Ok(Progress::Done) };
        let Some(second) = second else {
            self.park(&first, &floor, false).await?;
            anyhow::bail!("{second_name} is missing, so rules are enforced coarsely; `helm upgrade` brings it back");
        };
        if self.expects_ca_bundle && !floor.has_ca_bundle() {
            return Ok(Progress::AwaitingCaBundle);
        }

        // Strictly, so that a replica stands back when the chart of a later release has more to say.
        let config = published::document(first.annotations()).and_then(serde_json::from_value);
        let config = config.context("cannot read the rules that the chart published")?;
        let policy = Policy::new(config, self.inventory.policy().installation().clone());
        let mut entries: Vec<_> = interests(&policy, shape).iter().filter_map(|it| floor.entry(it)).collect();
        // A request that is reported twice is better than one that fails with a 404.
        let provisional = entries.iter().any(|it| calls(it, Route::Enforce)) && self.former_replicas_run(&first).await;
        if provisional {
            entries.iter_mut().for_each(|entry| call(entry, Route::General));
        }

        let mut wanted = Configuration { webhooks: Some(entries).filter(|it| !it.is_empty()), ..second.clone() };
        // Deleting the first is the way out in an emergency, and must take this one along.
        wanted.metadata.owner_references = first.owner_ref(&()).map(|owner| vec![owner]);
        if wanted != second {
            let write =
                within(CALL_TIMEOUT, self.configurations.replace(&second_name, &PostParams::default(), &wanted)).await;
            match won("write the entries", write) {
                Ok(true) => {}
                Ok(false) => return Ok(Progress::Outraced),
                // The entries that are there may lack a rule.
                Err(error) => return self.park(&first, &floor, false).await.and(Err(error)),
            }
            tracing::info!(name = second_name, entries = wanted.webhooks.map_or(0, |it| it.len()), "wrote the entries");
        }
        let parked = self.park(&first, &floor, true).await?;
        self.end_handover(&format!("{floor_name}-handover")).await?;
        Ok(match parked {
            Progress::Done if provisional => Progress::Provisional,
            progress => progress,
        })
    }

    /// Empties the configuration that bridged an upgrade. Deleting it would keep `helm --wait` waiting.
    async fn end_handover(&self, name: &str) -> anyhow::Result<()> {
        if self.read(name).await?.is_some_and(|it| it.webhooks.is_some()) {
            let patch = Patch::Merge(json!({"webhooks": null}));
            let write = within(CALL_TIMEOUT, self.configurations.patch(name, &PatchParams::default(), &patch)).await;
            won("end the handover", write)?;
        }
        Ok(())
    }

    /// Whether the Service still has replicas of a release without [`Route::Enforce`]. On doubt it has none.
    async fn former_replicas_run(&self, first: &Configuration) -> bool {
        let Some(release) = first.labels().get("app.kubernetes.io/instance") else { return false };
        let labels = format!("app.kubernetes.io/name=holdfast,app.kubernetes.io/instance={release},!{REGISTERS}");
        let former = ListParams::default().labels(&labels).fields("status.phase=Running");
        let namespace = &self.inventory.policy().installation().namespace;
        let pods = Api::<Pod>::namespaced(self.inventory.client().clone(), namespace);
        within(CALL_TIMEOUT, pods.list_metadata(&former)).await.is_ok_and(|found| !found.items.is_empty())
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Configuration>> {
        let read = within(CALL_TIMEOUT, self.configurations.get_opt(name)).await;
        read.map_err(|error| anyhow!("cannot read {name}: {}", describe(&error)))
    }

    /// Helm leaves this selector out, so it is neither drift nor a conflict, and it outlasts an upgrade.
    async fn park(&self, first: &Configuration, floor: &Floor<'_>, parked: bool) -> anyhow::Result<Progress> {
        if floor.stand_in.object_selector.as_ref().is_some_and(|it| it.match_expressions.is_some()) == parked {
            return Ok(Progress::Done);
        }
        let nothing = ["Exists", "DoesNotExist"].map(|operator| json!({"key": PARKED, "operator": operator}));
        let patch = Patch::Strategic(json!({
            "metadata": {"resourceVersion": first.metadata.resource_version},
            "webhooks": [{"name": STAND_IN, "objectSelector": {"matchExpressions": parked.then_some(nothing)}}],
        }));
        let write =
            within(CALL_TIMEOUT, self.configurations.patch(&first.name_any(), &PatchParams::default(), &patch)).await;
        Ok(if won("switch the stand-in entry", write)? { Progress::Done } else { Progress::Outraced })
    }
}
