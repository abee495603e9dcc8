//! What a job would do, as an Event.

use super::api::{self, Execution};
use super::job_error::StepError;
use super::landscaper::Landscaper;
use super::preparation::read_changes;
use crate::controller::Pass;

pub async fn report(landscaper: &Landscaper, execution: &Execution, pass: &Pass) -> anyhow::Result<()> {
    if !execution.status.jobs.is_open() {
        return Ok(());
    }
    let job = &execution.status.jobs.current;
    match describe_job(landscaper, execution, pass).await {
        Ok(work) => pass.inform("DryRun", format!("job {job:?} would {work}")),
        Err(StepError::Fail(error)) => pass.warn("DryRun", format!("job {job:?} would fail: {}", error.message)),
        Err(StepError::Retry(error)) => return Err(error),
    }
    Ok(())
}

async fn describe_job(landscaper: &Landscaper, execution: &Execution, pass: &Pass) -> Result<String, StepError> {
    if api::wants_interrupt(execution) {
        return Ok("be interrupted".to_owned());
    }
    if execution.is_terminating() {
        return Ok(format!("delete {} DeployItems", landscaper.items_of(execution).await?.len()));
    }
    let (_, changes) = read_changes(landscaper, execution, None, pass).await?;
    let changed = changes.update.iter().filter(|(_, desired)| !desired.changed.is_empty()).count();
    Ok(format!("create {}, change {changed} and delete {} DeployItems", changes.create.len(), changes.delete.len()))
}
