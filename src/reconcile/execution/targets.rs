//! Reads the kubeconfigs of Targets and TargetSyncs.

use std::collections::BTreeSet;

use super::api::{KubeconfigSource, SecretRef};
use super::blocking;
use super::job_error::{JobError, StepError};
use super::kubeconfig::{Kubeconfig, target_content};
use super::landscaper::Landscaper;
use super::shoots::{ShootsByTarget, TargetShoot};
use super::template::Template;
use crate::controller::ApiError;
use crate::model::syntax;

const SYNCED: &str = "landscaper.gardener.cloud/targetsync";

/// The Shoots behind those Targets that decide about an uninstall. Each Target is read once.
pub async fn shoots(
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
            let shoot = kubeconfig.and_then(|kubeconfig| kubeconfig.server().map(TargetShoot::at)).map_err(unusable)?;
            shoots.extend(shoot.map(|shoot| (name.to_owned(), shoot)));
        }
    }
    Ok(shoots)
}

/// The outer error is the API server's. The inner one is the tenant's to mend.
pub async fn kubeconfig(
    landscaper: &Landscaper,
    namespace: &str,
    source: &KubeconfigSource,
) -> Result<Result<Kubeconfig, String>, ApiError> {
    let Some(SecretRef { name, key }) = &source.spec.secret_ref else {
        let config = source.spec.config.clone();
        return Ok(blocking::run(move || Kubeconfig::of_target(&config)).await);
    };
    let secret = landscaper.secret(namespace, name).await?.ok_or_else(|| format!("its Secret {name:?} does not exist"));
    let key = key.clone();
    Ok(blocking::run(move || Kubeconfig::of_target(&target_content(&secret?.data, &key)?)).await)
}
