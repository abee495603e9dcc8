//! The sweep while AWS denies, throttles, lags and holds on.

use std::net::TcpListener;

use serde_json::json;

use super::cloud::{CAPA, Cloud, OWNED, SERVICE, SHARED, holdfast, ids, leftovers};
use super::proxy::Answer;
use crate::sandbox::Output;

fn collect(cloud: &Cloud) -> Output {
    let output = cloud.gc(&["--delete"]);
    assert_eq!(output.code, 0, "{output}");
    output
}

#[test]
fn a_denied_listing_deletes_nothing() {
    let cloud = Cloud::new();
    leftovers(&cloud);
    let listings =
        "LoadBalancers TargetGroups Tags TargetHealth SecurityGroups NetworkInterfaces Volumes Instances Cluster";
    for action in listings.split(' ').map(|listed| format!("Describe{listed}")) {
        let named = format!("{action}: AccessDenied");
        cloud.heal();
        cloud.inject(move |call| (call.action == action).then_some(Answer::Error(403, "AccessDenied")));
        let output = cloud.gc(&["--delete"]);
        assert!(output.code == 2 && output.stderr.contains(&named), "{output}");
    }
    cloud.assert_untouched();

    // EKS, still denied, is not asked about a name that it would refuse.
    holdfast(&["gc", "aws", "--cluster=prod.example.com", "--region", cloud.region, "--vpc", &cloud.vpc]).run().ok();
}

#[test]
fn describe_alone_is_enough_when_the_tagging_api_is_denied_or_unreachable() {
    let cloud = Cloud::new();
    leftovers(&cloud.another_vpc());
    let hangs_up = TcpListener::bind("127.0.0.1:0").unwrap();
    let unreachable = format!("http://{}", hangs_up.local_addr().unwrap());
    std::thread::spawn(move || hangs_up.incoming().for_each(drop));
    cloud.answer("GetResources", .., Answer::Error(400, "AccessDeniedException"));

    let gc = || cloud.gc_command(&["--delete"]);
    for (run, is_denied) in
        [(gc(), true), (gc().env("AWS_ENDPOINT_URL_RESOURCE_GROUPS_TAGGING_API", unreachable), false)]
    {
        let doomed = leftovers(&cloud);
        let lost = cloud.lost_to(|| {
            let output = run.run();
            assert!(output.code == 0 && output.stderr.contains("using Describe calls alone"), "{output}");
            assert_eq!(output.stderr.contains("AccessDeniedException"), is_denied, "{output}");
        });
        assert_eq!(lost, doomed);
    }
}

#[test]
fn a_stale_page_neither_dooms_nor_hides_nor_holds_anything() {
    let cloud = Cloud::new();
    let doomed = leftovers(&cloud);
    let (retagged, prefix) =
        (cloud.classic_balancer(&[SHARED, SERVICE], &[]), format!("{}:123456789012", cloud.region));
    let arns = [
        format!("arn:aws:elasticloadbalancing:{prefix}:loadbalancer/{retagged}"),
        format!("arn:aws:elasticloadbalancing:{prefix}:loadbalancer/net/long-gone/0123456789abcdef"),
        format!("arn:aws:ec2:{prefix}:security-group/sg-0123456789abcdef0"),
        format!("arn:aws:ec2:{prefix}:elastic-ip/eipalloc-1"),
        "not an ARN".to_owned(),
    ];
    let tags = [OWNED, SERVICE].map(|(key, value)| json!({"Key": key, "Value": value}));
    let page = json!({"ResourceTagMappingList": arns.map(|arn| json!({"ResourceARN": arn, "Tags": tags}))});
    cloud.answer("GetResources", .., Answer::Body(page.to_string()));

    let lost = cloud.lost_to(|| {
        let table = collect(&cloud).stdout;
        assert!(
            table.contains("eipalloc-1") && table.contains("not an ARN") && !table.contains("long-gone"),
            "{table}"
        );
    });
    assert_eq!(lost, doomed);
}

#[test]
fn empty_pages_are_followed_and_an_expired_one_restarts_the_listing() {
    let cloud = Cloud::new();
    let doomed = leftovers(&cloud);
    let page = json!({"ResourceTagMappingList": [], "PaginationToken": "old"});
    cloud.answer("GetResources", ..1, Answer::Body(page.to_string()));
    cloud.inject(|call| {
        let page = |element: &str| Answer::Body(format!("<{0}Response>{element}</{0}Response>", call.action));
        match &*call.action {
            "GetResources" if call.body.contains("\"old\"") => {
                Some(Answer::Error(400, "PaginationTokenExpiredException"))
            }
            _ if call.body.contains("=second") => None,
            "DescribeSecurityGroups" | "DescribeNetworkInterfaces" => Some(page("<nextToken>second</nextToken>")),
            "DescribeTargetGroups" => {
                Some(page("<DescribeTargetGroupsResult><NextMarker>second</NextMarker></DescribeTargetGroupsResult>"))
            }
            _ => None,
        }
    });
    assert_eq!(cloud.lost_to(|| assert!(!collect(&cloud).stderr.contains("warning"))), doomed);
    let listings = cloud.calls_of("GetResources");
    assert!(listings[1].body.contains("\"old\"") && listings[2].body == listings[0].body, "{listings:#?}");
}

#[test]
fn a_balancer_that_vanishes_does_not_fail_its_batch() {
    let cloud = Cloud::new();
    let (vanishing, doomed) = (cloud.classic_balancer(&[], &[]), cloud.classic_balancer(&[OWNED, SERVICE], &[]));
    cloud.inject(move |call| call.body.contains(&vanishing).then_some(Answer::Error(400, "LoadBalancerNotFound")));
    assert_eq!(cloud.lost_to(|| drop(collect(&cloud))), ids([&doomed]));
}

