//! What is protected and what reaches it.

use std::sync::Arc;

#[derive(Clone)]
pub struct Inventory;

impl Inventory {
    pub fn new(_: kube::Client, _: Arc<crate::protection::Policy>, _: &crate::telemetry::Metrics) -> Self {
        Self
    }

    /// Follows the cluster until dropped.
    pub async fn run(self) -> anyhow::Result<()> {
        std::future::pending().await
    }

    /// Resolves once every watch has listed its resource or given up on it.
    pub async fn synced(&self) {}
}
