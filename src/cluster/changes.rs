//! Waking up when one object may have changed.

use std::fmt::Debug;

use futures::{Stream, StreamExt};
use kube::Api;
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;

use super::backoff::paced;

/// Errors are left to the reads that follow a tick, which meet them too.
pub fn changes<K>(api: Api<K>, name: String) -> impl Stream<Item = ()>
where
    K: kube::Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let only = watcher::Config::default().fields(&format!("metadata.name={name}"));
    // Each attempt to list begins with `Init`, which is no news.
    let is_news = |event: Event<K>| (!matches!(event, Event::Init)).then_some(());
    paced(watcher::watcher(api, only)).filter_map(move |event| std::future::ready(event.ok().and_then(is_news)))
}
