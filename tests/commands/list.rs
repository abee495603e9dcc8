use jiff::Timestamp;
use serde_json::{Value, json};

use super::items;
use crate::admission::world::*;
use crate::sandbox::{Sandbox, eventually, object};

#[test]
fn it_shows_labels_and_rules_with_the_state_of_each_confirmation() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("list"));
    alice.patch(&namespace(&ns), label("env", Some("prod"))).ok();
    let objects = alice.create_all(&[
        config_map(&ns, "lapsed").protected(),
        config_map(&ns, "signed").labelled(LABEL, "dual"),
        config_map(&ns, "trial").labelled("rule", "trial"),
        config_map(&ns, "unprotected").labelled(LABEL, "false"),
        secret(&ns, "key"),
    ]);
    alice.patch(&objects[0], confirmation_at(&objects[0], Timestamp::now() - TTL)).ok();
    alice.patch(&objects[1], signed_confirmation(&objects[1], "alice")).ok();

    let table = alice.holdfast(&["list", "-n", &ns]).ok();
    let rows: Vec<_> = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "NAME RULE NEEDS MODE STATE",
        "configmaps/lapsed (label) single enforce lapsed",
        "configmaps/signed (label) dual enforce confirmed by alice, 15m",
        "configmaps/trial trial single warn unconfirmed",
        "secrets/key production single enforce unconfirmed",
    ];
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.replace(", 14m", ", 15m"))), expected);
}

#[test]
fn ordinary_names_fit_100_columns() {
    let rules =
        json!([{"name": "production", "resources": ["secrets"], "objectSelector": {"matchLabels": {"a": "b"}}}]);
    let sandbox = Sandbox::start(json!({"protection": {"rules": rules}}));
    let (alice, ns) = (sandbox.alice(), "payments-production");
    namespace(ns).create(&sandbox);
    let data = claim(ns, "data-payments-postgresql-primary-0").labelled(LABEL, "dual").create(&sandbox);
    alice.patch(&data, signed_confirmation(&data, "alice")).ok();
    secret(ns, "payments-postgresql-credentials").labelled("a", "b").create(&sandbox);
    for scope in [["-n", ns].as_slice(), &["-A"]] {
        let table = alice.holdfast(&[&["list"], scope].concat()).ok();
        assert!(table.lines().count() == 3 && table.lines().all(|line| line.len() <= 100), "{table}");
    }
}

#[test]
fn all_namespaces_takes_in_cluster_scoped_objects_and_marks_the_unenforceable() {
    let sandbox = cluster();
    let ns = sandbox.namespace("everywhere");
    object("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "", &ns).protected().create(&sandbox);
    config_map(&ns, &ns).protected().create(&sandbox);

    let listed = items(&sandbox.alice().holdfast(&["list", "-A", "-o", "json"]));
    let ours: Vec<&Value> = listed.iter().filter(|item| item["name"] == ns).map(|item| &item["enforcement"]).collect();
    assert_eq!(ours, ["unenforceable", "enforce"]);
}

#[test]
fn a_user_who_may_list_nothing_gets_one_line() {
    super::fails_in_one_line(cluster().guest().holdfast(&["list"]), "cannot list anything");
}

#[test]
fn a_user_who_may_not_read_the_installation_is_not_told_a_mode() {
    let sandbox = cluster();
    let (guest, ns) = (sandbox.guest(), sandbox.namespace("tenant"));
    let map = config_map(&ns, "data").protected().create(&sandbox);
    sandbox.admin().kubectl(&["create", "role", "reader", "--verb=get,list", "--resource=configmaps", "-n", &ns]).ok();
    sandbox.admin().kubectl(&["create", "rolebinding", "reader", "--role=reader", "--user=guest", "-n", &ns]).ok();
    eventually("the guest may read", || guest.get(&map).is_ok());
    assert_eq!(items(&guest.holdfast(&["list", "-n", &ns, "-o", "json"]))[0]["enforcement"], "unknown");
}
