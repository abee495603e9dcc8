//! What a CRD says about reading its instances.
//!
//! Kubernetes deletes instances at the storage version. It needs no conversion webhook, which may be gone.

use std::time::Duration;

use kube::Client;
use kube::api::GetParams;
use kube::core::Request;
use serde::Deserialize;

use super::backoff::patiently;
use super::client::status_code;
use super::discovery::Resource;
use crate::model::{GroupResource, or_default};

const TIMEOUT: Duration = Duration::from_secs(4);

/// Why the instances of a [`Definition::Unserved`] cannot be read.
pub const UNSERVED: &str = "it serves no version";

#[derive(Clone, Debug, PartialEq)]
pub enum Definition {
    /// It is gone or was never established, so it has no instances.
    Absent,
    /// Its instances are still stored, but nobody can read them.
    Unserved { namespaced: bool },
    /// At the storage version, if that is served.
    Served { resource: Resource, converts: bool },
}

impl Definition {
    pub async fn read(client: &Client, name: &GroupResource) -> kube::Result<Self> {
        let text = Self::text(client, &name.to_string()).await?;
        text.map_or(Ok(Self::Absent), |text| Self::parse(name, &text).map_err(kube::Error::SerdeError))
    }

    /// The CRD of this name as JSON, if there is one.
    pub async fn text(client: &Client, name: &str) -> kube::Result<Option<String>> {
        let requests = Request::new("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        let call = || async {
            let request = requests.get(name, &GetParams::default());
            client.request_text(request.map_err(kube::Error::BuildRequest)?).await
        };
        match patiently(TIMEOUT, call).await {
            Err(error) if status_code(&error) == Some(404) => Ok(None),
            read => read.map(Some),
        }
    }

    pub fn parse(name: &GroupResource, json: &str) -> serde_json::Result<Self> {
        Ok(Self::of(name, serde_json::from_str(json)?))
    }

    fn of(name: &GroupResource, Crd { spec, status }: Crd) -> Self {
        if !status.conditions.iter().any(|it| it.r#type == "Established" && it.status == "True") {
            return Self::Absent;
        }
        let served = spec.versions.iter().filter(|version| version.served).max_by_key(|version| version.storage);
        let namespaced = spec.scope == "Namespaced";
        served.map_or(Self::Unserved { namespaced }, |version| Self::Served {
            resource: Resource::known(name.clone(), &version.name, &spec.names.kind, namespaced),
            converts: spec.conversion.strategy == "Webhook",
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Crd {
    spec: Spec,
    #[serde(deserialize_with = "or_default")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    scope: String,
    names: Names,
    versions: Vec<Version>,
    conversion: Conversion,
}

#[derive(Default, Deserialize)]
struct Names {
    kind: String,
}

#[derive(Deserialize)]
struct Version {
    name: String,
    served: bool,
    storage: bool,
}

#[derive(Default, Deserialize)]
struct Conversion {
    strategy: String,
}

#[derive(Default, Deserialize)]
struct Status {
    #[serde(default, deserialize_with = "or_default")]
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}
