//! The parts of Gardener's objects that expiry reads.

use serde::Deserialize;

use crate::controller::{Key, Kind, View};

const CORE: &str = "core.gardener.cloud";
pub const SHOOT: Kind = Kind { group: CORE, kind: "Shoot", versions: &["v1beta1"] };
pub const QUOTA: Kind = Kind { group: CORE, kind: "Quota", versions: &["v1beta1"] };
pub const SECRET_BINDING: Kind = Kind { group: CORE, kind: "SecretBinding", versions: &["v1beta1"] };
pub const CREDENTIALS_BINDING: Kind =
    Kind { group: "security.gardener.cloud", kind: "CredentialsBinding", versions: &["v1alpha1"] };

pub const EXPIRY: &str = "shoot.gardener.cloud/expiration-timestamp";
/// The expiry that a Shoot had when its lifetime was taken away, in case that was a slip.
pub const SUSPENDED_EXPIRY: &str = "holdfast.dev/suspended-expiry";
/// Repeats an expiry that ends a grace period. Unlike any other, it gives way to a lifetime that is raised.
pub const GRACE_UNTIL: &str = "holdfast.dev/grace-until";

#[derive(Clone, Debug, Deserialize)]
pub struct Shoot {
    #[serde(default)]
    pub spec: ShootSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShootSpec {
    secret_binding_name: Option<String>,
    credentials_binding_name: Option<String>,
}

impl View<Shoot> {
    /// A Shoot without workers has none.
    pub fn binding(&self) -> Option<(Kind<'static>, Key)> {
        let named = [
            (SECRET_BINDING, &self.spec.secret_binding_name),
            (CREDENTIALS_BINDING, &self.spec.credentials_binding_name),
        ];
        named.into_iter().find_map(|(kind, name)| {
            name.as_deref().filter(|name| !name.is_empty()).map(|name| (kind, Key::new(self.namespace(), name)))
        })
    }
}

/// A SecretBinding or a CredentialsBinding.
#[derive(Clone, Debug, Deserialize)]
pub struct Binding {
    quotas: Option<Vec<QuotaReference>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct QuotaReference {
    name: String,
    namespace: String,
}

impl View<Binding> {
    pub fn quota_keys(&self) -> Vec<Key> {
        let key = |QuotaReference { name, namespace }: &QuotaReference| {
            Key::new(if namespace.is_empty() { self.namespace() } else { namespace }, name)
        };
        self.quotas.iter().flatten().map(key).collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Quota {
    #[serde(default)]
    pub spec: QuotaSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QuotaSpec {
    /// Untyped, so that a bad value holds up only the Shoots under this Quota.
    pub cluster_lifetime_days: Option<serde_json::Value>,
}
