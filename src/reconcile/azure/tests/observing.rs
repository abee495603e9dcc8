use super::super::aso::{NETWORK, PRE_PAUSE_POLICY, ReconcilePolicy};
use super::super::cluster::CAPZ_AKS_FINALIZER;
use super::super::report::{forecasts, hazards};
use super::*;

impl World {
    fn destroys(&self) -> bool {
        self.look(|situation| forecasts(situation)[0].keep.is_none())
    }

    /// `minutes` after the cluster's deletion, if it was deleted.
    fn hazards(&self, minutes: u8) -> Vec<String> {
        let now = format!("2026-01-01T00:{minutes:02}:00Z").parse().unwrap();
        self.look(|situation| hazards(situation, now).iter().map(|h| format!("{}: {}", h.reason, h.note)).collect())
    }

    #[track_caller]
    fn assert_warns(&self, reason: &str, words: &str) {
        let hazards = self.hazards(59);
        assert!(hazards.iter().any(|hazard| hazard.starts_with(reason) && hazard.contains(words)), "{hazards:#?}");
    }
}

#[test]
fn managed_and_destroyed_are_two_questions_in_every_row_of_the_policy_table() {
    let namespaces = [
        ReconcilePolicy::Absent,
        ReconcilePolicy::Manage,
        ReconcilePolicy::Unknown,
        ReconcilePolicy::Skip,
        ReconcilePolicy::DetachOnDelete,
    ];
    let table = [
        (json!("manage"), true, [true; 5]),
        (json!("skip"), false, [false; 5]),
        (json!("detach-on-delete"), false, [false; 5]),
        (Value::Null, false, [true, true, true, false, false]),
        (json!("Manage"), false, [true; 5]),
    ];
    for (policy, managed, destroyed) in table {
        for (namespace, destroyed) in namespaces.into_iter().zip(destroyed) {
            let mut world = World::new(capz_cluster(), [annotated(group("rg"), json!({POLICY: policy}))]);
            world.facts.namespace_policy = namespace;
            let answers = (world.look(|situation| situation.all_groups_managed()), world.destroys());
            assert_eq!(answers, (managed, destroyed), "{policy} in a namespace with {namespace:?}");
            assert!(!world.pass());
        }
    }
}

#[test]
fn capz_owns_by_name_and_the_garbage_collector_by_any_reference() {
    let table = [
        (json!({"uid": "earlier"}), true, true),
        (json!({"controller": false}), false, true),
        (json!({"apiVersion": "infrastructure.cluster.x-k8s.io/v1alpha4"}), false, true),
        (json!({"kind": "Cluster", "name": "prod", "uid": "capi"}), false, true),
        (json!({"name": "another", "uid": "another"}), false, false),
    ];
    for (change, managed, destroyed) in table {
        let mut world = World::new(capz_cluster(), [group("rg")]);
        merge(&mut world.get("rg")["metadata"]["ownerReferences"][0], &change);
        assert_eq!((world.look(|s| s.all_groups_managed()), world.destroys()), (managed, destroyed), "{change}");
    }
}

#[test]
fn holdfast_promises_to_retain_a_group_only_once_it_holds_the_cluster() {
    let mut world = World::new(cluster(), [group("rg"), database(json!({"name": "rg"}))]);
    assert!(!world.destroys());
    world.cluster["metadata"]["finalizers"] = json!([]);
    assert!(world.destroys());
}

#[test]
fn a_label_is_no_promise_beside_capz_while_the_webhook_only_warns() {
    let labelled = with(group("rg"), json!({"metadata": {"labels": {"holdfast.dev/protected": "true"}}}));
    for (cluster, only_warns, destroyed) in
        [(capz_cluster(), false, false), (capz_cluster(), true, true), (cluster(), true, false)]
    {
        let mut world = World::new(cluster, [labelled.clone()]);
        world.facts.only_warns = only_warns;
        assert_eq!(world.destroys(), destroyed);
    }
}

