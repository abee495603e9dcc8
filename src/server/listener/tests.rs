//! The listener on a real socket, with deadlines too long for a test of the binary to wait for.

use std::time::{Duration, Instant};

use axum::Router;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Limits, Listener, Shutdown, Stats};

#[tokio::test]
async fn a_kept_connection_outlasts_the_header_timeout_and_ends_at_the_idle_timeout() {
    let limits = Limits { step: Duration::from_secs(1), idle: Duration::from_secs(2), ..Limits::WEBHOOK };
    let (tcp, stats) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Stats::default());
    let mut peer = TcpStream::connect(tcp.local_addr().unwrap()).await.unwrap();
    peer.write_all(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    let start = Instant::now();
    tokio::spawn(Listener::new(tcp, limits, stats.clone()).serve(Router::new(), Shutdown::default()));

    let mut answer = String::new();
    peer.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 404"), "{answer}");
    assert!(start.elapsed() >= limits.idle);
    assert_eq!(stats.dropped_connections.get_or_create(&[("reason", "idle_timeout")]).get(), 1);
    assert_eq!(stats.connections.get(), 0);
}
