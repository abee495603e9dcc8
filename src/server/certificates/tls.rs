//! The TLS configuration in use, which a source of certificates replaces as a whole.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use rustls::ServerConfig;
use rustls::server::NoClientAuth;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::SingleCertAndKey;

use super::x509::{self, Pair};
use crate::server::metrics::Metrics;

struct State {
    pair: Option<Pair>,
    clients: Arc<dyn ClientCertVerifier>,
    config: Option<Arc<ServerConfig>>,
}

/// What the listener presents to its clients and asks of them.
#[derive(Clone)]
pub struct Tls {
    state: Arc<RwLock<State>>,
    expiry: Family<[(&'static str, &'static str); 1], Gauge>,
    pub(super) errors: Counter,
}

impl Tls {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            state: Arc::new(RwLock::new(State { pair: None, clients: Arc::new(NoClientAuth), config: None })),
            expiry: metrics.register(
                "certificate_expiry_timestamp_seconds",
                "When the certificate in use expires",
                Family::default(),
            ),
            errors: metrics.register(
                "certificate_errors",
                "Failed attempts to load, renew or publish a certificate",
                Counter::default(),
            ),
        }
    }

    /// `None` until a source has delivered a pair.
    pub fn config(&self) -> Option<Arc<ServerConfig>> {
        self.state.read().config.clone()
    }

    pub(super) fn present(&self, pair: Pair) -> Result<(), rustls::Error> {
        self.record_expiry("serving", pair.certificate.not_after);
        self.change(|state| state.pair = Some(pair))
    }

    pub(super) fn verify_clients(&self, clients: Arc<dyn ClientCertVerifier>) -> Result<(), rustls::Error> {
        self.change(|state| state.clients = clients)
    }

    pub(super) fn record_expiry(&self, certificate: &'static str, expiry: Timestamp) {
        self.expiry.get_or_create(&[("certificate", certificate)]).set(expiry.as_second());
    }

    /// A new configuration has an empty session cache, so nobody resumes past a change of trust.
    fn change(&self, change: impl FnOnce(&mut State)) -> Result<(), rustls::Error> {
        let mut state = self.state.write();
        change(&mut state);
        if let Some(pair) = &state.pair {
            let mut config = ServerConfig::builder_with_provider(x509::provider())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(state.clients.clone())
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair.key.clone())));
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            state.config = Some(Arc::new(config));
        }
        Ok(())
    }
}
