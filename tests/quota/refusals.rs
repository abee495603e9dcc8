//! Expired Shoots that are protected, refused, or extended at the last moment.

use std::net::{TcpListener, TcpStream};

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::garden::{self, ADMISSION, CONFIRMATION, EXPIRY, Project, annotated, expiring, hours_from_now, shoot_rule};
use crate::sandbox::{eventually, merged, object};

const OWN_CONFIRMATION: &str = "holdfast.dev/confirmed-for-expiry";

fn labelled(key: &str, value: &str) -> Value {
    json!({"metadata": {"labels": {key: value}}})
}

fn expired(fields: Value) -> Value {
    merged(expiring(hours_from_now(-1)), fields)
}

#[test]
fn a_shoot_with_the_protection_label_is_never_confirmed() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    for value in ["true", "dual", "yes"] {
        let shoot = project.shoot(value, expired(labelled("holdfast.dev/protected", value)));
        project.await_event(&shoot, "ExpiredButProtected", "the label holdfast.dev/protected");
        project.assert_untouched(&shoot);
    }
    project.await_deletion(&project.shoot("false", expired(labelled("holdfast.dev/protected", "false"))));
    assert!(sandbox.replica().metric("holdfast_quota_expiry_shoots", &[("state", "overdue")]) >= 3.0);
}

#[test]
fn a_shoot_under_a_rule_is_never_confirmed_although_gardener_refuses_first() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let shoot = project.shoot("selected", expired(labelled("rule", "by-shoot")));
    project.await_event(&shoot, "ExpiredButProtected", "the rule by-shoot");
    project.assert_untouched(&shoot);

    // This rule asks for the very confirmation that the reconciler would write.
    project.admin.patch(&object("v1", "Namespace", "", &project.namespace), labelled("rule", "by-project")).ok();
    let shoot = project.shoot("any", expired(json!({})));
    project.await_event(&shoot, "ExpiredButProtected", "the rule by-project");
    project.assert_untouched(&shoot);
}

#[test]
fn a_shoot_whose_deletion_would_destroy_a_protected_object_is_never_confirmed() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    for (name, label) in
        [("enforced", labelled("holdfast.dev/protected", "true")), ("warned", labelled("rule", "trial"))]
    {
        let shoot = project.shoot(name, merged(expiring(hours_from_now(50)), annotated(json!({CONFIRMATION: "true"}))));
        let owner = json!({"apiVersion": garden::CORE, "kind": "Shoot", "name": name, "uid": shoot["metadata"]["uid"]});
        let owned = merged(label, json!({"metadata": {"ownerReferences": [owner]}}));
        project.admin.create(&merged(object("v1", "ConfigMap", &project.namespace, name), owned)).ok();
        eventually("Holdfast knows the owner", || {
            let reply = project.admin.dry_run(&shoot);
            (reply.message().to_owned() + &reply.warnings.concat()).contains("ConfigMap")
        });

        // Gardener refuses the rehearsal of an unconfirmed Shoot before Holdfast is asked.
        let shoot = project.admin.patch(&shoot, expired(annotated(json!({CONFIRMATION: null})))).ok();
        project.await_event(&shoot, "ExpiredButProtected", &format!("covers ConfigMap {}/{name}", project.namespace));
        project.assert_untouched(&shoot);
    }
}

#[test]
fn a_refused_deletion_is_explained_leaves_no_confirmation_and_is_retried_with_backoff() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let policy = project.admit_only("DELETE", "false", "the Shoot is being migrated");
    let earlier = json!({CONFIRMATION: "false", "gardener.cloud/timestamp": "2020-01-01T00:00:00Z"});
    let shoots = [project.shoot("plain", expired(json!({}))), project.shoot("declined", expired(annotated(earlier)))];

    for shoot in &shoots {
        project.await_event(shoot, "DeletionRefused", "the Shoot is being migrated");
        // Each attempt confirms, and withdraws.
        let patches = eventually("four attempts were made", || {
            let patches: Vec<_> = project.writes(shoot).into_iter().filter(|call| call.verb == "patch").collect();
            (patches.len() >= 8).then_some(patches)
        });
        assert!(patches[0].received.duration_until(patches[6].received) > SignedDuration::from_secs(3), "{patches:?}");
        eventually("the annotations are as they were", || {
            project.annotations(shoot) == shoot["metadata"]["annotations"]
        });
    }

    project.admin.delete(&policy).ok();
    shoots.iter().for_each(|shoot| project.await_deletion(shoot));
}

