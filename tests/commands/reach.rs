//! `check` and `confirm` show all that a deletion takes, although none of it is protected.

use serde_json::json;

use super::items;
use crate::admission::world::*;
use crate::safeguards::{Kind, finalized, pool, provision};

#[test]
fn a_namespace_shows_its_volumes_its_finalizers_the_rest_its_reason_and_the_cluster() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("reach"));
    alice.patch(&namespace(&ns), annotation("holdfast.dev/reason", "the shop")).ok();
    claim(&ns, "orders").create(&sandbox);
    provision(&sandbox, &ns, "orders");
    bound_volume(&sandbox, &ns, "Retain");
    finalized(Kind::namespaced(&sandbox, "reach", "Bucket").object(&ns, "backups")).create(&sandbox);
    secret(&ns, "key").create(&sandbox);

    let reach = format!(
        "  reason: \"the shop\"
  takes 2 volumes, 101Gi: orders (100Gi), data (1Gi, retained)
  takes 1 object with a finalizer: Bucket {ns}/backups
  takes 2 other objects
"
    );
    let cluster = format!("Cluster: https://{} (context alice)\n", sandbox.api_server());
    let checked = alice.holdfast(&["check", "ns", &ns]);
    assert_eq!((checked.stdout, &checked.stderr), (format!("Namespace {ns}: passes\n{reach}"), &cluster));
    mentions(&alice.holdfast(&["confirm", "ns", &ns]).failed(), &[&cluster, &reach, "--yes"]);

    let reach = &items(&alice.holdfast(&["check", "ns", &ns, "-o", "json"]))[0]["reach"];
    assert_eq!([&reach["volumes"][0]["bytes"], &reach["others"]], [&json!(100_u64 << 30), &json!(2)]);
}

#[test]
fn a_pool_shows_its_nodes_unless_it_orphans_them() {
    let sandbox = cluster();
    let (alice, (pools, pool, ..)) = (sandbox.alice(), pool(&sandbox, "shown", 2));
    let target = pools.target(&pool);
    let reach = "  takes 2 Nodes: shown-0, shown-1\n  takes 2 other objects\n";
    mentions(&alice.holdfast(&["confirm", &target]).failed(), &[reach]);
    assert_eq!(alice.holdfast(&["check", &target]).ok(), format!("Pool workers: passes\n{reach}"));
    assert_eq!(alice.holdfast(&["check", &target, "--cascade=orphan"]).ok(), "Pool workers: passes\n");
}

#[test]
fn an_owner_shows_its_namespaces_and_why_their_contents_matter() {
    let sandbox = cluster();
    let (alice, tenants) = (sandbox.alice(), Kind::cluster_scoped(&sandbox, "reach", "Tenant"));
    let tenant = tenants.object("", "acme").create(&sandbox);
    let [small, large] = ["small", "large"].map(|prefix| sandbox.namespace(prefix));
    bound_volume(&sandbox, &small, "Delete");
    claim(&large, "data").protected().with(annotation("holdfast.dev/reason", "the only copy")).create(&sandbox);
    provision(&sandbox, &large, "data");
    [&small, &large].into_iter().for_each(|ns| drop(alice.patch(&namespace(ns), owned_by(&[&tenant])).ok()));
    wait_refused(&sandbox, &tenant);

    let prompt = alice.holdfast(&["confirm", &tenants.target(&tenant), "--cascade"]).failed();
    let lines = [
        format!("reason of PersistentVolumeClaim {large}/data: \"the only copy\""),
        format!("takes 2 volumes, 101Gi: {large}/data (100Gi), {small}/data (1Gi)"),
        format!("takes 2 namespaces: {large}, {small}"),
    ];
    mentions(&prompt, &lines.each_ref().map(String::as_str));
}
