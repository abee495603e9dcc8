//! Follows an `identityRef` to the credentials and roles that it stands for.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use aws_credential_types::Credentials;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ApiResource;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

use super::account::{AssumedRole, Login};
use super::api::{self, Bare, INFRASTRUCTURE_GROUP, IdentityRef};
use crate::controller::{Objects, Task, View};

const CONTROLLER: &str = "AWSClusterControllerIdentity";
const STATIC: &str = "AWSClusterStaticIdentity";
const ROLE: &str = "AWSClusterRoleIdentity";

/// Any of the three kinds.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Identity {
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    allowed_namespaces: Option<AllowedNamespaces>,
    secret_ref: String,
    #[serde(rename = "roleARN")]
    role_arn: String,
    session_name: Option<String>,
    #[serde(rename = "externalID")]
    external_id: Option<String>,
    duration_seconds: Option<i32>,
    inline_policy: Option<String>,
    source_identity_ref: Option<IdentityRef>,
}

#[derive(Clone, Debug, Deserialize)]
struct AllowedNamespaces {
    list: Option<Vec<String>>,
    selector: Option<LabelSelector>,
}

#[derive(Clone, Deserialize)]
struct Secret {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Secret").finish_non_exhaustive()
    }
}

/// Every identity on the way must allow the cluster's `namespace`.
pub async fn login(
    task: &Task,
    reference: Option<&IdentityRef>,
    namespace: &str,
    secret_namespace: &str,
) -> anyhow::Result<Login> {
    let namespaces: Objects<Bare> = task.objects(ApiResource::erase::<core::Namespace>(&()));
    let namespace = namespaces.get("", namespace).await?.context("the cluster's namespace is gone")?;
    let default = || IdentityRef { kind: CONTROLLER.to_owned(), name: "default".to_owned() };
    let (mut login, mut seen) = (Login::default(), Vec::new());
    let mut next = Some(reference.cloned().unwrap_or_else(default));
    while let Some(reference) = next.take() {
        let IdentityRef { kind, name } = &reference;
        ensure!(!seen.contains(&reference), "{kind} {name} is its own source");
        let spec = read(task, &reference).await?;
        let allowed = allows(spec.allowed_namespaces, &namespace).with_context(|| format!("{kind} {name}"))?;
        ensure!(allowed, "{kind} {name} does not allow the namespace {}", namespace.name());
        if kind == STATIC {
            login.keys = Some(keys(task, secret_namespace, &spec.secret_ref).await?);
        } else if kind == ROLE {
            let given = |text: Option<String>| text.filter(|text| !text.is_empty());
            login.roles.push(AssumedRole {
                arn: spec.role_arn,
                session_name: given(spec.session_name),
                external_id: given(spec.external_id),
                duration_seconds: spec.duration_seconds,
                inline_policy: given(spec.inline_policy),
            });
            next = spec.source_identity_ref;
        }
        seen.push(reference);
    }
    login.roles.reverse();
    Ok(login)
}

async fn read(task: &Task, IdentityRef { kind, name }: &IdentityRef) -> anyhow::Result<Spec> {
    ensure!([CONTROLLER, STATIC, ROLE].contains(&kind.as_str()), "{kind:?} is not a kind of identity");
    ensure!(kind != CONTROLLER || name == "default", "an {CONTROLLER} must be named default, not {name}");
    if let Some(identities) = task.look_up::<Identity>(api::kind(INFRASTRUCTURE_GROUP, kind)).await?
        && let Some(identity) = identities.get("", name).await?
    {
        return Ok(identity.body.spec);
    }
    bail!("{kind} {name} does not exist")
}

async fn keys(task: &Task, namespace: &str, name: &str) -> anyhow::Result<Credentials> {
    let secrets: Objects<Secret> = task.objects(ApiResource::erase::<core::Secret>(&()));
    let secret = secrets.get(namespace, name).await?;
    let secret = secret.with_context(|| format!("the Secret {namespace}/{name} does not exist"))?;
    let text = |key: &str| {
        let value = secret.data.get(key).and_then(|bytes| str::from_utf8(bytes.0.trim_ascii()).ok());
        let value = value.filter(|value| !value.is_empty()).map(str::to_owned);
        value.with_context(|| format!("the Secret {namespace}/{name} has no {key}"))
    };
    Ok(Credentials::new(text("AccessKeyID")?, text("SecretAccessKey")?, text("SessionToken").ok(), None, "Secret"))
}

/// Absent allows none, and empty allows all.
fn allows(allowed: Option<AllowedNamespaces>, namespace: &View<Bare>) -> anyhow::Result<bool> {
    let Some(AllowedNamespaces { list, selector }) = allowed else { return Ok(false) };
    let selector = selector.unwrap_or_default();
    if list.map_or(selector == LabelSelector::default(), |list| list.iter().any(|name| name == namespace.name())) {
        return Ok(true);
    }
    let selector = Selector::try_from(selector).context("allowedNamespaces.selector is invalid")?;
    Ok(!selector.selects_all() && selector.matches(&namespace.metadata.labels.clone().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn allowed_namespaces_are_read_as_the_provider_reads_them() {
        let namespace = from_value(json!({"metadata": {"name": "team", "labels": {"env": "prod"}}})).unwrap();
        for (allowed, expected) in [
            (json!(null), false),
            (json!({}), true),
            (json!({"list": null, "selector": {}}), true),
            (json!({"list": []}), false),
            (json!({"list": ["team"]}), true),
            (json!({"list": ["other"], "selector": {}}), false),
            (json!({"list": ["other"], "selector": {"matchLabels": {"env": "prod"}}}), true),
            (json!({"selector": {"matchLabels": {"env": "dev"}}}), false),
            (json!({"selector": {"matchLabels": {}}}), false),
            (json!({"selector": {"matchExpressions": [{"key": "env", "operator": "Exists"}]}}), true),
        ] {
            assert_eq!(allows(from_value(allowed.clone()).unwrap(), &namespace).unwrap(), expected, "{allowed}");
        }
        let invalid = json!({"selector": {"matchExpressions": [{"key": "env", "operator": "Near"}]}});
        assert!(allows(from_value(invalid).unwrap(), &namespace).is_err());
    }
}
