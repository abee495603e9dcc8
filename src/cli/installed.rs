//! How Holdfast is set up in the cluster, as its webhook configuration publishes it.

use anyhow::{Context, anyhow};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Configuration;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::Value;

use super::session::{Session, TIMEOUT};
use crate::cluster::client::{describe, within};
use crate::config::published;
use crate::guard::{Installation, Policy};

pub struct Installed {
    pub policy: Policy,
    /// As they were written, with any keys of a later release.
    pub rules: Vec<Value>,
}

pub const OURS: &str = "app.kubernetes.io/name=holdfast";

pub async fn configurations(session: &Session) -> anyhow::Result<Vec<Configuration>> {
    let listed = within(TIMEOUT, Api::all(session.client.clone()).list(&ListParams::default().labels(OURS))).await;
    Ok(listed.map_err(|error| anyhow!(describe(&error)))?.items)
}

/// The one that publishes the settings.
pub fn floor(configurations: &[Configuration]) -> Option<&Configuration> {
    configurations.iter().find(|it| it.annotations().contains_key(published::PROTECTION))
}

/// Of the Service that the entries call.
pub fn namespace(configuration: &Configuration) -> Option<&String> {
    configuration.webhooks.iter().flatten().find_map(|entry| Some(&entry.client_config.service.as_ref()?.namespace))
}

/// `None` if Holdfast is not installed.
pub async fn read(session: &Session) -> anyhow::Result<Option<Installed>> {
    let ours = configurations(session).await?;
    let Some(floor) = floor(&ours) else { return Ok(None) };
    let document = published::document(floor.annotations()).context("its settings are not JSON")?;
    let rules = document["protection"]["rules"].as_array().cloned().unwrap_or_default();
    let config = published::known_part(document).context("this holdfast is older than the cluster's")?;

    let (name, namespace) = (floor.name_any(), namespace(floor).cloned().unwrap_or_default());
    let installation = Installation { namespace, tls_secret: format!("{name}-tls"), webhook_configuration: name };
    Ok(Some(Installed { policy: Policy::new(config, installation), rules }))
}
