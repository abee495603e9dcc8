//! Every way to delete an object directly.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Crd, NAMESPACE, eventually, object, read_yaml, upstream};

#[test]
fn kubectl_is_refused_until_the_printed_command_is_run() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("direct"));
    let map =
        config_map(&ns, "data").protected().with(annotation("holdfast.dev/reason", "the only copy")).create(&sandbox);

    let forced = alice.kubectl(&["delete", "cm", "data", "-n", &ns, "--force", "--grace-period=0"]).failed();
    mentions(&forced, &["(Forbidden)"]);
    refused(alice.dry_run(&map), &[]);
    let denial = alice.kubectl(&["delete", "cm", "data", "-n", &ns]).failed();
    mentions(
        &denial,
        &[&format!("ConfigMap {ns}/data"), "holdfast.dev/protected=true", "the only copy", "no confirmation"],
    );

    paste(&alice, &denial);
    alice.kubectl(&["delete", "cm", "data", "-n", &ns]).ok();
    assert!(!alice.exists(&map));
}

#[test]
fn the_printed_command_works_for_a_name_that_a_shell_would_mangle() {
    let sandbox = cluster();
    let odd = ["-it's $(a) \"name\"; `really`", "CN=a,O=b", "team-", "red\u{1b}[31m"];
    for name in odd {
        let role = object("rbac.authorization.k8s.io/v1", "ClusterRole", "", name).protected().create(&sandbox);
        let target = format!("clusterrole/{name}");
        let denial = sandbox.alice().kubectl(&["delete", &target]).failed();
        let event = eventually("there is an Event", || sandbox.events(&role).pop());
        let checked = sandbox.alice().holdfast(&["check", &target]);
        for text in
            [&denial, &checked.stdout, &checked.stderr, &event["note"].to_string(), &event["regarding"].to_string()]
        {
            assert!(!text.contains('\u{1b}') && !text.contains(r"\u001b"), "{text}");
        }
        paste(&sandbox.alice(), &denial);
        sandbox.alice().holdfast(&["check", &target]).ok();
        sandbox.alice().kubectl(&["delete", &target]).ok();
    }
}

#[test]
fn an_object_with_no_room_for_a_confirmation_is_given_a_way_out() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("full"));
    let ballast = annotation("ballast", &"x".repeat((256 << 10) - 20));
    let map = config_map(&ns, "data").protected().with(ballast).create(&sandbox);
    mentions(&alice.holdfast(&["confirm", "cm/data", "-n", &ns, "--yes"]).failed(), &["ballast-"]);

    let denial = refused(alice.delete(&map), &["no room for another annotation"]);
    alice.sh(denial.lines().find_map(|line| line.split_once("first run: ")).unwrap().1).ok();
    paste(&alice, &denial);
    alice.delete(&map).ok();
}

#[test]
fn a_deletion_straight_after_its_confirmation_always_passes() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("race"));
    for round in 0..50 {
        let map = config_map(&ns, &format!("map-{round}")).protected().create(&sandbox);
        alice.confirm(&map);
        alice.delete(&map).ok();
    }
}

#[test]
fn each_bad_confirmation_is_named() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("bad"));
    let map = config_map(&ns, "data").protected().create(&sandbox);

    alice.patch(&map, annotation(CONFIRMATION, "true")).ok();
    refused(alice.delete(&map), &["malformed"]);
    alice.patch(&map, confirmation_at(&map, Timestamp::now() - TTL)).ok();
    refused(alice.delete(&map), &["lapsed at"]);
    refused(
        alice.patch(&map, confirmation_at(&map, Timestamp::now() + SignedDuration::from_hours(1))),
        &["a minute ahead"],
    );

    let copied = confirmation(&map);
    alice.patch(&map, copied.clone()).ok();
    alice.delete(&map).ok();
    let recreated = config_map(&ns, "data").protected().with(copied).create(&sandbox);
    refused(alice.delete(&recreated), &["for another object"]);
}

