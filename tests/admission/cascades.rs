//! A deletion is refused at its root if it would destroy something protected, and only then.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Crd, Reply, Sandbox, eventually, object};

fn delete(sandbox: &Sandbox, root: &Value, propagation: &str) -> Reply {
    sandbox.alice().delete_with(root, json!({"propagationPolicy": propagation}))
}

#[test]
fn a_namespace_loses_nothing_until_confirmed_and_then_drains_past_the_lapse() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("shop"));
    let role = json!({"roleRef": {"kind": "ClusterRole", "name": "view"}});
    let binding = object("rbac.authorization.k8s.io/v1", "RoleBinding", &ns, "viewers").with(role);
    let contents = alice.create_all(&[claim(&ns, "data"), secret(&ns, "key"), binding]);

    alice.patch(&contents[0], label(LABEL, Some("true"))).ok();
    for propagation in ["Background", "Foreground", "Orphan"] {
        refused(
            delete(&sandbox, &namespace(&ns), propagation),
            &[&format!("Namespace {ns} → PersistentVolumeClaim data")],
        );
    }
    assert_eq!(alice.get(&namespace(&ns)).ok()["status"]["phase"], "Active");
    contents.iter().for_each(|object| assert_untouched(&sandbox, object));

    alice.holdfast(&["confirm", "namespace", &ns, "--cascade", "--yes"]).ok();
    alice.dry_run(&namespace(&ns)).ok();
    // Aged to lapse within 4 s. The namespace controller starts after 5.
    eventually("the deletion is admitted in time", || {
        alice
            .patch(&contents[0], confirmation_at(&contents[0], Timestamp::now() - TTL + SignedDuration::from_secs(4)))
            .ok();
        alice.delete(&namespace(&ns)).is_ok()
    });
    wait_gone(&sandbox, &namespace(&ns));
}

#[test]
fn a_namespace_with_nothing_protected_just_goes() {
    let sandbox = cluster();
    let ns = sandbox.namespace("plain");
    let shallow = config_map(&ns, "shallow").labelled("rule", "shallow").create(&sandbox);
    sandbox.alice().create_all(&[claim(&ns, "data"), secret(&ns, "key").labelled(LABEL, "false")]);
    let reply = sandbox.alice().dry_run(&namespace(&ns));
    mentions(&reply.warnings.concat(), &["stays Terminating", "(1 in all)"]);
    reply.ok();

    paste(&sandbox.alice(), &refused(sandbox.alice().delete(&shallow), &["rule shallow"]));
    sandbox.alice().delete(&namespace(&ns)).ok();
    wait_gone(&sandbox, &namespace(&ns));
}

#[test]
fn a_crd_is_refused_for_one_protected_instance() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("instances"));
    let crd = Crd::new("cascade.example.com/v1", "Database", "databases").build();
    sandbox.install_crds(std::slice::from_ref(&crd));
    let database = |name| object("cascade.example.com/v1", "Database", &ns, name);
    let instances = alice.create_all(&[database("scratch"), database("orders").protected()]);

    let expected = ["would destroy 1 protected object:", &format!("→ Database {ns}/orders")];
    refused(alice.delete(&crd), &expected);
    refused(alice.delete(&namespace(&ns)), &["Database orders"]);
    alice.confirm(&alice.get(&crd).ok());
    refused(alice.delete(&crd), &expected);
    let denial = refused(delete(&sandbox, &crd, "Orphan"), &expected);
    instances.iter().for_each(|instance| assert_untouched(&sandbox, instance));

    let version = |name: &str, served: bool| {
        crd["spec"]["versions"][0].clone().with(json!({"name": name, "served": served, "storage": !served}))
    };
    alice.patch(&crd, json!({"spec": {"versions": [version("v1", false), version("v2", true)]}})).ok();
    eventually("the new version is served", || alice.request("GET", "/apis/cascade.example.com/v2", None).is_ok());
    refused(alice.dry_run(&crd), &expected);

    // Tests share kubectl's cache of discovery, and another may have filled it while v1 was served.
    let uncached = format!("kubectl annotate --cache-dir='{}' ", sandbox.dir().join(&ns).display());
    paste(&alice, &denial.replace("kubectl annotate ", &uncached));
    alice.delete(&crd).ok();
    wait_gone(&sandbox, &crd);
}

