//! What a waiting job remembers of its items.
//!
//! A chain of n items takes n passes, so listing in each would read n² items. Acting on the watch's
//! cache instead could mistake an item that it has not seen yet for one that is gone. So a job lists
//! once, and the cache only says which items to read again.

use std::collections::HashMap;

use serde::Deserialize;

use super::api::{self, DeployItem, Execution, Items};
use super::landscaper::{Landscaper, together};
use super::template::Template;
use crate::controller::{ApiError, Cache, Key};

/// A watched DeployItem, of which only the metadata is kept.
#[derive(Clone, Debug, Deserialize)]
pub struct WatchedItem {}

pub struct Progress {
    pub templates: Vec<Template>,
    pub items: Items,
    /// The cache's version of each item when it was last read. A cache that lags asks for one read, not one a pass.
    read_at: HashMap<String, Option<String>>,
}

impl Progress {
    /// Configurations are most of the size, and have no say in the order.
    pub fn new(mut templates: Vec<Template>, items: Items) -> Self {
        templates.iter_mut().for_each(|template| template.config = None);
        let mut progress = Self { templates, items: Items::new(), read_at: HashMap::new() };
        progress.remember(items.into_values());
        progress
    }

    pub fn remember(&mut self, items: impl IntoIterator<Item = DeployItem>) {
        for mut item in items {
            item.body.spec.config = None;
            self.items.insert(item.name().to_owned(), item);
        }
    }

    pub async fn refresh(
        &mut self,
        landscaper: &Landscaper,
        execution: &Execution,
        watched: &Cache<WatchedItem>,
    ) -> Result<(), ApiError> {
        let outdated = |item: &DeployItem| {
            let seen = watched.get(&Key::of(item)).and_then(|seen| seen.metadata.resource_version.clone());
            let known = seen == item.metadata.resource_version || self.read_at.get(item.name()) == Some(&seen);
            (seen.is_none() || !known).then(|| (Key::of(item), seen))
        };
        let changed: Vec<_> = self.items.values().filter_map(outdated).collect();
        let read =
            together(changed.iter().map(|(key, _)| landscaper.items.get(&key.namespace, &key.name)).collect()).await?;
        for (key, seen) in changed {
            self.items.remove(&key.name);
            self.read_at.insert(key.name, seen);
        }
        self.remember(read.into_iter().flatten().filter(|item| api::owns(execution, item)));
        Ok(())
    }
}
