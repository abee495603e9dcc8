//! What a reconciler is given to work with, and the loop that keeps it running.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::Client;
use kube::api::ApiResource;
use parking_lot::Mutex;
use prometheus_client::registry::Metric;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::apis::{Discovery, Kind};
use super::error::ApiError;
use super::lease::Tenure;
use super::metrics::{Counted, Instruments};
use super::objects::{Caller, Objects};
use super::warnings::{REPEAT_INTERVAL, Warnings};
use crate::cluster::backoff::Backoff;
use crate::cluster::discovery::Catalog;
use crate::cluster::events::Events;

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);
const RESTART: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// A run that lasted this long was healthy, and its failure starts the backoff afresh.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

type Discovered = (Kind<'static>, Option<ApiResource>);

/// The cluster that a reconciler works on.
#[derive(Clone)]
pub struct ClusterAccess {
    client: Client,
    events: Events,
    discovery: Arc<Discovery>,
}

impl ClusterAccess {
    pub fn new(client: Client, events: Events) -> Self {
        Self { discovery: Arc::new(Discovery::new(client.clone())), client, events }
    }
}

/// An enabled reconciler with its settings.
#[derive(Clone)]
pub struct Reconciler {
    /// Its key in the configuration, and its label in logs and metrics.
    name: &'static str,
    dry_run: bool,
    /// Set if it does not work on the cluster that has the Lease.
    elsewhere: Option<ClusterAccess>,
    run: Arc<dyn Fn(Task) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>,
}

impl Reconciler {
    pub fn new<S, F>(name: &'static str, dry_run: bool, settings: S, run: fn(Task, S) -> F) -> Self
    where
        S: Clone + Send + Sync + 'static,
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        Self { name, dry_run, elsewhere: None, run: Arc::new(move |task| run(task, settings.clone()).boxed()) }
    }

    pub fn against(self, cluster: ClusterAccess) -> Self {
        Self { elsewhere: Some(cluster), ..self }
    }
}

#[derive(Clone)]
pub struct Task {
    pub name: &'static str,
    /// [`Objects`] skips its writes then. The reconciler says by Event what it would have done.
    pub dry_run: bool,
    /// It works on another cluster, where no webhook of Holdfast's refuses anything.
    pub is_elsewhere: bool,
    pub client: Client,
    pub(super) warnings: Warnings,
    pub instruments: Arc<Instruments>,
    discovery: Arc<Discovery>,
    tenure: Tenure,
    /// What this run was told about each API that it asked for.
    followed: Arc<Mutex<Vec<Discovered>>>,
}

impl Task {
    pub(super) fn new(
        reconciler: &Reconciler,
        home: &ClusterAccess,
        instruments: Arc<Instruments>,
        tenure: Tenure,
    ) -> Self {
        let Reconciler { name, dry_run, .. } = *reconciler;
        let ClusterAccess { client, events, discovery } = reconciler.elsewhere.as_ref().unwrap_or(home).clone();
        let (is_elsewhere, warnings) = (reconciler.elsewhere.is_some(), Warnings::new(events));
        Self { name, dry_run, is_elsewhere, client, warnings, instruments, discovery, tenure, followed: Arc::default() }
    }

    /// An API that the reconciler cannot work without. Waits until it is installed.
    pub async fn require<T>(&self, kind: Kind<'static>) -> Result<Objects<T>, ApiError> {
        match self.optional(kind).await? {
            Some(objects) => Ok(objects),
            None => self.wait_for_apis().await,
        }
    }

    /// An API that may be missing. The reconciler starts over when it comes, goes or changes version.
    pub async fn optional<T>(&self, kind: Kind<'static>) -> Result<Option<Objects<T>>, ApiError> {
        // A run asks for its kinds one after another, and one look at discovery serves them all.
        let max_age = if self.followed.lock().is_empty() { Duration::ZERO } else { DISCOVERY_INTERVAL };
        let found = kind.find_in(&*self.discovery.catalog(max_age).await?)?;
        self.followed.lock().push((kind, found.clone()));
        Ok(found.map(|resource| self.objects(resource)))
    }

    /// Says which [`Task::optional`] APIs are missing, and idles until the reconciler starts over.
    pub async fn wait_for_apis<Never>(&self) -> Never {
        let missing: Vec<String> = self
            .followed
            .lock()
            .iter()
            .filter(|(_, found)| found.is_none())
            .map(|(kind, _)| kind.to_string())
            .collect();
        tracing::info!(missing = missing.join(", "), "waiting for an API to be installed");
        let _waiting = Counted::new(self.instruments.waiting.get_or_create_owned(&self.label()));
        std::future::pending().await
    }

    /// What the cluster serves, for use inside a pass. A change does not make the reconciler start over.
    pub async fn catalog(&self, max_age: Duration) -> Result<Arc<Catalog>, ApiError> {
        let catalog = self.discovery.catalog(max_age).await?;
        // An API server that has just started lists its CRDs late.
        for (kind, _) in self.followed.lock().iter().filter(|(_, found)| found.is_some()) {
            if kind.find_in(&catalog)?.is_none() {
                let why = format!("{kind} is missing, so others may be too");
                return Err(ApiError::saying("discover the installed APIs".to_owned(), why));
            }
        }
        Ok(catalog)
    }

    /// Finds a kind in the [`Task::catalog`]. It is missing only if it is missing now.
    #[cfg(feature = "aws")]
    pub async fn look_up<T>(&self, kind: Kind<'_>) -> Result<Option<Objects<T>>, ApiError> {
        let mut found = kind.find_in(&*self.catalog(DISCOVERY_INTERVAL).await?)?;
        if found.is_none() {
            found = kind.find_in(&*self.catalog(Duration::ZERO).await?)?;
        }
        Ok(found.map(|resource| self.objects(resource)))
    }

    /// A resource that needs no discovery, such as `ApiResource::erase::<Secret>(&())`.
    pub fn objects<T>(&self, resource: ApiResource) -> Objects<T> {
        let (client, events, tenure) = (self.client.clone(), self.warnings.events.clone(), self.tenure.clone());
        Objects::new(
            Caller { client, events, dry_run: self.dry_run, is_elsewhere: self.is_elsewhere, tenure },
            resource,
        )
    }

    /// The reconciler's own metric `holdfast_<name>`: the same one in every run.
    pub fn metric<M: Metric + Clone + Default>(&self, name: &'static str, help: &str) -> M {
        self.instruments.once(name, help)
    }

    /// [`Objects`] asks before each write. Ask too before changing anything outside the cluster.
    pub fn leads(&self) -> bool {
        self.tenure.holds()
    }

    fn label(&self) -> [(&'static str, &'static str); 1] {
        [("reconciler", self.name)]
    }

    /// Counts an object among those that fail.
    pub(super) fn count_failing(&self) -> Counted {
        Counted::new(self.instruments.failing.get_or_create_owned(&self.label()))
    }

    /// Counts a failure outside any pass, and logs it unless it is the same as the `last`.
    pub(super) fn report(&self, error: String, last: &mut Option<String>) {
        self.instruments.errors.get_or_create(&self.label()).inc();
        if last.as_ref() != Some(&error) {
            tracing::warn!(error, "the reconciler is held up and will retry");
        }
        *last = Some(error);
    }

    /// Runs the reconciler, again and again, until dropped.
    pub(super) async fn supervise(self, reconciler: Reconciler) {
        // Series that exist from the start can be alerted on.
        self.instruments.waiting.get_or_create_owned(&self.label());
        self.instruments.failing.get_or_create_owned(&self.label());
        self.instruments.errors.get_or_create_owned(&self.label());
        let span = tracing::error_span!("reconciler", reconciler = self.name);
        tokio::join!(self.restart_forever(reconciler).instrument(span), self.warnings.repeat(REPEAT_INTERVAL));
    }

    async fn restart_forever(&self, reconciler: Reconciler) {
        let (mut failures, mut last_error) = (0, None);
        loop {
            self.followed.lock().clear();
            let started = Instant::now();
            let error = tokio::select! {
                ended = AssertUnwindSafe((reconciler.run)(self.clone())).catch_unwind() => match ended {
                    Ok(Ok(())) => "it ended".to_owned(),
                    Ok(Err(error)) => format!("{error:#}"),
                    Err(_) => "it panicked".to_owned(),
                },
                kind = self.changed_api() => {
                    tracing::info!(%kind, "an API came, went or changed version");
                    continue;
                }
            };
            if started.elapsed() > HEALTHY_RUN {
                (failures, last_error) = (0, None);
            }
            failures += 1;
            self.report(error, &mut last_error);
            sleep(RESTART.after(failures)).await;
        }
    }

    async fn changed_api(&self) -> Kind<'static> {
        loop {
            sleep(DISCOVERY_INTERVAL).await;
            let followed = self.followed.lock().clone();
            let Ok(catalog) = self.discovery.catalog(DISCOVERY_INTERVAL / 2).await else { continue };
            for (kind, known) in followed {
                // An API that does not answer has not gone. Its watches report the outage.
                if kind.find_in(&catalog).is_ok_and(|found| found != known) {
                    return kind;
                }
            }
        }
    }
}
