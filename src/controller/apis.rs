//! Whether the cluster serves a kind, and at which version.

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use kube::Client;
use kube::api::ApiResource;

use super::error::ApiError;
use super::shared::SharedRead;
use crate::cluster::backoff::patiently;
use crate::cluster::discovery::Catalog;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A kind in another project's API group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind<'a> {
    pub group: &'a str,
    pub kind: &'a str,
    /// The versions that the view can read, best first. Empty means whichever the cluster prefers.
    pub versions: &'a [&'a str],
}

impl Kind<'_> {
    /// `None` only if the API server says so. An aggregated API that is down is an error.
    pub fn find_in(self, catalog: &Catalog) -> Result<Option<ApiResource>, ApiError> {
        let found = catalog.of_kind(self.group, self.kind).and_then(|resource| {
            let served = catalog.versions(&resource.name);
            let readable = self.versions.iter().find(|wanted| served.iter().any(|version| version == *wanted));
            if self.versions.is_empty() { Some(resource.api()) } else { readable.map(|it| resource.api_at(it)) }
        });
        let may_serve_it = |(group, version): (&str, &str)| {
            group == self.group && (self.versions.is_empty() || self.versions.contains(&version))
        };
        match catalog.unavailable.iter().find(|api| api.split_once('/').is_some_and(may_serve_it)) {
            Some(api) if found.is_none() => Err(ApiError::saying(format!("discover {self}"), format!("{api} is down"))),
            _ => Ok(found),
        }
    }
}

impl std::fmt::Display for Kind<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.kind, self.group)
    }
}

/// The latest catalog, which all reconcilers share.
pub struct Discovery {
    client: Client,
    latest: SharedRead<Catalog>,
}

impl Discovery {
    pub fn new(client: Client) -> Self {
        Self { client, latest: SharedRead::default() }
    }

    pub async fn catalog(&self, max_age: Duration) -> Result<Arc<Catalog>, ApiError> {
        let read = patiently(TIMEOUT, || Catalog::discover(&self.client));
        let read = read.map_err(|error| ApiError::new("discover the installed APIs".to_owned(), &error));
        self.latest.get(max_age, read).await
    }
}

#[cfg(test)]
mod tests {
    use kube::core::discovery::v2::APIGroupDiscovery;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn find(versions: &[&str], served: Value) -> Result<Option<String>, String> {
        let group: APIGroupDiscovery = from_value(json!({"metadata": {"name": "g.io"}, "versions": served})).unwrap();
        let found = Kind { group: "g.io", kind: "Widget", versions }.find_in(&Catalog::from_iter([group]));
        found.map(|found| found.map(|it| it.api_version)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_kind_is_found_at_the_best_version_that_can_be_read() {
        let widgets = json!([{"resource": "widgets", "responseKind": {"kind": "Widget"}, "verbs": []}]);
        let served = || json!([{"version": "v2", "resources": widgets}, {"version": "v1", "resources": widgets}]);
        assert_eq!(find(&[], served()), Ok(Some("g.io/v2".into())));
        assert_eq!(find(&["v3", "v1", "v2"], served()), Ok(Some("g.io/v1".into())));
        assert_eq!(find(&["v3"], served()), Ok(None));
    }

    #[test]
    fn an_api_that_is_down_is_not_gone() {
        let down = || json!([{"version": "v1", "freshness": "Stale"}]);
        assert_eq!(find(&["v1"], down()), Err("cannot discover Widget.g.io: g.io/v1 is down".into()));
        assert!(find(&[], down()).is_err());
        assert_eq!(find(&["v2"], down()), Ok(None));
    }
}
