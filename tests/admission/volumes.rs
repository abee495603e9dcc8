//! A bound volume has its claim's protection, and no write gets its data erased.

use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::eventually;

#[test]
fn a_bound_volume_has_its_claims_protection_and_that_claims_confirmation_covers_it() {
    let sandbox = cluster();
    let alice = sandbox.alice();
    for by_rule in [false, true] {
        let ns = sandbox.namespace("inherit");
        let (volume, claim) = bound_volume(&sandbox, &ns, "Delete");
        match by_rule {
            true => alice.patch(&namespace(&ns), label("env", Some("prod"))).ok(),
            false => alice.patch(&claim, label(LABEL, Some("true"))).ok(),
        };
        let change = |spec: Value| alice.patch(&volume, json!({"spec": spec}));
        let the_claim = format!("PersistentVolumeClaim {ns}/data");

        for reference in [json!({"uid": "stale"}), json!({"name": "other"}), json!({"namespace": "other"}), json!(null)]
        {
            refused(change(json!({"claimRef": reference})), &["changing the claim", &the_claim]);
        }
        refused(alice.patch_status(&volume, json!({"status": {"phase": "Released"}})), &["releasing", &the_claim]);
        change(json!({"persistentVolumeReclaimPolicy": "Retain"})).ok();
        refused(change(json!({"persistentVolumeReclaimPolicy": "Delete"})), &["reclaim policy", &the_claim]);

        paste(&alice, &refused(alice.delete(&volume), &[&the_claim]));
        change(json!({"persistentVolumeReclaimPolicy": "Delete"})).ok();
        alice.delete(&volume).ok();
    }
}

#[test]
fn the_volume_of_an_unprotected_claim_is_free() {
    let sandbox = cluster();
    let (volume, _) = bound_volume(&sandbox, &sandbox.namespace("free"), "Retain");
    sandbox.alice().patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})).ok();
    sandbox.alice().patch(&volume, json!({"spec": {"claimRef": {"name": "other"}}})).ok();
    sandbox.alice().delete(&volume).ok();
}

#[test]
fn a_protected_volume_is_not_created_for_a_claim_that_is_gone() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("restored"));
    let restored = |policy| reserved_volume(&ns, policy).with(json!({"spec": {"claimRef": {"uid": "in-a-backup"}}}));
    for volume in [restored("Delete").protected(), restored("Delete").labelled("tier", "critical")] {
        refused(alice.create(&volume), &["erase its data at once"]);
    }

    // The claim was restored first, and so has a new UID.
    let claim = claim(&ns, "data").protected().with(json!({"spec": {"volumeName": ns}})).create(&sandbox);
    refused(alice.create(&restored("Delete")), &["erase its data at once"]);
    let provisioned = json!({"spec": {"claimRef": {"uid": claim["metadata"]["uid"]}}});
    alice.create(&restored("Delete").protected().with(provisioned)).ok();
}

#[test]
fn a_protected_volume_that_is_terminating_still_holds_its_claim() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("terminating"));
    let (volume, claim) = bound_volume(&sandbox, &ns, "Delete");
    alice.patch(&volume, label(LABEL, Some("true"))).ok();
    sandbox.admin().impersonate("break-glass", &["developers"]).delete(&volume).ok();

    refused(alice.patch(&volume, label(LABEL, None)), &["weakening"]);
    refused(alice.delete(&namespace(&ns)), &[&format!("PersistentVolume {ns}")]);
    paste(&alice, &refused(alice.delete(&claim), &[&format!("PersistentVolume {ns}")]));
    alice.delete(&claim).ok();
}

#[test]
fn a_namespace_that_is_stuck_on_a_protected_volume_is_freed_by_a_cascade() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("stuck-volume"));
    let (volume, claim) = bound_volume(&sandbox, &ns, "Delete");
    alice.patch(&volume, label(LABEL, Some("true"))).ok();
    sandbox.admin().impersonate("break-glass", &["developers"]).delete(&namespace(&ns)).ok();
    wait_denied_to(&sandbox, "namespace-controller", &claim);

    assert_eq!(alice.holdfast(&["confirm", "ns", &ns, "--cascade", "--yes"]).ok(), "Confirmed 1 object.\n");
    wait_gone(&sandbox, &namespace(&ns));
    eventually("the volume is released", || alice.get(&volume).ok()["status"]["phase"] != "Bound");
}
