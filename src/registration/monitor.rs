//! Reports when Holdfast is switched off or weakened: by an edit of its entries, or by an upgrade that covers less.

use std::time::Duration;

use anyhow::anyhow;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Configuration;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::coverage;
use super::drift::{self, Drift};
use crate::cluster::backoff::Backoff;
use crate::cluster::changes::changes;
use crate::cluster::client::{describe, within, won};
use crate::cluster::events::{Event, Events, Severity};
use crate::config::published;
use crate::guard::Installation;
use crate::report::prose::abridged;
use crate::server::metrics::Metrics;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// The longest time between two looks, in case a watch is broken.
const RESYNC: Duration = Duration::from_secs(300);
/// The last configuration. It is kept on a ConfigMap, which outlasts both the replicas and break-glass.
const COVERED: &str = "holdfast.dev/covered";
/// The first release kept no such note, so the chart writes one when it upgrades that.
const COVERED_BY_FIRST_RELEASE: &str = "holdfast.dev/covered-before";

pub struct Monitor {
    configurations: Api<Configuration>,
    maps: Api<ConfigMap>,
    floor: String,
    events: Events,
    missing: Gauge,
    changed: Gauge,
    reported: Vec<Drift>,
}

impl Monitor {
    pub fn new(client: Client, installation: &Installation, events: Events, metrics: &Metrics) -> Self {
        let help = "Holdfast's webhook configurations that are missing, and changes to their entries";
        let gauges = metrics.register("webhook_drift", help, Family::<[(&str, &str); 1], Gauge>::default());
        let [missing, changed] = ["missing", "changed"].map(|kind| gauges.get_or_create_owned(&[("kind", kind)]));
        Self {
            configurations: Api::all(client.clone()),
            maps: Api::namespaced(client, &installation.namespace),
            floor: installation.webhook_configuration.clone(),
            events,
            missing,
            changed,
            reported: Vec::new(),
        }
    }

    /// Runs until dropped.
    pub async fn run(mut self) {
        let watches = drift::names(&self.floor).map(|name| changes(self.configurations.clone(), name).boxed());
        let (mut watches, mut failures) = (stream::select_all(watches).ready_chunks(64), 0);
        loop {
            let looked = self.look().await;
            failures = if looked.is_ok() { 0 } else { failures + 1 };
            if let (Err(error), 1) = (looked, failures) {
                tracing::warn!(error = format!("{error:#}"), "cannot check whether Holdfast is still switched on");
            }
            _ = timeout(if failures == 0 { RESYNC } else { RETRY.after(failures) }, watches.next()).await;
        }
    }

    async fn look(&mut self) -> anyhow::Result<()> {
        let names = drift::names(&self.floor);
        let found = call(try_join_all(names.iter().map(|name| self.configurations.get_opt(name)))).await?;
        let found: Vec<_> = found.into_iter().flatten().collect();

        let drift = drift::find(&self.floor, &found);
        for new in drift.iter().filter(|it| !self.reported.contains(it)) {
            tracing::warn!(drift = %new, "Holdfast does not get all the requests that it should; see `holdfast status`");
        }
        let missing = drift.iter().filter(|it| matches!(it, Drift::Missing { .. })).count();
        self.missing.set(missing as i64);
        self.changed.set((drift.len() - missing) as i64);
        self.reported = drift;

        match found.iter().find(|it| it.name_any() == self.floor && drift::is_checkable(it)) {
            Some(floor) => self.report_losses(floor).await,
            None => Ok(()),
        }
    }

    /// Only the replica whose write goes through reports, so each loss is reported once.
    async fn report_losses(&self, floor: &Configuration) -> anyhow::Result<()> {
        let (now, name) = (published::document(floor.annotations())?, format!("{}-admitted", self.floor));
        let before = loop {
            let map = call(self.maps.get_metadata(&name)).await?;
            let noted = [COVERED, COVERED_BY_FIRST_RELEASE].iter().find_map(|key| map.annotations().get(*key));
            let before: Option<Value> = noted.and_then(|text| serde_json::from_str(text).ok());
            if before.as_ref() == Some(&now) {
                return Ok(());
            }
            // Otherwise a replica that is behind could take a rule that was just added for one that was dropped.
            if call(self.configurations.get_metadata(&self.floor)).await?.resource_version() != floor.resource_version()
            {
                return Ok(());
            }
            let metadata =
                json!({"resourceVersion": map.resource_version(), "annotations": {COVERED: now.to_string()}});
            let patch = Patch::Merge(json!({"metadata": metadata}));
            let write = within(CALL_TIMEOUT, self.maps.patch_metadata(&name, &PatchParams::default(), &patch)).await;
            if won("note what is covered", write)? {
                break before;
            }
        };

        let Some(before) = before else { return Ok(()) };
        let lost = coverage::lost(&published::known_part(before)?, &published::known_part(now)?);
        if !lost.is_empty() {
            tracing::warn!(lost = lost.join(", "), "the new configuration covers less than the last");
            let note = format!(
                "The new configuration {}. If values were left out by mistake, `helm rollback` brings them back.",
                abridged(&lost, 8, ", ")
            );
            let regarding = floor.object_ref(&());
            let (severity, reason, action) = (Severity::Warning, "ProtectionReduced", "Upgrade");
            self.events.emit(Event { regarding, severity, reason, action, note });
        }
        Ok(())
    }
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    within(CALL_TIMEOUT, request).await.map_err(|error| anyhow!(describe(&error)))
}
