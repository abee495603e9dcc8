//! Takes a review from its facts to its effects.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::Api;
use tokio::time::Instant;

use super::admitted::Admissions;
use super::collections::Collections;
use super::gather::{FactSource, gather};
use crate::cluster::client::{describe, status_code, within};
use crate::guard::{self, Policy};
use crate::inventory::{Inventory, gap};
use crate::model::{Decision, Effect, Facts, GroupResource, Need, Object, Review, Warning};

#[derive(Clone)]
pub struct Reviewer {
    pub(super) inventory: Inventory,
    admissions: Arc<Admissions>,
    collections: Arc<Collections>,
}

impl Reviewer {
    pub fn new(inventory: Inventory) -> Self {
        let admissions = Admissions::new(inventory.client().clone(), inventory.policy().installation());
        Self { inventory, admissions: Arc::new(admissions), collections: Arc::default() }
    }

    pub fn policy(&self) -> &Policy {
        self.inventory.policy()
    }

    /// Whether deleting this unlabelled object is allowed with nothing more to say. One hash look-up, no API call.
    pub fn is_ordinary(&self, resource: &GroupResource, uid: &str) -> bool {
        guard::needs_no_look(self.policy(), resource) && self.inventory.is_childless(uid)
    }

    pub async fn review(&self, review: &Review, deadline: Instant) -> Decision {
        let facts = gather(self, self.policy(), review, deadline).await;
        let mut decision = guard::decide(self.policy(), review, &facts, Timestamp::now());
        if decision.allows(self.policy().mode()) && !review.dry_run {
            self.commit(review, &mut decision, deadline).await;
        }
        decision
    }

    async fn commit(&self, review: &Review, decision: &mut Decision, deadline: Instant) {
        for effect in std::mem::take(&mut decision.effects) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            match effect {
                // Everything at stake is confirmed, so the deletion may go ahead without its note.
                Effect::Admit(admitted) => {
                    if let Err(error) = within(time_left, self.admissions.note(review.subject.uid(), &admitted)).await {
                        tracing::warn!(error = describe(&error), "cannot note an admitted deletion");
                        decision.warnings.push(Warning::NotNoted(describe(&error)));
                    }
                }
            }
        }
    }

    /// Being called at all suggests that it is not, hence no on doubt.
    async fn is_uninstalled(&self) -> bool {
        let configurations = Api::<ValidatingWebhookConfiguration>::all(self.inventory.client().clone());
        let read = configurations.get_metadata(&self.policy().installation().webhook_configuration).await;
        read.is_err_and(|error| status_code(&error) == Some(404))
    }
}

impl FactSource for Reviewer {
    async fn fetch(&self, root: &Object, needs: &[Need], facts: &mut Facts) {
        for need in needs {
            match need {
                Need::Installed => facts.uninstalled = self.is_uninstalled().await,
                Need::Admitted(uid) => match self.admissions.taking(uid).await {
                    Ok(admitted) => facts.admitted = admitted,
                    Err(error) => facts.gaps.push(gap(need, "the admitted deletions", &error)),
                },
                Need::Collection(of) => match self.collections.list(self.inventory.client(), of, root).await {
                    Ok(objects) => facts.collection = Some(objects),
                    Err(error) => facts.gaps.push(gap(need, &of.resource, &error)),
                },
                _ => {}
            }
        }
        self.inventory.fetch(root, needs, facts).await;
    }
}
