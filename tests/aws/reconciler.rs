//! `reconcilers.awsGC`, from a Cluster's deletion to the release of the finalizer.

use serde_json::{Value, json};

use super::capa::{self, CONTROL_PLANE, CORE, INFRASTRUCTURE, Workload};
use super::cloud::{Cloud, OWNED, SERVICE, ids, leftovers};
use super::proxy::Answer;
use crate::sandbox::{Helm, eventually, merged, object, render};

const ENABLED: &str = "aws.cluster.x-k8s.io/external-resource-gc";
const TASKS: &str = "aws.cluster.x-k8s.io/external-resource-tasks-gc";

#[test]
fn a_move_an_opt_out_and_external_management_release_without_a_sweep() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    leftovers(&cloud);
    for (key, value, why) in [
        ("clusterctl.cluster.x-k8s.io/delete-for-move", "", "clusterctl is moving it"),
        (ENABLED, "false", "opted out"),
        ("cluster.x-k8s.io/managed-by", "terraform", "externally managed"),
    ] {
        let workload = Workload::new(&sandbox, &cloud);
        workload.annotate(key, value);
        workload.delete();
        workload.wait_released();
        workload.wait_event("CollectionSkipped", why);
    }
    assert!(cloud.calls_of("DescribeLoadBalancers").is_empty());
}

#[test]
fn a_pause_deletes_nothing_until_it_is_lifted() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let doomed = leftovers(&cloud);
    let workload = Workload::new(&sandbox, &cloud);
    workload.pause(true);
    workload.delete();
    workload.assert_stalled(&cloud, "CollectionWaiting", "paused");
    let lost = cloud.lost_to(|| {
        workload.pause(false);
        workload.wait_released();
    });
    assert_eq!(lost, doomed);
}

#[test]
fn a_pause_stops_a_sweep_that_is_under_way() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    leftovers(&cloud);
    let workload = Workload::new(&sandbox, &cloud);
    cloud.answer("DeleteTargetGroup", .., Answer::Never);
    workload.delete();
    eventually("the sweep reaches the target groups", || !cloud.calls_of("DeleteTargetGroup").is_empty());
    workload.pause(true);
    workload.wait_event("CollectionWaiting", "paused");
    assert!(cloud.calls_of("DeleteNetworkInterface").is_empty());
}

#[test]
fn nothing_is_deleted_until_the_cluster_its_control_plane_and_its_machines_have_gone() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let (admin, doomed) = (sandbox.admin(), leftovers(&cloud));
    let workload = Workload::new(&sandbox, &cloud);
    let infrastructure = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "AWSMachine", "name": "left"});
    let machine =
        json!({"clusterName": "prod", "bootstrap": {"dataSecretName": "x"}, "infrastructureRef": infrastructure});
    let survivors = [
        (CONTROL_PLANE, "KubeadmControlPlane", json!({})),
        (CORE, "Machine", machine.clone()),
        (CORE, "MachinePool", json!({"clusterName": "prod", "template": {"spec": machine}})),
        (INFRASTRUCTURE, "AWSMachine", json!({"instanceType": "t3.small"})),
        (INFRASTRUCTURE, "AWSMachinePool", json!({"awsLaunchTemplate": {}, "minSize": 1, "maxSize": 1})),
        (INFRASTRUCTURE, "AWSManagedMachinePool", json!({})),
    ]
    .map(|(api, kind, spec)| {
        let details = json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "prod"}}, "spec": spec});
        admin.create(&merged(object(api, kind, &workload.namespace, "plane"), details)).ok()
    });
    let node = cloud.instance(&[OWNED], &cloud.security_group(&[]));

    admin.delete(&workload.object).ok();
    workload.assert_stalled(&cloud, "CollectionWaiting", "its Cluster prod is not being deleted");
    admin.delete(&workload.cluster).ok();
    admin.patch(&workload.cluster, json!({"metadata": {"finalizers": null}})).ok();
    for survivor in &survivors {
        let kind = survivor["kind"].as_str().unwrap();
        workload.assert_stalled(&cloud, "CollectionWaiting", &format!("still has {kind} plane"));
        admin.delete(survivor).ok();
        workload.annotate("example.com/hurry", kind);
    }
    workload.assert_stalled(&cloud, "CollectionRefused", &node);
    let lost = cloud.lost_to(|| {
        cloud.terminate(&node);
        workload.wait_released();
    });
    assert!(lost.is_superset(&doomed), "{lost:?}");
}

#[test]
fn a_denied_listing_deletes_nothing_and_keeps_the_finalizer() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let doomed = leftovers(&cloud);
    let workload = Workload::new(&sandbox, &cloud);
    cloud.answer("GetResources", .., Answer::Error(400, "AccessDeniedException"));
    cloud.answer("DescribeSecurityGroups", .., Answer::Error(403, "UnauthorizedOperation"));
    workload.delete();
    workload.assert_stalled(&cloud, "CollectionFailed", "ec2:DescribeSecurityGroups: UnauthorizedOperation");
    let lost = cloud.lost_to(|| {
        cloud.heal();
        workload.wait_released();
    });
    assert_eq!(lost, doomed);
    assert!(cloud.calls_of("DescribeCluster").is_empty());
}

