//! Wires the server together, supervises its parts and shuts them down in order.
//!
//! No part may end by itself. If one does, the replica leaves as it would on SIGTERM and exits with
//! an error, so that Kubernetes replaces it. Reconcilers are not such parts: `reconcile::run`
//! contains their failures, and only the death of the election itself reaches this far.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::FutureExt;
use jiff::SignedDuration;
use kube::Client;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{self, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::cluster::client;
use crate::cluster::events::Events;
use crate::config::{Config, Reconcilers};
use crate::inventory::Inventory;
use crate::protection::{Installation, Policy};
use crate::reconcile::{self, Election};
use crate::server::certificates::Tls;
use crate::server::certificates::files::{Files, Source};
use crate::server::certificates::managed::Managed;
use crate::server::listener::{Limits, Listener, Shutdown, Stats};
use crate::server::{Address, admin};
use crate::telemetry::Metrics;
use crate::webhook;

const NO_CLUSTER: &str = "no kubeconfig or ServiceAccount was found";
/// The time that the reconcilers get to stop, beyond the listener's drain.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub config: Config,
    pub listen: Address,
    pub admin_listen: Address,
    /// A certificate and its key. Without them, certificates are self-managed.
    pub tls_files: Option<(PathBuf, PathBuf)>,
    pub client_ca: Option<PathBuf>,
    pub tls_secret: String,
    pub certificate_lifetime: SignedDuration,
    pub namespace: Option<String>,
    pub name: String,
    pub identity: String,
    pub lease_duration: Duration,
    pub shutdown_delay: Duration,
}

pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let Settings { config, listen, admin_listen, identity, .. } = &settings;
    let mut signals = Signals::new()?;
    let metrics = Metrics::default();
    let mut parts = Parts::default();

    // Whatever can be wrong on this machine is found before the cluster is asked anything.
    let tls = Tls::new(&metrics);
    let serving = settings.tls_files.clone().map(|(certificate, key)| Source::Serving { certificate, key });
    for source in serving.into_iter().chain(settings.client_ca.clone().map(Source::ClientAuthorities)) {
        parts.spawn("certificate reload", Files::load(source, tls.clone()).await?.follow().map(Ok));
    }
    let reviews = listen.bind().await.with_context(|| format!("cannot listen on {listen}"))?;
    let probes = admin_listen.bind().await.with_context(|| format!("cannot listen on {admin_listen}"))?;
    let (address, admin_address) = (reviews.local_addr()?, probes.local_addr()?);

    let standalone = settings.tls_files.is_some() && !any_enabled(&config.reconcilers) && !cluster_is_configured();
    let client = if standalone { absent_cluster() } else { client::connect().await? };
    let namespace = settings.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
    let installation = Installation {
        namespace: namespace.clone(),
        webhook_configuration: settings.name.clone(),
        tls_secret: settings.tls_secret.clone(),
    };
    if settings.tls_files.is_none() {
        let managed = Managed::new(client.clone(), installation.clone(), settings.certificate_lifetime, tls.clone())?;
        parts.spawn("certificate renewal", managed.run().map(Ok));
    }

    let policy = Arc::new(Policy::new(config.protection.clone(), installation));
    let inventory = Inventory::new(client.clone(), policy.clone(), &metrics);
    let (events, publisher) = Events::new(client.clone(), identity, &metrics);
    let router = webhook::router(policy, inventory.clone(), events.clone(), &metrics);
    let shutdown = Shutdown::default();
    let drained = CancellationToken::new();

    if standalone {
        tracing::warn!(reason = NO_CLUSTER, "serving without a cluster: no look-ups, cascades or Events");
    } else {
        parts.spawn("inventory", inventory.clone().run());
        parts.spawn(EVENTS, publisher.run(drained.clone()).map(Ok));
        let election = Election {
            namespace,
            lease: settings.name.clone(),
            identity: identity.clone(),
            lease_duration: settings.lease_duration,
        };
        let stop = shutdown.leaving.clone();
        parts.spawn(
            ELECTION,
            reconcile::run(config.reconcilers.clone(), election, client, events, metrics.clone(), stop),
        );
    }

    let synced = CancellationToken::new();
    let unready = {
        let (leaving, tls, synced) = (shutdown.leaving.clone(), tls.clone(), synced.clone());
        move || {
            let reasons = [
                (leaving.is_cancelled(), "shutting down"),
                (tls.config().is_none(), "waiting for a certificate that the caBundle trusts"),
                (!synced.is_cancelled(), "waiting for the inventory to sync"),
            ];
            reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
        }
    };
    if standalone {
        synced.cancel();
    } else {
        parts.spawn("readiness", async move {
            inventory.synced().await;
            synced.cancel();
            std::future::pending().await
        });
    }

    let reviews = Listener::new(reviews, Limits::WEBHOOK, listener_stats(&metrics)).with_tls(move || tls.config());
    parts.spawn(LISTENER, reviews.serve(router, shutdown.clone()).map(Ok));
    let probes = Listener::new(probes, admin::LIMITS, Stats::default());
    parts.spawn("admin listener", probes.serve(admin::router(unready.clone(), metrics), Shutdown::default()).map(Ok));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %address, %admin_address, identity, "listening");

    let outcome = tokio::select! {
        () = signals.next() => Ok(()),
        failure = parts.failure() => Err(failure),
    };
    // A replica that is not ready is no endpoint, so nobody has to move away from it.
    let delay = if unready().is_none() { settings.shutdown_delay } else { Duration::ZERO };
    let leave = async {
        tracing::info!("shutting down");
        shutdown.leaving.cancel();
        tokio::time::sleep(delay).await;
        shutdown.closing.cancel();
        parts.finished(LISTENER).await;
        drained.cancel();
        let stopped = async {
            parts.finished(ELECTION).await;
            parts.finished(EVENTS).await;
        };
        match tokio::time::timeout(STOP_TIMEOUT, stopped).await {
            Ok(()) => tracing::info!("stopped"),
            Err(_) => tracing::warn!("stopped without waiting any longer for reconcilers and Events"),
        }
    };
    tokio::select! {
        () = leave => outcome,
        () = signals.next() => outcome.and(Err(anyhow!("a second signal cut the shutdown short"))),
    }
}

