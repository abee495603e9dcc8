//! Watches the clusters, takes each one's plan, and tells its owner.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::try_join_all;
use jiff::Timestamp;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;
use tokio::sync::Semaphore;

use super::aso::{self, AsoBody, AsoObject};
use super::cluster::{self, BLOCK_MOVE, Cluster, ClusterKind, FINALIZER, Infrastructure, Manager};
use super::plan::plan;
use super::reads::{Core, Everything, Indexed, SharedLists, Sources};
use super::related::{cluster_links, followed_links, resource_links};
use super::report::{forecasts, hazards};
use super::retention::Situation;
use super::step::{Plan, Readiness, Step, Write};
use crate::config::AzureGroups;
use crate::controller::cache::Referrers;
use crate::controller::{Action, ApiError, Controller, Key, Kind, Objects, Orphanings, Pass, Task, View};
use crate::model::Mode;
use crate::review::Reviewer;

const OWNER: Kind = Kind { group: "cluster.x-k8s.io", kind: "Cluster", versions: &[] };

/// The more passes wait for a list together, the fewer lists there are.
const CONCURRENT_PASSES: u16 = 1024;
const PASS_DEADLINE: Duration = Duration::from_secs(300);
/// How many of them make calls of their own at once.
const TURNS: usize = 16;
/// Machines, Secrets and most of the operator's kinds are not watched.
const MACHINE_POLL: Duration = Duration::from_secs(5);
const DELETION_POLL: Duration = Duration::from_secs(30);
const RESYNC: Duration = Duration::from_secs(120);

type Gauges<const N: usize> = Family<[(&'static str, &'static str); N], Gauge>;

pub async fn run(task: Task, (settings, reviewer): (AzureGroups, Reviewer)) -> anyhow::Result<()> {
    let mut clusters = Vec::new();
    for kind in [ClusterKind::AzureCluster, ClusterKind::AzureManagedControlPlane] {
        let kind = Kind { group: cluster::API_GROUP, kind: kind.name(), versions: &["v1beta1"] };
        clusters.extend(task.optional(kind).await?);
    }
    if clusters.is_empty() {
        return task.wait_for_apis().await;
    }
    let owners = task.require(OWNER).await?;
    let mut resources = vec![task.require(aso::GROUP).await?];
    for kind in aso::DELETION_ORDER.into_iter().filter(|kind| *kind != aso::GROUP) {
        resources.extend(task.optional(kind).await?);
    }
    let controllers: Vec<_> = clusters
        .iter()
        .map(|own| control(&task, &reviewer, &settings, own, &clusters, &owners, &resources).boxed())
        .collect();
    try_join_all(controllers).await.map(drop)
}

/// The clusters of one kind. Those of the other kind, and of any namespace, may share their groups.
async fn control(
    task: &Task,
    reviewer: &Reviewer,
    settings: &AzureGroups,
    own: &Objects<Infrastructure>,
    clusters: &[Objects<Infrastructure>],
    owners: &Objects<Core>,
    resources: &[Objects<AsoBody>],
) -> anyhow::Result<()> {
    let orphanings = Orphanings::new(FINALIZER);
    let seen = orphanings.clone();
    let controller = Controller::filtered(task, &own.in_namespaces(&settings.namespaces), move |before, after| {
        seen.note(before);
        seen.note(after);
        true
    });
    let mut controller = controller.limits(CONCURRENT_PASSES, PASS_DEADLINE);
    let linked = controller.cache().index(followed_links);
    let clusters = clusters.iter().map(|objects| {
        let affects = sharing(linked.clone(), cluster_links);
        let cache = controller.watch_filtered(objects, |before, after| before.spec != after.spec, affects);
        Indexed::new(objects, cache, cluster_links)
    });
    let clusters = clusters.collect();
    let resources = resources.iter().map(|objects| {
        Indexed::new(objects, controller.watch(objects, sharing(linked.clone(), resource_links)), resource_links)
    });
    let resources = resources.collect();
    let by_owner =
        controller.cache().index(|c| Vec::from_iter(c.cluster_name().map(|name| Key::new(c.namespace(), name))));
    let cached_owners = controller.watch(owners, move |owner| by_owner.referring_to(&Key::of(owner)));

    let reconciler = &GroupReconciler {
        own: own.clone(),
        prune: settings.prune,
        reviewer: reviewer.clone(),
        orphanings,
        sources: Sources {
            task: task.clone(),
            only_warns: task.is_elsewhere || reviewer.policy().mode() == Mode::Warn,
            lists: SharedLists::default(),
            turns: Semaphore::new(TURNS),
            clusters,
            owners: owners.clone(),
            cached_owners,
            resources,
        },
        clusters: task.metric("azure_clusters", "Azure clusters, by whether all their groups are managed"),
        groups: task.metric("azure_groups", "Azure resource groups, by what deleting their cluster does to them"),
        hazards: task.metric("azure_hazards", "Standing warnings about Azure resource groups"),
    };
    controller.run(|cluster, pass| async move { reconciler.reconcile(cluster, &pass).await }.boxed()).await
}