#[test]
fn events_name_what_will_not_go_and_the_finalizer_stays_until_it_does() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let (group, balancer) = (cloud.security_group(&[OWNED]), cloud.classic_balancer(&[OWNED, SERVICE], &[]));
    let workload = Workload::new(&sandbox, &cloud);
    cloud.answer("DeleteLoadBalancer", .., Answer::Error(400, "OperationNotPermitted"));
    cloud.answer("DeleteSecurityGroup", .., Answer::Error(400, "DependencyViolation"));
    workload.delete();
    workload.wait_event("CollectionFailed", &format!("{balancer}: elasticloadbalancing:DeleteLoadBalancer: Operation"));
    workload.wait_event("CollectionWaiting", &group);
    workload.wait_event("CollectionBlocked", "ec2:DeleteSecurityGroup: DependencyViolation");
    assert!(workload.is_held());
    let lost = cloud.lost_to(|| {
        cloud.heal();
        workload.annotate("example.com/hurry", "up");
        workload.wait_released();
    });
    assert_eq!(lost, ids([&group, &balancer]));
}

#[test]
fn an_unreadable_annotation_deletes_nothing_and_a_task_list_narrows_the_sweep() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let target_group = cloud.target_group(&[OWNED, SERVICE]);
    cloud.classic_balancer(&[OWNED, SERVICE], &[&cloud.security_group(&[OWNED])]);
    let workload = Workload::new(&sandbox, &cloud);
    workload.annotate(ENABLED, "no");
    workload.wait_event("CollectionRefused", "Deleting this cluster would hang");
    workload.annotate(TASKS, "");
    workload.delete();
    workload.assert_stalled(&cloud, "CollectionRefused", &format!("Deleting nothing: the annotation {ENABLED}"));
    workload.annotate(ENABLED, Value::Null);
    workload.assert_stalled(&cloud, "CollectionRefused", &format!("Deleting nothing: the annotation {TASKS}"));
    let lost = cloud.lost_to(|| {
        workload.annotate(TASKS, "security-group,target-group");
        workload.wait_released();
    });
    assert_eq!(lost, ids([&target_group]));
}

#[test]
fn an_eks_cluster_is_collected_under_its_eks_name_once_eks_has_lost_it() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let balancer = cloud.classic_balancer(&[("kubernetes.io/cluster/team_prod", "owned"), SERVICE], &[]);
    leftovers(&cloud);
    cloud.create_eks("team_prod");
    let eks =
        json!({"apiVersion": CONTROL_PLANE, "kind": "AWSManagedControlPlane", "spec": {"eksClusterName": "team_prod"}});
    let workload = Workload::with(&sandbox, &cloud, eks).held();
    workload.delete();
    workload.assert_stalled(&cloud, "CollectionWaiting", "the EKS cluster team_prod still exists");
    let lost = cloud.lost_to(|| {
        cloud.delete_eks("team_prod");
        workload.wait_released();
    });
    assert_eq!(lost, ids([&balancer]));
}

#[test]
fn a_namesake_in_the_same_vpc_refuses_the_sweep_until_it_is_deleted_too() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let elsewhere = cloud.another_vpc();
    let (doomed, _) = (leftovers(&cloud), leftovers(&elsewhere));
    let [first, second, _] = [&cloud, &cloud, &elsewhere].map(|cloud| Workload::new(&sandbox, cloud));
    first.delete();
    first.assert_stalled(
        &cloud,
        "CollectionRefused",
        &format!("{}/infrastructure also goes by prod", second.namespace),
    );
    let lost = cloud.lost_to(|| {
        second.delete();
        second.wait_released();
        first.wait_released();
    });
    assert_eq!(lost, doomed);
}

#[test]
fn a_cluster_that_never_got_a_vpc_is_let_go_only_if_nothing_bears_its_name() {
    let (sandbox, cloud) = (capa::shared(), Cloud::new());
    let deleted_without_vpc = || {
        let workload = Workload::with(&sandbox, &cloud, json!({"spec": {"network": {"vpc": {"id": ""}}}})).held();
        workload.delete();
        workload
    };
    deleted_without_vpc().wait_released();
    leftovers(&cloud);
    deleted_without_vpc().assert_stalled(&cloud, "CollectionRefused", "VPC is unknown");
}

#[test]
fn the_roles_grant_one_write_verb_and_none_in_a_dry_run() {
    let verbs = |settings: Value| {
        let objects = render(Helm::V4, &json!({"reconcilers": {"awsGC": settings}})).unwrap();
        let roles = objects.iter().filter(|object| object["metadata"]["name"] == "holdfast-aws-gc");
        let rules = roles.filter_map(|role| role["rules"].as_array()).flatten();
        rules.flat_map(|rule| rule["verbs"].as_array().unwrap()).map(|verb| verb.as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(ids([]), verbs(json!({"enabled": false})));
    assert_eq!(ids(["get", "list", "watch"]), verbs(json!({"enabled": true, "dryRun": true})));
    assert_eq!(ids(["get", "list", "patch", "watch"]), verbs(json!({"enabled": true})));
}
