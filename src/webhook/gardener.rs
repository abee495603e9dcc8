//! `/webhooks/validate-crd-deletion`: Gardener's webhook, verdict for verdict.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::general::judge_deletion;
use super::review::{Operation, Request};
use super::{Answer, DEFAULT_TIMEOUT, Deadline, Webhook, before};
use crate::cluster::client::describe;
use crate::cluster::discovery::Resource;
use crate::cluster::objects::Reader;
use crate::guard::{Outcome, gardener};
use crate::model::GroupResource;
use crate::model::{Metadata, Object, Role};

/// The longest pause between two items of one DELETECOLLECTION.
const BETWEEN_ITEMS: Duration = Duration::from_secs(2);

pub async fn review(webhook: &Webhook, request: &Request<'_>, deadline: Deadline<'_>) -> Answer {
    if request.operation != Operation::Delete {
        return Answer::Pass("operation is not DELETE");
    }
    if !gardener::judges(&request.resource, &request.resource_version) {
        return Answer::Pass("resource is not deletion-protected");
    }
    let answer = match request.name.is_empty() {
        true => review_collection(webhook, request, deadline).await,
        false => review_named(webhook, request, deadline).await,
    };
    answer.unwrap_or_else(Answer::Failed)
}

async fn review_named(webhook: &Webhook, request: &Request<'_>, deadline: Deadline<'_>) -> Result<Answer, String> {
    let body = &if request.has_old() { request.old_object() } else { request.new_object() }?;
    if let Some(items) = body.list_items() {
        let items: Vec<_> = items?.into_iter().map(|item| item.object).collect();
        return Ok(Answer::judged(body.object.clone(), gardener::judge(&webhook.policy, &items)));
    }
    let mut verdict = gardener::judge(&webhook.policy, std::slice::from_ref(&body.object));
    // A denial tells everything that stands in the way, whichever entry's answer reaches the user.
    if verdict.outcome() != Outcome::Confirmed
        && let Ok(general) = judge_deletion(webhook, request, body, deadline).await
    {
        verdict.merge(general);
    }
    Ok(Answer::judged(body.object.clone(), verdict))
}

/// All or nothing. The review does not show the caller's selector, so the whole collection is judged.
async fn review_collection(webhook: &Webhook, request: &Request<'_>, deadline: Deadline<'_>) -> Result<Answer, String> {
    let item = request.old_object().ok().map(|body| body.object);
    let item = item.as_ref();
    let collection = Collection {
        resource: request.resource.clone(),
        namespace: request.namespace.to_string(),
        user: request.actor.username.to_string(),
        dry_run: request.dry_run,
    };
    let confirmed_item = item.filter(|item| gardener::check(item).is_ok());
    if let Some(item) = confirmed_item.filter(|item| webhook.collections.take(&collection, item.uid())) {
        return Ok(Answer::judged(item.clone(), gardener::judge(&webhook.policy, std::slice::from_ref(item))));
    }

    let listed = before(deadline, list(webhook, request)).await.map_err(|error| error.to_string())?;
    let mut verdict = gardener::judge(&webhook.policy, &listed);
    if verdict.blockers.is_empty() {
        let others = listed.iter().filter(|other| item.is_none_or(|item| item.uid() != other.uid()));
        webhook.collections.remember(collection, others.map(|other| other.uid().to_owned()).collect());
        // Only this item goes now. The others get their own reviews.
        verdict.confirmed.retain(|(object, _)| item.is_some_and(|item| item.uid() == object.uid()));
    }
    let nameless = || {
        let metadata = Metadata { namespace: Some(request.namespace.to_string()), ..Metadata::default() };
        Arc::new(Object { resource: request.resource.clone(), kind: request.kind.to_string(), metadata, volume: None })
    };
    match listed.is_empty() {
        true => Ok(Answer::Pass("object was not found")),
        false => Ok(Answer::judged(item.cloned().unwrap_or_else(nameless), verdict)),
    }
}

async fn list(webhook: &Webhook, request: &Request<'_>) -> anyhow::Result<Vec<Arc<Object>>> {
    let definitions = Role::of(&request.resource) == Role::Definition;
    let namespace = Some(&*request.namespace).filter(|namespace| !namespace.is_empty() && !definitions);
    let selector = definitions.then(|| format!("{}=true", gardener::LABEL));
    let resource =
        Resource::known(request.resource.clone(), &request.resource_version, &request.kind, namespace.is_some());
    let reader = Reader { client: webhook.inventory.client(), resource: &Arc::new(resource), timeout: DEFAULT_TIMEOUT };
    match reader.list(namespace, selector.as_deref()).await {
        Ok(objects) => Ok(objects.into_iter().map(Arc::new).collect()),
        Err(error) => anyhow::bail!("cannot list {}: {}", request.resource, describe(&error)),
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Collection {
    resource: GroupResource,
    namespace: String,
    user: String,
    dry_run: bool,
}

/// The collections being deleted right now, with the items that are still to come.
///
/// The API server sends one review per item, and listing for each would be quadratic. An item passes on an
/// earlier list only once, and only if its own review shows it confirmed, so nothing unconfirmed ever goes.
#[derive(Default)]
pub struct Collections(Mutex<HashMap<Collection, (Instant, HashSet<String>)>>);

impl Collections {
    fn remember(&self, collection: Collection, uids: HashSet<String>) {
        let mut collections = self.0.lock();
        collections.retain(|_, (last, _)| last.elapsed() < BETWEEN_ITEMS);
        collections.insert(collection, (Instant::now(), uids));
    }

    fn take(&self, collection: &Collection, uid: &str) -> bool {
        self.0.lock().get_mut(collection).is_some_and(|(last, uids)| {
            let listed = last.elapsed() < BETWEEN_ITEMS && uids.remove(uid);
            if listed {
                *last = Instant::now();
            }
            listed
        })
    }
}
