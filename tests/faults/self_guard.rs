//! The safeguard `holdfast`. The API server enforces it alone, so no replica runs here.

use serde_json::{Value, json};

use super::cluster::{Cluster, own_namespace, tls_secret, webhook_configuration};
use crate::sandbox::{Helm, NAME, NAMESPACE, eventually, merged, object, render};

const WAY_OUT: &str = "kubectl delete validatingadmissionpolicybinding holdfast-guard";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

fn guarding(values: Value) -> Value {
    merged(json!({"safeguards": {"enabled": true}}), values)
}

fn deployment() -> Value {
    object("apps/v1", "Deployment", NAMESPACE, NAME)
}

fn guarded() -> Vec<Value> {
    let core = ["Service", "ServiceAccount", "ConfigMap"].map(|kind| object("v1", kind, NAMESPACE, NAME));
    let rights = ["holdfast-read", "holdfast-server"]
        .map(|name| ["ClusterRole", "ClusterRoleBinding"].map(|kind| object(RBAC, kind, "", name)));
    [webhook_configuration(), deployment()].into_iter().chain(core).chain(rights.concat()).collect()
}

/// The API server loads policies once a second.
fn wait_for_the_guard(cluster: &Cluster, code: u16) {
    eventually("the API server has loaded the change", || cluster.admin().dry_run(&deployment()).code == code);
}

fn life_cycle(helm: Helm) {
    let cluster = Cluster::empty();
    let (release, admin) = (cluster.release(helm), cluster.admin());
    release.install(&guarding(json!({"reconcilers": {"quotaExpiry": {"enabled": true}}}))).ok();
    wait_for_the_guard(&cluster, 403);

    let reconcilers_role = object(RBAC, "ClusterRole", "", "holdfast-quota-expiry");
    assert!(admin.exists(&reconcilers_role));
    release.upgrade(&guarding(json!({}))).ok();
    assert!(!admin.exists(&reconcilers_role));

    // A second try must not get further than the first.
    for _ in 0..2 {
        let complaint = release.uninstall().failed();
        assert!(complaint.contains("ends all protection") && complaint.contains(WAY_OUT), "{complaint}");
        release.manifest().iter().for_each(|object| assert!(admin.exists(object), "{object}"));
    }
    release.upgrade(&guarding(json!({"log": {"level": "debug"}}))).ok();

    let manifest = release.manifest();
    cluster.as_documented(WAY_OUT);
    wait_for_the_guard(&cluster, 200);
    release.uninstall().ok();
    manifest.iter().for_each(|object| eventually("everything is gone", || !admin.exists(object)));
}

#[test]
fn helm_3_upgrades_past_the_guard_and_uninstalls_all_or_nothing() {
    life_cycle(Helm::V3);
}

#[test]
fn helm_4_upgrades_past_the_guard_and_uninstalls_all_or_nothing() {
    life_cycle(Helm::V4);
}

#[test]
fn it_refuses_only_what_holdfast_cannot_work_without_and_never_an_exempt_user() {
    let cluster = Cluster::installed(&guarding(json!({"protection": {"exempt": {"users": ["alice"]}}})));
    let admin = cluster.admin();
    wait_for_the_guard(&cluster, 403);
    for object in guarded() {
        let refused = admin.delete(&object);
        assert!(refused.code == 403 && refused.message().ends_with(WAY_OUT), "{object}: {refused}");
        cluster.alice().dry_run(&object).ok();
    }
    let collection = admin.request("DELETE", &admin.collection_path("apps/v1", "Deployment", NAMESPACE), None);
    assert_eq!(collection.code, 403, "{collection}");

    let namesake = object("v1", "ConfigMap", &cluster.namespace("namesake"), NAME);
    for free in
        [namesake, tls_secret(), object("v1", "ConfigMap", NAMESPACE, "notes"), object(RBAC, "ClusterRole", "", NAME)]
    {
        admin.delete(&admin.create(&free).ok()).ok();
    }

    cluster.alice().delete(&own_namespace()).ok();
    eventually("the namespace is gone", || !admin.exists(&own_namespace()));
    // Helm's record went with it.
    let kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies";
    admin.kubectl(&["delete", kinds, "holdfast-guard"]).ok();
}

#[test]
fn it_follows_the_settings_of_safeguards() {
    let actions = |values: Value| {
        let objects = render(Helm::V4, &values).unwrap();
        let binding = objects.iter().find(|it| it["spec"]["policyName"] == "holdfast-guard");
        let has_hook = objects.iter().any(|it| it["metadata"]["annotations"]["helm.sh/hook"].is_string());
        assert_eq!(has_hook, binding.is_some());
        binding.map(|binding| binding["spec"]["validationActions"][0].clone())
    };
    for off in [json!({}), json!({"safeguards": null}), guarding(json!({"safeguards": {"except": ["holdfast"]}}))] {
        assert_eq!(actions(off), None);
    }
    assert_eq!(actions(guarding(json!({}))), Some(json!("Deny")));
    for section in ["safeguards", "protection"] {
        assert_eq!(actions(guarding(json!({section: {"mode": "warn"}}))), Some(json!("Warn")));
    }
}
