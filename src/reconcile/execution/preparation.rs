//! Reads all that a job has to know before its first write.

use jiff::Timestamp;

use super::api::{Execution, Items};
use super::changes::{self, Changes};
use super::job_error::StepError;
use super::landscaper::Landscaper;
use super::{blocking, shoots, template};

/// The Execution's items as they are, and what brings them in line with its spec.
pub async fn read_changes(landscaper: &Landscaper, execution: &Execution) -> Result<(Items, Changes), StepError> {
    let templates = template::load(execution).await?;
    let shoots = shoots::resolve(landscaper, execution.namespace(), &templates).await?;
    let items = landscaper.items_of(execution).await?;
    let execution = execution.clone();
    let plan = move || changes::plan(&execution, &templates, &items, &shoots, Timestamp::now()).map(|to| (items, to));
    Ok(blocking::run(plan).await?)
}
