//! Gathers the items' exports and writes them to the Execution's DataObject.

use serde_json::{Map, Value, json};

use super::api::{DeployItem, Execution};
use super::deployer_config::{CONTAINER_LIMIT, OBJECT_LIMIT, containers};
use super::job_error::{JobError, StepError};
use super::landscaper::Landscaper;
use super::{blocking, export, names, order, template};

/// Returns the DataObject's name. It is written even without exports, since the Installation expects it.
pub async fn publish(landscaper: &Landscaper, execution: &Execution) -> Result<String, StepError> {
    let data = gather(landscaper, execution).await?;
    let name = names::data_object(execution.name());
    let existing = landscaper.data_objects.get(execution.namespace(), &name).await?;
    let (hash, data) = blocking::run(move || (export::hash(&data), data)).await;
    let metadata = export::metadata(execution, existing.as_ref().map(|object| &object.metadata), hash);
    match existing {
        None => drop(landscaper.data_objects.create(json!({"metadata": metadata, "data": data})).await?),
        Some(existing) if existing.metadata == metadata && existing.data == data => {}
        // A merge patch would drop the nulls that stand for items without exports.
        Some(existing) => {
            let edit = |whole: &mut Value| (whole["metadata"], whole["data"]) = (json!(metadata), data);
            landscaper.data_objects.replace(&existing, edit).await?;
        }
    }
    Ok(name)
}

/// One Secret at a time, so that exports past the limit are refused before they fill the memory.
async fn gather(landscaper: &Landscaper, execution: &Execution) -> Result<Value, StepError> {
    let templates = template::load(execution).await?;
    let items = landscaper.items_of(execution).await?;
    let (mut exports, mut size, mut count) = (Map::new(), 0, 0);
    for (template, item) in templates.iter().zip(order::assign(&templates, &items).active) {
        let item = item.ok_or_else(|| JobError::new("DeployItemsFailed", order::vanished(template)))?;
        let export = read(landscaper, &template.name, item).await?;
        let text = export.to_string();
        (size, count) = (size + text.len(), count + containers(&text).count);
        if size > OBJECT_LIMIT || count > CONTAINER_LIMIT {
            let limits = format!("{OBJECT_LIMIT} bytes or {CONTAINER_LIMIT} objects and arrays");
            let message = format!("with item {:?} the exports exceed {limits}", template.name);
            return Err(JobError::new("UnusableExport", message).into());
        }
        exports.insert(template.name.clone(), export);
    }
    Ok(exports.into())
}

async fn read(landscaper: &Landscaper, template: &str, item: &DeployItem) -> Result<Value, StepError> {
    let Some(reference) = &item.status.export_ref else { return Ok(Value::Null) };
    let unusable = |problem: &str| {
        JobError::new("UnusableExport", format!("item {template:?} exports Secret {:?}, but {problem}", reference.name))
    };
    // Whoever can write an item's status could otherwise read any Secret through Holdfast.
    if !["", item.namespace()].contains(&reference.namespace.as_str()) {
        return Err(unusable("it is outside the Execution's namespace").into());
    }
    let secret = landscaper.secret(item.namespace(), &reference.name).await?;
    let mut secret = secret.ok_or_else(|| unusable("it does not exist"))?;
    let content = secret.body.data.remove(export::SECRET_KEY).unwrap_or_default();
    Ok(blocking::run(move || export::parse(&content.0)).await.map_err(|problem| unusable(&problem))?)
}
