//! The `AwsGc` reconciler.

pub async fn run(_: super::Task, _: crate::config::AwsGc) -> anyhow::Result<()> {
    anyhow::bail!("this reconciler is not built yet")
}
