//! Finds protected objects with the user's own rights, by the rules that the chart publishes.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::output;
use super::session::{CONCURRENT_CALLS, Session};
use super::target::Target;
use crate::cluster::client::describe;
use crate::cluster::discovery::Resource;
use crate::guard::confirmation::Occasion;
use crate::guard::{Installation, Policy, Protection, gardener};
use crate::model::{Graph, Object, Role};
use crate::model::{Level, Mode};
use crate::report::prose::abridged;

/// On the webhook configuration: the chart's `protection` values, as JSON.
const PUBLISHED: &str = "holdfast.dev/protection";

pub struct Findings {
    pub policy: Policy,
    /// The installed policy could not be read, and the default one stands in.
    pub assumed: bool,
    pub objects: Vec<Protected>,
}

pub struct Protected {
    pub object: Arc<Object>,
    /// The strictest of Holdfast's, and Gardener's: each has its own confirmation.
    pub protections: Vec<Protection>,
}

async fn installed_policy(session: &Session) -> anyhow::Result<Policy> {
    let configurations = Api::<ValidatingWebhookConfiguration>::all(session.client.clone());
    let ours = configurations.list(&ListParams::default().labels("app.kubernetes.io/name=holdfast")).await;
    let ours = ours.map_err(|error| anyhow!(describe(&error)))?;
    let (configuration, published) = (ours.iter().find_map(|it| Some((it, it.annotations().get(PUBLISHED)?))))
        .context("Holdfast is not installed, and nothing is enforced")?;
    let settings = serde_json::from_str(published).context("this holdfast is older than the cluster's")?;

    let service = configuration.webhooks.iter().flatten().find_map(|entry| entry.client_config.service.as_ref());
    let name = configuration.name_any();
    let namespace = service.map(|service| service.namespace.clone()).unwrap_or_default();
    Ok(Policy::new(
        settings,
        Installation { namespace, tls_secret: format!("{name}-tls"), webhook_configuration: name },
    ))
}

/// The protected objects of the resources that `wanted` picks, in one namespace or in all.
pub async fn protected(
    session: &Session,
    namespace: Option<&str>,
    wanted: impl Fn(&Resource) -> bool,
) -> anyhow::Result<Findings> {
    let (policy, no_rules) = match installed_policy(session).await {
        Ok(policy) => (policy, None),
        Err(error) => (Policy::default(), Some(error)),
    };
    let resources: Vec<_> = session.catalog.resources.iter().filter(|it| it.stored && wanted(it)).collect();
    let progress = output::progress("Listing", resources.len());
    let lists = stream::iter(&resources).map(async |resource| {
        let mut selectors = policy.selectors(&resource.name);
        if policy.includes_gardener() && gardener::judges(&resource.name, &resource.version) {
            selectors = vec![None];
        }
        session.reader(resource).list_any(namespace, &selectors).await
    });
    let lists: Vec<_> = lists.buffered(CONCURRENT_CALLS).inspect(|_| progress.inc(1)).collect().await;
    drop(progress);

    if let Some(Err(error)) = lists.first().filter(|_| lists.iter().all(Result::is_err)) {
        bail!("cannot list anything: {}", describe(error));
    }
    if let Some(error) = &no_rules {
        output::warning(format_args!("rules are left out, and the default confirmationTTL is assumed: {error:#}"));
    }
    let mut left_out = session.catalog.unavailable.clone();
    let mut namespaces = Namespaces::default();
    let mut found = Vec::new();
    for (resource, listed) in resources.into_iter().zip(lists) {
        left_out.extend(listed.is_err().then(|| resource.name.to_string()));
        for object in listed.into_iter().flatten() {
            namespaces.read_for(session, &policy, &object).await;
            let holdfasts = policy.protections(&object, namespaces.graph.namespace_labels(&object));
            let by_gardener = policy.includes_gardener() && gardener::covers(&object, &resource.version);
            let strictest = holdfasts.into_iter().max_by_key(|it| (it.mode, it.level));
            let protections: Vec<_> =
                strictest.into_iter().chain(by_gardener.then(|| gardener::protection(&policy))).collect();
            found.extend((!protections.is_empty()).then(|| Protected { object: Arc::new(object), protections }));
        }
    }
    if !left_out.is_empty() {
        output::warning(format_args!("left out, since you cannot list them: {}", abridged(&left_out, 5, ", ")));
    }
    Ok(Findings { policy, assumed: no_rules.is_some(), objects: found })
}