/// Held while a test changes how many of the rules' resources the cluster serves.
static SERVED_RESOURCES: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

#[test]
fn a_rule_takes_hold_of_a_crd_that_is_installed_later() {
    let (sandbox, _alone) = (cluster(), SERVED_RESOURCES.lock());
    let (ns, unknown) =
        (sandbox.namespace("later"), || sandbox.replica().metric("holdfast_rules_unknown_resources", &[]));
    eventually("three resources are unknown", || unknown() == 3.0);
    mentions(&sandbox.replica().logs(), &["a rule names a resource", "ghosts.example.com"]);

    let crd = Crd::new("example.com/v1", "Latecomer", "latecomers").build();
    sandbox.install_crds(std::slice::from_ref(&crd));
    let owner = config_map(&ns, "owner").create(&sandbox);
    let instance = object("example.com/v1", "Latecomer", &ns, "one").owned_by(&[&owner]).create(&sandbox);
    for root in [&crd, &instance, &namespace(&ns)] {
        refused(sandbox.alice().delete(root), &["rule later"]);
    }
    wait_refused(&sandbox, &owner);
    eventually("only the other two are still unknown", || unknown() == 2.0);
}

#[test]
fn a_grandparent_is_refused_unless_it_orphans() {
    let sandbox = cluster();
    let ns = sandbox.namespace("family");
    let grandparent = config_map(&ns, "grandparent").create(&sandbox);
    let parent = object("v1", "ServiceAccount", &ns, "parent").owned_by(&[&grandparent]).create(&sandbox);
    let child = secret(&ns, "child").protected().owned_by(&[&parent]).create(&sandbox);
    wait_refused(&sandbox, &grandparent);

    for propagation in ["Background", "Foreground"] {
        refused(delete(&sandbox, &grandparent, propagation), &["grandparent → ServiceAccount parent → Secret child"]);
    }
    delete(&sandbox, &grandparent, "Orphan").ok();
    wait_gone(&sandbox, &grandparent);
    [&parent, &child].into_iter().for_each(|object| assert_untouched(&sandbox, object));

    sandbox.alice().confirm(&child);
    delete(&sandbox, &parent, "Foreground").ok();
    [&child, &parent].into_iter().for_each(|object| wait_gone(&sandbox, object));
}

#[test]
fn one_of_two_owners_may_go_but_not_the_last() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("owners"));
    let top = config_map(&ns, "top").create(&sandbox);
    let held = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    let [first, second] =
        ["first", "second"].map(|it| config_map(&ns, it).owned_by(&[&top]).with(held.clone()).create(&sandbox));
    let child = secret(&ns, "child").protected().owned_by(&[&first, &second]).create(&sandbox);
    wait_refused(&sandbox, &top);

    alice.delete(&first).ok();
    refused(alice.delete(&second), &["Secret child"]);
    assert_untouched(&sandbox, &child);
}

#[test]
fn changed_owners_are_followed() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("moved"));
    let [before, after] = ["before", "after"].map(|it| config_map(&ns, it).create(&sandbox));
    let parent = object("v1", "ResourceQuota", &ns, "parent").owned_by(&[&before]).create(&sandbox);
    secret(&ns, "child").protected().owned_by(&[&parent]).create(&sandbox);
    wait_refused(&sandbox, &before);

    alice.patch(&parent, owned_by(&[&after])).ok();
    alice.delete(&before).ok();
    wait_refused(&sandbox, &after);
}

#[test]
fn a_namespaces_new_label_reaches_the_owners_in_it() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("promoted"));
    let owner = config_map(&ns, "owner").create(&sandbox);
    secret(&ns, "key").owned_by(&[&owner]).create(&sandbox);
    alice.dry_run(&owner).ok();
    alice.patch(&namespace(&ns), label("env", Some("prod"))).ok();
    refused(alice.delete(&namespace(&ns)), &["rule production"]);
    wait_refused(&sandbox, &owner);
}

