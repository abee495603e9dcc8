//! The server's connection to the API server.

use std::time::Duration;

use anyhow::{Context, anyhow};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::client::ConfigExt;
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use super::connections::ConnectionPool;
use super::token::Bearer;

/// Connects with `KUBECONFIG` or the Pod's ServiceAccount.
pub async fn connect() -> anyhow::Result<Client> {
    from_config(Config::infer().await.map_err(|error| anyhow!("cannot find the cluster: {}", first_line(&error)))?)
}

/// kube's own client speaks HTTP/1.1, at one TLS connection per watch, and never notices a dead
/// one. This one shares HTTP/2 connections and pings them. It does not retry and has no read
/// timeout: callers use [`within`].
pub fn from_config(mut config: Config) -> anyhow::Result<Client> {
    let bearer = Bearer::take_file(&mut config.auth_info)?.map(std::sync::Arc::new);

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));

    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name.try_into().context("the kubeconfig's tls-server-name is invalid")?;
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name));
    }

    let connections = ConnectionPool::new(tls.enable_all_versions().wrap_connector(tcp));

    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(identify)
        .map_err(BoxError::from)
        .service_fn(move |request| match &bearer {
            Some(bearer) => connections.send(bearer.authorize(request, jiff::Timestamp::now())),
            None => connections.send(request),
        });
    Ok(Client::new(service, config.default_namespace))
}

/// Audit logs and managed fields name a writer by its user agent.
fn identify<B>(mut request: http::Request<B>) -> http::Request<B> {
    let agent = http::HeaderValue::from_static(concat!("holdfast/", env!("CARGO_PKG_VERSION")));
    request.headers_mut().insert(http::header::USER_AGENT, agent);
    request
}

/// Gives an API call a deadline. Running out of time is an error like any other.
pub async fn within<T>(limit: Duration, call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(kube::Error::Service(format!("no answer within {limit:.1?}").into())))
}

/// The HTTP status with which the API server refused a call, if it answered at all.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Whether a write went through. Losing a race is no error.
pub fn won<T>(action: &str, outcome: kube::Result<T>) -> anyhow::Result<bool> {
    match outcome {
        Ok(_) => Ok(true),
        Err(error) if status_code(&error) == Some(409) => Ok(false),
        Err(error) => Err(anyhow!("cannot {action}: {}", describe(&error))),
    }
}

/// One line for people. kube's own text dumps the whole `Status`, and its decoding errors quote data.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.message.trim().is_empty() => format!("HTTP {}", status.code),
        kube::Error::Api(status) => status.message.trim().to_owned(),
        kube::Error::SerdeError(_) => "the API server's answer has an unexpected shape".to_owned(),
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

/// For an error in a kubeconfig, whose further lines quote the file and so perhaps a token.
pub fn first_line(error: &impl std::fmt::Display) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}
