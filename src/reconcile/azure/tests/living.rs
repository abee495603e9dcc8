use super::super::aso::{LAST_APPLIED_TAGS, NETWORK, PRE_PAUSE_POLICY, STATE};
use super::super::cluster::PAUSED;
use super::*;

fn unready(reason: &str) -> Value {
    json!({"status": {"conditions": [{"type": "Ready", "status": "False", "reason": reason, "message": "said Azure"}]}})
}

/// A cluster whose ResourceGroup has just been created.
fn created() -> World {
    let mut world = World::new(annotated(capz_cluster(), json!({MANAGED_BY: "holdfast"})), []);
    world.settle();
    world
}

#[test]
fn a_group_is_created_with_skip_and_managed_once_azure_lacks_it() {
    let mut world = created();
    assert_eq!(world.policy("rg"), "skip");
    assert_eq!(world.annotation("rg", aso::CREDENTIAL).unwrap(), "prod-aso-secret");
    assert!(matches!(world.readiness, Some(Readiness::Creating(_))));

    merge(world.get("rg"), &unready("AzureResourceNotFound"));
    assert_eq!(world.settle().policy("rg"), "manage");
    assert!(matches!(world.readiness, Some(Readiness::Creating(_))));
}

#[test]
fn an_error_from_azure_is_not_absence() {
    for reason in ["AuthorizationFailed", "SecretNotFound", "InternalServerError", "SubscriptionNotFound"] {
        let mut world = created();
        merge(world.get("rg"), &unready(reason));
        assert_eq!(world.settle().policy("rg"), "skip");
        assert_eq!(world.readiness, Some(Readiness::Failed(format!("ResourceGroup ns/rg: {reason}: said Azure"))));
    }
}

#[test]
fn an_existing_group_is_adopted_only_by_its_tag_in_azure() {
    for (owner, value, policy) in [("prod", "owned", "manage"), ("prod", "shared", "skip"), ("other", "owned", "skip")]
    {
        let mut world = created();
        world.get("rg")["status"] = group("rg")["status"].take();
        world.get("rg")["status"]["tags"] = json!({aso::owned_tag(owner): value, "cost-centre": "7"});
        assert_eq!(world.settle().policy("rg"), policy);
        assert_eq!(world.readiness, Some(Readiness::Ready));
        assert_eq!(world.get("rg")["spec"]["tags"]["cost-centre"] == "7", policy == "manage");
    }
}

#[test]
fn an_adopted_group_gets_the_clusters_credential_unless_it_names_one() {
    for (named, expected) in [(None, "prod-aso-secret"), (Some("their-own"), "their-own")] {
        for before in [json!({POLICY: "skip", STATE: null}), json!({STATE: null}), json!({})] {
            let object = annotated(annotated(group("rg"), before), json!({aso::CREDENTIAL: named}));
            let mut world = World::new(cluster(), [object]);
            assert_eq!(world.settle().policy("rg"), "manage");
            assert_eq!(world.annotation("rg", aso::CREDENTIAL).unwrap(), expected);
        }
    }
}

#[test]
fn a_group_that_the_default_credential_did_not_find_is_looked_for_again() {
    let mut world = created();
    let mut missing = unready("AzureResourceNotFound");
    missing["status"]["conditions"][0]["observedGeneration"] = 1.into();
    missing["metadata"] = json!({"annotations": {aso::CREDENTIAL: null}});
    merge(world.get("rg"), &missing);
    let spec = world.get("rg")["spec"].clone();
    world.pass();
    assert_ne!(world.get("rg")["spec"], spec, "only a new spec makes a new generation");
    world.get("rg")["metadata"]["generation"] = 2.into();
    assert_eq!(world.settle().policy("rg"), "skip");

    world.get("rg")["status"]["conditions"][0]["observedGeneration"] = 2.into();
    assert_eq!(world.settle().policy("rg"), "manage");
    assert_eq!(world.get("rg")["spec"], spec);
}

