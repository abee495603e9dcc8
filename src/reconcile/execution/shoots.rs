//! `skipUninstallIfClusterRemoved`: which Shoot an item is installed in, and whether it is still there.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use super::api::{CLUSTER_NAME, DeployItem, KubeconfigSource, SecretRef};
use super::blocking;
use super::changes::ShootsByTarget;
use super::deployer_config::OBJECT_LIMIT;
use super::job_error::{JobError, StepError};
use super::kubeconfig::{Kubeconfig, target_content};
use super::landscaper::Landscaper;
use super::template::Template;
use crate::cluster::client::{describe, within};
use crate::controller::ApiError;
use crate::model::syntax;

const SYNCED: &str = "landscaper.gardener.cloud/targetsync";
const GARDEN_TIMEOUT: Duration = Duration::from_secs(15);

/// The Shoots behind those Targets that decide about an uninstall. Each Target is read once.
pub async fn resolve(
    landscaper: &Landscaper,
    namespace: &str,
    templates: &[Template],
) -> Result<ShootsByTarget, StepError> {
    let mut shoots = ShootsByTarget::new();
    for name in templates.iter().filter_map(Template::deciding_target).collect::<BTreeSet<_>>() {
        let unusable = |problem: String| JobError::new("UnusableTarget", format!("Target {name:?}: {problem}"));
        let target = if syntax::is_object_name(name) { landscaper.targets.get(namespace, name).await? } else { None };
        let target = target.ok_or_else(|| unusable("it does not exist".to_owned()))?;
        if target.label(SYNCED) == Some("ok") {
            let kubeconfig = kubeconfig(landscaper, namespace, &target).await?;
            let shoot = kubeconfig.and_then(|kubeconfig| kubeconfig.shoot()).map_err(unusable)?;
            shoots.extend(shoot.map(|shoot| (name.to_owned(), shoot)));
        }
    }
    Ok(shoots)
}

/// The Shoot whose removal would spare `item` its uninstall.
///
/// A server such as `https://api.foo:443` records a name that no Shoot can have. Its absence proves nothing.
pub fn deciding_shoot(item: &DeployItem) -> Option<&str> {
    let asked = item.spec.skips_removed_cluster() && item.spec.target.is_some();
    item.annotation(CLUSTER_NAME).filter(|name| asked && syntax::is_object_name(name))
}

/// Whether each of `shoots` is removed, as far as the garden cluster tells. Stops at the first error.
pub async fn look_up<'a>(
    landscaper: &Landscaper,
    namespace: &str,
    shoots: BTreeSet<&'a str>,
    removed: &mut HashMap<&'a str, bool>,
) -> anyhow::Result<()> {
    if shoots.is_empty() {
        return Ok(());
    }
    let garden = Garden::connect(landscaper, namespace).await.context("cannot ask whether a Shoot is removed")?;
    for shoot in shoots {
        let answer = garden.is_removed(shoot).await;
        removed.insert(shoot, answer.with_context(|| format!("cannot ask whether Shoot {shoot:?} is removed"))?);
    }
    Ok(())
}

/// The outer error is the API server's. The inner one is the tenant's to mend.
async fn kubeconfig(
    landscaper: &Landscaper,
    namespace: &str,
    access: &KubeconfigSource,
) -> Result<Result<Kubeconfig, String>, ApiError> {
    let Some(SecretRef { name, key }) = &access.spec.secret_ref else {
        let config = access.spec.config.clone();
        return Ok(blocking::run(move || Kubeconfig::of_target(&config)).await);
    };
    let secret = landscaper.secret(namespace, name).await?.ok_or_else(|| format!("its Secret {name:?} does not exist"));
    let key = key.clone();
    Ok(blocking::run(move || Kubeconfig::of_target(&target_content(&secret?.data, &key)?)).await)
}

struct Garden {
    client: kube::Client,
    namespace: String,
}

impl Garden {
    async fn connect(landscaper: &Landscaper, namespace: &str) -> anyhow::Result<Self> {
        let syncs = landscaper.target_syncs.list(namespace, "").await?;
        let [sync] = &syncs[..] else { bail!("the namespace needs exactly one TargetSync, and has {}", syncs.len()) };
        let unusable = |problem: String| anyhow!("TargetSync {:?}: {problem}", sync.name());
        if !syntax::is_object_name(&sync.spec.source_namespace) {
            return Err(unusable("its sourceNamespace is not a name".to_owned()));
        }
        let config = kubeconfig(landscaper, namespace, sync).await?.and_then(|found| found.connection());
        let client = kube::Client::try_from(config.map_err(unusable)?)
            .map_err(|_| unusable("its credentials or its certificate authority are unusable".to_owned()))?;
        Ok(Self { client, namespace: sync.spec.source_namespace.clone() })
    }

    /// A tenant chose this server, so its answer is limited in size and never quoted.
    async fn is_removed(&self, shoot: &str) -> anyhow::Result<bool> {
        let path = format!("/apis/core.gardener.cloud/v1beta1/namespaces/{}/shoots/{shoot}", self.namespace);
        let request = http::Request::get(path).body(kube::client::Body::empty())?;
        let exchange = async {
            let (head, body) = self.client.send(request).await?.into_parts();
            let body = Limited::new(body, OBJECT_LIMIT).collect().await.map_err(kube::Error::Service)?;
            Ok((head.status, body.to_bytes()))
        };
        let (code, body) = within(GARDEN_TIMEOUT, exchange).await.map_err(|error| anyhow!(describe(&error)))?;
        read_answer(shoot, code, &serde_json::from_slice(&body).unwrap_or_default())
    }
}

/// A cluster that serves no Shoots answers 404 as well, but without naming one.
fn read_answer(shoot: &str, code: StatusCode, body: &Value) -> anyhow::Result<bool> {
    match code {
        StatusCode::OK if body["metadata"]["name"] == shoot => Ok(body["metadata"]["deletionTimestamp"].is_string()),
        StatusCode::NOT_FOUND if body["details"]["name"] == shoot => Ok(true),
        StatusCode::OK | StatusCode::NOT_FOUND => bail!("the TargetSync's cluster does not serve Shoots"),
        _ => bail!("the TargetSync's cluster answers {code}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_answer_about_the_shoot_itself_decides() {
        let removed = |code, body| read_answer("foo", StatusCode::from_u16(code).unwrap(), &body).ok();
        assert_eq!(removed(200, json!({"metadata": {"name": "foo"}})), Some(false));
        assert_eq!(removed(200, json!({"metadata": {"name": "foo", "deletionTimestamp": "now"}})), Some(true));
        assert_eq!(removed(404, json!({"details": {"name": "foo"}})), Some(true));
        for (code, body) in [(404, Value::Null), (404, json!({"details": {}})), (200, json!({})), (403, json!({}))] {
            assert_eq!(removed(code, body), None);
        }
    }

    #[test]
    fn a_shoot_decides_only_with_the_flag_a_target_and_a_possible_name() {
        let decides = |name, skip, target: Value| {
            let spec = json!({"target": target, "onDelete": {"skipUninstallIfClusterRemoved": skip}});
            let item = json!({"metadata": {"annotations": {CLUSTER_NAME: name}}, "spec": spec});
            deciding_shoot(&serde_json::from_value(item).unwrap()).is_some()
        };
        let target = || json!({"name": "t"});
        assert!(decides("foo", true, target()));
        assert!(!decides("foo", false, target()) && !decides("foo", true, Value::Null));
        assert!(!decides("foo:443", true, target()) && !decides("", true, target()));
    }
}
