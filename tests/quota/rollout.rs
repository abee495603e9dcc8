//! Turning the reconciler on: its rights and namespaces, APIs that come and go, a dry run, and the grace period.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::garden::{self, EXPIRY, Project, RECONCILER, days_after_creation, enabled, expiring, hours_from_now};
use crate::sandbox::{Helm, Launch, NAME, NAMESPACE, Sandbox, Signal, eventually, merged, object, render};

#[test]
fn the_chart_grants_nothing_when_off_and_no_write_in_a_dry_run() {
    let verbs = |values: Value| -> Vec<Value> {
        let objects = render(Helm::V4, &values).unwrap();
        let roles = objects.iter().filter(|object| object["metadata"]["name"] == "holdfast-quota-expiry");
        let rules = roles.filter_map(|role| role["rules"].as_array()).flatten();
        rules.flat_map(|rule| rule["verbs"].as_array().unwrap().clone()).collect()
    };
    let reads = |verb: &Value| matches!(verb.as_str(), Some("get" | "list" | "watch"));
    assert_eq!(verbs(json!({})), [] as [Value; 0]);
    let dry = verbs(enabled(json!({"dryRun": true})));
    assert!(!dry.is_empty() && dry.iter().all(reads), "{dry:?}");
    assert_eq!(
        verbs(enabled(json!({}))).into_iter().filter(|verb| !reads(verb)).collect::<Vec<_>>(),
        ["patch", "delete"]
    );
}

/// One control plane serves all the stages, since each reconfigures the server.
#[test]
fn it_waits_for_its_apis_previews_in_a_dry_run_grants_grace_keeps_to_its_namespaces_and_holds_still_in_an_outage() {
    // Narrow reads show that the reconciler's own role is enough.
    let values = |settings| merged(enabled(settings), json!({"protection": {"watchedResources": ["configmaps"]}}));
    let sandbox = Sandbox::bare();
    sandbox.release(Helm::V4).install(&values(json!({"dryRun": true, "gracePeriod": "6h"}))).ok();
    sandbox.start_replicas(&launch());

    waits_for_its_api(&sandbox);
    let project = Project::with_trial(&sandbox);
    let [due, new, old] = previews_in_a_dry_run(&sandbox, &project);

    let before = hours_from_now(6);
    sandbox.release(Helm::V4).upgrade(&values(json!({"gracePeriod": "6h"}))).ok();
    restart(&sandbox);
    project.await_deletion(&due);
    project.await_expiry(&new, days_after_creation(&new, 1));
    project.await_event(&old, "GraceGranted", "older than its Quota allows");
    let grace_ends: Timestamp = project.annotations(&old)[EXPIRY].as_str().unwrap().parse().unwrap();
    assert!(before <= grace_ends && grace_ends < hours_from_now(7), "{grace_ends}");

    follows_an_optional_api(&sandbox, &project);
    sandbox.release(Helm::V4).upgrade(&values(json!({"namespaces": [project.namespace]}))).ok();
    restart(&sandbox);
    keeps_to_its_namespaces(&sandbox, &project);
    holds_still_while_quotas_cannot_be_read(&sandbox, &project);
}

/// A replica that leaves in good order releases the Lease, so its successor need not wait.
fn restart(sandbox: &Sandbox) {
    sandbox.replica().signal(Signal::TERM);
    eventually("the replica has left", || sandbox.replicas().is_empty());
    sandbox.start_replicas(&launch());
}

fn launch() -> Launch {
    Launch::default().arg("--shutdown-delay=0s")
}

/// The Quota lies outside them, as a trial Quota does in a real garden.
fn keeps_to_its_namespaces(sandbox: &Sandbox, chosen: &Project) {
    let other = Project::with_trial(sandbox);
    let outside = other.shoot("outside", expiring(hours_from_now(-1)));
    chosen.binding("SecretBinding", "shared", json!([{"name": "trial", "namespace": other.namespace}]));
    let inside =
        chosen.shoot("inside", merged(expiring(hours_from_now(-1)), json!({"spec": {"secretBindingName": "shared"}})));
    chosen.await_deletion(&inside);
    other.assert_untouched(&outside);
    let holdfast = other.admin.impersonate(&format!("system:serviceaccount:{NAMESPACE}:{NAME}"), &[]);
    assert_eq!(holdfast.patch(&outside, json!({})).code, 403);
}

