//! Holds the finalizer, and runs one sweep in each pass over a deleted cluster.

use std::pin::pin;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;

use super::account::{Account, Login};
use super::api::{Cluster, Infrastructure};
use super::clearance::{Clearance, Management, Trigger};
use super::error::AwsError;
use super::gate::{self, ClusterObject, FINALIZER, RECORD, Record, Step};
use super::notes::{conclude, report, tally};
use super::plan::{Plan, plan};
use super::resource::{AwsResource, Tasks};
use super::sweep::{SweepResult, sweep};
use super::{identity, snapshot};
use crate::config::AwsGc;
use crate::controller::{Action, Cache, Controller, Failure, Key, Pass, Task, View};

const CONCURRENT_PASSES: u16 = 8;
/// The shortest session that STS issues. A pass cut off here loses nothing: the next one goes on.
const PASS_DEADLINE: Duration = Duration::from_secs(15 * 60);
/// How soon a pause or an opt-out stops a sweep that is under way.
const RECHECK: Duration = Duration::from_secs(1);
/// Neither identities nor AWS are watched.
const ACCESS_CHECK_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// How long the finalizer waits for that check, so that one write records both.
const ACCESS_CHECK_HEAD_START: Duration = Duration::from_secs(3);

pub(in crate::reconcile) async fn run(task: Task, settings: AwsGc) -> anyhow::Result<()> {
    let management = Management::discover(task, settings).await?;
    let controllers: Vec<_> = management.triggers.iter().map(|trigger| control(&management, trigger)).collect();
    futures::future::try_join_all(controllers).await.map(drop)
}

async fn control(management: &Management, trigger: &Trigger) -> anyhow::Result<()> {
    let task = &management.task;
    let namespaces = &management.settings.namespaces;
    let watched = trigger.objects.in_namespaces(namespaces);
    let mut controller = Controller::filtered(task, &watched, matters).limits(CONCURRENT_PASSES, PASS_DEADLINE);
    let by_owner = controller
        .cache()
        .index(|object| Vec::from_iter(gate::owner(object).map(|owner| Key::new(object.namespace(), &owner.name))));
    let clusters = management.clusters.in_namespaces(namespaces);
    let clusters =
        controller.watch_filtered(&clusters, cluster_matters, move |cluster| by_owner.referring_to(&Key::of(cluster)));
    let collector = &Collector {
        management,
        trigger,
        clusters,
        deleted: task.metric("aws_gc_deleted", "AWS resources deleted, by kind"),
        held: task.metric("aws_gc_held_clusters", "Deleted clusters whose collection has not finished"),
    };
    controller.run(|object, pass| async move { collector.reconcile(&object, &pass).await }).await
}

/// The provider rewrites the status throughout a deletion, and each pass costs AWS calls.
fn matters(before: &View<Infrastructure>, after: &View<Infrastructure>) -> bool {
    let (was, is) = (&before.metadata, &after.metadata);
    before.body != after.body
        || (&was.annotations, &was.finalizers, &was.owner_references, &was.deletion_timestamp)
            != (&is.annotations, &is.finalizers, &is.owner_references, &is.deletion_timestamp)
}

fn cluster_matters(before: &View<Cluster>, after: &View<Cluster>) -> bool {
    let (was, is) = (&before.metadata, &after.metadata);
    before.body != after.body
        || (&was.annotations, &was.deletion_timestamp) != (&is.annotations, &is.deletion_timestamp)
}

struct Collector<'a> {
    management: &'a Management,
    trigger: &'a Trigger,
    clusters: Cache<Cluster>,
    deleted: Family<[(&'static str, &'static str); 1], Counter>,
    held: Gauge,
}

