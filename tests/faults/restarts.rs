//! Replicas that come and go.

use serde_json::json;

use super::cluster::{Cluster, lease};
use super::peer::{Peer, assert_denies, dial, head, review};
use super::standalone::{Files, Standalone};
use super::traffic::Traffic;
use crate::sandbox::{Http, Launch, Relay, Signal, eventually};

#[test]
fn on_sigterm_it_turns_unready_releases_its_lease_and_keeps_serving_until_a_second_signal() {
    let cluster = Cluster::installed(&json!({"reconcilers": {"quotaExpiry": {"enabled": true}}}));
    let replica = cluster.start_replica(&Launch::default().arg("--shutdown-delay=1h"));
    let leads = || cluster.admin().get(&lease()).body["spec"]["holderIdentity"] == replica.name();
    eventually("the replica leads", leads);

    replica.signal(Signal::TERM);
    eventually("the replica is unready", || !replica.is_ready());
    eventually("the Lease is released", || !leads());
    Http::plain(replica.admin_address()).get("/healthz").ok();
    assert_eq!(cluster.admin().delete(&cluster.protected_map()).code, 403);

    let (mut peer, body) = (Peer::connect(replica.address(), &cluster.ca_bundle()).unwrap(), review("{}"));
    peer.send(&(head(body.len()) + &body)).unwrap();
    let answer = peer.last_words();
    assert!(answer.starts_with("HTTP/1.1 200") && answer.contains("connection: close"), "{answer}");

    replica.signal(Signal::TERM);
    assert!(!replica.wait_exit().success());
}

#[test]
fn a_review_under_way_is_answered_after_the_port_has_closed() {
    let server = Standalone::start(Files::new(), &[]);
    let (mut peer, idle, body) = (server.peer(), server.peer(), review("{}"));
    peer.send(&(head(body.len()) + &body[..10])).unwrap();

    server.signal(Signal::TERM);
    eventually("the port is closed", || dial(server.address).is_err());
    peer.send(&body[10..]).unwrap();
    let answer = peer.last_words();
    assert_denies(&serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap());

    assert!(server.wait_exit().success());
    assert_eq!(idle.last_words(), "");
    assert!(!server.logs().contains("gave up"), "{}", server.logs());
}

#[test]
fn a_rolling_restart_under_load_fails_no_request() {
    let cluster = Cluster::running(&json!({"replicaCount": 2, "reconcilers": {"quotaExpiry": {"enabled": true}}}));
    let traffic = Traffic::deletions(&cluster);
    cluster.roll(&Launch::default());
    traffic.flow();
    eventually("a new replica leads", || {
        let lease = cluster.admin().get(&lease()).ok();
        cluster.replicas().iter().any(|replica| lease["spec"]["holderIdentity"] == replica.name())
    });
}

#[test]
fn a_replica_that_cannot_reach_the_cluster_stays_alive_and_unready_until_it_can() {
    let cluster = Cluster::installed(&json!({}));
    let cable = Relay::to(cluster.api_server());
    cable.cut();
    let replica = cluster.spawn_replica(&Launch::default().api_server(cable.address()));
    let admin = Http::plain(replica.admin_address());
    replica.wait_until("it complains", || replica.logs().contains("cannot maintain the certificates"));
    replica.wait_until("it is alive", || admin.get("/healthz").is_ok());
    let readiness = admin.get("/readyz");
    assert_eq!((readiness.code, readiness.message()), (503, "waiting for a certificate that the caBundle trusts\n"));

    cable.restore();
    replica.wait_ready();
    let precious = cluster.protected_map();
    cluster.wait_guarded(&precious);

    // Going unready now would turn a broken link into an outage.
    cable.cut();
    assert!(replica.is_ready());
    assert_eq!(cluster.admin().delete(&precious).code, 403);
}
