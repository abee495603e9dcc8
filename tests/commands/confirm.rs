use serde_json::{Value, json};

use super::items;
use crate::admission::world::*;
use crate::sandbox::{Sandbox, eventually, object};

fn annotations(sandbox: &Sandbox, object: &Value) -> Vec<String> {
    let annotations = &sandbox.admin().get(object).ok()["metadata"]["annotations"];
    annotations.as_object().into_iter().flat_map(|annotations| annotations.keys().cloned()).collect()
}

#[test]
fn the_right_to_patch_is_enough_to_write_what_each_rule_needs() {
    let sandbox = cluster();
    let (guest, ns) = (sandbox.guest(), sandbox.namespace("patcher"));
    sandbox.admin().kubectl(&["create", "role", "patcher", "--verb=patch", "--resource=configmaps", "-n", &ns]).ok();
    sandbox.admin().kubectl(&["create", "rolebinding", "patcher", "--role=patcher", "--user=guest", "-n", &ns]).ok();
    let maps = sandbox.admin().create_all(&[
        config_map(&ns, "single").protected(),
        config_map(&ns, "dual").labelled(LABEL, "dual").with(annotation(CONFIRMED_BY, "bob")),
        config_map(&ns, "legacy").labelled("rule", "legacy"),
    ]);
    eventually("the guest may patch", || guest.patch(&maps[0], json!({})).is_ok());

    let output = guest.holdfast(&["confirm", "cm", "single", "dual", "legacy", "-n", &ns, "--yes", "-o", "json"]);
    let levels: Vec<_> = items(&output).iter().map(|item| item["confirmation"].clone()).collect();
    assert_eq!(levels, ["single", "dual", "gardener"]);
    assert_eq!(annotations(&sandbox, &maps[0]), [CONFIRMATION]);
    assert_eq!(annotations(&sandbox, &maps[1]), [CONFIRMATION, CONFIRMED_BY]);
    assert_eq!(annotations(&sandbox, &maps[2]), [GARDENER_CONFIRMATION, "gardener.cloud/timestamp"]);
    maps.iter().for_each(|map| drop(sandbox.bob().dry_run(map).ok()));

    guest.holdfast(&["confirm", "cm", "single", "dual", "legacy", "-n", &ns, "--yes", "--revoke"]).ok();
    maps.iter().for_each(|map| drop(refused(sandbox.bob().delete(map), &["no confirmation"])));
}

#[test]
fn without_a_terminal_it_needs_yes() {
    let sandbox = cluster();
    let ns = sandbox.namespace("pipe");
    let map = config_map(&ns, "data").protected().create(&sandbox);
    let output = sandbox.alice().command("holdfast", &["confirm", "cm/data", "-n", &ns]).stdin("y\n").run();
    assert_eq!(output.code, 2);
    mentions(&output.stderr, &[&format!("ConfigMap {ns}/data"), "--yes"]);
    assert_eq!(annotations(&sandbox, &map), [""; 0]);
}

#[test]
fn a_cascade_is_revoked_as_far_as_it_reaches() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("revoke"));
    let (volume, _) = bound_volume(&sandbox, &ns, "Delete");
    alice.patch(&volume, label(LABEL, Some("true"))).ok();
    let inside = secret(&ns, "key").protected().create(&sandbox);
    let outside = secret(&sandbox.namespace("beside"), "key").protected().create(&sandbox);
    alice.confirm(&outside);

    let run = |more: &[&str]| alice.holdfast(&[&["confirm", "ns", &ns, "--cascade", "--yes"], more].concat()).ok();
    assert_eq!(run(&[]), "Confirmed 2 objects.\n");
    assert_eq!(run(&[]), "Nothing to confirm.\n");
    assert_eq!(run(&["--revoke"]), "Revoked the confirmation of 2 objects.\n");
    assert_eq!(
        [&volume, &inside, &outside].map(|object| annotations(&sandbox, object).contains(&CONFIRMATION.into())),
        [false, false, true]
    );
}

