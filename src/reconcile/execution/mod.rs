//! The `DeployItems` reconciler.

pub async fn run(_: super::Task, _: crate::config::DeployItems) -> anyhow::Result<()> {
    anyhow::bail!("this reconciler is not built yet")
}