#[test]
fn false_protects_nothing_and_an_odd_value_protects_with_a_warning() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("values"));
    alice.delete(&config_map(&ns, "off").labelled(LABEL, "false").create(&sandbox)).ok();

    for (name, value) in [("yes", "yes"), ("empty", "")] {
        let created = alice.create(&config_map(&ns, name).labelled(LABEL, value));
        mentions(&created.warnings.concat(), &["protects like true"]);
        let deleted = alice.delete(&created.ok());
        mentions(&deleted.warnings.concat(), &["protects like true"]);
        refused(deleted, &[]);
    }
}

#[test]
fn rules_protect_without_labels() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("rules"));
    alice.delete(&secret(&ns, "plain").create(&sandbox)).ok();
    refused(alice.delete(&secret(&ns, "critical").labelled("tier", "critical").create(&sandbox)), &["rule critical"]);

    let opted_out = secret(&ns, "opted-out").labelled(LABEL, "false").create(&sandbox);
    alice.patch(&namespace(&ns), label("env", Some("prod"))).ok();
    paste(&alice, &refused(alice.delete(&opted_out), &["rule production"]));
    alice.delete(&opted_out).ok();

    let legacy = config_map(&ns, "legacy").labelled("rule", "legacy").create(&sandbox);
    paste(&alice, &refused(alice.delete(&legacy), &["rule legacy", GARDENER_CONFIRMATION]));
    alice.delete(&legacy).ok();
}

#[test]
fn a_collection_is_judged_item_by_item() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("collection"));
    let left = || alice.list("v1", "Secret", &ns).iter().map(|it| name(it).to_owned()).collect::<Vec<_>>();
    alice.create_all(&[secret(&ns, "a"), secret(&ns, "b").protected(), secret(&ns, "c")]);

    refused(alice.request("DELETE", &alice.collection_path("v1", "Secret", &ns), None), &[&format!("Secret {ns}/b")]);
    assert_eq!(left(), ["b", "c"]);
    alice.kubectl(&["delete", "secrets", "--all", "-n", &ns]).failed();
    assert_eq!(left(), ["b"]);
}

#[test]
fn a_terminating_object_may_be_deleted_again_and_lose_its_last_finalizer() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("terminating"));
    let map = config_map(&ns, "held")
        .protected()
        .with(json!({"metadata": {"finalizers": ["example.com/hold"]}}))
        .create(&sandbox);
    alice.confirm(&map);
    alice.delete(&map).ok();

    alice.patch(&map, annotation(CONFIRMATION, "revoked")).ok();
    alice.delete(&map).ok();
    alice.patch(&map, json!({"metadata": {"finalizers": null, "labels": null}})).ok();
    assert!(!alice.exists(&map));
}

#[test]
fn a_kubelet_finishes_a_graceful_deletion_and_eviction_is_out_of_reach() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("pods"));
    let spec = json!({"spec": pod_spec().with(json!({"nodeName": "node"}))});
    let [pod, evicted] =
        ["graceful", "evicted"].map(|it| object("v1", "Pod", &ns, it).protected().with(spec.clone()).create(&sandbox));
    let as_kubelet = |pod: &Value| json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});

    refused(alice.delete(&pod), &[]);
    alice.confirm(&pod);
    alice.delete(&pod).ok();
    alice.patch(&pod, annotation(CONFIRMATION, "revoked")).ok();
    alice.delete_with(&pod, as_kubelet(&pod)).ok();
    assert!(!alice.exists(&pod));

    // A documented limit: Kubernetes sends no DELETE for an eviction. The Pod must not be left stuck.
    let eviction = object("policy/v1", "Eviction", &ns, "evicted");
    alice.request("POST", &format!("{}/eviction", alice.path(&evicted)), Some(&eviction)).ok();
    alice.delete_with(&evicted, as_kubelet(&evicted)).ok();
    assert!(!alice.exists(&evicted));
}

#[test]
fn replace_force_and_prune_are_refused() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("apply"));
    let run = |args: &[&str], manifest: &Value| alice.command("kubectl", args).stdin(manifest.to_string()).run();
    let manifest = config_map(&ns, "data").protected().labelled("app", "shop");
    run(&["apply", "-f", "-"], &manifest).ok();
    let map = alice.get(&manifest).ok();

    mentions(
        &run(&["replace", "--force", "-f", "-"], &manifest.with(confirmation(&map))).failed(),
        &["no confirmation"],
    );
    let prune = ["apply", "-f", "-", "-n", &ns, "--prune", "-l", "app=shop", "--prune-allowlist", "core/v1/ConfigMap"];
    mentions(&run(&prune, &config_map(&ns, "other").labelled("app", "shop")).failed(), &["no confirmation"]);
    assert_eq!(alice.get(&map).ok()["metadata"]["uid"], map["metadata"]["uid"]);
}

