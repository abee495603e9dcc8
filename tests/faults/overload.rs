//! Peers that stall, flood or send too much, while ordinary reviews go on.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::json;

use super::cluster::Cluster;
use super::peer::{PATH, Peer, assert_denies, dial, head, review, review_of_length, until_closed};
use super::standalone::{Files, JSON, Standalone};
use super::traffic::Traffic;
use crate::sandbox::{Authority, Helm, Http, Launch, SERVICE_HOST, authority, eventually, runtime};

const MIB: usize = 1 << 20;
const BODY_LIMIT: usize = 32 * MIB;
const SEATS: usize = 512;

#[test]
fn a_body_of_32_mib_is_reviewed_and_one_byte_more_is_refused() {
    let server = Standalone::start(Files::new(), &[]);
    assert_denies(&server.review(review_of_length(BODY_LIMIT)).ok());

    let mut announcing = server.peer();
    announcing.send(&head(BODY_LIMIT + 1)).unwrap();
    // A client that sends everything before it reads must get the answer too.
    let mut persisting = server.peer();
    persisting.send(&(head(BODY_LIMIT + 1) + &review_of_length(BODY_LIMIT + 1))).unwrap();
    let mut chunking = server.peer();
    let head = head(0).replace("content-length: 0", "transfer-encoding: chunked");
    chunking.send(&format!("{head}{:x}\r\n{}\r\n0\r\n\r\n", BODY_LIMIT + 1, review_of_length(BODY_LIMIT + 1))).unwrap();

    for peer in [announcing, persisting, chunking] {
        let answer = peer.last_words();
        assert!(answer.starts_with("HTTP/1.1 413") && answer.ends_with("limit of 32 MiB\n"), "{answer}");
    }
    assert!(server.reports(r#"holdfast_bodies_refused_total{reason="too_large"} 3"#));
}

#[test]
fn http2_takes_the_same_bodies_side_by_side() {
    let server = Standalone::start(Files::new(), &[]);
    let mut config = authority::trusting(&server.files.authority.pem());
    config.alpn_protocols = vec![b"h2".to_vec()];
    let codes = runtime().block_on(async {
        let tcp = tokio::net::TcpStream::connect(server.address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        let tls = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(SERVICE_HOST.try_into().unwrap(), tcp);
        let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(tls.await.unwrap()));
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let exchanges = [1000, 3 * MIB, BODY_LIMIT + 1, 1000].map(async |length| {
            let request = http::Request::post(format!("https://{SERVICE_HOST}{PATH}")).header(JSON[0].0, JSON[0].1);
            let request = request.body(Full::new(Bytes::from(review_of_length(length)))).unwrap();
            let (head, body) = sender.clone().send_request(request).await.unwrap().into_parts();
            if head.status.is_success() {
                assert_denies(&serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap());
            }
            head.status.as_u16()
        });
        futures::future::join_all(exchanges).await
    });
    assert_eq!(codes, [200, 200, 413, 200]);
}

#[test]
fn a_stalled_handshake_head_or_body_meets_a_timeout() {
    let server = Standalone::start(Files::new(), &[]);
    let mut silent = dial(server.address).unwrap();
    let [half_a_head, half_a_body, half_a_large_body] =
        ["POST /web".to_owned(), head(1000) + "{", head(BODY_LIMIT) + &" ".repeat(MIB)].map(|start| {
            let mut peer = server.peer();
            peer.send(&start).unwrap();
            peer
        });
    assert_denies(&server.review(review("{}")).ok());

    assert_eq!(until_closed(&mut silent), "");
    assert_eq!(half_a_head.last_words(), "");
    for peer in [half_a_body, half_a_large_body] {
        let answer = peer.last_words();
        assert!(answer.starts_with("HTTP/1.1 408"), "{answer}");
    }
    assert!(server.reports(r#"holdfast_connections_dropped_total{reason="handshake_timeout"} 1"#));
    assert!(server.reports(r#"holdfast_connections_dropped_total{reason="header_timeout"} 1"#));
    assert!(server.reports("holdfast_body_budget_used_bytes 0"));
}

#[test]
fn deep_nesting_neither_crashes_the_server_nor_gets_an_allow() {
    let server = Standalone::start(Files::new(), &[]);
    let arrays = "[".repeat(MIB) + &"]".repeat(MIB);
    let objects = r#"{"a":"#.repeat(200_000) + "1" + &"}".repeat(200_000);
    for nest in [arrays, objects, "[".repeat(MIB)] {
        let in_metadata = review("{}").replace(r#""uid":"1""#, &format!(r#""uid":"1","managedFields":{nest}"#));
        for body in [review(&nest), in_metadata, nest] {
            let reply = server.review(body);
            assert!(reply.code == 400 || reply.body["response"]["allowed"] == false, "{reply}");
        }
    }
    assert_denies(&server.review(review("{}")).ok());
}

#[test]
fn a_list_of_two_million_items_is_refused_with_the_limit_named() {
    let server = Standalone::start(Files::new(), &[]);
    let mut body: serde_json::Value = review("{}").parse().unwrap();
    body["request"]["oldObject"] = json!({"apiVersion": "v1", "kind": "List", "items": "ITEMS"});
    let body = body.to_string().replace(r#""ITEMS""#, &format!("[{}{{}}]", "{},".repeat(1_999_999)));

    let response = server.review(body).ok()["response"].take();
    assert_eq!(response["allowed"], false, "{response}");
    assert!(response["status"]["message"].as_str().unwrap().contains("the limit of 20000 values"), "{response}");
}

#[test]
fn no_body_takes_a_replica_to_150_mib() {
    let room = BODY_LIMIT - 1000;
    // Rust quotes this character as six.
    let text = format!("\"{}\"", "\u{7f}".repeat(room));
    let escaped = format!("\"\\n{}\"", "x".repeat(room));
    let many = format!(r#"{{{}"holdfast.dev/protected":"true"}}"#, r#""a":"","#.repeat(room / 7));
    for (place, filling) in [
        ("/apiVersion", &text),
        ("/request/userInfo", &text),
        ("/request/oldObject/metadata", &text),
        ("/request/oldObject/metadata/name", &escaped),
        ("/request/oldObject/metadata/labels", &many),
    ] {
        let server = Standalone::start(Files::new(), &[]);
        let mut body: serde_json::Value = review("{}").parse().unwrap();
        *body.pointer_mut(place).unwrap() = "HOLE".into();
        let response = server.review(body.to_string().replace(r#""HOLE""#, filling)).ok()["response"].take();
        assert_eq!(response["allowed"], false, "{place}");
        let peak = server.memory("VmHWM") as usize / MIB;
        assert!(peak < 150, "{place}: {peak} MiB");
    }
}

#[test]
fn more_stalled_and_idle_peers_than_seats_cannot_keep_the_api_server_out() {
    let cluster = Cluster::running(&json!({}));
    let (replica, bundle, precious) = (cluster.replica(), cluster.ca_bundle(), cluster.protected_map());
    let after_sending = |text: &str| -> Box<dyn Any> {
        let mut peer = Peer::connect(replica.address(), &bundle).unwrap();
        peer.send(text).unwrap();
        Box::new(peer)
    };
    let floods: [&dyn Fn() -> Box<dyn Any>; 4] = [
        &|| Box::new(dial(replica.address()).unwrap()),
        &|| after_sending(""),
        &|| after_sending(&(head(BODY_LIMIT) + "{")),
        &|| after_sending("GET / HTTP/1.1\r\nhost: test\r\n\r\n"),
    ];

    let traffic = Traffic::deletions(&cluster);
    for connect in floods {
        let _flood: Vec<_> = (0..SEATS + 50).map(|_| connect()).collect();
        assert_denies(&cluster.review(PATH, review("{}")).ok());
        assert_eq!(cluster.admin().delete(&precious).code, 403);
        assert!(replica.metric("holdfast_connections", &[]) <= SEATS as f64 + 1.0);
        traffic.flow();
    }
    assert!(replica.metric("holdfast_connections_dropped_total", &[("reason", "evicted")]) > 0.0);
}

#[test]
fn a_burst_of_the_largest_bodies_stays_inside_the_budget_while_deletions_go_on() {
    let cluster = Cluster::running(&json!({}));
    let (replica, webhook) = (cluster.replica(), cluster.webhook());
    let mut traffic = Traffic::deletions(&cluster);
    let peak = Arc::new(AtomicU64::new(0));
    let (watched, seen) = (replica.clone(), peak.clone());
    traffic.add(move || {
        seen.fetch_max(watched.metric("holdfast_body_budget_used_bytes", &[]) as u64, Relaxed);
    });

    let body = Bytes::from(review_of_length(BODY_LIMIT));
    std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                assert_denies(&eventually("the large review gets its turn", || {
                    let reply = webhook.send("POST", PATH, &JSON, body.clone());
                    if reply.is_ok() { Ok(reply.body) } else { Err(reply) }
                }));
            });
        }
    });
    traffic.flow();

    assert!((BODY_LIMIT..=80 * MIB).contains(&(peak.load(Relaxed) as usize)), "{peak:?}");
    assert_eq!(replica.metric("holdfast_body_budget_used_bytes", &[]), 0.0);
    // Twelve bodies at once would be 384 MiB.
    assert!(replica.memory("VmHWM") < 256 * MIB as u64);
}

#[test]
fn with_a_client_ca_the_api_server_is_answered_and_a_stranger_is_not() {
    let cluster = Cluster::empty();
    let values = json!({"tls": {"clientCA": cluster.authority().pem()}});
    cluster.release(Helm::V4).install(&values).ok();
    let replica = cluster.start_replica(&Launch::default());

    assert_eq!(cluster.admin().delete(&cluster.protected_map()).code, 403);
    assert_eq!(cluster.review(PATH, review("{}")).code, 0);
    eventually("the stranger is counted", || {
        replica.metric("holdfast_connections_dropped_total", &[("reason", "handshake_failed")]) > 0.0
    });
}

#[test]
fn a_changed_client_ca_takes_effect_without_a_restart() {
    let (files, old, new) = (Files::new(), Authority::generate(), Authority::generate());
    files.write("clients.crt", &old.pem());
    let server = Standalone::start(files, &["--client-ca=clients.crt"]);
    let admits = |issuer: &Authority| {
        let pair = issuer.issue(&["kube-apiserver"]);
        let chain = vec![CertificateDer::from_pem_slice(pair.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).unwrap();
        let mut config = authority::trusting(&server.files.authority.pem());
        let identity = CertifiedKey::from_der(chain, key, config.crypto_provider()).unwrap();
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        Http::tls(server.address, SERVICE_HOST, config).send("POST", PATH, &JSON, review("{}")).is_ok()
    };
    assert!(admits(&old) && !admits(&new));

    server.files.write("clients.crt", &new.pem());
    eventually("the new CA is trusted", || admits(&new));
    assert!(!admits(&old));
}
