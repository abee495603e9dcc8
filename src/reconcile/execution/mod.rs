//! Runs Landscaper's Executions: the controller between its installation controller and its deployers.
//!
//! An Execution holds templates, and each becomes a DeployItem. Work comes in jobs: whoever sets a new
//! `status.jobID` waits for `status.jobIDFinished` to match it, and the Execution does the same to its items.
//!
//! [`template`], [`changes`], [`order`], [`status`] and [`export`] decide. [`job`] carries their decisions out.

mod api;
mod blocking;
mod changes;
mod config;
mod dry_run;
mod export;
#[cfg(test)]
mod fixtures;
mod graph;
mod job;
mod job_error;
mod kubeconfig;
mod landscaper;
mod names;
mod order;
mod progress;
mod publish;
mod shoots;
#[cfg(test)]
mod simulation;
mod status;
mod survey;
mod template;
mod timeout;
mod yaml;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use kube::api::ObjectMeta;
use parking_lot::Mutex;
use serde::Deserialize;

use self::api::{FINALIZER, JobIds, MANAGED_BY};
use self::job::{Job, Known};
use self::landscaper::Landscaper;
use self::progress::Watched;
use crate::config::DeployItems;
use crate::controller::{Action, Cache, Controller, Key, Pass, Task, View};

const CONCURRENT_PASSES: u16 = 8;
/// One pass may create thousands of items.
const PASS_DEADLINE: Duration = Duration::from_secs(600);

/// A watched Execution: enough to tell whether it needs reading.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Outline {
    status: JobIds,
}

pub async fn run(task: Task, settings: DeployItems) -> anyhow::Result<()> {
    let landscaper = Landscaper::discover(&task).await?;
    let mut namespaces: BTreeSet<&str> = settings.namespaces.iter().map(String::as_str).collect();
    if namespaces.is_empty() || namespaces.contains("") {
        namespaces = BTreeSet::from([""]);
    }
    let controllers: Vec<_> = namespaces.into_iter().map(|namespace| control(&task, &landscaper, namespace)).collect();
    futures::future::try_join_all(controllers).await.map(drop)
}

/// An empty `namespace` means all of them.
async fn control(task: &Task, landscaper: &Landscaper, namespace: &str) -> anyhow::Result<()> {
    let executions = task.objects::<Outline>(landscaper.executions.resource.clone()).watching(namespace, "");
    let mut controller = Controller::filtered(task, &executions, needs_pass).limits(CONCURRENT_PASSES, PASS_DEADLINE);
    let items = task.objects::<Watched>(landscaper.items.resource.clone()).watching(namespace, MANAGED_BY);
    let dry_run = task.dry_run;
    let watched = controller.watch(&items, move |item| {
        // A dry run lists in every pass, and may stand beside a controller that keeps items busy.
        item.label(MANAGED_BY).filter(|_| !dry_run).map(|name| Key::new(item.namespace(), name)).into_iter().collect()
    });
    let executions = &Executions { landscaper, dry_run, outlines: controller.cache(), watched, open: Mutex::default() };
    controller
        .run(
            |outline, pass| async move { executions.reconcile(&outline, &pass).await.map(|()| Action::await_change()) },
        )
        .await
}

/// Showing an error must not bring a pass: one that is worded anew each time would be retried without a pause.
fn needs_pass(before: &View<Outline>, after: &View<Outline>) -> bool {
    let unversioned = |outline: &View<Outline>| ObjectMeta { resource_version: None, ..outline.metadata.clone() };
    before.status != after.status || unversioned(before) != unversioned(after)
}

struct Executions<'a> {
    landscaper: &'a Landscaper,
    dry_run: bool,
    outlines: Cache<Outline>,
    watched: Cache<Watched>,
    /// Those whose job is open, between their passes.
    open: Mutex<HashMap<Key, Known>>,
}

impl Executions<'_> {
    async fn reconcile(&self, outline: &View<Outline>, pass: &Pass) -> anyhow::Result<()> {
        let key = Key::of(outline);
        let kept = self.open.lock().remove(&key);
        let needs_finalizer = !outline.is_terminating() && !outline.has_finalizer(FINALIZER);
        if !outline.status.is_open() && !needs_finalizer && !api::wants_interrupt(outline) {
            return Ok(());
        }
        let Some(mut known) = self.recall(outline, kept).await? else { return Ok(()) };
        if self.dry_run {
            return dry_run::report(self.landscaper, &known.execution, pass).await;
        }
        let result = Job { landscaper: self.landscaper, watched: &self.watched, pass, known: &mut known }.run().await;
        if known.execution.status.jobs.is_open() && known.execution.has_finalizer(FINALIZER) {
            self.open.lock().insert(key, known);
        }
        result
    }

    /// An Execution is as large as all its items, so it is read again only when it changed.
    async fn recall(&self, outline: &View<Outline>, kept: Option<Known>) -> anyhow::Result<Option<Known>> {
        let is_at = |known: &Known, version: &Option<String>| known.execution.metadata.resource_version == *version;
        if kept.as_ref().is_some_and(|kept| is_at(kept, &outline.metadata.resource_version)) {
            return Ok(kept);
        }
        // An Execution that vanishes in mid-job gets no last pass in which to be forgotten.
        self.open.lock().retain(|key, _| self.outlines.get(key).is_some());
        let live = self.landscaper.executions.get(outline.namespace(), outline.name()).await?;
        Ok(live.map(|execution| {
            let unchanged = kept.filter(|kept| is_at(kept, &execution.metadata.resource_version));
            unchanged.unwrap_or(Known { execution, progress: None })
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_job_or_new_metadata_brings_a_pass_and_a_shown_error_does_not() {
        let outline = |metadata: Value, status: Value| {
            serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
        };
        let before = outline(json!({"resourceVersion": "1"}), json!({"jobID": "J"}));
        let shown = json!({"jobID": "J", "lastError": {"message": "read tcp 10.0.0.1:40001: connection reset"}});
        assert!(!needs_pass(&before, &outline(json!({"resourceVersion": "2"}), shown)));
        assert!(needs_pass(&before, &outline(json!({}), json!({"jobID": "K"}))));
        for metadata in [json!({"generation": 2}), json!({"annotations": {api::OPERATION: "interrupt"}})] {
            assert!(needs_pass(&before, &outline(metadata, json!({"jobID": "J"}))));
        }
    }
}