const LISTENER: &str = "listener";
const ELECTION: &str = "reconcilers";
const EVENTS: &str = "Event publisher";

/// The server's long-running tasks, by name. They are aborted on drop.
#[derive(Default)]
struct Parts {
    tasks: JoinSet<anyhow::Result<()>>,
    running: HashMap<task::Id, &'static str>,
}

impl Parts {
    fn spawn(&mut self, name: &'static str, part: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        self.running.insert(self.tasks.spawn(part).id(), name);
    }

    /// Waits for the next part to end, and says why it did. Safe to cancel.
    async fn failure(&mut self) -> anyhow::Error {
        let (id, cause) = match self.tasks.join_next_with_id().await {
            Some(Ok((id, outcome))) => (id, outcome.err().unwrap_or_else(|| anyhow!("it ended unasked"))),
            Some(Err(panic)) => (panic.id(), panic.into()),
            None => return anyhow!("nothing is running"),
        };
        cause.context(format!("cannot run the {}", self.running.remove(&id).unwrap_or("server")))
    }

    async fn finished(&mut self, name: &str) {
        while self.running.values().any(|running| *running == name) {
            self.failure().await;
        }
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

fn listener_stats(metrics: &Metrics) -> Stats {
    let Stats { connections, dropped_connections, refused_bodies, budget_used } = Stats::default();
    Stats {
        connections: metrics.register("connections", "Open connections to the webhook", connections),
        dropped_connections: metrics.register(
            "connections_dropped",
            "Connections that the webhook closed or could not secure",
            dropped_connections,
        ),
        refused_bodies: metrics.register("bodies_refused", "Requests refused before review", refused_bodies),
        budget_used: metrics.register("body_budget_used_bytes", "Memory claimed by large requests", budget_used),
    }
}

fn any_enabled(Reconcilers { quota_expiry, aws_gc, azure_groups, deploy_items }: &Reconcilers) -> bool {
    quota_expiry.enabled || aws_gc.enabled || azure_groups.enabled || deploy_items.enabled
}

/// Whether anything points at a cluster. If it does and is broken, that is an error and not a laptop.
fn cluster_is_configured() -> bool {
    let mut places: Vec<PathBuf> = match std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()) {
        Some(paths) => std::env::split_paths(&paths).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        places.push(Path::new("/var/run/secrets/kubernetes.io/serviceaccount/token").to_owned());
    }
    places.iter().any(|path| path.metadata().is_ok_and(|file| file.len() > 0))
}

/// A client whose every call fails and says why.
fn absent_cluster() -> Client {
    let refuse = |_| std::future::ready(Err::<http::Response<kube::client::Body>, _>(NO_CLUSTER));
    Client::new(tower::service_fn(refuse), "default")
}
