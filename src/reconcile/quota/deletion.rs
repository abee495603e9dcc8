//! Confirming and deleting an expired Shoot, and taking the confirmation back if that fails.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ApiResource;
use serde::Deserialize;
use serde_json::json;

use super::api::Shoot;
use crate::config::{Labels, Mode, Rule};
use crate::reconcile::{ApiError, Failure, Objects, Task, View};

const CONFIRMATION: &str = "confirmation.gardener.cloud/deletion";
const CONFIRMED_AT: &str = "gardener.cloud/timestamp";
/// Tells the reconciler's confirmation from a person's, even to the leader after a crash.
const OWN_CONFIRMATION: &str = "holdfast.dev/confirmed-for-expiry";
/// How Gardener refuses a deleter who also confirmed, where a project asks for dual approval.
const DUAL_APPROVAL: &str = "not allowed to both confirm";

impl View<Shoot> {
    pub fn has_own_confirmation(&self) -> bool {
        self.annotation(OWN_CONFIRMATION).is_some()
    }

    pub fn is_confirmed_by_another(&self) -> bool {
        !self.has_own_confirmation()
            && matches!(self.annotation(CONFIRMATION), Some("1" | "t" | "T" | "TRUE" | "true" | "True"))
    }
}

#[derive(Clone, Debug, Deserialize)]
struct MetadataOnly {}

pub struct Deleter {
    shoots: Objects<Shoot>,
    namespaces: Objects<MetadataOnly>,
    rules: Vec<Rule>,
}

impl Deleter {
    /// `rules` are the protection rules that name Shoots.
    pub fn new(task: &Task, shoots: Objects<Shoot>, mut rules: Vec<Rule>) -> Self {
        rules.retain(|rule| rule.mode == Mode::Enforce);
        Self { shoots, namespaces: task.objects(ApiResource::erase::<Namespace>(&())), rules }
    }

    /// Why Holdfast protects the Shoot, if it does.
    pub async fn protection(&self, shoot: &View<Shoot>) -> anyhow::Result<Option<String>> {
        // Gardener refuses an unconfirmed Shoot before any webhook sees it, so a rehearsal would not show a rule.
        let no_labels = Labels::new();
        for rule in &self.rules {
            if rule.object_selector.matches(shoot.metadata.labels.as_ref().unwrap_or(&no_labels))
                && (rule.namespace_selector.selects_all()
                    || rule.namespace_selector.matches(&self.namespace_labels(shoot).await?))
            {
                return Ok(Some(format!("the rule {} covers it", rule.name)));
            }
        }
        match self.shoots.protection(shoot).await {
            // Most likely for want of the confirmation. If there is more to it, the deletion will say.
            Err(error) if is_refusal(&error) => Ok(None),
            answer => Ok(answer?),
        }
    }

    async fn namespace_labels(&self, shoot: &View<Shoot>) -> anyhow::Result<Labels> {
        let namespace = self.namespaces.get("", shoot.namespace()).await?;
        Ok(namespace
            .ok_or_else(|| anyhow::anyhow!("the Shoot's namespace does not exist"))?
            .metadata
            .labels
            .unwrap_or_default())
    }

    /// Deletes the Shoot, unless it has changed since it was read.
    pub async fn delete(&self, shoot: &View<Shoot>) -> anyhow::Result<()> {
        if shoot.is_confirmed_by_another() {
            return self.shoots.delete(shoot).await.map_err(explain);
        }
        let annotations = json!({ CONFIRMATION: "true", CONFIRMED_AT: Timestamp::now(), OWN_CONFIRMATION: "true" });
        let confirmed = self.shoots.patch(shoot, json!({ "metadata": { "annotations": annotations } })).await;
        let Err(error) = self.shoots.delete(&confirmed.map_err(explain)?).await else { return Ok(()) };
        self.withdraw(shoot).await?;
        Err(explain(error))
    }

    /// Takes back the reconciler's own confirmation, and restores what it overwrote in `earlier`.
    /// Returns the Shoot as it is afterwards.
    pub async fn withdraw(&self, earlier: &View<Shoot>) -> Result<Option<View<Shoot>>, ApiError> {
        let overwritten = |key| earlier.annotation(key).filter(|_| !earlier.has_own_confirmation());
        let annotations = json!({ CONFIRMATION: overwritten(CONFIRMATION), CONFIRMED_AT: overwritten(CONFIRMED_AT), OWN_CONFIRMATION: null });
        match self.shoots.get(earlier.namespace(), earlier.name()).await? {
            Some(shoot) if shoot.has_own_confirmation() && !shoot.is_terminating() => {
                self.shoots.patch(&shoot, json!({ "metadata": { "annotations": annotations } })).await.map(Some)
            }
            other => Ok(other),
        }
    }
}

/// A verdict of admission or authorization, rather than an outage or a lost race.
fn is_refusal(error: &ApiError) -> bool {
    matches!(error.code, Some(400 | 403 | 422))
}

fn explain(error: ApiError) -> anyhow::Error {
    if error.message.contains(DUAL_APPROVAL) {
        let note = format!(
            "The Shoot has expired, and is deleted once somebody annotates it with {CONFIRMATION}=true: {error}"
        );
        Failure { reason: "AwaitingApproval", note }.into()
    } else if is_refusal(&error) {
        Failure { reason: "DeletionRefused", note: format!("The Shoot has expired, but Holdfast {error}") }.into()
    } else {
        error.into()
    }
}
