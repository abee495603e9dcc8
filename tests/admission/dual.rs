//! `dual`: a deletion takes two user names, whatever the order of writes.

use serde_json::json;

use super::world::*;
use crate::sandbox::object;

#[test]
fn the_printed_command_signs_for_whoever_runs_it() {
    let sandbox = cluster();
    let (alice, bob, ns) = (sandbox.alice(), sandbox.bob(), sandbox.namespace("dual"));
    let map = config_map(&ns, "data").labelled(LABEL, "dual").create(&sandbox);

    alice.confirm(&map);
    paste(&bob, &refused(alice.delete(&map), &["lacks holdfast.dev/confirmed-by", "have someone else run"]));
    refused(bob.delete(&map), &["your own"]);
    refused(bob.patch(&map, label(LABEL, Some("true"))), &["your own"]);
    alice.delete(&map).ok();
}

#[test]
fn the_printed_command_clears_a_signature_that_is_no_longer_needed() {
    let sandbox = cluster();
    let limits = object("v1", "LimitRange", &sandbox.namespace("lowered"), "limits");
    let limits = limits.protected().with(annotation(CONFIRMED_BY, "bob")).create(&sandbox);
    paste(&sandbox.alice(), &refused(sandbox.alice().delete(&limits), &[]));
    sandbox.alice().delete(&limits).ok();
}

#[test]
fn nobody_signs_for_another() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("forge"));
    let forged = ["must name you"];

    let at_once = config_map(&ns, "at-once").labelled(LABEL, "dual").create(&sandbox);
    refused(alice.patch(&at_once, signed_confirmation(&at_once, "bob")), &forged);

    let name_first =
        config_map(&ns, "name-first").labelled(LABEL, "dual").with(annotation(CONFIRMED_BY, "bob")).create(&sandbox);
    refused(alice.patch(&name_first, confirmation(&name_first)), &forged);

    let label_last = config_map(&ns, "label-last").create(&sandbox);
    alice.patch(&label_last, signed_confirmation(&label_last, "bob")).ok();
    refused(alice.patch(&label_last, label(LABEL, Some("dual"))), &forged);

    let mut controlled = owned_by(&[&at_once]);
    controlled["metadata"]["ownerReferences"][0]["controller"] = true.into();
    let pod = object("v1", "Pod", &ns, "owner-last").labelled(LABEL, "dual").with(json!({"spec": pod_spec()}));
    let owner_last = pod.with(controlled).create(&sandbox);
    alice.patch(&owner_last, signed_confirmation(&owner_last, "bob")).ok();
    refused(alice.patch(&owner_last, json!({"metadata": {"ownerReferences": null}})), &forged);

    let rule_last = object("v1", "LimitRange", &ns, "rule-last").create(&sandbox);
    refused(alice.patch(&rule_last, signed_confirmation(&rule_last, "bob")), &forged);
    alice.patch(&namespace(&ns), label("approval", Some("dual"))).ok();
    alice.patch(&rule_last, signed_confirmation(&rule_last, "alice")).ok();
    refused(alice.delete(&rule_last), &["rule four-eyes", "your own"]);
}

#[test]
fn the_confirmer_cannot_hand_the_object_to_the_garbage_collector() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("handover"));
    let [confirmed, stray] =
        ["confirmed", "stray"].map(|it| config_map(&ns, it).labelled(LABEL, "dual").create(&sandbox));

    alice.patch(&confirmed, signed_confirmation(&confirmed, "alice")).ok();
    refused(alice.patch(&confirmed, owned_by(&[&nobody()])), &["cannot change its owners"]);

    alice.patch(&stray, owned_by(&[&nobody()])).ok();
    refused(alice.patch(&stray, signed_confirmation(&stray, "alice")), &["its owners are gone"]);
    alice.patch(&stray, json!({"metadata": {"ownerReferences": null}})).ok();
    alice.patch(&stray, signed_confirmation(&stray, "alice")).ok();
    sandbox.bob().delete(&stray).ok();
}

#[test]
fn the_confirmer_cannot_delete_the_root_and_another_can() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("root"));
    let owner = config_map(&ns, "owner").create(&sandbox);
    let inner = secret(&ns, "inner").labelled(LABEL, "dual").owned_by(&[&owner]).create(&sandbox);
    wait_refused(&sandbox, &owner);

    alice.holdfast(&["confirm", "namespace", &ns, "--cascade", "--yes"]).ok();
    refused(alice.delete(&owner), &["your own"]);
    refused(alice.delete(&namespace(&ns)), &["Secret inner", "your own"]);
    sandbox.bob().delete(&namespace(&ns)).ok();
    wait_gone(&sandbox, &inner);
}

#[test]
fn a_slip_of_the_shift_key_is_warned_of_and_still_takes_two() {
    let sandbox = cluster();
    let alice = sandbox.alice();
    let map = config_map(&sandbox.namespace("shift"), "data").protected().create(&sandbox);
    for (value, like) in [("yes", "protects like true"), ("Dual", "protects like dual")] {
        mentions(&alice.patch(&map, label(LABEL, Some(value))).warnings.concat(), &[value, like]);
    }
    alice.patch(&map, signed_confirmation(&map, "alice")).ok();
    refused(alice.delete(&map), &["your own"]);
    refused(alice.patch(&map, label(LABEL, Some("duel"))), &["your own"]);
}