#[test]
fn a_refused_confirmation_is_explained() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let policy = project.admit_only("UPDATE", "false", "the Seed is terminating");
    let shoot = project.shoot("dev", expired(json!({})));
    project.await_event(&shoot, "DeletionRefused", "the Seed is terminating");
    assert_eq!(project.admin.get(&shoot).ok(), shoot);

    project.admin.delete(&policy).ok();
    project.await_deletion(&shoot);
}

#[test]
fn a_persons_confirmation_outlives_a_refusal() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    project.admit_only("DELETE", "false", "the Shoot is being restored");
    let shoot = project.shoot("dev", expired(annotated(json!({CONFIRMATION: "True"}))));
    project.await_event(&shoot, "DeletionRefused", "the Shoot is being restored");
    assert_eq!(project.admin.get(&shoot).ok(), shoot);
}

#[test]
fn under_dual_approval_the_shoot_goes_once_a_person_confirms() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let by_another = format!("!oldObject.metadata.?annotations[?'{OWN_CONFIRMATION}'].hasValue()");
    project.admit_only("DELETE", &by_another, "you are not allowed to both confirm the deletion and send the request");
    let shoot = project.shoot("dev", expired(json!({})));
    project.await_event(&shoot, "AwaitingApproval", CONFIRMATION);

    // A confirmation that coincides with an attempt is withdrawn with it.
    eventually("the confirmed Shoot is deleted", || {
        sandbox.alice().patch(&shoot, annotated(json!({CONFIRMATION: "true"}))).code == 404
    });
}

#[test]
fn the_confirmation_of_gardeners_own_controller_is_no_second_approval() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let by = |user| annotated(json!({CONFIRMATION: "true", "deletion.gardener.cloud/confirmed-by": user}));
    let shoot = project.shoot("dev", expired(by("system:serviceaccount:kube-system:gardener-controller-manager")));
    project.await_event(&shoot, "AwaitingApproval", "Gardener's controller confirmed it");
    assert_eq!(project.admin.get(&shoot).ok(), shoot);

    project.admin.patch(&shoot, by("alice")).ok();
    project.await_deletion(&shoot);
}

#[test]
fn a_confirmation_that_a_crash_left_behind_is_withdrawn() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let kept = json!({EXPIRY: hours_from_now(5)});
    let left = json!({CONFIRMATION: "true", "gardener.cloud/timestamp": hours_from_now(-1), OWN_CONFIRMATION: "true"});
    let shoot = project.shoot("dev", annotated(merged(kept.clone(), left)));
    eventually("only the expiry is left", || project.annotations(&shoot) == kept);
}

#[test]
fn an_extension_wins_even_while_the_deletion_is_under_way() {
    let sandbox = garden::shared();
    let project = Project::with_trial(&sandbox);
    let stall = Stall::deletions(&project);
    let shoot = project.shoot("dev", expired(json!({})));

    let deletion = stall.next();
    assert_eq!(project.annotations(&shoot)[CONFIRMATION], "true");
    let extension = hours_from_now(5);
    project.admin.patch(&shoot, expiring(extension)).ok();
    drop((stall, deletion));

    project.await_event(&shoot, "ExpiresSoon", &extension.to_string());
    assert_eq!(project.annotations(&shoot), json!({EXPIRY: extension}));
    assert!(project.writes(&shoot).iter().any(|call| call.verb == "delete" && call.code == 409));
}

/// A webhook that never answers and may be ignored: a deletion waits until its connection is closed.
struct Stall(TcpListener);

impl Stall {
    fn deletions(project: &Project) -> Self {
        let stall = Self(TcpListener::bind("127.0.0.1:0").unwrap());
        stall.0.set_nonblocking(true).unwrap();
        let webhook = json!({
            "name": "stall.example.com",
            "clientConfig": {"url": format!("https://{}", stall.0.local_addr().unwrap())},
            "rules": [shoot_rule("DELETE")],
            "namespaceSelector": project.selector(),
            "matchConditions": [{"name": "real", "expression": "!request.dryRun || request.name == 'probe'"}],
            "failurePolicy": "Ignore",
            "timeoutSeconds": 30,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        });
        let configuration = object(ADMISSION, "ValidatingWebhookConfiguration", "", &project.namespace);
        project.admin.create(&merged(configuration, json!({"webhooks": [webhook]}))).ok();

        let probe = project.probe();
        eventually("the webhook is called", || {
            std::thread::scope(|scope| {
                let request = scope.spawn(|| project.admin.dry_run(&probe));
                let mut called = false;
                eventually("the probe is answered", || {
                    called |= stall.0.accept().is_ok();
                    request.is_finished()
                });
                called
            })
        });
        stall
    }

    fn next(&self) -> TcpStream {
        eventually("a deletion reaches the webhook", || self.0.accept()).0
    }
}
