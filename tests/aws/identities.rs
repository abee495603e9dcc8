//! The reconciler sweeps as the cluster's identity, and as no other.

use serde_json::{Value, json};

use super::capa::{self, Workload, identity};
use super::cloud::{Cloud, leftovers};
use super::proxy::{AMBIENT_KEY, Answer, Call};
use crate::sandbox::{eventually, merged, object};

fn reference(kind: &str, name: &str) -> Value {
    json!({"kind": format!("AWSCluster{kind}Identity"), "name": name})
}

fn role(name: &str, account: &str, more: Value) -> Value {
    let spec = json!({"roleARN": format!("arn:aws:iam::{account}:role/{name}"), "allowedNamespaces": {}});
    identity("Role", name, merged(spec, more))
}

#[test]
fn a_chain_of_roles_starts_from_a_static_identity_and_ends_in_the_clusters_account() {
    let (sandbox, home) = (capa::shared(), Cloud::new());
    let (admin, cloud) = (sandbox.admin(), home.in_account("222222222222"));
    let doomed = leftovers(&cloud);
    let keys = json!({"stringData": {"AccessKeyID": "static\n", "SecretAccessKey": "not-to-be-logged"}});
    admin.create(&merged(object("v1", "Secret", "capa-system", "keys"), keys)).ok();
    admin.create(&identity("Static", "keys", json!({"secretRef": "keys", "allowedNamespaces": {"list": []}}))).ok();
    admin.create(&role("hub", "111111111111", json!({"sourceIdentityRef": reference("Static", "keys")}))).ok();
    let session =
        json!({"externalID": "ticket", "sessionName": "sweeper", "durationSeconds": 1800, "inlinePolicy": "{}"});
    admin
        .create(&role("spoke", "222222222222", merged(session, json!({"sourceIdentityRef": reference("Role", "hub")}))))
        .ok();

    let workload =
        Workload::with(&sandbox, &cloud, json!({"spec": {"identityRef": reference("Role", "spoke")}})).held();
    workload.wait_event("IdentityUnusable", "Deleting this cluster would hang: AWSClusterStaticIdentity keys");
    workload.delete();
    workload.assert_stalled(&cloud, "IdentityUnusable", "\"AWSClusterStaticIdentity keys does not allow the namespace");
    assert!(cloud.calls().is_empty());

    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": workload.namespace}});
    let lost = cloud.lost_to(|| {
        admin
            .patch(
                &identity("Static", "keys", json!({})),
                json!({"spec": {"allowedNamespaces": {"selector": selector}}}),
            )
            .ok();
        workload.wait_released();
    });
    assert_eq!(lost, doomed);

    let hops = cloud.calls_of("AssumeRole");
    assert!(hops[0].access_key == "static" && hops[0].body.contains("role/hub"), "{hops:#?}");
    for sent in ["role/spoke", "ExternalId=ticket", "RoleSessionName=sweeper", "DurationSeconds=1800", "Policy={}"] {
        assert!(hops[1].access_key != "static" && hops[1].body.contains(sent), "{hops:#?}");
    }
    assert!(cloud.calls().iter().all(|call| call.access_key != AMBIENT_KEY));
    assert!(!sandbox.replica().logs().contains("not-to-be-logged"));
}

#[test]
fn an_unusable_identity_never_falls_back_to_holdfasts_own_credentials() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let admin = sandbox.admin();
    leftovers(&cloud);
    admin.create(&role("loop", "123456789012", json!({"sourceIdentityRef": reference("Role", "loop")}))).ok();
    admin.create(&role("closed", "123456789012", json!({"allowedNamespaces": null}))).ok();
    admin.create(&role("untrusted", "123456789012", json!({}))).ok();
    admin.create(&identity("Static", "lost", json!({"secretRef": "lost", "allowedNamespaces": {}}))).ok();
    cloud.answer("AssumeRole", .., Answer::Error(403, "AccessDenied"));

    let workload =
        Workload::with(&sandbox, &cloud, json!({"spec": {"identityRef": reference("Role", "absent")}})).held();
    workload.wait_event(
        "IdentityUnusable",
        "Deleting this cluster would hang: AWSClusterRoleIdentity absent does not exist",
    );
    workload.delete();
    for (kind, name, reason, text) in [
        ("Role", "loop", "IdentityUnusable", "is its own source"),
        ("Role", "closed", "IdentityUnusable", "does not allow the namespace"),
        ("Role", "absent", "IdentityUnusable", "absent does not exist"),
        ("Static", "lost", "IdentityUnusable", "the Secret capa-system/lost does not exist"),
        ("Controller", "other", "IdentityUnusable", "must be named default"),
        ("Role", "untrusted", "CollectionFailed", "sts:AssumeRole: AccessDenied"),
    ] {
        admin.patch(&workload.object, json!({"spec": {"identityRef": reference(kind, name)}})).ok();
        workload.assert_stalled(&cloud, reason, text);
    }
    let is_first_hop = |call: &Call| call.action == "AssumeRole" && call.access_key == AMBIENT_KEY;
    assert!(cloud.calls().iter().all(is_first_hop));
}

#[test]
fn a_missing_vpc_counts_as_deleted_only_in_the_account_in_which_it_was_seen() {
    let (sandbox, home) = (capa::shared(), Cloud::new());
    let elsewhere = home.in_account("333333333333");
    leftovers(&elsewhere);
    let misplaced = Workload::new(&sandbox, &elsewhere);
    misplaced.wait_event("IdentityUnusable", &format!("the account 123456789012, which has no VPC {}", elsewhere.vpc));
    misplaced.delete();
    misplaced.assert_stalled(&home, "CollectionRefused", "was never seen");

    let workload = Workload::new(&sandbox, &home);
    eventually("the account is recorded", || {
        sandbox.admin().get(&workload.object).ok()["metadata"]["annotations"].to_string().contains("123456789012")
    });
    home.delete_vpc();
    workload.delete();
    workload.wait_released();
    assert!(misplaced.is_held());
}