impl Collector<'_> {
    async fn reconcile(&self, object: &View<Infrastructure>, pass: &Pass) -> anyhow::Result<Action> {
        let subject = ClusterObject { object, control_plane: self.trigger.control_plane };
        let step = if object.is_terminating() {
            self.live_step(object).await?
        } else {
            let cluster = subject.cluster().and_then(|name| self.clusters.get(&Key::new(object.namespace(), &name)));
            subject.step(cluster.as_deref(), &self.management.settings)
        };
        if object.is_terminating() && object.has_finalizer(FINALIZER) {
            pass.count(self.held.clone());
        }
        match step {
            Step::Nothing => {}
            Step::Track(record, problem) => {
                if let Some(problem) = problem {
                    pass.warn("CollectionRefused", format!("Deleting this cluster would hang: {problem}"));
                }
                return self.track(object, record).await;
            }
            Step::Release(why) if object.has_finalizer(FINALIZER) => {
                self.trigger.objects.remove_finalizer(object, FINALIZER).await?;
                pass.inform("CollectionSkipped", format!("Nothing is deleted in AWS: {why}"));
            }
            Step::Release(_) => {}
            Step::TooLate => {
                let note =
                    "Nothing is deleted in AWS: the deletion began before Holdfast saw it. Use `holdfast gc aws`";
                pass.warn("CollectionSkipped", note);
            }
            Step::Wait(why) => return Ok(wait(object, pass, &why)),
            Step::Refuse(why) => return Ok(refuse(object, pass, &why)),
            Step::Collect(record, tasks) => return self.collect(subject, record, tasks, pass).await,
        }
        Ok(Action::await_change())
    }

    /// Caches lag, so whatever leads to a deletion is read live.
    async fn live_step(&self, object: &View<Infrastructure>) -> anyhow::Result<Step> {
        let current = self.trigger.objects.get(object.namespace(), object.name()).await?;
        let Some(current) = current.filter(|current| current.uid() == object.uid()) else { return Ok(Step::Nothing) };
        let subject = ClusterObject { object: &current, control_plane: self.trigger.control_plane };
        Ok(subject.step(self.management.cluster_of(subject).await?.as_ref(), &self.management.settings))
    }

    /// Holds a living cluster, and finds out now whether it could be collected.
    async fn track(&self, object: &View<Infrastructure>, record: Record) -> anyhow::Result<Action> {
        let mut checking = pin!(self.check_access(object, &record));
        let (held, checked) = match tokio::time::timeout(ACCESS_CHECK_HEAD_START, &mut checking).await {
            Ok(checked) => (object.clone(), checked),
            Err(_) => (self.hold(object, &record).await?, checking.await),
        };
        let mut record = record.clone();
        if let Ok(Some(account)) = &checked {
            record.account = Some(account.clone());
        }
        self.hold(&held, &record).await?;
        let note = |error| format!("Deleting this cluster would hang: {error:#}");
        checked.map_err(|error| Failure { reason: "IdentityUnusable", note: note(error) })?;
        Ok(Action::requeue(ACCESS_CHECK_INTERVAL))
    }

    /// The account in which the cluster's identity finds its VPC. `None` if it has no VPC yet.
    async fn check_access(&self, object: &View<Infrastructure>, record: &Record) -> anyhow::Result<Option<String>> {
        let account = Account::open(&record.region, self.login(object).await?).await?;
        let id = account.id().await?;
        let Some(vpc) = &record.vpc else { return Ok(None) };
        ensure!(
            snapshot::has_vpc(&account, vpc).await?,
            "its identity is for the account {id}, which has no VPC {vpc}"
        );
        Ok(Some(id))
    }

    async fn login(&self, object: &View<Infrastructure>) -> anyhow::Result<Login> {
        let Management { task, settings, .. } = self.management;
        identity::login(task, object.spec.identity_ref.as_ref(), object.namespace(), &settings.identity_namespace).await
    }

    /// Writes the record and the finalizer, unless they are there.
    async fn hold(&self, object: &View<Infrastructure>, record: &Record) -> anyhow::Result<View<Infrastructure>> {
        let (objects, record) = (&self.trigger.objects, serde_json::to_string(record)?);
        let recorded = if object.annotation(RECORD) == Some(&record) {
            object.clone()
        } else {
            objects.patch(object, json!({ "metadata": { "annotations": { RECORD: record } } })).await?
        };
        Ok(objects.add_finalizer(&recorded, FINALIZER).await?)
    }

    async fn collect(
        &self,
        subject: ClusterObject<'_>,
        record: Record,
        tasks: Tasks,
        pass: &Pass,
    ) -> anyhow::Result<Action> {
        let object = subject.object;
        let target = match self.management.clearance(subject, &record, tasks).await? {
            Clearance::Cleared(target) => target,
            Clearance::Running(why) => return Ok(wait(object, pass, &why)),
            Clearance::Ambiguous(why) => return Ok(refuse(object, pass, &why)),
        };
        let login = self.login(object).await;
        let login = login.map_err(|error| Failure { reason: "IdentityUnusable", note: format!("{error:#}") })?;
        let account = Account::open(&target.region, login).await.map_err(unread)?;
        let snapshot = snapshot::snapshot(&account, &target).await.map_err(unread)?;
        if let Some(failure) = &snapshot.tagging_failure {
            pass.inform("TaggingUnavailable", format!("Using Describe calls alone: {failure}"));
        }

        if let Some(vpc) = target.vpc.as_ref().filter(|_| !target.is_seen_in(&snapshot.resources)) {
            let id = account.id().await.map_err(unread)?;
            if record.account.as_ref() != Some(&id) {
                let why = format!("its identity is for the account {id}, in which the VPC {vpc} was never seen");
                return Ok(refuse(object, pass, &why));
            }
        }

        let plan = plan(&target, &snapshot);
        if let Some(why) = &plan.refusal {
            let is_routine = snapshot.eks.is_some();
            return Ok(if is_routine { wait(object, pass, why) } else { refuse(object, pass, why) });
        }
        report(&plan, deletion_age(object), pass);
        if self.management.task.dry_run {
            let doomed: Vec<_> = plan.doomed().map(|entry| &entry.resource).collect();
            pass.inform("WouldCollect", format!("Dry run: would delete {}", tally(&doomed)));
            return Ok(look_again(object));
        }
        if plan.is_clean() {
            self.release(object).await?;
            pass.inform("Collected", "Nothing is left to delete in AWS");
            return Ok(Action::await_change());
        }
        self.apply(object, &Step::Collect(record, tasks), &account, &plan, pass).await
    }

    /// The provider has been writing to the object meanwhile, and a conflict would cost another snapshot.
    async fn release(&self, object: &View<Infrastructure>) -> anyhow::Result<()> {
        let objects = &self.trigger.objects;
        let current = objects.get(object.namespace(), object.name()).await?;
        let unchanged = current.filter(|current| current.uid() == object.uid() && !matters(object, current));
        Ok(objects.remove_finalizer(unchanged.as_ref().unwrap_or(object), FINALIZER).await?)
    }

    /// Sweeps for as long as the object keeps asking for the `step` that led here.
    async fn apply(
        &self,
        object: &View<Infrastructure>,
        step: &Step,
        account: &Account,
        plan: &Plan,
        pass: &Pass,
    ) -> anyhow::Result<Action> {
        let still_wanted = || async {
            ensure!(self.management.task.leads(), "this replica no longer leads");
            Ok(self.live_step(object).await? == *step)
        };
        let called_off = async {
            loop {
                tokio::time::sleep(RECHECK).await;
                if !still_wanted().await? {
                    return anyhow::Ok(());
                }
            }
        };
        let mut outcomes = Vec::new();
        let note = |resource: &AwsResource, outcome| {
            if outcome == SweepResult::Deleted {
                let (namespace, name, kind) = (object.namespace(), object.name(), resource.kind.as_str());
                tracing::info!(namespace, name, resource = kind, id = resource.id, "deleted in AWS");
                self.deleted.get_or_create(&[("kind", kind)]).inc();
            }
            outcomes.push((resource.clone(), outcome));
        };
        if still_wanted().await? {
            tokio::select! {
                () = sweep(account, plan, note) => {}
                stopped = called_off => stopped?,
            }
        }
        conclude(&outcomes, deletion_age(object), pass)?;
        Ok(look_again(object))
    }
}

