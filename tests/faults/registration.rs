//! The entries that Holdfast writes itself, when they or it are missing.

use serde_json::{Value, json};

use super::cluster::{Cluster, fails_closed, labelled, runtime_configuration, webhook_configuration};
use super::stream::rule;
use crate::sandbox::{Helm, Launch, eventually, object};

fn values() -> Value {
    json!({"protection": {"rules": [rule()]}})
}

/// A namespace with the label `env`, and a Secret in it that the rule covers if that is `prod`.
fn key_in(cluster: &Cluster, env: &str) -> (Value, Value) {
    let (admin, name) = (cluster.admin(), cluster.namespace("registration"));
    let namespace = admin.patch(&object("v1", "Namespace", "", &name), labelled(json!({}), "env", env)).ok();
    (namespace, admin.create(&labelled(object("v1", "Secret", &name, "key"), "tier", "keys")).ok())
}

fn is_parked(cluster: &Cluster) -> bool {
    cluster.stand_in()["objectSelector"]["matchExpressions"].is_array()
}

#[test]
fn rules_fail_closed_before_holdfast_has_ever_run_and_precisely_once_it_has() {
    let cluster = Cluster::empty();
    let (admin, (production, ruled), (staging, free)) =
        (cluster.admin(), key_in(&cluster, "prod"), key_in(&cluster, "dev"));
    let is_held = || {
        fails_closed(admin.delete(&ruled));
        fails_closed(admin.patch(&ruled, labelled(json!({}), "tier", "other")));
        fails_closed(admin.patch(&production, labelled(json!({}), "env", "other")));
    };
    cluster.release(Helm::V4).install(&values()).ok();
    cluster.wait_registered(&ruled);
    is_held();

    cluster.start_replica(&Launch::default()).kill();
    eventually("what no rule covers can be deleted", || admin.dry_run(&free));
    is_held();

    // An upgrade takes neither the entries nor the parking away.
    cluster.release(Helm::V4).upgrade(&values()).ok();
    is_held();
    admin.patch(&production, labelled(json!({}), "team", "a")).ok();
    admin.patch(&staging, labelled(json!({}), "env", "other")).ok();
    admin.delete(&free).ok();
}

#[test]
fn a_rule_that_is_added_while_holdfast_is_down_fails_closed() {
    for helm in [Helm::V3, Helm::V4] {
        let cluster = Cluster::empty();
        let (admin, release) = (cluster.admin(), cluster.release(helm));
        let [(_, ruled), (_, free)] = ["prod", "dev"].map(|env| key_in(&cluster, env));
        let unchanged =
            json!({"name": "maps", "resources": ["configmaps"], "objectSelector": {"matchLabels": {"a": "b"}}});
        release.install(&json!({"protection": {"rules": [unchanged]}})).ok();
        cluster.start_replica(&Launch::default()).kill();

        release.upgrade(&json!({"protection": {"rules": [unchanged, rule()]}})).ok();
        cluster.wait_registered(&ruled);
        fails_closed(admin.delete(&ruled));
        let map = object("v1", "ConfigMap", free["metadata"]["namespace"].as_str().unwrap(), "ordinary");
        admin.delete(&admin.create(&map).ok()).ok();

        // To the next upgrade that rule is no longer new, but it still is to Holdfast.
        let namespace = map["metadata"]["namespace"].as_str().unwrap();
        let accounts = json!({"name": "accounts", "resources": ["serviceaccounts"], "objectSelector": {"matchLabels": {"a": "b"}}});
        release.upgrade(&json!({"protection": {"rules": [unchanged, rule(), accounts]}})).ok();
        cluster.wait_registered(&object("v1", "ServiceAccount", namespace, "default"));
        fails_closed(admin.delete(&ruled));
        admin.delete(&admin.create(&map).ok()).ok();

        cluster.start_replica(&Launch::default()).kill();
        eventually("what no rule covers can be deleted", || admin.delete(&free));
        fails_closed(admin.delete(&ruled));
    }
}

