//! Lists, a page at a time. A stream ends at its first error, so one that ends without an error was complete.

use std::fmt::Debug;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use kube::Api;
use kube::api::{ListParams, ObjectList};
use serde::de::DeserializeOwned;

use super::backoff::patiently;

/// How many objects a page holds, unless the caller sets a limit.
pub const SIZE: u32 = 500;

/// A page is read only when it is asked for. `timeout` is for each call.
pub fn pages<K>(api: Api<K>, params: ListParams, timeout: Duration) -> BoxStream<'static, kube::Result<ObjectList<K>>>
where
    K: Clone + Debug + DeserializeOwned + Send + 'static,
{
    let first = ListParams { limit: params.limit.or(Some(SIZE)), ..params };
    let read = move |next: Option<ListParams>| {
        let api = api.clone();
        async move {
            let Some(params) = next else { return Ok(None) };
            let page = patiently(timeout, || api.list(&params)).await?;
            let token = page.metadata.continue_.clone().filter(|token| !token.is_empty());
            // The token names the version, and the API server refuses to be told twice.
            let rest = ListParams { resource_version: None, version_match: None, ..params };
            Ok(Some((page, token.map(|token| rest.continue_token(&token)))))
        }
    };
    stream::try_unfold(Some(first), read).boxed()
}

/// The objects of all [`pages`].
pub fn items<K>(api: Api<K>, params: ListParams, timeout: Duration) -> BoxStream<'static, kube::Result<K>>
where
    K: Clone + Debug + DeserializeOwned + Send + 'static,
{
    pages(api, params, timeout).map_ok(|page| stream::iter(page.items).map(Ok)).try_flatten().boxed()
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::client::Body;
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::client::describe;

    fn page(name: &str, token: &str) -> Value {
        json!({"metadata": {"continue": token}, "items": [{"metadata": {"name": name}}]})
    }

    fn refusal(code: u16) -> Value {
        json!({"status": "Failure", "code": code})
    }

    /// Each step is the token that a request must carry, and its answer. After the last, the server is silent.
    async fn list(steps: Vec<(&'static str, Value)>) -> Vec<String> {
        let mut steps = steps.into_iter();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let step = steps.next();
            async move {
                let Some((token, answer)) = step else { return std::future::pending().await };
                let sent = request.uri().query().unwrap().split('&').find_map(|it| it.strip_prefix("continue="));
                assert_eq!(sent.unwrap_or_default(), token);
                let response = http::Response::builder().status(answer["code"].as_u64().unwrap_or(200) as u16);
                Ok::<_, Infallible>(response.body(Body::from(answer.to_string().into_bytes())).unwrap())
            }
        });
        let api = Api::<ConfigMap>::all(kube::Client::new(service, "default"));
        let listed = items(api, ListParams::default(), Duration::from_secs(1));
        listed.map(|item| item.map_or_else(|error| describe(&error), |it| it.metadata.name.unwrap())).collect().await
    }

    #[tokio::test]
    async fn every_page_is_read_although_the_server_asks_for_patience() {
        let steps = vec![("", page("a", "1")), ("1", refusal(429)), ("1", page("b", "2")), ("2", page("c", ""))];
        assert_eq!(list(steps).await, ["a", "b", "c"]);
    }

    #[tokio::test]
    async fn a_list_that_breaks_off_ends_in_an_error() {
        assert_eq!(list(vec![("", page("a", "1")), ("1", refusal(410))]).await, ["a", "HTTP 410"]);
        assert_eq!(list(vec![("", page("a", "1"))]).await, ["a", "no answer within 1.0s"]);
        assert_eq!(list(vec![("", refusal(429)); 4]).await, ["HTTP 429"]);
    }
}