/// All clusters are due at the same multiples of `interval`, so that their passes share their lists.
fn next_round(interval: Duration) -> Action {
    let elapsed = Timestamp::now().as_millisecond().unsigned_abs() % (interval.as_secs() * 1000);
    Action::requeue(interval - Duration::from_millis(elapsed))
}

/// Finds the clusters that share a link with a changed object.
fn sharing<R>(clusters: Referrers<Infrastructure>, links: fn(&View<R>) -> Vec<Key>) -> impl Fn(&View<R>) -> Vec<Key> {
    move |changed| links(changed).iter().flat_map(|link| clusters.referring_to(link)).collect()
}

struct GroupReconciler {
    own: Objects<Infrastructure>,
    prune: bool,
    reviewer: Reviewer,
    orphanings: Orphanings,
    sources: Sources,
    clusters: Gauges<2>,
    groups: Gauges<4>,
    hazards: Gauges<1>,
}

impl GroupReconciler {
    async fn reconcile(&self, cluster: Arc<Cluster>, pass: &Pass) -> anyhow::Result<Action> {
        if cluster.manager() == Manager::Other && !cluster.has_finalizer(FINALIZER) {
            return Ok(Action::await_change());
        }
        let cluster = self.orphanings.record(&self.own, &cluster).await?.map_or(cluster, Arc::new);
        let prune = self.prune && cluster.manager() == Manager::Holdfast;
        let (topology, facts) = self.sources.related(&cluster, prune).await?;
        let situation = Situation { cluster: &cluster, topology: &topology, facts: &facts, prune };
        self.report(situation, pass);

        let routine = plan(situation);
        // Retaining cannot be undone either: it cuts the reference by which the resource is found.
        if routine.is_irreversible() || (cluster.is_terminating() && !routine.steps.is_empty()) {
            self.decide_afresh(&cluster, prune, pass).await?;
        } else {
            let _turn = self.sources.turns.acquire().await;
            self.take(&cluster, routine, pass).await?;
        }
        Ok(next_round(match (cluster.is_terminating(), facts.machines.is_empty()) {
            (true, false) => MACHINE_POLL,
            (true, true) => DELETION_POLL,
            (false, _) => RESYNC,
        }))
    }

    async fn decide_afresh(&self, cached: &Cluster, prune: bool, pass: &Pass) -> anyhow::Result<()> {
        let (everything, mut facts) = self.sources.everything(cached).await?;
        let Everything { topology, malformed } = &*everything;
        // If the cluster has changed since, that change brings another pass.
        let unchanged = |live: &&Arc<Cluster>| live.metadata.resource_version == cached.metadata.resource_version;
        let Some(cluster) = topology.cluster(cached.uid()).filter(unchanged) else { return Ok(()) };

        let situation = Situation { cluster, topology, facts: &facts, prune };
        if let Some((kind, malformed)) = malformed.iter().find(|(_, malformed)| situation.may_involve(malformed)) {
            return Err(malformed.error(kind).into());
        }
        let _turn = self.sources.turns.acquire().await;
        let mut protected = Vec::new();
        for resource in situation.candidates() {
            if let Some(why) = self.reviewer.protection(self.objects(resource)?, resource).await? {
                protected.push((resource.uid().to_owned(), why));
            }
        }
        facts.protected.extend(protected);
        self.take(cluster, plan(Situation { cluster, topology, facts: &facts, prune }), pass).await
    }

