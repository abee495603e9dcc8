//! `holdfast serve`.

use std::path::PathBuf;
use std::process::ExitCode;

use tracing::level_filters::LevelFilter;

use crate::app::logs::{self, LogFormat};
use crate::app::{self, Settings};
use crate::config::{Config, Duration};
use crate::server::Address;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  holdfast serve --config holdfast.yaml")]
pub struct Args {
    /// The configuration file [default: protection by label and for Gardener, no reconcilers]
    #[arg(long, env = "HOLDFAST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve reviews, over HTTPS
    #[arg(long, env = "HOLDFAST_LISTEN", value_name = "[IP]:PORT", default_value = ":9443")]
    listen: Address,
    /// Where to serve /healthz, /readyz and /metrics, over HTTP
    #[arg(long, env = "HOLDFAST_ADMIN_LISTEN", value_name = "[IP]:PORT", default_value = ":8080")]
    admin_listen: Address,

    /// Serve this PEM certificate chain instead of a self-managed one; reloaded when it changes
    #[arg(long, env = "HOLDFAST_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, env = "HOLDFAST_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Accept only clients with a certificate from one of these PEM CAs; reloaded when it changes
    #[arg(long, env = "HOLDFAST_CLIENT_CA", value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// The Secret that holds the serving certificate [default: <NAME>-tls]
    #[arg(long, env = "HOLDFAST_TLS_SECRET", value_name = "SECRET", value_parser = object_name)]
    tls_secret: Option<String>,
    /// How long a self-managed serving certificate lasts; its CA lasts four times as long
    #[arg(long, env = "HOLDFAST_CERTIFICATE_LIFETIME", value_name = "DURATION", default_value = "2160h")]
    #[arg(value_parser = between("1m", "87600h"))]
    certificate_lifetime: Duration,

    /// The namespace that Holdfast runs in [default: that of the ServiceAccount or kubeconfig]
    #[arg(long, env = "HOLDFAST_NAMESPACE", value_parser = object_name)]
    namespace: Option<String>,
    /// The name of the Service, the Lease and the ValidatingWebhookConfiguration
    #[arg(long, env = "HOLDFAST_NAME", default_value = "holdfast", value_parser = object_name)]
    name: String,
    /// This replica's name in the Lease and in Events [default: host name and process ID]
    #[arg(long, env = "HOLDFAST_IDENTITY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    identity: Option<String>,
    /// How long the reconcilers pause when their leader vanishes
    #[arg(long, env = "HOLDFAST_LEASE_DURATION", value_name = "DURATION", default_value = "15s")]
    #[arg(value_parser = between("1s", "1h"))]
    lease_duration: Duration,
    /// Run the reconcilers against the cluster of this kubeconfig; reloaded when it changes
    #[arg(long, env = "HOLDFAST_RECONCILER_KUBECONFIG", value_name = "FILE")]
    reconciler_kubeconfig: Option<PathBuf>,
    /// How long to keep serving after SIGTERM, while the Service's endpoints move
    #[arg(long, env = "HOLDFAST_SHUTDOWN_DELAY", value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = between("0s", "1h"))]
    shutdown_delay: Duration,

    /// How log lines are written to standard error
    #[arg(long, env = "HOLDFAST_LOG_FORMAT", value_name = "FORMAT", default_value = "json")]
    log_format: LogFormat,
    /// One of error, warn, info and debug
    #[arg(long, env = "HOLDFAST_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    logs::init(args.log_format, args.log_level);
    app::run(Settings {
        config,
        listen: args.listen,
        admin_listen: args.admin_listen,
        tls_files: args.tls_cert.zip(args.tls_key),
        client_ca: args.client_ca,
        tls_secret: args.tls_secret.unwrap_or_else(|| format!("{}-tls", args.name)),
        certificate_lifetime: args.certificate_lifetime.signed(),
        namespace: args.namespace,
        name: args.name,
        identity: args.identity.unwrap_or_else(process_identity),
        lease_duration: args.lease_duration.unsigned(),
        reconciler_kubeconfig: args.reconciler_kubeconfig,
        shutdown_delay: args.shutdown_delay.unsigned(),
    })
    .await?;
    Ok(ExitCode::SUCCESS)
}

fn process_identity() -> String {
    let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/etc/hostname"));
    format!("{}-{}", host.as_deref().map_or("holdfast", str::trim), std::process::id())
}

/// These names end up in URLs and field selectors.
fn object_name(text: &str) -> Result<String, &'static str> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let valid = text.len() <= 253 && text.split('.').all(is_label);
    valid.then(|| text.to_owned()).ok_or("expected lowercase letters and digits, with inner hyphens and dots")
}

fn between(least: &'static str, most: &'static str) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let duration = text.parse()?;
        let allowed = least.parse::<Duration>()?..=most.parse()?;
        allowed.contains(&duration).then_some(duration).ok_or_else(|| format!("expected from {least} to {most}"))
    }
}