/// The confirmations that `object` needs, for when the server does not say: it reviews nothing of an exempt user.
pub async fn levels_to_confirm(session: &Session, object: &Object) -> Vec<Level> {
    let (policy, mut namespaces) = (installed_policy(session).await.unwrap_or_default(), Namespaces::default());
    namespaces.read_for(session, &policy, object).await;
    Protection::levels_to_confirm(&policy.protections(object, namespaces.graph.namespace_labels(object)))
}

/// The confirmations that a terminating namespace waits for. Deleting it again is not reviewed.
pub async fn holding_up(session: &Session, namespace: &Object) -> anyhow::Result<Vec<(Arc<Object>, Level)>> {
    let Findings { policy, objects, .. } = protected(session, Some(namespace.name()), |it| it.namespaced).await?;
    let occasion = Occasion {
        begun: namespace.metadata.deletion_timestamp.into_iter().collect(),
        ..Occasion::new("", Timestamp::now(), policy.confirmation_ttl().signed())
    };
    let mut needed = Vec::new();
    for Protected { object, protections } in objects.into_iter().filter(|it| !it.object.is_terminating()) {
        let enforced = protections.iter().filter(|it| it.mode == Mode::Enforce).map(|it| it.level);
        needed.extend(enforced.filter(|&it| occasion.check(&object, it).is_err()).map(|it| (object.clone(), it)));
    }
    Ok(needed)
}

#[derive(Default)]
struct Namespaces {
    graph: Graph,
    asked: HashSet<String>,
}

impl Namespaces {
    /// A namespace that cannot be read counts as matching every rule.
    async fn read_for(&mut self, session: &Session, policy: &Policy, object: &Object) {
        if let Some(name) = object.namespace()
            && policy.depends_on_namespace(object)
            && self.asked.insert(name.to_owned())
            && let Ok(Some(namespace)) = session.reader(&Resource::namespaces()).get(None, name).await
        {
            self.graph.insert(Arc::new(namespace));
        }
    }
}

/// `root` and the protected objects that go with it. A dry run cannot tell: it names only the unconfirmed.
pub async fn destroyed_with(session: &Session, root: Object) -> anyhow::Result<Vec<Arc<Object>>> {
    let found = protected(session, None, |_| true).await?.objects;
    let root = Arc::new(root);
    let mut graph = Graph::default();
    let mut asked: HashSet<Target> = HashSet::new();
    let mut unread: Vec<_> = found.into_iter().map(|protected| protected.object).collect();
    while let Some(object) = unread.pop() {
        for parent in parents(session, &object).into_iter().filter(|parent| asked.insert(parent.clone())) {
            unread.extend(session.get(&parent).await.ok().flatten().map(Arc::new));
        }
        graph.insert(object);
    }
    Ok(graph.cascade(&root, false).objects().cloned().collect())
}

fn parents(session: &Session, object: &Object) -> Vec<Target> {
    let by_role = |role| session.catalog.resources.iter().find(|resource| Role::of(&resource.name) == role);
    let here = object.namespace().unwrap_or_default();
    let owners =
        object.metadata.owners.iter().map(|it| (session.catalog.of_kind(it.group(), &it.kind), here, it.name.clone()));
    let parents = owners
        .chain(object.namespace().map(|name| (by_role(Role::Namespace), "", name.to_owned())))
        .chain(object.erased_with().map(|claim| (by_role(Role::Claim), &*claim.namespace, claim.name.clone())))
        .chain([(by_role(Role::Definition), "", object.resource.to_string())]);
    parents.filter_map(|(resource, namespace, name)| Some(Target::new(resource?, namespace, name))).collect()
}
