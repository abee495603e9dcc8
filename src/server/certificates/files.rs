//! Certificates that somebody else provides as files.
//!
//! The files are polled: the kubelet swaps a Secret's directory by symlink, which a watch on the
//! file sees only once. A change takes effect only if it is valid, so the last good one stays.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Timestamp};
use rustls::RootCertStore;
use rustls::server::WebPkiClientVerifier;

use super::tls::Tls;
use super::x509::{Certificate, Pair, provider};

const POLL: Duration = Duration::from_secs(2);
/// cert-manager does not backdate, and its clock may be ahead of ours.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Debug)]
pub enum PemPaths {
    Serving { certificate: PathBuf, key: PathBuf },
    ClientAuthorities(PathBuf),
}

pub struct Files {
    source: PemPaths,
    tls: Tls,
    /// The certificates in use.
    loaded: Vec<Certificate>,
}

impl Files {
    pub async fn load(source: PemPaths, tls: Tls) -> anyhow::Result<Self> {
        let mut files = Self { source, tls, loaded: Vec::new() };
        files.reload().await?;
        Ok(files)
    }

    /// Follows the files until dropped.
    pub async fn follow(mut self) {
        let mut reported = None;
        loop {
            tokio::time::sleep(POLL).await;
            let outcome = self.reload().await.map_err(|error| format!("{error:#}"));
            match &outcome {
                Ok(true) => tracing::info!(file = ?self.source.certificates(), "reloaded a certificate file"),
                Ok(false) => {}
                Err(error) => {
                    self.tls.errors.inc();
                    if reported.as_ref() != Some(error) {
                        tracing::warn!(error, "keeping the last good certificate");
                    }
                }
            }
            reported = outcome.err();
        }
    }

    /// Whether anything changed.
    async fn reload(&mut self) -> anyhow::Result<bool> {
        let path = self.source.certificates();
        let pem = read(path).await?;
        let unusable = || format!("cannot use the certificate {}", path.display());
        let certificates = Certificate::parse_all(&pem).with_context(unusable)?;
        let changed = certificates != self.loaded;
        match &self.source {
            PemPaths::Serving { key, .. } => {
                let pair = current_pair(&pem, &read(key).await?, Timestamp::now())
                    .with_context(|| format!("{} with the key {}", unusable(), key.display()))?;
                if changed {
                    self.tls.present(pair)?;
                }
            }
            PemPaths::ClientAuthorities(_) if changed => {
                let mut roots = RootCertStore::empty();
                for certificate in &certificates {
                    roots.add(certificate.der.clone()).with_context(unusable)?;
                }
                let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider());
                self.tls.verify_clients(verifier.build()?)?;
            }
            PemPaths::ClientAuthorities(_) => {}
        }
        self.loaded = certificates;
        Ok(changed)
    }
}

impl PemPaths {
    fn certificates(&self) -> &Path {
        match self {
            Self::Serving { certificate: path, .. } | Self::ClientAuthorities(path) => path,
        }
    }
}

async fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    tokio::fs::read(path).await.with_context(|| format!("cannot read {}", path.display()))
}

fn current_pair(chain: &[u8], key: &[u8], now: Timestamp) -> anyhow::Result<Pair> {
    let pair = Pair::parse(chain, key)?;
    let Certificate { not_before, not_after, .. } = pair.certificate;
    ensure!(now < not_after, "it expired at {not_after}");
    ensure!(now.duration_until(not_before) <= CLOCK_SKEW, "it is not valid until {not_before}");
    Ok(pair)
}