fn unread(failure: AwsError) -> Failure {
    Failure { reason: "CollectionFailed", note: format!("Deleting nothing, because AWS cannot be read: {failure}") }
}

fn wait(object: &View<Infrastructure>, pass: &Pass, why: &str) -> Action {
    pass.inform("CollectionWaiting", format!("Deleting nothing while {why}"));
    look_again(object)
}

fn refuse(object: &View<Infrastructure>, pass: &Pass, why: &str) -> Action {
    let way_out = format!("To skip collection, set the annotation {}=false", gate::ENABLED);
    pass.warn("CollectionRefused", format!("Deleting nothing: {why}. {way_out}"));
    look_again(object)
}

/// Neither machines nor AWS are watched. The longer a deletion has taken, the less often they are asked.
fn look_again(object: &View<Infrastructure>) -> Action {
    if !object.is_terminating() {
        return Action::await_change();
    }
    Action::requeue((deletion_age(object) / 20).clamp(Duration::from_secs(3), Duration::from_secs(120)))
}

fn deletion_age(object: &View<Infrastructure>) -> Duration {
    let since = object.metadata.deletion_timestamp.as_ref();
    since.and_then(|since| Duration::try_from(Timestamp::now().duration_since(since.0)).ok()).unwrap_or_default()
}
