//! `/webhooks/validate`: labels, rules and cascades.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::Api;

use super::review::{Body, Operation, Request};
use super::{Answer, Deadline, Judged, Webhook, before, gardener};
use crate::cluster::client::status_code;
use crate::guard::confirmation::Problem;
use crate::guard::deletion::{self, Deletion};
use crate::guard::update::Update;
use crate::guard::{self, Outcome, Protection, Verdict};
use crate::inventory::Lookup;
use crate::model::Role;

pub async fn review(webhook: &Webhook, request: &Request<'_>, deadline: Deadline<'_>) -> Answer {
    // The slow paths are boxed, so that the usual review does not carry their state around.
    let answer = match request.operation {
        Operation::Delete if is_of_no_concern(webhook, request) => Ok(Answer::Pass("")),
        Operation::Delete => Box::pin(review_deletion(webhook, request, deadline)).await,
        Operation::Update => Box::pin(review_update(webhook, request, deadline)).await,
        Operation::Create => request.new_object().map(|body| {
            Answer::judged(body.object.clone(), guard::update::judge_creation(&webhook.policy, &body.object))
        }),
        Operation::Connect => Ok(Answer::Pass("")),
    };
    answer.unwrap_or_else(Answer::Failed)
}

/// The usual deletion: no label or rule can protect the object, and nothing protected hangs on it.
fn is_of_no_concern(webhook: &Webhook, request: &Request) -> bool {
    let resource = &request.resource;
    Role::of(resource) == Role::Plain
        && webhook.policy.rules_for(resource).next().is_none()
        && !guard::gardener::judges(resource, &request.resource_version)
        && request.unlabelled_uid().is_some_and(|uid| !webhook.inventory.has_dependents(uid))
}

async fn review_deletion(webhook: &Webhook, request: &Request<'_>, deadline: Deadline<'_>) -> Result<Answer, String> {
    let body = &request.old_object()?;
    let root = &body.object;
    // When two entries deny, the API server passes on either answer. So both give the same one.
    if webhook.policy.includes_gardener()
        && guard::gardener::covers(root, &request.resource_version)
        && guard::gardener::check(root).is_err()
        && let Answer::Judged(judged) = gardener::review(webhook, request, deadline).await
    {
        return Ok(Answer::Judged(Box::new(Judged { echo: true, ..*judged })));
    }

    let Some(items) = body.list_items() else {
        return Ok(Answer::judged(root.clone(), judge_deletion(webhook, request, body, deadline).await?));
    };
    let mut verdict = Verdict::new(guard::Act::Delete);
    for item in items? {
        verdict.merge(judge_deletion(webhook, request, &item, deadline).await?);
    }
    Ok(Answer::judged(root.clone(), verdict))
}

pub async fn judge_deletion(
    webhook: &Webhook,
    request: &Request<'_>,
    body: &Body<'_>,
    deadline: Deadline<'_>,
) -> Result<Verdict, String> {
    let (policy, root) = (&*webhook.policy, &body.object);
    if root.name().is_empty() {
        return Err("cannot decode the object: it has no name".to_owned());
    }
    let deletion = Deletion { root, actor: &request.actor, asks_to_orphan: request.asks_to_orphan };
    let mut lookup = webhook.inventory.lookup();
    let mut complete = Ok(());
    if !root.is_terminating() {
        if deletion.takes_holdfasts_namespace(policy) && is_registered(webhook, deadline).await {
            return Ok(deletion::refuse_own_namespace(policy));
        }
        complete = before(deadline, lookup.cascade(root, deletion.orphans(), body.bound_volume.as_deref())).await;
    }

    let mut verdict = deletion.judge(policy, &lookup.graph, Timestamp::now());
    if verdict.blockers.iter().any(|blocker| matches!(blocker.problem, Problem::Lapsed(_))) {
        // It may carry on a deletion that began in time. If that cannot be read, the denial stands.
        let _ = before(deadline, lookup.ancestors(root)).await;
        verdict = deletion.judge(policy, &lookup.graph, Timestamp::now());
    }
    conclude(verdict, lookup, complete)
}

/// Whether Holdfast's webhook configuration exists. Being called at all suggests so, hence yes on doubt.
async fn is_registered(webhook: &Webhook, deadline: Deadline<'_>) -> bool {
    let configurations = Api::<ValidatingWebhookConfiguration>::all(webhook.inventory.client().clone());
    let read = configurations.get_metadata(&webhook.policy.installation().webhook_configuration);
    !matches!(tokio::time::timeout_at(deadline(), read).await, Ok(Err(error)) if status_code(&error) == Some(404))
}

async fn review_update(webhook: &Webhook, request: &Request<'_>, deadline: Deadline<'_>) -> Result<Answer, String> {
    let (policy, old, new) = (&*webhook.policy, &request.old_object()?.object, &request.new_object()?.object);
    let update = Update { old, new, actor: &request.actor };
    let mut lookup = webhook.inventory.lookup();
    lookup.only_warns = update.leaves_only_trials(policy);
    let lookups = async {
        lookup.namespace_of(old).await;
        lookup.namespace_of(new).await;
        if update.is_signed_by_writer() && !new.metadata.owners.is_empty() {
            // An owner that cannot be read counts as alive, as it does in a cascade.
            let _ = lookup.ancestors(new).await;
        }
        lookup.contents(old.name(), &update.resources_uncovered(policy)).await
    };
    let complete = before(deadline, lookups).await;

    let levels = Protection::levels_to_confirm(&policy.protections(new, lookup.graph.namespace_labels(new)));
    let verdict = conclude(update.judge(policy, &lookup.graph, Timestamp::now()), lookup, complete)?;
    Ok(Answer::Judged(Box::new(Judged { subject: Arc::clone(old), verdict, levels, echo: false })))
}

/// An incomplete read can deny, but it cannot allow.
fn conclude(mut verdict: Verdict, mut lookup: Lookup, complete: anyhow::Result<()>) -> Result<Verdict, String> {
    if !lookup.left_out.is_empty() {
        lookup.left_out.sort();
        verdict.warnings.push(crate::report::wording::left_out(&lookup.left_out));
    }
    match complete {
        Ok(()) => {}
        Err(error) if verdict.outcome() == Outcome::Denied || lookup.only_warns => {
            verdict.warnings.push(format!("more may be at stake: {error}"))
        }
        Err(error) => return Err(format!("Holdfast cannot tell what this would destroy: {error}")),
    }
    Ok(verdict)
}
