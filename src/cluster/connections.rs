//! As many HTTP/2 connections as the requests in flight need.
//!
//! An API server takes 100 streams on a connection, and hyper queues the rest. With a watch on every
//! resource, a look-up would wait behind streams that never end.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use parking_lot::Mutex;

const STREAMS_PER_CONNECTION: usize = 80;
const PING: Duration = Duration::from_secs(10);

type Connector = HttpsConnector<HttpConnector>;
/// A hyper client keeps one HTTP/2 connection to a host.
type Connection = Client<Connector, Body>;

#[derive(Clone)]
pub struct ConnectionPool {
    connector: Connector,
    /// Each request holds a reference to its connection until its response ends.
    clients: Arc<Mutex<Vec<Arc<Connection>>>>,
}

impl ConnectionPool {
    pub fn new(connector: Connector) -> Self {
        Self { connector, clients: Arc::default() }
    }

    pub fn send(
        &self,
        request: Request<Body>,
    ) -> impl Future<
        Output = Result<Response<impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + use<>>, Error>,
    > + use<> {
        let client = self.with_room();
        async move {
            let response = client.request(request).await?;
            Ok(response.map(|body| {
                body.map_frame(move |frame| {
                    let _held = &client;
                    frame
                })
            }))
        }
    }

    fn with_room(&self) -> Arc<Connection> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.iter().find(|client| Arc::strong_count(client) <= STREAMS_PER_CONNECTION) {
            return client.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_keep_alive_interval(PING)
            .http2_keep_alive_timeout(PING)
            .build(self.connector.clone());
        clients.push_mut(Arc::new(client)).clone()
    }
}