#[test]
fn wiped_entries_are_written_back_and_a_deleted_configuration_is_not() {
    let cluster = Cluster::running(&values());
    let (admin, replica, (_, ruled)) = (cluster.admin(), cluster.replica(), key_in(&cluster, "prod"));
    let written = cluster.entries();
    admin.patch(&runtime_configuration(), json!({"webhooks": null})).ok();
    eventually("the entries are back", || cluster.entries() == written);

    admin.delete(&runtime_configuration()).ok();
    eventually("the chart's entry stands in", || !is_parked(&cluster));
    eventually("Holdfast complains", || replica.metric("holdfast_registration_errors_total", &[]) >= 2.0);
    assert!(replica.logs().contains("holdfast-runtime is missing") && replica.is_ready(), "{}", replica.logs());
    cluster.wait_guarded(&ruled);
    assert!(!admin.exists(&runtime_configuration()));

    cluster.release(Helm::V4).upgrade(&values()).ok();
    eventually("the entries are back", || cluster.entries() == written);

    // The garbage collector takes the second along.
    admin.delete(&webhook_configuration()).ok();
    eventually("both are gone", || cluster.webhook_configurations().is_empty());
    replica.kill();
    cluster.start_replica(&Launch::default());
    assert_eq!(cluster.webhook_configurations(), [] as [Value; 0]);
    admin.delete(&ruled).ok();
}

#[test]
fn while_the_entries_cannot_be_written_the_charts_entry_stands_in() {
    let cluster = Cluster::running(&values());
    let (admin, (_, ruled)) = (cluster.admin(), key_in(&cluster, "prod"));
    let role = object("rbac.authorization.k8s.io/v1", "ClusterRole", "", "holdfast-server");
    let rights = admin.get(&role).ok()["rules"].take();
    let without_updates: Value = rights.to_string().replace(r#""update""#, r#""get""#).parse().unwrap();
    admin.patch(&role, json!({"rules": without_updates})).ok();
    eventually("the chart's entry stands in", || {
        admin.patch(&runtime_configuration(), json!({"webhooks": null})).ok();
        !is_parked(&cluster)
    });
    cluster.wait_registered(&ruled);
    cluster.wait_guarded(&ruled);

    admin.patch(&role, json!({"rules": rights})).ok();
    eventually("the entries are back", || is_parked(&cluster));
    cluster.wait_guarded(&ruled);
}

#[test]
fn two_hundred_rules_with_long_labels_of_their_own_get_precise_entries() {
    let key = |n: usize, of: &str| format!("a-division-with-a-rather-long-name.platform.example.com/{of}-of-team-{n}");
    let rule = |n: usize| {
        json!({
            "name": format!("team-{n}"),
            "resources": ["secrets"],
            "namespaceSelector": {"matchExpressions": [{"key": key(n, "home"), "operator": "Exists"}]},
            "objectSelector": {"matchLabels": {key(n, "data"): "yes"}},
        })
    };
    let cluster = Cluster::running(&json!({"protection": {"rules": (0..200).map(rule).collect::<Value>()}}));
    assert!(is_parked(&cluster), "{}", cluster.replica().log_tail());
    let (admin, (home, secret)) = (cluster.admin(), key_in(&cluster, "dev"));
    admin.patch(&home, labelled(json!({}), &key(137, "home"), "a")).ok();
    admin.patch(&secret, labelled(json!({}), &key(137, "data"), "yes")).ok();
    cluster.wait_registered(&secret);
    cluster.kill_replicas();
    // Now only the rule's own entry refuses, once the API server has seen the namespace's label.
    cluster.wait_registered(&secret);

    fails_closed(admin.delete(&secret));
    fails_closed(admin.patch(&secret, labelled(json!({}), &key(137, "data"), "no")));
    fails_closed(admin.patch(&home, json!({"metadata": {"labels": {key(137, "home"): null}}})));
    eventually("a harmless label passes", || admin.patch(&home, labelled(json!({}), &key(137, "home"), "b")));
}
