//! `helm uninstall` is all or nothing. These run without safeguards.

use serde_json::json;

use super::world::*;
use crate::safeguards::chart;
use crate::sandbox::{Helm, Sandbox, eventually, object};

/// A release's members come from watches. A watch keeps order, so it has shown every claim once it shows a later one.
fn wait_claims_seen(sandbox: &Sandbox, namespace: &str) {
    let owner = config_map(namespace, "probe").create(sandbox);
    claim(namespace, "probe").protected().owned_by(&[&owner]).create(sandbox);
    wait_refused(sandbox, &owner);
}

#[test]
fn a_protected_claim_keeps_the_secret_that_decrypts_it_until_it_is_confirmed() {
    let sandbox = cluster();
    for (helm, driver) in [(Helm::V3, "secret"), (Helm::V4, "secret"), (Helm::V4, "configmap")] {
        let (alice, ns) = (sandbox.alice(), sandbox.namespace("whole"));
        let helm = |words: &[&str]| {
            alice.command(helm.program(), &[words, &["-n", &ns]].concat()).env("HELM_DRIVER", driver).run()
        };
        let objects = [
            secret(&ns, "key"),
            config_map(&ns, "settings"),
            claim(&ns, "data").protected(),
            object("v1", "Pod", &ns, "bare").with(json!({"spec": pod_spec()})),
            object("v1", "Endpoints", &ns, "external"),
        ];
        helm(&["install", "shop", &chart(&sandbox, &ns, &objects)]).ok();
        wait_claims_seen(&sandbox, &ns);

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
    mentions(&alice.holdfast(&["check", "secret/key", "-n", &ns]).stderr, &[&format!("helm rollback shop 1 -n {ns}")]);
    assert_eq!(
        alice.holdfast(&["confirm", "secret/key", "-n", &ns, "--cascade", "--yes"]).ok(),
        "Confirmed 2 objects.\n"
    );
    alice.helm(&["uninstall", "shop", "-n", &ns]).ok();
}

/// Flux stores a release beside its HelmRelease, whatever namespace it installs into.
#[test]
fn a_release_that_flux_stores_elsewhere_is_kept_whole_too() {
    let sandbox = cluster();
    let (alice, storage, ns) = (sandbox.alice(), sandbox.namespace("flux"), sandbox.namespace("target"));
    let objects = [secret(&ns, "key"), claim(&ns, "data").protected()];
    let objects = objects.map(|it| it.labelled("helm.toolkit.fluxcd.io/namespace", &storage));
    alice.helm(&["install", "shop", &chart(&sandbox, &ns, &objects), "-n", &storage]).ok();
    objects.iter().for_each(|it| drop(alice.patch(it, annotation("meta.helm.sh/release-namespace", &ns)).ok()));
    wait_claims_seen(&sandbox, &ns);

    alice.command(Helm::V3.program(), &["uninstall", "shop", "-n", &storage]).run().failed();
    refused(alice.delete(&objects[0]), &["Helm release shop", "suspend its HelmRelease"]);
}

#[test]
fn an_object_that_helm_keeps_blocks_nothing() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("kept"));
    let keep = json!({"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}});
    let objects = [secret(&ns, "key"), claim(&ns, "data").protected().with(keep)];
    alice.helm(&["install", "shop", &chart(&sandbox, &ns, &objects), "-n", &ns]).ok();
    alice.helm(&["uninstall", "shop", "-n", &ns]).ok();
    assert_eq!(objects.map(|object| alice.exists(&object)), [false, true]);
}

#[test]
fn an_object_that_an_upgrade_left_behind_blocks_nothing() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("forgotten"));
    let helm = |words: &[&str]| alice.command(Helm::V3.program(), &[words, &["-n", &ns]].concat()).run().ok();
    let objects = [secret(&ns, "key"), claim(&ns, "data").protected()];
    helm(&["install", "shop", &chart(&sandbox, &ns, &objects)]);
    // Helm 3 is refused the claim's deletion, and forgets the claim.
    helm(&["upgrade", "shop", &chart(&sandbox, &ns, &objects[..1])]);
    helm(&["uninstall", "shop"]);
    assert_eq!(objects.map(|object| alice.exists(&object)), [false, true]);
}

#[test]
fn keep_counts_only_in_the_chart_since_helm_looks_nowhere_else() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("annotated"));
    let objects = [secret(&ns, "key"), claim(&ns, "data").protected()];
    alice.helm(&["install", "shop", &chart(&sandbox, &ns, &objects), "-n", &ns]).ok();
    alice.patch(&objects[1], annotation("helm.sh/resource-policy", "keep")).ok();
    wait_claims_seen(&sandbox, &ns);
    alice.helm(&["uninstall", "shop", "-n", &ns]).failed();
    objects.iter().for_each(|object| assert_untouched(&sandbox, object));
}

#[test]
fn two_owners_of_one_protected_object_go_together_or_not_at_all() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("co-owners"));
    let objects = [config_map(&ns, "first"), secret(&ns, "second")];
    alice.helm(&["install", "shop", &chart(&sandbox, &ns, &objects), "-n", &ns]).ok();
    let [first, second] = objects.map(|object| alice.get(&object).ok());
    secret(&ns, "shared").protected().owned_by(&[&first, &second]).create(&sandbox);
    // Helm's first step, taken by hand, so that the test can wait until Holdfast knows both owners.
    let mark = json!({"metadata": {"labels": {"status": "uninstalling"}}});
    alice.patch(&secret(&ns, "sh.helm.release.v1.shop.v1"), mark).ok();
    [&first, &second].into_iter().for_each(|owner| wait_refused(&sandbox, owner));
    refused(alice.delete(&first), &["Helm release shop", "Secret shared"]);
}

#[test]
fn a_release_with_nothing_at_stake_costs_no_api_call() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("stateless"));
    alice.helm(&["install", "web", &chart(&sandbox, &ns, &[config_map(&ns, "settings")]), "-n", &ns]).ok();
    alice.helm(&["uninstall", "web", "-n", &ns]).ok();
    assert!(sandbox.calls().iter().all(|call| call.namespace != ns || call.verb != "list"));
}
