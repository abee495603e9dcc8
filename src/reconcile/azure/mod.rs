//! The `AzureGroups` reconciler.

pub async fn run(_: super::Task, _: crate::config::AzureGroups) -> anyhow::Result<()> {
    anyhow::bail!("this reconciler is not built yet")
}
