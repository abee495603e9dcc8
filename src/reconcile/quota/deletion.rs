//! Confirming and deleting an expired Shoot, and taking the confirmation back if that fails.

use jiff::Timestamp;
use serde_json::json;

use super::api::Shoot;
use crate::protection::{Annotations, gardener};
use crate::reconcile::{ApiError, Failure, Objects, View};

const CONFIRMATION: &str = Annotations::GARDENER_CONFIRMATION;
const CONFIRMED_AT: &str = gardener::TIMESTAMP;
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

pub struct Deleter {
    pub shoots: Objects<Shoot>,
}

impl Deleter {
    /// Why Holdfast protects the Shoot, if it does.
    pub async fn protection(&self, shoot: &View<Shoot>) -> Result<Option<String>, ApiError> {
        match self.shoots.protection(shoot).await {
            // Most likely for want of the confirmation. If there is more to it, the deletion will say.
            Err(error) if is_refusal(&error) => Ok(None),
            answer => answer,
        }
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
