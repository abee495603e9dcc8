//! Lists, a page at a time. A stream ends at its first error, so one that ends without an error was complete.

use std::time::Duration;

use futures::AsyncReadExt;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use kube::api::{ListParams, ObjectList};
use kube::core::Request;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::backoff::patiently;

/// How many objects a page holds at most, unless the caller sets a limit.
pub const SIZE: u32 = 500;
/// The API server can limit a page only by count. One that turns out larger than this is asked for again, shorter.
const MOST_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    Metadata,
}

#[derive(Clone)]
pub struct Listing {
    pub client: Client,
    pub requests: Request,
    pub part: Part,
    /// For each call.
    pub timeout: Duration,
}

impl Listing {
    /// A page is read only when it is asked for.
    pub fn pages<K>(self, params: ListParams) -> BoxStream<'static, kube::Result<ObjectList<K>>>
    where
        K: Clone + DeserializeOwned + Send + 'static,
    {
        let longest = params.limit.unwrap_or(SIZE);
        let read = move |next: Option<ListParams>| {
            let listing = self.clone();
            async move {
                let Some(mut params) = next else { return Ok(None) };
                let body = listing.read_page(&mut params).await?;
                let page: ObjectList<K> = serde_json::from_slice(&body).map_err(kube::Error::SerdeError)?;
                let fitting = page.items.len().max(1) as u64 * (MOST_BYTES / 2) / body.len() as u64;
                let limit = Some(fitting.clamp(1, longest.max(1).into()) as u32);
                let token = page.metadata.continue_.clone().filter(|token| !token.is_empty());
                // The token names the version, and the API server refuses to be told twice.
                let rest = ListParams { resource_version: None, version_match: None, limit, ..params };
                Ok(Some((page, token.map(|token| rest.continue_token(&token)))))
            }
        };
        stream::try_unfold(Some(params.limit(longest)), read).boxed()
    }

    async fn read_page(&self, params: &mut ListParams) -> kube::Result<Vec<u8>> {
        loop {
            let limit = params.limit.unwrap_or(SIZE);
            let most = if limit > 1 { MOST_BYTES } else { u64::MAX };
            let body = patiently(self.timeout, || self.read_body(params, most)).await?;
            if (body.len() as u64) < most {
                return Ok(body);
            }
            params.limit = Some(limit.div_ceil(16));
        }
    }

    async fn read_body(&self, params: &ListParams, most: u64) -> kube::Result<Vec<u8>> {
        let request = match self.part {
            Part::Whole => self.requests.list(params),
            Part::Metadata => self.requests.list_metadata(params),
        };
        let stream = self.client.request_stream(request.map_err(kube::Error::BuildRequest)?).await?;
        let mut body = Vec::new();
        std::pin::pin!(stream).take(most).read_to_end(&mut body).await.map_err(kube::Error::ReadEvents)?;
        Ok(body)
    }
}

pub fn pages<K>(api: Api<K>, params: ListParams, timeout: Duration) -> BoxStream<'static, kube::Result<ObjectList<K>>>
where
    K: Resource + Clone + DeserializeOwned + Send + 'static,
{
    let (requests, part) =
        (Request::new(api.resource_url()), if K::metadata_api() { Part::Metadata } else { Part::Whole });
    Listing { client: api.into_client(), requests, part, timeout }.pages(params)
}

/// The objects of all [`pages`].
pub fn items<K>(api: Api<K>, params: ListParams, timeout: Duration) -> BoxStream<'static, kube::Result<K>>
where
    K: Resource + Clone + DeserializeOwned + Send + 'static,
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
    async fn a_page_that_is_too_large_to_hold_is_asked_for_again() {
        let huge = page(&"x".repeat(MOST_BYTES as usize), "");
        assert_eq!(list(vec![("", huge), ("", page("a", "1")), ("1", page("b", ""))]).await, ["a", "b"]);
    }

    #[tokio::test]
    async fn a_list_that_breaks_off_ends_in_an_error() {
        assert_eq!(list(vec![("", page("a", "1")), ("1", refusal(410))]).await, ["a", "HTTP 410"]);
        assert_eq!(list(vec![("", page("a", "1"))]).await, ["a", "no answer within 1.0s"]);
        assert_eq!(list(vec![("", refusal(429)); 4]).await, ["HTTP 429"]);
    }
}
