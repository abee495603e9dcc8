//! Upgrades and rollbacks under a stream of requests: what is protected before and after is never let go in between.

use serde_json::{Value, json};

use super::cluster::{Cluster, labelled, pod};
use super::stream::{Stream, rule};
use super::tls::{Mode, inject, prepare};
use crate::sandbox::{Helm, Launch, NAME, NAMESPACE, eventually, merged, object, protected, released};

fn values(rules: &[Value]) -> Value {
    json!({"replicaCount": 2, "protection": {"rules": rules}})
}

fn current() -> Launch {
    Launch::default().arg("--shutdown-delay=1s")
}

fn former() -> Launch {
    current().binary(&released("holdfast"))
}

/// As their kubelet would.
fn set_phase(cluster: &Cluster, pods: &[Value], phase: &str) {
    pods.iter().for_each(|pod| drop(cluster.admin().patch_status(pod, json!({"status": {"phase": phase}})).ok()));
}

fn there_and_back(helm: Helm, mode: Mode, reuse_values: bool) {
    let cluster = Cluster::empty();
    let (tls, bundle) = prepare(&cluster, mode);
    let claims = json!({"name": "claims", "resources": ["persistentvolumeclaims", "statefulsets.apps"]});
    let values = merged(values(&[rule(), claims]), json!({"tls": tls}));
    let pods = || cluster.admin().list("v1", "Pod", NAMESPACE);
    eventually("the last test's Pods are gone", || pods().is_empty());
    cluster.release(helm).released().install(&values).ok();
    inject(&cluster, &bundle);
    cluster.start_replicas(&former());
    let former_pods = eventually("the Deployment has its Pods", || Some(pods()).filter(|pods| pods.len() == 2));
    set_phase(&cluster, &former_pods, "Running");
    let mut stream = Stream::start(&cluster);
    stream.add_a_pod_that_owns_something();

    match reuse_values {
        true => cluster.release(helm).flags(&["--reuse-values"]).upgrade(&json!({"replicaCount": 2})).ok(),
        false => cluster.release(helm).upgrade(&values).ok(),
    };
    // Helm has removed the old entries, and no replica that could write the new ones runs yet.
    stream.flow();
    inject(&cluster, &bundle);
    stream.settle();

    let deletions = stream.confirmed_deletions();
    cluster.roll(&current());
    set_phase(&cluster, &former_pods, "Succeeded");
    eventually("the rules' entries have stopped reporting", || {
        cluster.entries().iter().any(|entry| entry["clientConfig"]["service"]["path"] == "/webhooks/enforce")
    });
    assert!(cluster.entries().iter().all(|entry| entry["name"] != "pods.handover.holdfast.dev"));
    deletions.flow();
    drop(deletions);
    stream.settle();

    cluster.release(helm).rollback().ok();
    stream.flow();
    inject(&cluster, &bundle);
    cluster.roll(&former());
    stream.settle();
    let names: Vec<_> = cluster.webhook_configurations().iter().map(|it| it["metadata"]["name"].clone()).collect();
    assert_eq!(names, [NAME]);
    assert!(cluster.entries().iter().all(|entry| entry["name"] != "rules.holdfast.dev"));
}

// Each Helm upgrades with and without `--reuse-values`, and between them they meet every TLS mode.

#[test]
fn helm_3_upgrades_from_the_last_release_and_rolls_back() {
    there_and_back(Helm::V3, Mode::SelfManaged, false);
}

#[test]
fn helm_3_does_so_with_cert_manager_and_reused_values() {
    there_and_back(Helm::V3, Mode::CertManager, true);
}

#[test]
fn helm_4_upgrades_from_the_last_release_with_reused_values_and_rolls_back() {
    there_and_back(Helm::V4, Mode::SelfManaged, true);
}

#[test]
fn helm_4_does_so_with_an_existing_secret() {
    there_and_back(Helm::V4, Mode::Secret, false);
}

fn a_rule_comes_and_goes(helm: Helm) {
    let (cluster, before) = (Cluster::empty(), values(&[rule()]));
    cluster.release(helm).install(&before).ok();
    cluster.start_replicas(&current());
    let (alice, stream) = (cluster.alice(), Stream::start(&cluster));
    let map = alice.create(&labelled(object("v1", "ConfigMap", &stream.namespace, "prices"), "tier", "prices")).ok();

    // The stream's owners are ConfigMaps, so this rule changes which entries see them.
    let added =
        json!({"name": "prices", "resources": ["configmaps"], "objectSelector": {"matchLabels": {"tier": "prices"}}});
    cluster.release(helm).upgrade(&values(&[rule(), added])).ok();
    stream.flow();
    cluster.roll(&current());
    stream.settle();
    assert_eq!(alice.delete(&map).code, 403);

    match helm {
        Helm::V3 => cluster.release(helm).upgrade(&before).ok(),
        Helm::V4 => cluster.release(helm).rollback().ok(),
    };
    stream.flow();
    cluster.roll(&current());
    stream.settle();
    drop(stream);
    cluster.kill_replicas();
    eventually("no entry holds up what the rule protected", || alice.delete(&map));
}

#[test]
fn helm_3_adds_and_removes_a_rule() {
    a_rule_comes_and_goes(Helm::V3);
}

#[test]
fn helm_4_adds_and_removes_a_rule() {
    a_rule_comes_and_goes(Helm::V4);
}

#[test]
fn the_last_releases_commands_work_against_this_server() {
    let cluster = Cluster::running(&json!({"protection": {"rules": [rule()]}}));
    let (alice, namespace) = (cluster.alice(), cluster.namespace("former"));
    let root = object("v1", "Namespace", "", &namespace);
    alice.patch(&root, labelled(json!({}), "env", "prod")).ok();
    let objects = alice.create_all(&[
        protected(object("v1", "ConfigMap", &namespace, "precious")),
        labelled(object("v1", "Secret", &namespace, "key"), "tier", "keys"),
        object("v1", "ConfigMap", &namespace, "ordinary"),
    ]);
    alice.create(&pod(&namespace, "web")).ok();
    cluster.wait_guarded(&objects[1]);
    let run = |line: &str| {
        let args: Vec<_> = line.split(' ').chain(["-n", &namespace]).collect();
        alice.command(released("holdfast"), &args).run()
    };
    let names = |line: &str, code: i32, pointer: &str| {
        let output = run(line);
        assert_eq!(output.code, code, "{output}");
        let answer: Value = serde_json::from_str(&output.stdout).unwrap();
        let found = answer.pointer(pointer).and_then(Value::as_array).unwrap_or_else(|| panic!("{output}"));
        let mut names: Vec<_> = found.iter().map(|item| item["name"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    };

    assert_eq!(names("list -o json", 0, "/items"), ["key", "precious"]);
    assert_eq!(names("check secret/key -o json", 1, "/items/0/blockers"), ["key"]);
    assert_eq!(names(&format!("check ns/{namespace} -o json"), 1, "/items/0/blockers"), ["key", "precious"]);
    run("check cm/ordinary pod/web").ok();

    assert_eq!(run("confirm secret/key --yes").ok(), "Confirmed 1 object.\n");
    run("check secret/key").ok();
    assert_eq!(run(&format!("confirm ns/{namespace} --cascade --yes")).ok(), "Confirmed 1 object.\n");
    alice.delete(&root).ok();
}
