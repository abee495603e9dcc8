//! `helm uninstall` is all or nothing. These run without safeguards.

use serde_json::json;

use super::world::*;
use crate::safeguards::chart;
use crate::sandbox::{Helm, eventually};

#[test]
fn a_protected_claim_keeps_the_secret_that_decrypts_it_until_it_is_confirmed() {
    let sandbox = cluster();
    for helm in [Helm::V3, Helm::V4] {
        let (alice, ns) = (sandbox.alice(), sandbox.namespace("whole"));
        let helm = |words: &[&str]| alice.command(helm.program(), &[words, &["-n", &ns]].concat()).run();
        let objects = [secret(&ns, "key"), config_map(&ns, "settings"), claim(&ns, "data").protected()];
        helm(&["install", "shop", &chart(&sandbox, &ns, &objects)]).ok();

        helm(&["uninstall", "shop"]).failed();
        objects.iter().for_each(|object| assert_untouched(&sandbox, object));
        let event = eventually("the refusal has an Event", || sandbox.events(&objects[0]).pop());
        let note = event["note"].as_str().unwrap();
        mentions(note, &["Helm release shop", "PersistentVolumeClaim", &format!("helm rollback shop 1 -n {ns}")]);

        // Kept, the release is an ordinary one again.
        helm(&["rollback", "shop", "1"]).ok();
        alice.dry_run(&objects[1]).ok();

        helm(&["uninstall", "shop"]).failed();
        alice.sh(&format!("{} --yes", note.rsplit_once("To confirm: ").unwrap().1)).ok();
        helm(&["uninstall", "shop"]).ok();
        objects.iter().for_each(|object| wait_gone(&sandbox, object));
    }
}

#[test]
fn so_does_an_object_that_a_rule_or_a_cascade_would_refuse() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("reached"));
    let objects = [secret(&ns, "key"), config_map(&ns, "owner"), config_map(&ns, "ruled").labelled("rule", "shallow")];
    alice.helm(&["install", "shop", &chart(&sandbox, &ns, &objects), "-n", &ns]).ok();
    let owner = alice.get(&objects[1]).ok();
    secret(&ns, "dependent").protected().owned_by(&[&owner]).create(&sandbox);
    wait_refused(&sandbox, &owner);

    alice.helm(&["uninstall", "shop", "-n", &ns]).failed();
    objects.iter().for_each(|object| assert_untouched(&sandbox, object));
    refused(alice.delete(&objects[0]), &["2 protected objects", "/owner → Secret dependent", "rule shallow"]);
    assert_eq!(
        alice.holdfast(&["confirm", "secret/key", "-n", &ns, "--cascade", "--yes"]).ok(),
        "Confirmed 2 objects.\n"
    );
    alice.helm(&["uninstall", "shop", "-n", &ns]).ok();
}

#[test]
fn an_object_that_helm_keeps_blocks_nothing_and_costs_no_api_call() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("kept"));
    let keep = json!({"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}});
    let objects = [secret(&ns, "key"), claim(&ns, "data").protected().with(keep)];
    alice.helm(&["install", "shop", &chart(&sandbox, &ns, &objects), "-n", &ns]).ok();
    alice.helm(&["uninstall", "shop", "-n", &ns]).ok();
    assert_eq!(objects.map(|object| alice.exists(&object)), [false, true]);
    assert!(sandbox.calls().iter().all(|call| call.namespace != ns || call.verb != "list"));
}
