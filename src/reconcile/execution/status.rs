//! The status writes of the job protocol, as merge patches. A null removes its key.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::api::{DeployItem, Execution, JobPhase, RecordedError};
use super::job_error::JobError;

/// How many errors a DeployItem remembers.
const ERRORS_KEPT: usize = 5;

/// Whole seconds, as Go writes times.
pub fn time(now: Timestamp) -> String {
    format!("{now:.0}")
}

/// Opens a job. Only here does a deletion count: a job under way never changes direction.
pub fn begin(execution: &Execution, now: Timestamp) -> Value {
    let mut patch = enter(if execution.is_terminating() { JobPhase::InitDelete } else { JobPhase::Init }, now);
    patch["deployItemCache"] = Value::Null;
    patch["transitionTimes"] = json!({"initTime": time(now), "waitTime": null, "finishedTime": null});
    patch
}

pub fn enter(phase: JobPhase, now: Timestamp) -> Value {
    json!({"phase": phase, "phaseTransitionTime": time(now), "lastError": null})
}

/// Holdfast never reads the cache, but Landscaper's own controller trusts it if it takes over.
pub fn prepared(cache: Value, now: Timestamp) -> Value {
    let mut patch = enter(JobPhase::Progressing, now);
    patch["deployItemCache"] = cache;
    patch["transitionTimes"] = json!({"waitTime": time(now)});
    patch
}

pub fn installed(now: Timestamp) -> Value {
    let mut patch = enter(JobPhase::Completing, now);
    patch["deployItemCache"] = json!({"orphanedDIs": null});
    patch
}

pub fn succeeded(execution: &Execution, data_object: &str, now: Timestamp) -> Value {
    let mut patch = finish(execution, JobPhase::Succeeded, now);
    patch["exportRef"] = json!({"name": data_object, "namespace": execution.namespace()});
    patch
}

pub fn failed(execution: &Execution, error: &JobError, now: Timestamp) -> Value {
    let deleting = match execution.status.phase {
        JobPhase::Init | JobPhase::Progressing | JobPhase::Completing => false,
        _ => execution.is_terminating(),
    };
    let mut patch = finish(execution, failure(deleting), now);
    patch["lastError"] = json!(record(&operation(execution), error, now));
    patch
}

/// Shows why an open job stands still, or clears that. `None` if the status already says so.
pub fn held_up(execution: &Execution, error: Option<&JobError>, now: Timestamp) -> Option<Value> {
    let shown = execution.status.last_error.as_ref().map(|shown| (shown.reason.as_str(), &shown.message));
    (shown != error.map(|error| (error.reason, &error.message)))
        .then(|| json!({"lastError": error.map(|error| record(&operation(execution), error, now))}))
}

/// Hands an item to its deployer. The CRD refuses a status without `observedGeneration`.
pub fn trigger(item: &DeployItem, job: &str, now: Timestamp) -> Value {
    json!({
        "observedGeneration": item.status.observed_generation,
        "jobID": job,
        "jobIDGenerationTime": time(now),
        "transitionTimes": {"triggerTime": time(now), "initTime": null, "waitTime": null, "finishedTime": null},
    })
}

/// Ends an item's job over its deployer's head.
pub fn interrupt(item: &DeployItem, job: &str, now: Timestamp) -> Value {
    let error = JobError { codes: &[], ..JobError::interrupted() };
    let error = record(error.reason, &error, now);
    let earlier = &item.status.last_errors;
    let kept: Vec<_> = earlier.iter().skip(earlier.len().saturating_sub(ERRORS_KEPT - 1)).chain([&error]).collect();
    json!({
        "observedGeneration": item.status.observed_generation,
        "jobID": job,
        "jobIDFinished": job,
        "phase": failure(item.is_terminating()),
        "transitionTimes": {"finishedTime": time(now)},
        "lastError": error,
        "firstError": item.status.first_error.as_ref().unwrap_or(&error),
        "lastErrors": kept,
    })
}

/// One write, because the installation controller reads the phase as soon as the job is finished.
fn finish(execution: &Execution, phase: JobPhase, now: Timestamp) -> Value {
    let mut patch = enter(phase, now);
    patch["jobIDFinished"] = json!(execution.status.jobs.current);
    patch["transitionTimes"] = json!({"finishedTime": time(now)});
    patch
}

fn failure(deleting: bool) -> JobPhase {
    if deleting { JobPhase::DeleteFailed } else { JobPhase::Failed }
}

fn operation(execution: &Execution) -> String {
    format!("{:?}", execution.status.phase)
}

fn record(operation: &str, error: &JobError, now: Timestamp) -> RecordedError {
    RecordedError {
        operation: operation.to_owned(),
        reason: error.reason.to_owned(),
        message: error.message.clone(),
        codes: (!error.codes.is_empty()).then(|| error.codes.iter().map(|&code| code.to_owned()).collect()),
        last_transition_time: time(now),
        last_update_time: time(now),
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{NOW, execution, item, terminating};
    use super::*;

    #[test]
    fn a_wait_that_is_already_shown_is_not_written_again() {
        let (mut execution, waiting) = (execution(json!({})), JobError::unfinished());
        assert_eq!(held_up(&execution, None, NOW), None);
        let patch = held_up(&execution, Some(&waiting), NOW).unwrap();
        execution.body.status = serde_json::from_value(patch).unwrap();
        assert_eq!(held_up(&execution, Some(&waiting), Timestamp::MAX), None);
        assert_eq!(held_up(&execution, None, NOW), Some(json!({"lastError": null})));
    }

    #[test]
    fn a_job_fails_in_the_direction_that_it_started_in() {
        let mut execution = terminating(execution(json!({})), "");
        for (phase, end) in [
            (JobPhase::Progressing, "Failed"),
            (JobPhase::Deleting, "DeleteFailed"),
            (JobPhase::Succeeded, "DeleteFailed"),
        ] {
            execution.body.status.phase = phase;
            let patch = failed(&execution, &JobError::interrupted(), NOW);
            assert_eq!((&patch["phase"], &patch["jobIDFinished"]), (&json!(end), &json!("J")));
        }
    }

    #[test]
    fn an_interrupt_keeps_the_first_error_and_the_last_five() {
        let mut item = terminating(item("a", "J", "", JobPhase::Progressing), "");
        let error = |n: u8| RecordedError { reason: n.to_string(), ..RecordedError::default() };
        (item.body.status.first_error, item.body.status.last_errors) = (Some(error(0)), (1..=5).map(error).collect());
        let patch = interrupt(&item, "J", NOW);
        let reasons: Vec<_> = patch["lastErrors"].as_array().unwrap().iter().map(|error| &error["reason"]).collect();
        assert_eq!(reasons, ["2", "3", "4", "5", "InterruptOperation"]);
        assert_eq!((&patch["firstError"]["reason"], &patch["phase"]), (&json!("0"), &json!("DeleteFailed")));
    }
}
