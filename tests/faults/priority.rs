//! Holdfast's own share of the API server.

use serde_json::json;

use super::cluster::Cluster;
use crate::sandbox::{Helm, NAME, eventually, object};

/// How many requests the API server has run at Holdfast's level.
fn dispatched(cluster: &Cluster) -> f64 {
    let metrics = cluster.admin().request("GET", "/metrics", None);
    let series =
        format!("apiserver_flowcontrol_dispatched_requests_total{{flow_schema=\"{NAME}\",priority_level=\"{NAME}\"}} ");
    metrics.message().lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap_or(0.0)
}

#[test]
fn its_reads_run_at_a_priority_level_of_their_own_unless_that_is_turned_off() {
    let cluster = Cluster::running(&json!({}));
    let (admin, namespace) = (cluster.admin(), object("v1", "Namespace", "", &cluster.namespace("priority")));
    let before = dispatched(&cluster);
    admin.dry_run(&namespace).ok();
    eventually("the namespace's contents were read at that level", || dispatched(&cluster) > before);

    let parts = ["FlowSchema", "PriorityLevelConfiguration"];
    let exist = || parts.map(|kind| admin.exists(&object("flowcontrol.apiserver.k8s.io/v1", kind, "", NAME)));
    cluster.release(Helm::V4).upgrade(&json!({"priorityLevel": {"enabled": false}})).ok();
    assert_eq!(exist(), [false; 2]);
    cluster.release(Helm::V4).upgrade(&json!({"priorityLevel": null})).ok();
    assert_eq!(exist(), [true; 2]);
}
