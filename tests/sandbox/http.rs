//! A blocking HTTP/1.1 client for one server, with keep-alive.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::ClientConfig;
use serde_json::Value;

use super::{DEADLINE, authority, runtime};

#[derive(Clone)]
pub struct Http {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    origin: String,
}

impl Http {
    pub fn plain(address: SocketAddr) -> Self {
        Self { origin: format!("http://{address}"), ..Self::tls(address, "unused", authority::trusting("")) }
    }

    /// Connects to `address`, and verifies its certificate for `name`.
    pub fn tls(address: SocketAddr, name: &str, config: ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let name = FixedServerNameResolver::new(name.to_owned().try_into().unwrap());
        let connector = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
        let connector = connector.with_server_name_resolver(name).enable_http1().wrap_connector(tcp);
        Self { client: Client::builder(TokioExecutor::new()).build(connector), origin: format!("https://{address}") }
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], Vec::new())
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Reply {
        runtime().block_on(self.exchange(DEADLINE, method, path, headers, body.into()))
    }

    pub async fn exchange(
        &self,
        limit: Duration,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Reply {
        let request = http::Request::builder().method(method).uri(format!("{}{path}", self.origin));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let exchange = async {
            let (head, body) = self.client.request(request.body(Full::new(body)).unwrap()).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            anyhow::Ok(Reply {
                code: head.status.as_u16(),
                body: serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()),
                warnings: head.headers.get_all("warning").iter().map(warning_text).collect(),
            })
        };
        let outcome = tokio::time::timeout(limit, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        outcome.unwrap_or_else(|error| Reply { code: 0, body: format!("{error:#}").into(), warnings: Vec::new() })
    }
}

/// Unwraps `299 - "text"`, whose escapes are a subset of JSON's.
fn warning_text(header: &http::HeaderValue) -> String {
    let header = String::from_utf8_lossy(header.as_bytes());
    serde_json::from_str(header.trim_start_matches("299 - ")).unwrap_or_else(|_| header.into_owned())
}

#[derive(Clone, Debug)]
pub struct Reply {
    /// 0 if no answer came; the body then says why.
    pub code: u16,
    /// A JSON string if the body was not JSON.
    pub body: Value,
    pub warnings: Vec<String>,
}

impl Reply {
    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.code)
    }

    /// Asserts success and returns the body.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(self.is_ok(), "the request failed: {self}");
        self.body
    }

    /// The message of a `Status`, or a body that is plain text.
    pub fn message(&self) -> &str {
        self.body["message"].as_str().or(self.body.as_str()).unwrap_or("")
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.message() {
            "" => write!(f, "HTTP {}: {:.2000}", self.code, self.body.to_string()),
            message => write!(f, "HTTP {}: {message}", self.code),
        }
    }
}