#[test]
fn a_failed_write_sets_the_condition_only_on_a_cluster_that_holdfast_manages() {
    let after = |cluster| Readiness::after_failure(&serde_json::from_value(cluster).unwrap(), "no".to_owned());
    assert_eq!(after(cluster()), Some(Readiness::Failed("no".to_owned())));
    assert_eq!(after(terminating(cluster())), Some(Readiness::DeletionFailed("no".to_owned())));
    assert_eq!(after(annotated(cluster(), json!({MANAGED_BY: null}))), None);
}

#[test]
fn a_group_that_is_being_created_gets_no_forecast() {
    assert!(World::new(cluster(), []).settle().look(|situation| forecasts(situation).is_empty()));
}

#[test]
fn a_missing_group_is_not_managed() {
    assert!(!World::new(with_network_group(capz_cluster(), "net"), [group("rg")]).look(|s| s.all_groups_managed()));
}

#[test]
fn a_pause_does_not_hide_what_a_deletion_will_do() {
    let parked = annotated(group("rg"), json!({POLICY: "skip", PRE_PAUSE_POLICY: "manage"}));
    let mut world = World::new(capz_cluster(), [parked]);
    world.assert_warns("StalePause", "ns/rg");
    world.facts.owner_paused = true;
    assert!(world.destroys() && world.hazards(0).is_empty());
}

#[test]
fn a_healthy_cluster_gets_no_warning() {
    let mut pool = owned("containerservice.azure.com", "ManagedClustersAgentPool", "pool");
    merge(&mut pool["metadata"]["ownerReferences"][0], &json!({"kind": "AzureManagedMachinePool", "uid": "pool"}));
    let place =
        json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "prod"}}, "spec": {"owner": {"name": "rg"}}});
    for cluster in [capz_cluster(), cluster()] {
        let world =
            World::new(cluster, [group("rg"), child(&NETWORK, "vnet", "rg"), with(pool.clone(), place.clone())]);
        assert_eq!((world.hazards(0), world.destroys()), (vec![], true));
    }
}

#[test]
fn what_would_be_lost_with_a_group_is_named() {
    let mut world = World::new(capz_cluster(), [group("rg"), database(json!({"name": "rg"}))]);
    world.neighbours.push(neighbour(json!({"resourceGroup": "Rg"})));
    world.assert_warns("GroupShared", "AzureCluster other/next");
    world.assert_warns("ForeignResources", "Server ns/db");
    world.get("rg")["metadata"]["ownerReferences"] = Value::Null;
    assert_eq!(world.hazards(0), [""; 0]);
}

#[test]
fn what_capz_is_about_to_do_is_warned_of() {
    let detached = annotated(group("rg"), json!({POLICY: "detach-on-delete"}));
    let world = World::new(capz_cluster(), [detached, group("old")]);
    world.assert_warns("PolicyWillBeReset", "ns/rg");
    world.assert_warns("GroupNoLongerNamed", "ns/old. CAPZ will delete it, which destroys");
}

#[test]
fn bad_names_are_warned_of() {
    let named = |main: &str, network| {
        with_network_group(with(capz_cluster(), json!({"spec": {"resourceGroup": main}})), network)
    };
    World::new(named("a_b", "a.b"), []).assert_warns("NameCollision", "a-b");
    World::new(named("a_b", ""), [group("a-b")]).assert_warns("NameCollision", "a_b");
    World::new(named("a b", ""), []).assert_warns("InvalidGroupName", "a b");
}

#[test]
fn a_slow_deletion_names_its_blocker_after_half_an_hour() {
    let held = with(terminating(capz_cluster()), json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    let mut world = World::new(held, []);
    assert_eq!(world.hazards(29), [""; 0]);
    world.assert_warns("DeletionStuck", "example.com/hold");
    world.resources.push(terminating(group("rg")));
    world.assert_warns("DeletionStuck", "ResourceGroup ns/rg");
    world.facts.machines.push("Machine m".to_owned());
    world.assert_warns("DeletionStuck", "Machine m");
}

#[test]
fn an_aks_cluster_that_capz_still_holds_is_only_observed() {
    let aks = json!({"kind": "AzureManagedControlPlane", "metadata": {"finalizers": [CAPZ_AKS_FINALIZER]}});
    let mut world = World::new(with(cluster(), aks), []);
    assert!(!world.pass());
    world.assert_warns("StillManagedByCAPZ", CAPZ_AKS_FINALIZER);
}