#[test]
fn helm_cannot_drop_or_uninstall_a_protected_object_and_an_event_says_why() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("helm"));
    let chart = crate::sandbox::repository("tests/fixtures/shop");
    let chart = chart.to_str().unwrap();
    alice.helm(&["install", "shop", chart, "-n", &ns]).ok();
    let map = alice.get(&config_map(&ns, "orders")).ok();

    alice.helm(&["upgrade", "shop", chart, "-n", &ns, "--set", "orders=false"]).failed();
    alice.helm(&["upgrade", "shop", chart, "-n", &ns, "--reset-values"]).ok();
    alice.helm(&["uninstall", "shop", "-n", &ns]).failed();
    assert_untouched(&sandbox, &map);
    let event = eventually("the denial has an Event", || sandbox.events(&map).pop());
    mentions(
        event["note"].as_str().unwrap(),
        &["alice was refused", &format!("holdfast confirm configmaps/orders -n {ns}")],
    );

    alice.confirm(&map);
    alice.helm(&["uninstall", "shop", "-n", &ns]).ok();
    assert!(!alice.exists(&map));
}

#[test]
fn the_garbage_collector_is_not_exempt_and_carries_on_once_confirmed() {
    let sandbox = cluster();
    let ns = sandbox.namespace("collector");
    let map = config_map(&ns, "stray").protected().create(&sandbox);
    sandbox.alice().patch(&map, owned_by(&[&nobody()])).ok();
    wait_denied_to(&sandbox, "generic-garbage-collector", &map);
    assert_untouched(&sandbox, &map);

    sandbox.alice().confirm(&map);
    wait_gone(&sandbox, &map);
}

#[test]
fn the_namespace_controller_is_not_exempt_and_carries_on_once_confirmed() {
    let sandbox = cluster();
    let ns = sandbox.namespace("drain");
    let map = config_map(&ns, "data").protected().create(&sandbox);
    sandbox.alice().impersonate("break-glass", &["developers"]).delete(&namespace(&ns)).ok();
    wait_denied_to(&sandbox, "namespace-controller", &map);
    assert_untouched(&sandbox, &map);

    // A terminating namespace takes no Events.
    let about_it = |event: &Value| event["regarding"]["uid"] == map["metadata"]["uid"];
    eventually("the Event is in default", || {
        sandbox.admin().list("events.k8s.io/v1", "Event", "default").iter().any(about_it)
    });
    sandbox.alice().confirm(&map);
    wait_gone(&sandbox, &namespace(&ns));
}

#[test]
fn a_crd_of_a_megabyte_and_a_half_is_refused_confirmed_and_deleted() {
    let sandbox = cluster();
    let stand_in = || {
        let mut crd = Crd::new("large.example.com/v1", "Whale", "whales").build();
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = "words ".repeat(240_000).into();
        crd
    };
    let crd = upstream("large/vmclusters.yaml").map_or_else(stand_in, |path| read_yaml(&path).remove(0)).protected();
    sandbox.install_crds(std::slice::from_ref(&crd));
    paste(&sandbox.alice(), &refused(sandbox.alice().delete(&crd), &[]));
    sandbox.alice().delete(&crd).ok();
    wait_gone(&sandbox, &crd);
}

#[test]
fn an_object_that_escapes_to_twelve_megabytes_in_a_review_is_handled() {
    let sandbox = cluster();
    let ns = sandbox.namespace("large");
    let map =
        config_map(&ns, "angles").protected().with(json!({"data": {"text": "<".repeat(1_040_000)}})).create(&sandbox);
    refused(sandbox.alice().patch(&map, label(LABEL, None)), &[]);
    sandbox.alice().confirm(&map);
    sandbox.alice().delete(&map).ok();
}

#[test]
fn holdfasts_own_namespace_cannot_be_deleted_while_it_is_registered() {
    refused(cluster().admin().delete(&namespace(NAMESPACE)), &["Uninstall Holdfast first"]);
}
