//! Only a deletion that Holdfast admitted may finish on an old confirmation, or with a controller as its second name.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Sandbox, eventually};

const COLLECTOR: &str = "generic-garbage-collector";

fn lapsed(object: &Value) -> Value {
    confirmation_at(object, Timestamp::now() - 4 * TTL)
}

/// Deletes as if Holdfast hung, and the entry for owners failed open.
fn delete_unseen(sandbox: &Sandbox, object: &Value) {
    sandbox.admin().impersonate("break-glass", &["developers"]).delete(object).ok();
}

#[test]
fn the_collector_cannot_use_a_lapsed_confirmation_for_an_owner_that_went_unseen_or_never_was() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("unseen"));
    let owner = config_map(&ns, "owner").create(&sandbox);
    let [child, stray] = [secret(&ns, "child").owned_by(&[&owner]), secret(&ns, "stray")].map(|it| {
        let created = it.protected().create(&sandbox);
        alice.patch(&created, lapsed(&created)).ok()
    });
    delete_unseen(&sandbox, &owner);
    alice.patch(&stray, owned_by(&[&nobody()])).ok();
    for object in [&child, &stray] {
        wait_denied_to(&sandbox, COLLECTOR, object);
        assert_untouched(&sandbox, object);
    }
}

#[test]
fn the_collector_is_not_the_second_person() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("alone"));
    let owner = config_map(&ns, "owner").create(&sandbox);
    let child = secret(&ns, "child").labelled(LABEL, "dual").owned_by(&[&owner]).create(&sandbox);
    alice.patch(&child, signed_confirmation(&child, "alice")).ok();
    delete_unseen(&sandbox, &owner);
    wait_denied_to(&sandbox, COLLECTOR, &child);
    sandbox.bob().delete(&child).ok();
}

#[test]
fn a_confirmation_lapses_beside_a_co_owner_that_is_stuck_terminating() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("co-owner"));
    let stuck = config_map(&ns, "stuck").with(json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    let [stuck, other] = [stuck, config_map(&ns, "other")].map(|it| it.create(&sandbox));
    let child = secret(&ns, "child").protected().owned_by(&[&stuck, &other]).create(&sandbox);
    alice.delete(&stuck).ok();
    alice.patch(&child, lapsed(&child)).ok();

    wait_refused(&sandbox, &other);
    refused(alice.delete(&child), &["lapsed"]);
    let collector = format!("system:serviceaccount:kube-system:{COLLECTOR}");
    refused(sandbox.admin().impersonate(&collector, &[]).delete(&child), &["lapsed"]);
}

#[test]
fn an_admitted_deletion_finishes_after_its_confirmations_lapse() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("slow"));
    let held = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    let owner = config_map(&ns, "owner").with(held).create(&sandbox);
    let between = config_map(&ns, "between").owned_by(&[&owner]).create(&sandbox);
    let child = secret(&ns, "child").labelled(LABEL, "dual").owned_by(&[&between]).create(&sandbox);
    wait_refused(&sandbox, &owner);

    let mut lapses = Timestamp::now();
    eventually("the deletion is admitted in time", || {
        lapses = Timestamp::now() + SignedDuration::from_secs(3);
        alice.patch(&child, confirmation_at(&child, lapses - TTL).with(annotation(CONFIRMED_BY, "alice"))).ok();
        sandbox.bob().delete(&owner).is_ok()
    });
    eventually("the confirmation has lapsed", || Timestamp::now() > lapses);
    alice.patch(&owner, json!({"metadata": {"finalizers": null}})).ok();
    wait_gone(&sandbox, &child);
}

#[test]
fn an_admitted_namespace_drains_past_the_owners_of_a_dual_object() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("chain"));
    let top = config_map(&ns, "a").create(&sandbox);
    let between = config_map(&ns, "b").owned_by(&[&top]).create(&sandbox);
    let dual = config_map(&ns, "c").labelled(LABEL, "dual").owned_by(&[&between]).create(&sandbox);
    wait_refused(&sandbox, &top);
    alice.patch(&dual, signed_confirmation(&dual, "alice")).ok();
    sandbox.bob().delete(&namespace(&ns)).ok();
    wait_gone(&sandbox, &namespace(&ns));
}

#[test]
fn whoever_would_confirm_what_the_collector_waits_for_is_told_first() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("awaited"));
    let stray = secret(&ns, "stray").protected().owned_by(&[&nobody()]).create(&sandbox);
    let told = ["the garbage collector will delete it", "remove its ownerReferences first"];
    refused(alice.patch(&stray, label(LABEL, None)), &told);
    mentions(&alice.holdfast(&["confirm", "secret/stray", "-n", &ns]).stderr, &told);
    assert_untouched(&sandbox, &stray);
}
