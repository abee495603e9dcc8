//! The inventory stays right while the cluster changes under it.

use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Crd, Helm, Launch, Relay, Sandbox, eventually, object};

/// An owner with a protected object of `kind` under it.
fn family(sandbox: &Sandbox, api_version: &str, kind: &str) -> (Value, Value) {
    let ns = sandbox.namespace("family");
    let owner = config_map(&ns, "owner").create(sandbox);
    let child = object(api_version, kind, &ns, "child").protected().owned_by(&[&owner]).create(sandbox);
    (owner, child)
}

fn gauge(sandbox: &Sandbox, name: &str) -> f64 {
    sandbox.replica().metric(&format!("holdfast_inventory_{name}"), &[])
}

#[test]
fn it_is_complete_when_ready_and_catches_up_after_lost_watches_and_restarts() {
    let sandbox = Sandbox::bare();
    let (parent, early) = family(&sandbox, "v1", "Secret");
    let grandparent =
        object("v1", "ServiceAccount", early["metadata"]["namespace"].as_str().unwrap(), "top").create(&sandbox);
    sandbox.admin().patch(&parent, owned_by(&[&grandparent])).ok();
    sandbox.release(Helm::V4).install(&json!({"protection": {"exempt": {"users": ["break-glass"]}}})).ok();
    let relay = Relay::to(sandbox.api_server());

    relay.freeze();
    let replica = sandbox.spawn_replica(&Launch::default().api_server(relay.address()));
    eventually("it listens", || crate::sandbox::Http::plain(replica.admin_address()).get("/healthz").is_ok());
    assert!(!replica.is_ready());
    relay.restore();
    replica.wait_ready();
    assert_eq!((gauge(&sandbox, "synced"), gauge(&sandbox, "objects")), (1.0, 3.0));
    wait_refused(&sandbox, &grandparent);

    relay.cut();
    let (unseen, _) = family(&sandbox, "v1", "Secret");
    sandbox.admin().impersonate("break-glass", &["developers"]).delete(&early).ok();
    // The new API server has no history, so every watch has expired.
    sandbox.restart_api_server();
    relay.restore();
    wait_refused(&sandbox, &unseen);
    eventually("the deleted object and its ancestors are forgotten", || gauge(&sandbox, "objects") == 2.0);
    eventually("everything is readable again", || gauge(&sandbox, "unreadable_resources") == 0.0);

    // Upkeep goes on in the background, and may spoil some rounds. A call for each deletion would spoil them all.
    let ns = sandbox.namespace("ordinary");
    let mut roots = vec![grandparent];
    eventually("deletions that reach nothing protected make no call", || {
        roots.extend(["a", "b", "c"].map(|name| config_map(&ns, name).create(&sandbox)));
        let start = jiff::Timestamp::now();
        roots.drain(..).for_each(|root| drop(sandbox.alice().delete(&root).ok()));
        let calls: Vec<_> = sandbox.calls().into_iter().filter(|call| call.received >= start).collect();
        if calls.is_empty() { Ok(()) } else { Err(format!("{calls:?}")) }
    });
}

#[test]
fn crds_come_and_go_in_more_numbers_than_one_connection_can_watch() {
    let sandbox = Sandbox::start(json!({}));
    let crds: Vec<_> = (0..60).map(|n| Crd::new(&format!("g{n}.example.com/v1"), "Thing", "things").build()).collect();
    sandbox.install_crds(&crds);
    for round in 0..2 {
        let (owner, child) = family(&sandbox, "g59.example.com/v1", "Thing");
        wait_refused(&sandbox, &owner);
        eventually("both are in the inventory", || gauge(&sandbox, "objects") == 2.0);

        sandbox.alice().confirm(&child);
        sandbox.alice().delete(&crds[59]).ok();
        wait_gone(&sandbox, &crds[59]);
        eventually(&format!("round {round} is forgotten"), || gauge(&sandbox, "objects") == 0.0);
        sandbox.alice().delete(&owner).ok();
        sandbox.install_crds(&crds[59..]);
    }
    eventually("nothing is unreadable", || gauge(&sandbox, "unreadable_resources") == 0.0);
}

#[test]
fn narrowed_rights_a_forbidden_resource_and_a_dead_api_block_nothing_else() {
    let sandbox = Sandbox::bare();
    let (admin, alice) = (sandbox.admin(), sandbox.alice());
    sandbox
        .release(Helm::V4)
        .install(&json!({"protection": {"watchedResources": ["configmaps", "secrets", "services"]}}))
        .ok();
    let mut role = admin.get(&object("rbac.authorization.k8s.io/v1", "ClusterRole", "", "holdfast-read")).ok();
    role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"] != json!(["services"]));
    admin.replace(&role).ok();
    let spec = json!({
        "group": "dead.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "absent"},
    });
    object("apiregistration.k8s.io/v1", "APIService", "", "v1.dead.example.com")
        .with(json!({"spec": spec}))
        .create(&sandbox);
    sandbox.start_replicas(&Launch::default());

    eventually("both gaps are counted", || gauge(&sandbox, "unreadable_resources") == 2.0);
    mentions(&sandbox.replica().logs(), &["dead.example.com/v1", "services is forbidden"]);
    let (owner, child) = family(&sandbox, "v1", "Secret");
    wait_refused(&sandbox, &owner);
    refused(alice.delete(&namespace(child["metadata"]["namespace"].as_str().unwrap())), &["Secret child"]);

    // What is not watched is left out of cascades, and its own review still stands.
    let (owner, unwatched) = family(&sandbox, "v1", "ServiceAccount");
    refused(alice.delete(&unwatched), &[]);
    let reply = alice.dry_run(&namespace(owner["metadata"]["namespace"].as_str().unwrap()));
    mentions(&reply.warnings.concat(), &["cannot read dead.example.com/v1, services"]);
    reply.ok();
    assert!(sandbox.calls().iter().all(|call| call.code != 403 || call.resource == "services"));
}