    async fn take(&self, cluster: &Cluster, plan: Plan<'_>, pass: &Pass) -> anyhow::Result<()> {
        for note in plan.unpruned {
            pass.warn("NotPruned", note);
        }
        let (mut cluster, mut readiness) = (cluster.clone(), plan.readiness);
        for Step { write, reason, note } in plan.steps {
            if matches!(write, Write::Release) {
                self.set_condition(&mut cluster, readiness.take()).await?;
            }
            if let Err(error) = self.write(&mut cluster, write).await {
                if !error.downcast_ref().is_some_and(ApiError::is_conflict) {
                    let failed = Readiness::after_failure(&cluster, error.to_string());
                    self.set_condition(&mut cluster, failed).await?;
                }
                return Err(error);
            }
            if self.sources.task.dry_run {
                pass.inform("DryRun", format!("Would {note}"));
            } else {
                let (initial, rest) = note.split_at(1);
                pass.inform(reason, initial.to_uppercase() + rest);
            }
        }
        Ok(self.set_condition(&mut cluster, readiness).await?)
    }

    async fn write(&self, cluster: &mut Cluster, write: Write<'_>) -> anyhow::Result<()> {
        match write {
            Write::Hold => *cluster = self.own.add_finalizer(cluster, FINALIZER).await?,
            Write::Release => self.own.remove_finalizer(cluster, FINALIZER).await?,
            Write::BlockMove(block) => {
                let patch = json!({ "metadata": { "annotations": { BLOCK_MOVE: block.then_some("true") } } });
                *cluster = self.own.patch(cluster, patch).await?;
            }
            Write::CreateGroup(group) => drop(self.kind(&aso::GROUP)?.create(group).await?),
            Write::Patch(resource, patch) | Write::Unshield(resource, patch) => {
                self.objects(resource)?.patch(resource, patch).await?;
            }
            Write::Delete(resource) => self.objects(resource)?.delete(resource).await?,
        }
        Ok(())
    }

    async fn set_condition(&self, cluster: &mut Cluster, readiness: Option<Readiness>) -> Result<(), ApiError> {
        if let Some(conditions) = readiness.and_then(|r| r.set_in(&cluster.status.conditions, Timestamp::now())) {
            *cluster = self.own.patch_status(cluster, json!({ "conditions": conditions })).await?;
        }
        Ok(())
    }

    fn objects(&self, resource: &AsoObject) -> anyhow::Result<&Objects<AsoBody>> {
        let stage = resource.stage().with_context(|| format!("{resource} is of a kind that Holdfast only reads"))?;
        self.kind(&aso::DELETION_ORDER[stage])
    }

    fn kind(&self, kind: &Kind) -> anyhow::Result<&Objects<AsoBody>> {
        let mut installed = self.sources.resources.iter().map(|watched| &watched.objects);
        let found =
            installed.find(|objects| objects.resource.group == kind.group && objects.resource.kind == kind.kind);
        found.with_context(|| format!("the kind {} has only just been installed", kind.kind))
    }

    fn report(&self, situation: Situation<'_>, pass: &Pass) {
        let cluster = situation.cluster;
        let manager = match cluster.manager() {
            Manager::Capz => "capz",
            Manager::Holdfast => "holdfast",
            Manager::Other => return,
        };
        for hazard in hazards(situation, Timestamp::now()) {
            pass.count(self.hazards.get_or_create_owned(&[("reason", hazard.reason)]));
            pass.warn(hazard.reason, hazard.note);
        }
        // From here on, Holdfast's own steps tell what happens.
        if cluster.is_terminating() && cluster.manager() == Manager::Holdfast {
            return;
        }

        let managed = situation.all_groups_managed();
        let labels = [("manager", manager), ("all_groups_managed", if managed { "true" } else { "false" })];
        pass.count(self.clusters.get_or_create_owned(&labels));
        if managed {
            pass.inform("AllGroupsManaged", "This cluster owns all its groups, and each has the policy manage");
        } else {
            pass.inform("NotAllGroupsManaged", "A group of this cluster is missing, foreign, or not set to manage");
        }
        for forecast in forecasts(situation) {
            let (reason, outcome) = match forecast.keep {
                None => ("GroupWouldBeDestroyed", "destroy"),
                Some(_) => ("GroupWouldBeRetained", "retain"),
            };
            pass.count(self.groups.get_or_create_owned(&[
                ("manager", manager),
                ("ownership", if forecast.owned { "owned" } else { "foreign" }),
                ("policy", forecast.group.policy().name()),
                ("on_deletion", outcome),
            ]));
            pass.inform(reason, forecast.note);
        }
    }
}
