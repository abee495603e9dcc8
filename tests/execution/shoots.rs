//! `skipUninstallIfClusterRemoved`. The sandbox is its own garden cluster; no Shoot's server is ever called.

use serde_json::{Value, json};

use super::deployer::Deployer;
use super::installation::Installation;
use super::{GARDENER, LANDSCAPER, shared, template};
use crate::sandbox::{Sandbox, eventually, merged, object, read_yaml};

fn skipping(name: &str, target: &str) -> Value {
    let fields = json!({"target": {"name": target}, "onDelete": {"skipUninstallIfClusterRemoved": true}});
    merged(template(name, &[]), fields)
}

fn kubeconfig(server: &str) -> String {
    format!(
        "current-context: c\ncontexts: [{{name: c, context: {{cluster: c}}}}]\nclusters: [{{name: c, cluster: {{server: '{server}'}}}}]"
    )
}

fn of_shoot(shoot: &str) -> Value {
    json!({"config": {"kubeconfig": kubeconfig(&format!("https://api.{shoot}.project.example"))}})
}

fn create_target(installation: &Installation, name: &str, synced: &str, spec: Value) {
    let fields = json!({
        "metadata": {"labels": {"landscaper.gardener.cloud/targetsync": synced}},
        "spec": merged(json!({"type": "landscaper.gardener.cloud/kubernetes-cluster"}), spec),
    });
    installation.api.create(&merged(object(LANDSCAPER, "Target", &installation.namespace, name), fields)).ok();
}

fn create_sync(installation: &Installation, garden: &Value) {
    installation.write_secret("garden", "kubeconfig", &garden.to_string());
    let spec = json!({"sourceNamespace": installation.namespace, "secretRef": {"name": "garden", "key": "kubeconfig"}});
    let sync = object(LANDSCAPER, "TargetSync", &installation.namespace, "sync");
    installation.api.create(&merged(sync, json!({"spec": spec}))).ok();
}

fn garden(sandbox: &Sandbox, user: &str) -> Value {
    merged(read_yaml(sandbox.alice().kubeconfig()).remove(0), json!({"current-context": user}))
}

fn recorded(item: &Value) -> Option<&str> {
    item["metadata"]["annotations"]["landscaper.gardener.cloud/clustername"].as_str()
}

#[test]
fn the_shoot_of_a_synced_target_is_recorded_and_forgotten_with_it() {
    let sandbox = shared();
    let targets = [("a", "inline"), ("b", "keyed"), ("c", "whole"), ("d", "unsynced"), ("e", "foreign")];
    let installation = Installation::new(&sandbox, &targets.map(|(item, target)| skipping(item, target)));
    installation.write_secret("access", "kubeconfig", &kubeconfig("https://api.two.project.example"));
    create_target(&installation, "inline", "ok", of_shoot("one"));
    create_target(&installation, "keyed", "ok", json!({"secretRef": {"name": "access", "key": "kubeconfig"}}));
    create_target(&installation, "whole", "ok", json!({"secretRef": {"name": "access"}}));
    create_target(&installation, "unsynced", "no", of_shoot("one"));
    create_target(
        &installation,
        "foreign",
        "ok",
        json!({"config": {"kubeconfig": kubeconfig("https://cluster.example")}}),
    );
    installation.start_job();
    let deployer = Deployer(&installation);
    let items = deployer.expect("a b c d e");
    assert_eq!(items.iter().map(recorded).collect::<Vec<_>>(), [Some("one"), Some("two"), Some("two"), None, None]);
    deployer.install("a b c d e");
    installation.ends("Succeeded");

    installation.apply(&targets.map(|(item, _)| skipping(item, "unsynced")));
    assert!(deployer.expect("a b c d e").iter().all(|item| recorded(item).is_none()));
}

#[test]
fn an_unusable_target_fails_the_job_before_anything_is_created() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &[]);
    installation.write_secret("access", "other", "{}");
    create_target(&installation, "keyless", "ok", json!({"secretRef": {"name": "access", "key": "kubeconfig"}}));
    create_target(&installation, "oidc", "ok", json!({"config": {"oidcConfig": {}}}));
    for (target, words) in [("absent", "does not exist"), ("keyless", "no key"), ("oidc", "no kubeconfig")] {
        installation.apply(&[template("a", &[]), skipping("b", target)]);
        installation.fails("UnusableTarget", words);
        assert!(installation.items().is_empty());
    }
}

#[test]
fn only_items_of_a_live_shoot_are_uninstalled() {
    let sandbox = shared();
    let shoots = ["gone", "going", "live", "orphan"];
    let installation = Installation::new(&sandbox, &shoots.map(|shoot| skipping(shoot, shoot)));
    shoots.iter().for_each(|shoot| create_target(&installation, shoot, "ok", of_shoot(shoot)));
    create_sync(&installation, &garden(&sandbox, "alice"));
    let shoot = |name| {
        let held = json!({"metadata": {"finalizers": ["example.com/gardener"]}});
        installation.api.create(&merged(object(GARDENER, "Shoot", &installation.namespace, name), held)).ok()
    };
    shoot("live");
    installation.api.delete(&shoot("going")).ok();
    installation.start_job();
    let deployer = Deployer(&installation);
    deployer.install("going gone live orphan");
    installation.ends("Succeeded");

    installation.apply(&["gone", "going", "live"].map(|shoot| skipping(shoot, shoot)));
    deployer.install("going gone live");
    installation.ends("Succeeded");
    assert_eq!(installation.items().len(), 3);
    eventually("an Event tells of the skipped uninstall", || {
        sandbox.events(&installation.get()).iter().any(|event| event["reason"] == "UninstallSkipped")
    });

    installation.delete();
    deployer.uninstall("live");
    installation.vanishes();
}

#[test]
fn a_garden_that_cannot_be_asked_holds_up_only_its_items_and_is_retried_with_backoff() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &[skipping("a", "gone"), template("b", &[])]);
    create_target(&installation, "gone", "ok", of_shoot("gone"));
    installation.start_job();
    let deployer = Deployer(&installation);
    deployer.install("a b");
    installation.ends("Succeeded");

    let began = std::time::Instant::now();
    installation.delete();
    deployer.uninstall("b");
    installation.retries("Deleting", "exactly one TargetSync, and has 0");

    let (marker, mut with_plugin) = (sandbox.dir().join("plugin-ran"), garden(&sandbox, "alice"));
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/usr/bin/touch", "args": [marker]});
    with_plugin["users"] = json!([{"name": "alice", "user": {"exec": exec}}]);
    create_sync(&installation, &with_plugin);
    installation.retries("Deleting", "plugins and files are never used");
    assert!(!marker.exists());

    // A changed Execution is retried at once, which spares the test the growing pauses.
    installation.write_secret("garden", "kubeconfig", &garden(&sandbox, "guest").to_string());
    installation.annotate("touch", "1");
    installation.retries("Deleting", "answers 403");
    installation.write_secret("garden", "kubeconfig", &garden(&sandbox, "alice").to_string());
    installation.annotate("touch", "2");
    installation.vanishes();

    let mut calls = sandbox.calls();
    calls.retain(|call| call.resource == "targetsyncs" && call.namespace == installation.namespace);
    assert!(calls.len() as u64 <= 20 + began.elapsed().as_secs(), "{} attempts", calls.len());
}