#[test]
fn more_blockers_than_a_page_get_a_short_denial_and_are_all_confirmed() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("crowd"));
    let crowd: Vec<_> = (0..510).map(|n| object("v1", "ConfigMap", &ns, &format!("map-{n:04}")).protected()).collect();
    sandbox.admin().create_all(&crowd);

    let denial = refused(alice.delete(&namespace(&ns)), &["510 protected objects", "and 505 more", "--cascade"]);
    assert!(denial.lines().count() < 25, "{denial}");
    assert_eq!(alice.holdfast(&["confirm", "ns", &ns, "--cascade", "--yes"]).ok(), "Confirmed 510 objects.\n");
    alice.delete(&namespace(&ns)).ok();
}

#[test]
fn an_exempt_user_signs_what_takes_two_people() {
    let sandbox = cluster();
    let ns = sandbox.namespace("exempt");
    let map = config_map(&ns, "data").labelled(LABEL, "dual").create(&sandbox);
    let exempt = ["--as", "break-glass", "--as-group", "developers"];
    sandbox.alice().holdfast(&[&["confirm", "cm/data", "-n", &ns, "--yes"][..], &exempt].concat()).ok();
    sandbox.bob().delete(&map).ok();
}

#[test]
fn a_cascade_frees_a_namespace_that_is_stuck_on_protected_objects() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("stuck"));
    let shallow = config_map(&ns, "shallow").labelled("rule", "shallow").create(&sandbox);
    alice.delete(&namespace(&ns)).ok();
    wait_denied_to(&sandbox, "namespace-controller", &shallow);
    assert_eq!(alice.holdfast(&["confirm", "ns", &ns, "--cascade", "--yes"]).ok(), "Confirmed 1 object.\n");
    wait_gone(&sandbox, &namespace(&ns));
}

/// A namespace, and in it a claim whose deletion would erase a protected volume.
fn with_protected_volume(sandbox: &Sandbox, prefix: &str) -> (String, Value, Value) {
    let ns = sandbox.namespace(prefix);
    let (volume, claim) = bound_volume(sandbox, &ns, "Delete");
    sandbox.alice().patch(&volume, label(LABEL, Some("true"))).ok();
    (ns, volume, claim)
}

#[test]
fn a_cascade_frees_a_namespace_that_is_stuck_on_a_claim_whose_volume_is_protected() {
    let sandbox = cluster();
    let (alice, (ns, volume, claim)) = (sandbox.alice(), with_protected_volume(&sandbox, "stuck-claim"));
    alice.impersonate("break-glass", &["developers"]).delete(&namespace(&ns)).ok();
    wait_denied_to(&sandbox, "namespace-controller", &claim);
    let told = [format!("confirmation of PersistentVolume {ns}"), format!("confirm namespaces/{ns} --cascade")];
    mentions(&alice.holdfast(&["check", "ns", &ns]).stderr, &told.each_ref().map(String::as_str));
    let confirmed = alice.holdfast(&["confirm", "ns", &ns, "--cascade", "--yes", "-o", "json"]);
    assert_eq!(Vec::from_iter(items(&confirmed).iter().map(|it| &it["uid"])), [&volume["metadata"]["uid"]]);
    wait_gone(&sandbox, &namespace(&ns));
}

#[test]
fn whoever_would_unlabel_what_a_collector_waits_for_is_told_before_confirming() {
    let sandbox = cluster();
    let (alice, (ns, volume, claim)) = (sandbox.alice(), with_protected_volume(&sandbox, "awaited"));
    let map = config_map(&ns, "stray").protected().create(&sandbox);
    [&map, &claim].into_iter().for_each(|it| drop(alice.patch(it, owned_by(&[&nobody()])).ok()));

    for (object, target, danger) in [
        (&map, "cm/stray", "the garbage collector will delete it"),
        (&volume, &format!("pv/{ns}"), "will erase the data"),
    ] {
        refused(alice.patch(object, label(LABEL, None)), &[danger]);
        mentions(&alice.holdfast(&["confirm", target, "-n", &ns]).failed(), &[danger, "--yes"]);
        mentions(&alice.holdfast(&["protect", target, "-n", &ns, "--remove"]).failed(), &[danger, "--yes"]);
    }
    [&map, &claim].into_iter().for_each(|object| assert_untouched(&sandbox, object));
}