fn waits_for_its_api(sandbox: &Sandbox) {
    let replica = sandbox.replica();
    let waiting = || replica.metric("holdfast_reconciler_waiting", &[RECONCILER]);
    eventually("it has looked twice", || {
        let looks = sandbox.calls().iter().filter(|call| call.uri == "/apis").count();
        // One look is the inventory's.
        looks >= 3 && waiting() == 1.0
    });
    assert!(replica.is_ready());
    assert_eq!(replica.logs().matches("waiting for an API").count(), 1);

    sandbox.install_crds(&garden::core_crds());
    eventually("it has stopped waiting", || waiting() == 0.0);
}

fn previews_in_a_dry_run(sandbox: &Sandbox, project: &Project) -> [Value; 3] {
    let due = project.shoot("due", expiring(hours_from_now(-1)));
    let new = project.shoot("new", json!({}));
    let old = project.old_shoot("old", json!({"secretBindingName": "late"}));
    project.binding("SecretBinding", "late", json!([{"name": "trial"}]));
    let free = project.shoot("free", merged(expiring(hours_from_now(-1)), json!({"spec": {}})));

    project.await_event(&due, "DryRun", "Would delete");
    project.await_event(&new, "DryRun", &format!("Would set the expiry to {}", days_after_creation(&new, 1)));
    project.await_event(&old, "DryRun", "Would grant a grace period of 6h");
    project.await_event(&free, "DryRun", "Would remove the expiry");
    [&due, &new, &old, &free].into_iter().for_each(|shoot| project.assert_untouched(shoot));
    assert_eq!(sandbox.replica().metric("holdfast_quota_expiry_deletions_total", &[]), 0.0);
    [due, new, old]
}

fn follows_an_optional_api(sandbox: &Sandbox, project: &Project) {
    let shoot = |name| {
        project.shoot(name, merged(expiring(hours_from_now(-1)), json!({"spec": {"credentialsBindingName": "own"}})))
    };
    let not_served = "does not serve CredentialsBinding.security.gardener.cloud";
    let early = shoot("early");
    project.await_event(&early, "ExpiryUnknown", not_served);
    project.assert_untouched(&early);

    sandbox.install_crds(&[garden::security_crd()]);
    project.binding("CredentialsBinding", "own", json!([{"name": "trial"}]));
    project.await_deletion(&early);

    project.admin.delete(&garden::security_crd()).ok();
    eventually("the CRD is gone", || !project.admin.exists(&garden::security_crd()));
    let late = shoot("late");
    project.await_event(&late, "ExpiryUnknown", not_served);
    project.assert_untouched(&late);
    assert_eq!(sandbox.replica().metrics().matches("# TYPE holdfast_quota_expiry_deletions ").count(), 1);
}

/// The open watch keeps the cache filled, so only the live read can notice.
fn holds_still_while_quotas_cannot_be_read(sandbox: &Sandbox, project: &Project) {
    let role = object("rbac.authorization.k8s.io/v1", "ClusterRole", "", "holdfast-quota-expiry");
    let rules = project.admin.get(&role).ok()["rules"].take();
    let without_quotas: Value = serde_json::from_str(&rules.to_string().replace("\"quotas\"", "\"seeds\"")).unwrap();
    project.admin.patch(&role, json!({"rules": without_quotas})).ok();
    let holdfast = project.admin.impersonate(&format!("system:serviceaccount:{NAMESPACE}:{NAME}"), &[]);
    eventually("the right is gone", || {
        holdfast.get(&object(garden::CORE, "Quota", &project.namespace, "trial")).code == 403
    });

    let shoot = project.shoot("unverified", expiring(hours_from_now(-1)));
    project.await_event(&shoot, "ReconcileFailed", "cannot read Quota");
    project.assert_untouched(&shoot);
    assert!(sandbox.replica().is_ready());

    project.admin.patch(&role, json!({"rules": rules})).ok();
    project.await_deletion(&shoot);
}