#[test]
fn a_protected_volume_holds_its_claim_under_delete_and_not_under_retain() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("erase"));
    let (volume, claim) = bound_volume(&sandbox, &ns, "Delete");
    alice.patch(&volume, label(LABEL, Some("true"))).ok();
    for root in [&claim, &namespace(&ns)] {
        refused(delete(&sandbox, root, "Orphan"), &[&format!("data → PersistentVolume {ns}")]);
    }

    alice.patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).ok();
    alice.dry_run(&claim).ok();
    alice.delete(&namespace(&ns)).ok();
    wait_gone(&sandbox, &namespace(&ns));
    assert_untouched(&sandbox, &volume);
}

#[test]
fn a_chain_of_all_four_edges_is_shown_and_drains_once_confirmed() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("tenant"));
    let crd = Crd::new("chain.example.com/v1", "Tenant", "tenants").cluster_scoped().build();
    sandbox.install_crds(std::slice::from_ref(&crd));
    let tenant = object("chain.example.com/v1", "Tenant", "", "acme").create(&sandbox);
    alice.patch(&namespace(&ns), owned_by(&[&tenant])).ok();
    let (volume, _) = bound_volume(&sandbox, &ns, "Delete");
    alice.patch(&volume, label(LABEL, Some("true"))).ok();

    let chain = format!("Tenant acme → Namespace {ns} → PersistentVolumeClaim data → PersistentVolume {ns}");
    for root in [&tenant, &crd] {
        wait_refused(&sandbox, root);
        refused(alice.delete(root), &[&chain]);
    }
    alice.holdfast(&["confirm", "tenant/acme", "--cascade", "--yes"]).ok();
    alice.delete(&tenant).ok();
    wait_gone(&sandbox, &namespace(&ns));
}

#[test]
fn what_a_crd_owns_is_at_stake_even_if_the_request_asks_to_orphan() {
    let sandbox = cluster();
    let crd = Crd::new("orphan.example.com/v1", "Parent", "parents").build().create(&sandbox);
    let child = secret(&sandbox.namespace("crd-owned"), "child").protected().owned_by(&[&crd]).create(&sandbox);
    wait_refused(&sandbox, &crd);
    refused(delete(&sandbox, &crd, "Orphan"), &["Secret", name(&child)]);
}

#[test]
fn a_crd_whose_conversion_webhook_is_gone_can_be_deleted() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("unconverted"));
    let crd = Crd::new("converted.example.com/v1", "Relic", "relics").build();
    sandbox.install_crds(std::slice::from_ref(&crd));
    let relic = object("converted.example.com/v1", "Relic", &ns, "one").protected().create(&sandbox);
    let stored = &crd["spec"]["versions"][0];
    let webhook =
        json!({"conversionReviewVersions": ["v1"], "clientConfig": {"service": {"namespace": ns, "name": "gone"}}});
    let versions = json!([stored, stored.clone().with(json!({"name": "v2", "storage": false}))]);
    alice
        .patch(&crd, json!({"spec": {"versions": versions, "conversion": {"strategy": "Webhook", "webhook": webhook}}}))
        .ok();
    eventually("the new version is served", || alice.request("GET", "/apis/converted.example.com/v2", None).is_ok());

    refused(alice.delete(&crd), &["Relic", name(&relic)]);
    alice.holdfast(&["confirm", "crd", name(&crd), "--cascade", "--yes"]).ok();
    alice.delete(&crd).ok();
    wait_gone(&sandbox, &crd);
}

#[test]
fn an_unserved_crd_yields_to_a_confirmation_if_no_rule_selects_its_instances_namespace() {
    let (sandbox, _alone) = (cluster(), SERVED_RESOURCES.lock());
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("unserved"));
    let crd = Crd::new("unserved.example.com/v1", "Remnant", "remnants").build();
    sandbox.install_crds(std::slice::from_ref(&crd));
    let owner = config_map(&ns, "owner").create(&sandbox);
    let remnant = object("unserved.example.com/v1", "Remnant", &ns, "one").owned_by(&[&owner]).create(&sandbox);
    secret(&ns, "marker").protected().owned_by(&[&remnant]).create(&sandbox);
    wait_refused(&sandbox, &owner);

    let unserved = crd["spec"]["versions"][0].clone().with(json!({"served": false}));
    alice.patch(&crd, json!({"spec": {"versions": [unserved]}})).ok();
    eventually("only the CRD's own confirmation is asked for", || {
        alice.dry_run(&crd).message().contains("A confirmation deletes the instances unseen")
    });
}
