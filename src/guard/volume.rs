//! Writes that get a PersistentVolume's data erased without any deletion.

use std::sync::Arc;

use super::policy::Policy;
use crate::model::{Act, Actor, Decision, Graph, Object, Objection};

/// What an update does to a volume that takes a confirmation, if it is protected.
pub fn change(old: &Object, new: &Object, actor: &Actor) -> Option<Act> {
    let (old, new) = (old.volume.as_ref()?, new.volume.as_ref()?);
    if new.erases && !old.erases {
        return Some(Act::ChangeReclaimPolicy);
    }
    if old.released {
        return None;
    }
    if new.released {
        // A CSI driver erases on the phase alone. The volume controller sets it only once the claim is gone.
        return (old.claim.is_some() && new.erases && !actor.is_in_kube_system()).then_some(Act::ReleaseVolume);
    }
    // A reference to a claim that is gone, as in a restored manifest, gets an unbound volume reclaimed.
    let at_risk = old.claim.is_some() || new.erases && !actor.binds_volumes();
    (at_risk && old.claim != new.claim).then_some(Act::ChangeClaim)
}

/// Creating an object weakens nothing. But a volume that names a claim which is not its own is reclaimed at once.
pub fn judge_creation(policy: &Policy, object: &Arc<Object>, graph: &Graph) -> Decision {
    let mut decision = Decision::of(Act::Relabel);
    let mut protections = policy.protections(object, None);
    decision.warnings.extend(policy.odd_label(object));
    if object.erased_with().is_some_and(|claim| graph.knows(&claim.uid)) && graph.claim_of(object).is_none() {
        // A claim that was restored first has a new UID, and names this volume.
        let restored = graph.objects().find(|it| it.bound_volume.as_deref() == Some(object.name()));
        protections.extend(restored.into_iter().flat_map(|it| policy.protections(it, graph.namespace_labels(it))));
        decision.objection = protections.into_iter().max_by_key(|it| it.mode).map(|it| (Objection::StaleClaim, it));
    }
    decision
}
