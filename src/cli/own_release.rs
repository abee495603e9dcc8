//! Finds Holdfast's own Helm release, from whatever is left of it.

use anyhow::Context;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Configuration;
use k8s_openapi::api::apps::v1::Deployment;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::installed::{self, OURS};
use super::session::{Session, TIMEOUT};
use crate::cluster::client::within;
use crate::config::{Config, published};
use crate::registration::drift::{self, Drift};

const INSTANCE: &str = "app.kubernetes.io/instance";

pub struct OwnRelease {
    /// Of the floor, the Deployment and the ServiceAccount.
    pub name: String,
    pub namespace: String,
    /// Helm's name for it.
    instance: String,
    configurations: Vec<Configuration>,
    /// `None` if the floor is gone.
    pub config: Option<Config>,
}

impl OwnRelease {
    pub async fn find(session: &Session) -> anyhow::Result<Option<Self>> {
        let configurations = installed::configurations(session).await?;
        let floor = installed::floor(&configurations);
        let config = floor.map(|floor| published::document(floor.annotations()).and_then(published::known_part));
        let config = config.transpose().context("this holdfast is older than the cluster's")?;
        let (name, namespace, labels) = match floor {
            Some(floor) => {
                let helms = floor.annotations().get("meta.helm.sh/release-namespace");
                (floor.name_any(), installed::namespace(floor).or(helms).cloned(), floor.labels().clone())
            }
            None => {
                let ours = ListParams::default().labels(OURS);
                let deployments = within(TIMEOUT, Api::<Deployment>::all(session.client.clone()).list(&ours)).await;
                let Some(deployment) = deployments.into_iter().flatten().next() else { return Ok(None) };
                (deployment.name_any(), deployment.namespace(), deployment.labels().clone())
            }
        };
        let namespace = namespace.with_context(|| format!("the webhook configuration {name} names no Service"))?;
        let instance = labels.get(INSTANCE).unwrap_or(&name).clone();
        Ok(Some(Self { name, namespace, instance, configurations, config }))
    }

    pub fn floor(&self) -> Option<&Configuration> {
        self.configurations.iter().find(|it| it.name_any() == self.name)
    }

    pub fn drift(&self) -> Vec<Drift> {
        drift::find(&self.name, &self.configurations)
    }

    /// The command that writes every object of the release again.
    pub fn upgrade(&self) -> String {
        shell(&["helm", "upgrade", &self.instance, "CHART", "-n", &self.namespace, "--reuse-values"])
    }

    pub fn kubectl(&self, args: &[&str]) -> String {
        shell(&[&["kubectl", "-n", &self.namespace], args].concat())
    }

    pub fn deployment(&self) -> String {
        format!("deployment/{}", self.name)
    }

    pub fn restart(&self) -> String {
        self.kubectl(&["rollout", "restart", &self.deployment()])
    }

    pub fn logs(&self) -> String {
        self.kubectl(&["logs", &self.deployment()])
    }
}

/// A command line to paste.
pub fn shell(words: &[&str]) -> String {
    shlex::Quoter::new().allow_nul(true).join(words.iter().copied()).unwrap_or_default()
}
