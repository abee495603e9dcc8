//! Jobs that delete.

use serde_json::json;

use super::deployer::Deployer;
use super::installation::{Installation, compressed};
use super::{is_terminating, shared, template, templates, text};
use crate::sandbox::{Sandbox, merged};

fn installed(sandbox: &Sandbox, spec: &str, waves: &str) -> Installation {
    let installation = Installation::started(sandbox, &templates(spec));
    Deployer(&installation).install(waves);
    installation.ends("Succeeded");
    installation
}

#[test]
fn items_are_deleted_together_and_uninstalled_in_reverse() {
    let sandbox = shared();
    let installation = installed(&sandbox, "a b:a c:a d:bc", "a, b c, d");
    let deployer = Deployer(&installation);
    installation.delete();
    deployer.expect("d");
    assert!(installation.items().iter().all(is_terminating));
    assert_eq!(installation.status()["phase"], "Deleting");
    deployer.uninstall("d, b c, a");
    installation.vanishes();
}

#[test]
fn a_failed_execution_whose_item_lost_its_finalizer_goes_with_it() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &templates("a"));
    let deployer = Deployer(&installation);
    deployer.finish(&deployer.expect("a")[0], "Failed", json!({}));
    installation.ends("Failed");
    installation.api.delete(&installation.execution).ok();
    installation.api.patch(&deployer.item("a"), json!({"metadata": {"finalizers": null}})).ok();
    installation.start_job();
    installation.vanishes();
}

#[test]
fn a_failed_or_interrupted_uninstall_waits_for_a_new_job() {
    let sandbox = shared();
    let installation = installed(&sandbox, "a b:a", "a, b");
    let deployer = Deployer(&installation);
    installation.delete();
    deployer.finish(&deployer.expect("b")[0], "DeleteFailed", json!({}));
    assert!(text(&installation.ends("DeleteFailed")["lastError"]["message"]).contains("the chart is broken"));
    assert_eq!(deployer.item("a")["status"]["jobID"], "job-1");

    installation.start_job();
    deployer.expect("b");
    installation.annotate("operation", "interrupt");
    installation.ends("DeleteFailed");
    assert_eq!(deployer.item("b")["status"]["phase"], "DeleteFailed");

    installation.start_job();
    deployer.uninstall("b, a");
    installation.vanishes();
}

#[test]
fn a_job_under_way_does_not_turn_into_a_deletion() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &templates("a b:a"));
    let deployer = Deployer(&installation);
    deployer.expect("a");
    installation.api.delete(&installation.execution).ok();
    deployer.install("a, b");
    installation.ends("Succeeded");
    installation.start_job();
    deployer.uninstall("b, a");
    installation.vanishes();
}

#[test]
fn without_uninstall_no_deployer_is_needed_and_the_order_holds() {
    let sandbox = shared();
    let installation = installed(&sandbox, "a b:a c:b", "a, b, c");
    let names = ["c", "b", "a"].map(|name| text(&Deployer(&installation).item(name)["metadata"]["name"]).to_owned());
    installation.annotate("delete-without-uninstall", "true");
    installation.delete();
    installation.vanishes();

    let mut writes = sandbox.writes(&installation.namespace);
    writes.retain(|call| call.resource == "deployitems" && call.code == 200);
    let after_deletion = writes.rsplit(|call| call.verb == "delete").next().unwrap();
    let released: Vec<_> = after_deletion.iter().map(|call| format!("{}{}", call.name, call.subresource)).collect();
    assert_eq!(released, names);
}

#[test]
fn items_that_the_spec_no_longer_names_are_uninstalled_too() {
    let sandbox = shared();
    for spec in [compressed(&templates("a")), json!({"deployItemsCompressed": "bm90IGd6aXAgYXQgYWxs"})] {
        let installation = installed(&sandbox, "a b:a", "a, b");
        installation.api.patch(&installation.execution, json!({"spec": spec})).ok();
        installation.delete();
        Deployer(&installation).uninstall("b, a");
        installation.vanishes();
    }
}

#[test]
fn a_protected_item_keeps_every_orphan_until_it_is_confirmed() {
    let sandbox = shared();
    let protected = merged(template("b", &[]), json!({"labels": {"holdfast.dev/protected": "true"}}));
    let installation = Installation::started(&sandbox, &[template("a", &[]), protected]);
    let deployer = Deployer(&installation);
    deployer.install("a b");
    installation.ends("Succeeded");

    installation.apply(&[]);
    installation.fails("RequestRefused", "is protected by label holdfast.dev/protected");
    assert!(!installation.items().iter().any(is_terminating));

    sandbox.alice().confirm(&deployer.item("b"));
    installation.start_job();
    deployer.uninstall("a b");
    installation.ends("Succeeded");
}

/// For a cluster that the reconciler works on from another.
pub fn keeps_a_protected_item_without_a_webhook(sandbox: &Sandbox) {
    let protected = merged(template("b", &[]), json!({"labels": {"holdfast.dev/protected": "true"}}));
    let installation = Installation::started(sandbox, &[template("a", &[]), protected]);
    let deployer = Deployer(&installation);
    deployer.install("a b");
    installation.ends("Succeeded");

    installation.apply(&[]);
    installation.fails("RequestRefused", "is protected");
    installation.delete();
    installation.ends("DeleteFailed");
    assert!(!installation.items().iter().any(is_terminating));

    installation.api.patch(&deployer.item("b"), json!({"metadata": {"labels": {"holdfast.dev/protected": null}}})).ok();
    installation.start_job();
    deployer.uninstall("a b");
    installation.vanishes();
}

#[test]
fn a_job_that_is_refused_an_update_deletes_no_orphan() {
    let sandbox = shared();
    let protected = merged(template("b", &[]), json!({"labels": {"holdfast.dev/protected": "true"}}));
    let spec = [template("a", &[]), protected];
    let installation = Installation::started(&sandbox, &spec);
    let deployer = Deployer(&installation);
    deployer.install("a b");
    installation.ends("Succeeded");
    let before = deployer.item("a");

    installation.apply(&templates("b"));
    installation.fails("RequestRefused", "holdfast.dev/protected");
    installation.apply(&spec);
    deployer.install("a b");
    installation.ends("Succeeded");
    assert_eq!(deployer.item("a")["metadata"]["uid"], before["metadata"]["uid"]);
}

#[test]
fn an_orphan_that_is_itself_marked_goes_without_its_deployer() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &templates("a b"));
    let deployer = Deployer(&installation);
    deployer.install("a b");
    installation.ends("Succeeded");

    let mark = json!({"metadata": {"annotations": {"landscaper.gardener.cloud/delete-without-uninstall": "true"}}});
    installation.api.patch(&deployer.item("a"), mark).ok();
    installation.apply(&templates("b"));
    deployer.install("b");
    installation.ends("Succeeded");
    assert_eq!(installation.items().len(), 1);
}
