//! Confirming and deleting an expired Shoot, and taking the confirmation back if that fails.

use anyhow::anyhow;
use jiff::Timestamp;
use serde_json::json;

use super::api::Shoot;
use crate::controller::{ApiError, Failure, Objects, View};
use crate::guard::gardener;
use crate::model::{Annotations, parse_bool};
use crate::review::Reviewer;

const CONFIRMATION: &str = Annotations::GARDENER_CONFIRMATION;
const CONFIRMED_AT: &str = gardener::TIMESTAMP;
/// Tells the reconciler's confirmation from a person's, even to the leader after a crash.
const OWN_CONFIRMATION: &str = "holdfast.dev/confirmed-for-expiry";
/// How Gardener refuses a deleter who also confirmed, where a project asks for dual approval.
const DUAL_APPROVAL: &str = "not allowed to both confirm";
/// Gardener writes it, and keeps it for as long as the Shoot stays confirmed.
const CONFIRMED_BY: &str = "deletion.gardener.cloud/confirmed-by";
/// The end of the user name under which Gardener's own quota controller confirms.
const GARDENERS_CONTROLLER: &str = ":gardener-controller-manager";
/// A lost race is retried at once: the next pass can be minutes away, and the Shoot is confirmed until then.
const WITHDRAWAL_ATTEMPTS: u32 = 5;

impl View<Shoot> {
    pub fn has_own_confirmation(&self) -> bool {
        self.annotation(OWN_CONFIRMATION).is_some()
    }

    pub fn is_confirmed_by_another(&self) -> bool {
        !self.has_own_confirmation() && self.annotation(CONFIRMATION).and_then(parse_bool) == Some(true)
    }
}

pub struct Deleter {
    pub shoots: Objects<Shoot>,
}

impl Deleter {
    /// Why Holdfast protects the Shoot, if it does.
    pub async fn protection(&self, reviewer: &Reviewer, shoot: &View<Shoot>) -> Result<Option<String>, ApiError> {
        match reviewer.protection(&self.shoots, shoot).await {
            // Most likely for want of the confirmation. If there is more to it, the deletion will say.
            Err(error) if is_refusal(&error) => Ok(None),
            answer => answer,
        }
    }

    /// Deletes the Shoot, unless it has changed since it was read.
    pub async fn delete(&self, shoot: &View<Shoot>) -> anyhow::Result<()> {
        if shoot.is_confirmed_by_another() {
            // Together, the two controllers would pass for the two people of a dual approval.
            if shoot.annotation(CONFIRMED_BY).is_some_and(|user| user.ends_with(GARDENERS_CONTROLLER)) {
                let note = format!(
                    "The Shoot has expired, and Gardener's controller confirmed it. If it stays, \
                     delete it yourself, or remove {CONFIRMATION} and write it again"
                );
                return Err(Failure { reason: "AwaitingApproval", note }.into());
            }
            return self.shoots.delete(shoot).await.map_err(explain);
        }
        let annotations = json!({ CONFIRMATION: "true", CONFIRMED_AT: Timestamp::now(), OWN_CONFIRMATION: "true" });
        let attempt = async {
            let confirmed = self.shoots.patch(shoot, json!({ "metadata": { "annotations": annotations } })).await?;
            self.shoots.delete(&confirmed).await
        };
        let Err(error) = attempt.await else { return Ok(()) };
        // Even a patch that failed may have been stored, with only its answer lost.
        match self.withdraw(shoot).await {
            Ok(_) => Err(explain(error)),
            Err(left) => Err(anyhow!("Holdfast may have left its confirmation on the Shoot: {left}. Before: {error}")),
        }
    }

    /// Takes back the reconciler's own confirmation, and restores what it overwrote in `earlier`.
    /// Returns the Shoot as it is afterwards.
    pub async fn withdraw(&self, earlier: &View<Shoot>) -> Result<Option<View<Shoot>>, ApiError> {
        for _ in 1..WITHDRAWAL_ATTEMPTS {
            match self.withdraw_once(earlier).await {
                Err(error) if error.is_conflict() => {}
                settled => return settled,
            }
        }
        self.withdraw_once(earlier).await
    }

    async fn withdraw_once(&self, earlier: &View<Shoot>) -> Result<Option<View<Shoot>>, ApiError> {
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use http::Method;
    use parking_lot::Mutex;
    use serde_json::Value;

    use super::*;
    use crate::controller::tests::{Cluster, failure};

    /// How the API server treats one patch.
    #[derive(Clone, Copy)]
    struct Patch {
        stored: bool,
        code: u16,
    }

    const ACCEPTED: Patch = Patch { stored: true, code: 200 };
    const ANSWER_LOST: Patch = Patch { stored: true, code: 504 };
    const OVERTAKEN: Patch = Patch { stored: false, code: 409 };

    /// Tries to delete a Shoot that may not go. Returns the error, and the annotations that are left.
    async fn refused_deletion(patches: impl Iterator<Item = Patch> + Send + 'static) -> (String, Value) {
        let shoot = json!({"metadata": {"namespace": "a", "name": "dev", "annotations": {}}});
        let stored = Arc::new(Mutex::new(shoot.clone()));
        let (served, patches) = (stored.clone(), Mutex::new(patches));
        let cluster = Cluster::answering(move |method, _, body| {
            let mut shoot = served.lock();
            if method == Method::DELETE {
                return failure(403, "the Shoot is being migrated");
            }
            if method == Method::PATCH {
                let Patch { stored, code } = patches.lock().next().unwrap();
                if stored {
                    let annotations = shoot["metadata"]["annotations"].as_object_mut().unwrap();
                    annotations.extend(body["metadata"]["annotations"].as_object().unwrap().clone());
                    annotations.retain(|_, value| !value.is_null());
                }
                if code != 200 {
                    return failure(code, "try again");
                }
            }
            (200, shoot.clone())
        });
        let deleter = Deleter { shoots: cluster.objects("Shoot") };
        let error = deleter.delete(&serde_json::from_value(shoot).unwrap()).await.unwrap_err();
        let left = stored.lock()["metadata"]["annotations"].take();
        (error.to_string(), left)
    }

    #[tokio::test]
    async fn a_confirmation_is_withdrawn_at_once_although_others_write_to_the_shoot() {
        let (error, left) = refused_deletion([ACCEPTED, OVERTAKEN, OVERTAKEN, ACCEPTED].into_iter()).await;
        assert_eq!(error, "The Shoot has expired, but Holdfast cannot delete Shoot a/dev: the Shoot is being migrated");
        assert_eq!(left, json!({}));
    }

    #[tokio::test]
    async fn a_confirmation_whose_answer_was_lost_is_withdrawn() {
        let (error, left) = refused_deletion([ANSWER_LOST, ACCEPTED].into_iter()).await;
        assert_eq!((&*error, left), ("cannot patch Shoot a/dev: try again", json!({})));
    }

    #[tokio::test]
    async fn a_confirmation_that_cannot_be_withdrawn_is_reported_with_the_refusal() {
        let (error, left) = refused_deletion([ACCEPTED].into_iter().chain(std::iter::repeat(OVERTAKEN))).await;
        assert!(error.contains("left its confirmation") && error.contains("being migrated"), "{error}");
        assert_eq!(left[OWN_CONFIRMATION], "true");
    }
}
