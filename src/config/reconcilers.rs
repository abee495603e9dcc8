//! Settings of the background tasks. Each is off by default.

use serde::Deserialize;

use super::duration::Duration;
use crate::model::or_default;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Reconcilers {
    #[serde(deserialize_with = "or_default")]
    pub quota_expiry: QuotaExpiry,
    #[serde(rename = "awsGC", deserialize_with = "or_default")]
    pub aws_gc: AwsGc,
    #[serde(deserialize_with = "or_default")]
    pub azure_groups: AzureGroups,
    #[serde(deserialize_with = "or_default")]
    pub deploy_items: DeployItems,
}

impl Reconcilers {
    pub fn any_enabled(&self) -> bool {
        self.quota_expiry.enabled || self.aws_gc.enabled || self.azure_groups.enabled || self.deploy_items.enabled
    }

    /// Whether one that is enabled deletes objects, and so needs the inventory.
    pub fn ask_what_is_protected(&self) -> bool {
        self.quota_expiry.enabled || self.azure_groups.enabled || self.deploy_items.enabled
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct QuotaExpiry {
    pub enabled: bool,
    pub dry_run: bool,
    /// Empty means every namespace.
    #[serde(deserialize_with = "or_default")]
    #[cfg_attr(test, schemars(with = "Vec<super::schema::DnsLabel>", extend("uniqueItems" = true)))]
    pub namespaces: Vec<String>,
    /// How long before its expiry a Shoot gets a warning Event.
    pub warn_before: Duration,
    /// The time left to a Shoot that a new quota finds already expired. It gets at least an hour.
    pub grace_period: Duration,
}

impl Default for QuotaExpiry {
    fn default() -> Self {
        Self {
            enabled: false,
            dry_run: false,
            namespaces: Vec::new(),
            warn_before: Duration::from_mins(24 * 60),
            grace_period: Duration::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
// The chart grants rights in that namespace, so it must know it.
#[cfg_attr(test, schemars(extend("required" = ["identityNamespace"])))]
pub struct AwsGc {
    pub enabled: bool,
    pub dry_run: bool,
    /// Empty means every namespace.
    #[serde(deserialize_with = "or_default")]
    #[cfg_attr(test, schemars(with = "Vec<super::schema::DnsLabel>", extend("uniqueItems" = true)))]
    pub namespaces: Vec<String>,
    /// Where CAPA keeps the Secrets of static identities.
    #[cfg_attr(test, schemars(with = "super::schema::DnsLabel"))]
    pub identity_namespace: String,
    pub delete_volumes: bool,
    /// Also collect for clusters whose infrastructure CAPA does not manage.
    pub externally_managed: bool,
}

impl Default for AwsGc {
    fn default() -> Self {
        Self {
            enabled: false,
            dry_run: false,
            namespaces: Vec::new(),
            identity_namespace: "capa-system".to_owned(),
            delete_volumes: false,
            externally_managed: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AzureGroups {
    pub enabled: bool,
    pub dry_run: bool,
    /// Empty means every namespace.
    #[serde(deserialize_with = "or_default")]
    #[cfg_attr(test, schemars(with = "Vec<super::schema::DnsLabel>", extend("uniqueItems" = true)))]
    pub namespaces: Vec<String>,
    /// Delete the groups that a cluster's spec no longer names.
    pub prune: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DeployItems {
    pub enabled: bool,
    pub dry_run: bool,
    /// Empty means every namespace.
    #[serde(deserialize_with = "or_default")]
    #[cfg_attr(test, schemars(with = "Vec<super::schema::DnsLabel>", extend("uniqueItems" = true)))]
    pub namespaces: Vec<String>,
}
