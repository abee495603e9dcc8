//! A TCP forwarder: kube-proxy for the Service, and a cable that a test can cut.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::runtime;

#[derive(Clone)]
pub(super) struct Endpoint {
    pub address: SocketAddr,
    pub ready: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Up,
    Frozen,
    Cut,
}

/// New connections go to the ready endpoints in turn. Open ones stay where they are, as with kube-proxy.
pub struct Relay {
    address: SocketAddr,
    endpoints: Arc<Mutex<Vec<Endpoint>>>,
    link: watch::Sender<Link>,
    task: JoinHandle<()>,
}

impl Relay {
    /// Forwards a free port of 127.0.0.1 to `target`.
    pub fn to(target: SocketAddr) -> Self {
        let relay = Self::listen(([127, 0, 0, 1], 0).into());
        relay.add(Endpoint { address: target, ready: Arc::new(true.into()) });
        relay
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every connection, and each new one.
    pub fn cut(&self) {
        self.link.send_replace(Link::Cut);
    }

    /// Keeps connections open but passes nothing on, like a network that drops packets.
    pub fn freeze(&self) {
        self.link.send_replace(Link::Frozen);
    }

    /// Forwards again. Connections that were frozen are closed.
    pub fn restore(&self) {
        self.link.send_replace(Link::Up);
    }

    pub(super) fn listen(address: SocketAddr) -> Self {
        let listener = runtime().block_on(TcpListener::bind(address)).unwrap();
        let (address, endpoints) = (listener.local_addr().unwrap(), Arc::default());
        let (link, state) = watch::channel(Link::Up);
        let task = runtime().spawn(accept(listener, Arc::clone(&endpoints), state));
        Self { address, endpoints, link, task }
    }

    pub(super) fn add(&self, endpoint: Endpoint) {
        self.endpoints.lock().push(endpoint);
    }
}

/// Waits until the address is free again.
impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
        runtime().block_on(&mut self.task).ok();
    }
}

async fn accept(listener: TcpListener, endpoints: Arc<Mutex<Vec<Endpoint>>>, link: watch::Receiver<Link>) {
    let mut connections = JoinSet::new();
    for turn in 0.. {
        let Ok((client, _)) = listener.accept().await else { continue };
        while connections.try_join_next().is_some() {}
        let mut ready = endpoints.lock().clone();
        ready.retain(|endpoint| endpoint.ready.load(Ordering::Relaxed));
        if !ready.is_empty() {
            connections.spawn(forward(client, ready[turn % ready.len()].address, link.clone()));
        }
    }
}

async fn forward(mut client: TcpStream, target: SocketAddr, mut link: watch::Receiver<Link>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        biased;
        _ = link.wait_for(|link| *link != Link::Up) => {}
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => return copied.map(drop),
    }
    link.wait_for(|link| *link != Link::Frozen).await.ok();
    Ok(())
}