#[test]
fn a_users_group_that_vanishes_is_not_recreated_as_the_clusters() {
    let mut world = created();
    world.get("rg")["status"] = json!({"id": "/subscriptions/s1/resourceGroups/rg"});
    merge(world.get("rg"), &unready("AzureResourceNotFound"));
    assert_eq!(world.settle().policy("rg"), "skip");
}

#[test]
fn a_policy_set_after_adoption_stands() {
    for policy in ["skip", "detach-on-delete"] {
        let mut world = World::new(cluster(), [annotated(group("rg"), json!({STATE: null}))]);
        world.settle().get("rg")["metadata"]["annotations"][POLICY] = policy.into();
        assert_eq!(world.settle().policy("rg"), policy);
    }
}

#[test]
fn a_foreign_object_is_left_alone_and_counts_as_ready() {
    let mut earlier = group("rg");
    earlier["metadata"]["ownerReferences"][0]["uid"] = "an earlier cluster of this name".into();
    let claimed = with(earlier.clone(), json!({"metadata": {"labels": {aso::LEGACY_OWNER: "prod"}}}));
    for object in [foreign(group("rg")), earlier, claimed] {
        let mut world = World::new(with(cluster(), json!({"spec": {"additionalTags": {"a": "b"}}})), [object]);
        assert!(!world.pass());
        assert_eq!(world.readiness, Some(Readiness::Ready));
    }
}

#[test]
fn capzs_old_label_permits_a_takeover() {
    for (label, taken) in [("prod", true), ("other", false)] {
        let metadata = json!({"labels": {aso::LEGACY_OWNER: label}, "annotations": {STATE: null}});
        let mut world = World::new(cluster(), [with(foreign(group("rg")), json!({"metadata": metadata}))]);
        assert_eq!(world.settle().get("rg")["metadata"]["ownerReferences"][0]["uid"] == "infra", taken);
    }
}

