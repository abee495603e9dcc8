//! Whether the cluster serves a kind, and at which version.

use std::collections::HashMap;
use std::time::Duration;

use kube::Client;
use kube::api::ApiResource;
use serde::Deserialize;

use super::ApiError;
use crate::cluster::client::{status_code, within};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A kind in another project's API group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind<'a> {
    pub group: &'a str,
    pub kind: &'a str,
    /// The versions that the view can read, best first. Empty means whichever the cluster prefers.
    pub versions: &'a [&'a str],
}

impl std::fmt::Display for Kind<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.kind, self.group)
    }
}

/// An APIGroup, which has versions, or an APIResourceList, which has resources.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    versions: Vec<Version>,
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Version {
    version: String,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    kind: String,
}

/// One look at discovery. Kinds of one group share its requests.
pub struct Survey<'a> {
    client: &'a Client,
    read: HashMap<String, Document>,
}

impl<'a> Survey<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, read: HashMap::new() }
    }

    /// `None` only if the API server says so. An aggregated API that is down is an error.
    pub async fn find(&mut self, wanted: Kind<'_>) -> Result<Option<ApiResource>, ApiError> {
        let Kind { group, kind, versions } = wanted;
        let failed = |error| ApiError::new(format!("discover {wanted}"), &error);
        let mut versions: Vec<String> = versions.iter().map(|version| (*version).to_owned()).collect();
        if versions.is_empty() {
            let served = &self.document(group).await.map_err(failed)?.versions;
            versions = served.iter().map(|served| served.version.clone()).collect();
        }
        for version in versions {
            let api_version = format!("{group}/{version}");
            let resources = &self.document(&api_version).await.map_err(failed)?.resources;
            if let Some(found) = resources.iter().find(|found| found.kind == kind && !found.name.contains('/')) {
                let (group, kind, plural) = (group.to_owned(), kind.to_owned(), found.name.clone());
                return Ok(Some(ApiResource { group, version, api_version, kind, plural }));
            }
        }
        Ok(None)
    }

    async fn document(&mut self, path: &str) -> kube::Result<&Document> {
        if !self.read.contains_key(path) {
            let request = http::Request::get(format!("/apis/{path}")).body(Vec::new());
            let document = match within(TIMEOUT, self.client.request(request.map_err(kube::Error::HttpError)?)).await {
                Err(error) if status_code(&error) == Some(404) => Document::default(),
                answer => answer?,
            };
            self.read.insert(path.to_owned(), document);
        }
        Ok(&self.read[path])
    }
}
