//! Beside CAPZ. No CAPZ runs here: the garbage collector deletes the objects that it would.

use serde_json::{Value, json};

use super::operator::{DATABASE, POLICY};
use super::site::{Site, annotations, controlled_by, policy, sandbox};
use crate::sandbox::{client::in_parallel, object};

#[test]
fn every_row_of_the_policy_table_is_reported_and_then_comes_true() {
    let sandbox = sandbox();
    let table = [
        (Some("manage"), None, true, true),
        (Some("manage"), Some("skip"), true, true),
        (Some("skip"), None, false, false),
        (Some("detach-on-delete"), None, false, false),
        (None, None, false, true),
        (None, Some("detach-on-delete"), false, false),
        (Some("mange"), None, false, true),
    ];
    in_parallel(&table, |&(own, inherited, managed, destroyed)| {
        let mut site = Site::new(&sandbox);
        site.admin.patch(&object("v1", "Namespace", "", &site.name), annotations(json!({POLICY: inherited}))).ok();
        let cluster = site.cluster(json!({}));
        site.existing_group([controlled_by(&cluster)].into_iter().chain(own.map(policy)));

        let forecast = if destroyed { "GroupWouldBeDestroyed" } else { "GroupWouldBeRetained" };
        site.until_event(&cluster, forecast, &format!("{:?}", site.name));
        site.until_event(&cluster, if managed { "AllGroupsManaged" } else { "NotAllGroupsManaged" }, "");
        if destroyed && !managed {
            site.until_event(&cluster, "PolicyUnset", "");
        }
        let said_managed = sandbox.events(&cluster).iter().any(|event| event["reason"] == "AllGroupsManaged");
        assert_eq!(said_managed, managed, "{own:?}");

        site.delete(&cluster);
        assert_eq!(site.destroyed() == ["rg"], destroyed, "{own:?} under {inherited:?}");
        assert_eq!(sandbox.writes(&site.name).len(), 0);
    });
}

#[test]
fn hazards_are_warned_of_and_nothing_is_written() {
    let sandbox = sandbox();
    let mut site = Site::new(&sandbox);
    let cluster = site.aks(json!({}));
    let stale = annotations(json!({
        "serviceoperator.azure.com/credential-from": "../lost",
        "sigs.k8s.io/cluster-api-provider-azure-pre-pause-reconcile-policy": "manage",
    }));
    let group = site.existing_group([controlled_by(&cluster), policy("manage"), stale]);
    site.child(DATABASE, "orders", json!({"name": site.name}), json!({}));
    let neighbour = site.neighbour();

    site.until_event(&cluster, "GroupShared", neighbour["metadata"]["name"].as_str().unwrap());
    site.until_event(&cluster, "ForeignResources", "/orders");
    site.until_event(&cluster, "StalePause", "");
    site.until_event(&cluster, "MoveMissesGroups", "clusterctl.cluster.x-k8s.io");
    site.until_event(&cluster, "CredentialMissing", "../lost");
    site.admin.patch(&group, annotations(json!({"serviceoperator.azure.com/credential-from": "gone"}))).ok();
    site.until_event(&cluster, "CredentialMissing", "gone");

    let replica = sandbox.replica();
    let doomed = [("manager", "capz"), ("ownership", "owned"), ("policy", "manage"), ("on_deletion", "destroy")];
    assert!(replica.metric("holdfast_azure_groups", &doomed) >= 1.0);
    assert!(replica.metric("holdfast_azure_clusters", &[("manager", "capz"), ("all_groups_managed", "true")]) >= 1.0);
    let stale_pauses = |_: &Site| replica.metric("holdfast_azure_hazards", &[("reason", "StalePause")]);
    site.until("the hazard is counted", |site| stale_pauses(site) == 1.0);
    assert_eq!(site.get(&cluster)["status"], Value::Null);

    site.admin.delete_with(&cluster, json!({"propagationPolicy": "Orphan"})).ok();
    site.until("the count goes with the cluster", |site| stale_pauses(site) == 0.0);
    assert_eq!(sandbox.writes(&site.name).len(), 0);
}
