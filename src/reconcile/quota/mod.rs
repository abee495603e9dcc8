//! The `QuotaExpiry` reconciler.

pub async fn run(_: super::Task, _: crate::config::QuotaExpiry) -> anyhow::Result<()> {
    anyhow::bail!("this reconciler is not built yet")
}
