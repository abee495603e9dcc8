//! What is at stake in a request.

use crate::cluster::objects::from_metadata;
use crate::controller::view::Body;
use crate::controller::{ApiError, Objects, View};
use crate::guard::{Blocker, Policy};
use crate::inventory::Inventory;
use crate::model::GroupResource;

#[derive(Clone)]
pub struct Reviewer(pub Inventory);

impl Reviewer {
    pub fn policy(&self) -> &Policy {
        self.0.policy()
    }

    /// Why Holdfast protects the object, if it does: by a label or rule, whatever its mode and even if
    /// confirmed, or through something unconfirmed that would go with it. A refusal by anyone else is an error.
    pub async fn protection<T: Body>(
        &self,
        objects: &Objects<T>,
        object: &View<T>,
    ) -> Result<Option<String>, ApiError> {
        // A rehearsal alone would miss `warn` mode, and everything wherever another admission check answers first.
        let kube::api::ApiResource { group, plural, kind, .. } = &objects.resource;
        let judged = from_metadata(GroupResource::new(group, plural), kind, object.metadata.clone());
        let mut lookup = self.0.lookup();
        lookup.namespace_of(&judged).await;
        if let Some(protection) = self.policy().protections(&judged, lookup.graph.namespace_labels(&judged)).first() {
            return Ok(Some(format!("the {} covers it", protection.source)));
        }
        let failed = |it: anyhow::Error| {
            ApiError::new(format!("judge {kind} {}", object.name()), &kube::Error::Service(it.into()))
        };
        if let Some(Blocker { object, protection, .. }) = self.0.blocker_below(judged).await.map_err(failed)? {
            return Ok(Some(format!("the {} covers {object}, which would go with it", protection.source)));
        }
        let Err(error) = objects.rehearse_delete(object).await else { return Ok(None) };
        match error.blockers.first() {
            Some(cause) => Ok(Some(format!("{} {} is {}", cause.object.kind, cause.object.name, cause.message))),
            None => Err(error),
        }
    }
}
