//! Holdfast in one cluster, and the Shoots and Executions in another.

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::garden::{self, ADMISSION, CORE, Project, RECONCILER, days_after_creation, expiring, hours_from_now};
use crate::execution;
use crate::sandbox::{Helm, Launch, NAME, NAMESPACE, Relay, Sandbox, eventually, merged, object, owned_by, protected};

const MANUAL: &str = include_str!("../../docs/reconcilers/README.md");
const ACCOUNT: &str = "holdfast-reconcilers";

fn secret(kubeconfig: &str) -> Value {
    let data = json!({"data": {"kubeconfig": BASE64.encode(kubeconfig.as_bytes())}});
    merged(object("v1", "Secret", NAMESPACE, "garden"), data)
}

/// Grants the rights as the manual says, and hands the replica a new token of that account.
fn connect(home: &Sandbox, garden: &Sandbox, cable: &Relay) {
    let grant = MANUAL.split("```sh").find(|script| script.contains("other-cluster")).unwrap();
    let (admin, grant) = (garden.admin(), grant.split("```").next().unwrap());
    home.admin().sh(&format!("GARDEN='{}'\n{grant}", admin.kubeconfig().display())).ok();

    let token = admin.kubectl(&["create", "token", ACCOUNT, "--namespace", NAMESPACE]).ok();
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(admin.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"] = json!([{"name": "admin", "user": {"token": token.trim()}}]);
    kubeconfig["clusters"][0]["cluster"]["server"] = format!("https://{}", cable.address()).into();
    home.admin().replace(&secret(&kubeconfig.to_string())).ok();
    home.replica().sync_mounts();
}

#[test]
fn shoots_expire_in_a_garden_that_gets_no_webhook_and_whose_credentials_change() {
    let (home, garden) = (garden::bare(), garden::bare());
    let cable = Relay::to(garden.api_server());
    garden.install_crds(&execution::landscaper_crds());
    let (at_home, project) = (Project::with_trial(&home), Project::with_trial(&garden));
    let expired = || expiring(hours_from_now(-1));
    let bystander = at_home.shoot("due", expired());
    let (due, new) = (project.shoot("due", expired()), project.shoot("new", json!({})));
    let (labelled, owner) = (project.shoot("labelled", protected(expired())), project.shoot("owner", expired()));
    project.admin.create(&owned_by(&owner, protected(object("v1", "ConfigMap", &project.namespace, "data")))).ok();

    let more =
        json!({"otherCluster": {"kubeconfigSecret": "garden"}, "reconcilers": {"deployItems": {"enabled": true}}});
    let values = merged(garden::enabled(json!({})), more);
    home.release(Helm::V4).install(&values).ok();
    home.admin().create(&secret("users: [{user: {token: hunter2}")).ok();
    home.start_replicas(&Launch::default());
    let replica = home.replica();
    let errors = || replica.metric("holdfast_reconciler_errors_total", &[RECONCILER]);
    eventually("it says what is wrong", || errors() > 0.0 && replica.logs().contains("cannot use the kubeconfig"));
    assert!(replica.is_ready() && !replica.logs().contains("hunter2"));

    connect(&home, &garden, &cable);
    project.await_deletion(&due);
    project.await_expiry(&new, days_after_creation(&new, 1));
    project.await_event(&labelled, "ExpiredButProtected", "covers it");
    project.await_event(&owner, "ExpiredButProtected", "ConfigMap");
    execution::keeps_a_protected_item_without_a_webhook(&garden);

    // What came to hang on a Shoot during an outage counts, whichever watch is back first.
    let before = errors();
    cable.cut();
    eventually("it has lost the garden", || errors() > before);
    let unseen = project.shoot("unseen", expired());
    project.admin.create(&owned_by(&unseen, protected(object("v1", "Secret", &project.namespace, "keys")))).ok();
    cable.restore();
    project.await_event(&unseen, "ExpiredButProtected", "Secret");

    // That ends its tokens.
    project.admin.delete(&object("v1", "ServiceAccount", NAMESPACE, ACCOUNT)).ok();
    let mut probes = 0;
    eventually("the garden refuses the token", || {
        probes += 1;
        project.shoot(&format!("probe-{probes}"), json!({}));
        replica.metric("holdfast_reconciler_failing_objects", &[RECONCILER]) > 0.0
    });
    assert!(replica.is_ready());
    connect(&home, &garden, &cable);
    project.await_deletion(&project.shoot("later", expired()));

    // No webhook would save what it overlooks there. Rights are checked only when a watch begins.
    let reading = object("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "", &format!("{ACCOUNT}-read"));
    project.admin.delete(&reading).ok();
    let account = project.admin.impersonate(&format!("system:serviceaccount:{NAMESPACE}:{ACCOUNT}"), &[]);
    eventually("the right is gone", || account.request("GET", "/api/v1/configmaps", None).code == 403);
    let before = errors();
    cable.cut();
    eventually("it has lost the garden again", || errors() > before);
    let unjudged = project.shoot("unjudged", expired());
    cable.restore();
    project.await_event(&unjudged, "ReconcileFailed", "Holdfast cannot read");
    project.assert_untouched(&unjudged);

    assert!(project.admin.list(ADMISSION, "ValidatingWebhookConfiguration", "").is_empty());
    project.admin.delete(&object("v1", "Namespace", "", &garden.namespace("spare"))).ok();
    at_home.assert_untouched(&bystander);
    let holdfast = at_home.admin.impersonate(&format!("system:serviceaccount:{NAMESPACE}:{NAME}"), &[]);
    assert_eq!(holdfast.patch(&object(CORE, "Shoot", &at_home.namespace, "due"), json!({})).code, 403);
}