#[test]
fn throttling_dependencies_and_expired_credentials_are_outlasted() {
    let cloud = Cloud::new();
    let doomed = leftovers(&cloud);
    cloud.answer("GetResources", ..1, Answer::Error(400, "ThrottledException"));
    cloud.answer("DescribeSecurityGroups", ..1, Answer::Error(503, "RequestLimitExceeded"));
    // The second survey outlasts the SDK's own retries.
    cloud.answer("DescribeVolumes", 1..4, Answer::Error(503, "RequestLimitExceeded"));
    cloud.answer("DeleteLoadBalancer", ..3, Answer::Error(400, "Throttling"));
    cloud.answer("DeleteNetworkInterface", ..1, Answer::Error(400, "RequestExpired"));
    cloud.answer("DeleteTargetGroup", ..1, Answer::Error(400, "TargetGroupNotFound"));
    cloud.answer("DeleteSecurityGroup", ..4, Answer::Error(400, "DependencyViolation"));
    assert_eq!(cloud.lost_to(|| assert!(collect(&cloud).stderr.contains("DependencyViolation"))), doomed);
}

#[test]
fn a_balancer_that_cannot_be_deleted_keeps_working_and_the_rest_goes() {
    let cloud = Cloud::new();
    let doomed = leftovers(&cloud);
    let (group, nodes) = (cloud.security_group(&[OWNED]), cloud.security_group(&[CAPA]));
    cloud.allow("Ingress", &nodes, &group);
    let balancer = cloud.balancer("application", &[OWNED, SERVICE], &[&group]);
    cloud.forward(&balancer, &cloud.target_group(&[OWNED, SERVICE]));
    cloud.inject(move |call| {
        (call.is_write() && call.body.contains(&balancer)).then_some(Answer::Error(400, "OperationNotPermitted"))
    });

    // Waiting cannot help, so it must not wait.
    let lost = cloud.lost_to(|| {
        let output = cloud.gc(&["--delete", "--timeout=24h"]);
        assert!(output.code == 1 && output.stdout.contains("OperationNotPermitted"), "{output}");
        assert!(output.stderr.contains("9 deleted, 3 left"), "{output}");
    });
    assert_eq!(lost, doomed);
    assert_eq!(cloud.peers(&nodes), ids([&group]));
}

#[test]
fn the_interface_of_a_deleted_balancer_is_waited_for_and_never_deleted() {
    let cloud = Cloud::new();
    let group = cloud.security_group(&[OWNED]);
    let interface = format!(
        "<networkInterfaceId>eni-1</networkInterfaceId><description>ELB gone</description><vpcId>{}</vpcId>\
         <status>available</status><requesterManaged>true</requesterManaged>\
         <groupSet><item><groupId>{group}</groupId></item></groupSet>",
        cloud.vpc
    );
    let set = format!("<networkInterfaceSet><item>{interface}</item></networkInterfaceSet>");
    let page = format!("<DescribeNetworkInterfacesResponse>{set}</DescribeNetworkInterfacesResponse>");
    cloud.answer("DescribeNetworkInterfaces", ..2, Answer::Body(page));
    assert!(cloud.gc(&[]).ok().contains("AWS has yet to remove network-interface eni-1 (ELB gone)"));
    assert_eq!(cloud.lost_to(|| drop(collect(&cloud))), ids([&group]));
    assert!(cloud.calls_of("DeleteNetworkInterface").is_empty());
}

#[test]
fn it_gives_up_at_the_timeout_and_says_what_is_left() {
    let cloud = Cloud::new();
    let group = cloud.security_group(&[OWNED]);
    cloud.answer("DeleteSecurityGroup", .., Answer::Error(400, "DependencyViolation"));
    let output = cloud.gc(&["--delete", "--timeout=1s"]);
    assert!(output.code == 1 && output.stdout.contains(&group) && output.stderr.contains("Not finished"), "{output}");
}

#[test]
fn an_unhealthy_address_keeps_its_balancer_only_if_an_instance_has_it() {
    let cloud = Cloud::new();
    let neighbour = cloud.instance(&[("kubernetes.io/cluster/stage", "owned")], &cloud.security_group(&[]));
    let address = cloud.private_address(&neighbour);
    let (balancer, target_group) =
        (cloud.balancer("application", &[OWNED, SERVICE], &[]), cloud.target_group(&[OWNED, SERVICE]));
    cloud.forward(&balancer, &target_group);
    // moto calls every target healthy.
    let unhealthy = |address: &str| {
        let health = format!(
            "<DescribeTargetHealthResponse><DescribeTargetHealthResult><TargetHealthDescriptions><member>\
             <Target><Id>{address}</Id></Target><TargetHealth><State>unhealthy</State></TargetHealth>\
             </member></TargetHealthDescriptions></DescribeTargetHealthResult></DescribeTargetHealthResponse>"
        );
        cloud.heal();
        cloud.answer("DescribeTargetHealth", .., Answer::Body(health));
    };

    unhealthy(&address);
    let output = cloud.gc(&["--delete"]);
    assert!(output.code == 1 && output.stdout.contains(&format!("still sends traffic to {address}")), "{output}");
    cloud.assert_untouched();

    unhealthy("10.0.200.1");
    assert_eq!(cloud.lost_to(|| drop(collect(&cloud))), ids([&balancer, &target_group]));
}