#[test]
fn dropped_tags_go_and_foreign_ones_stay() {
    let ours = aso::owned_tag("prod");
    let tags = json!({"spec": {"tags": {"old": "1", "kept": "1", "theirs": "1", &ours: "owned"}}});
    let object = annotated(with(group("rg"), tags), json!({LAST_APPLIED_TAGS: r#"{"old":"1","kept":"1"}"#}));
    let wanted = json!({"spec": {"additionalTags": {"kept": "2", "new": "1", &ours: "shared"}}});
    let mut world = World::new(with(cluster(), wanted), [object]);
    assert_eq!(
        world.settle().get("rg")["spec"]["tags"],
        json!({"kept": "2", "new": "1", "theirs": "1", ours: "owned"})
    );
    assert_eq!(world.annotation("rg", LAST_APPLIED_TAGS).unwrap(), r#"{"kept":"2","new":"1"}"#);
}

#[test]
fn an_unreadable_record_of_tags_removes_none() {
    let object = annotated(with(group("rg"), json!({"spec": {"tags": {"a": "1"}}})), json!({LAST_APPLIED_TAGS: "{"}));
    assert_eq!(World::new(cluster(), [object]).settle().get("rg")["spec"]["tags"], json!({"a": "1"}));
}

#[test]
fn invalid_and_colliding_names_create_nothing() {
    for (main, network, complaint) in [("rg.", "", "ends with a period"), ("a_b", "a.b", "object name a-b")] {
        let cluster = with_network_group(with(cluster(), json!({"spec": {"resourceGroup": main}})), network);
        let mut world = World::new(cluster, []);
        assert!(world.settle().resources.is_empty());
        assert!(matches!(world.readiness, Some(Readiness::Failed(message)) if message.contains(complaint)));
    }
}

#[test]
fn an_error_outranks_progress() {
    let failing = with(group("net"), unready("LocationNotAvailable"));
    let mut world =
        World::new(with_network_group(cluster(), "net"), [with(group("rg"), unready("Reconciling")), failing]);
    assert!(matches!(world.settle().readiness, Some(Readiness::Failed(_))));
}

#[test]
fn nothing_happens_before_a_cluster_owns_the_object() {
    assert!(!World::new(foreign(cluster()), []).pass());
}

#[test]
fn every_policy_survives_a_pause() {
    for policy in [json!("manage"), json!("skip"), json!("detach-on-delete"), json!("other"), Value::Null] {
        let before = [annotated(group("rg"), json!({POLICY: policy})), child(&NETWORK, "vnet", "rg")];
        let mut world = World::new(cluster(), before.clone());
        world.facts.owner_paused = true;
        assert_eq!([world.settle().policy("rg"), world.policy("vnet")], ["skip", "skip"]);
        assert!(world.cluster["metadata"]["annotations"][BLOCK_MOVE].is_null());

        world.facts.owner_paused = false;
        assert_eq!(world.settle().resources, before);
        assert_eq!(world.cluster["metadata"]["annotations"][BLOCK_MOVE], "true");
    }
}

#[test]
fn a_wish_to_detach_made_during_a_pause_outlasts_it() {
    let mut world = World::new(annotated(cluster(), json!({PAUSED: ""})), [group("rg")]);
    world.settle().get("rg")["metadata"]["annotations"][POLICY] = "detach-on-delete".into();
    assert_eq!(world.settle().policy("rg"), "skip");
    world.cluster = cluster();
    assert_eq!(world.settle().policy("rg"), "detach-on-delete");
    assert_eq!(world.annotation("rg", PRE_PAUSE_POLICY), None);
}

#[test]
fn a_group_is_shielded_for_as_long_as_it_is_shared() {
    let mut world = World::new(cluster(), [group("rg")]);
    world.neighbours.push(neighbour(json!({"resourceGroup": "RG"})));
    assert_eq!(world.settle().policy("rg"), "detach-on-delete");
    world.neighbours.clear();
    assert_eq!(world.settle().policy("rg"), "manage");
}

#[test]
fn a_shared_network_without_a_policy_of_its_own_is_shielded_too() {
    let network = annotated(child(&NETWORK, "vnet", "rg"), json!({POLICY: null}));
    let mut world = World::new(cluster(), [group("rg"), network]);
    assert_eq!(world.settle().annotation("vnet", POLICY), None);
    let spec = json!({"resourceGroup": "next", "networkSpec": {"vnet": {"resourceGroup": "rg", "name": "vnet"}}});
    world.neighbours.push(neighbour(spec));
    assert_eq!(world.settle().policy("vnet"), "detach-on-delete");
}

#[test]
fn a_shield_that_a_user_overrides_is_not_set_back_to_manage() {
    let mut world = World::new(cluster(), [group("rg"), database(json!({"name": "rg"}))]);
    for policy in ["skip", "detach-on-delete"] {
        world.settle().get("rg")["metadata"]["annotations"][POLICY] = policy.into();
    }
    world.resources.pop();
    assert_eq!(world.settle().policy("rg"), "detach-on-delete");
}

#[test]
fn pruning_needs_the_opt_in() {
    let mut world = World::new(cluster(), [group("rg"), group("old")]);
    assert!(world.settle().deleted.is_empty());
    world.prune = true;
    assert_eq!(world.settle().deleted, [["old"]]);
}

#[test]
fn pruning_spares_a_group_in_any_doubt() {
    let renamed = with(group("old"), json!({"spec": {"azureName": "RG"}}));
    let cases = [
        (vec![renamed], vec![], "shared with this cluster's present spec"),
        (vec![group("old"), child(&NETWORK, "vnet", "old")], vec![], "it holds VirtualNetwork ns/vnet"),
        (vec![with(group("old"), json!({"status": {"tags": null}}))], vec![], "tagged"),
        (vec![group("old")], vec!["Machine m".to_owned()], "has machines"),
    ];
    for (stale, machines, why) in cases {
        let mut world = World::new(cluster(), stale.into_iter().chain([group("rg")]));
        (world.prune, world.facts.machines) = (true, machines);
        assert!(world.settle().deleted.is_empty(), "{why}");
        world.assert_said(why);
    }
}

#[test]
fn opting_out_releases_the_cluster_and_leaves_its_groups() {
    let mut world = World::new(annotated(cluster(), json!({MANAGED_BY: null})), [group("rg")]);
    assert!(world.settle().released);
    assert_eq!(world.resources, [group("rg")]);
}
