//! Why a job cannot go on, in the words that `status.lastError` shows.

use crate::controller::ApiError;
use crate::report::prose::abridged;

/// How many problems a message spells out, and how many bytes of each.
const LISTED: usize = 10;
const PROBLEM_LIMIT: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct JobError {
    /// In UpperCamelCase.
    pub reason: &'static str,
    pub message: String,
    /// Landscaper's error codes, which the installation controller passes upward.
    pub codes: &'static [&'static str],
}

impl JobError {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self::listing(reason, [message.into()])
    }

    /// Names the first few problems and counts the rest, so that the status stays small.
    pub fn listing(reason: &'static str, problems: impl IntoIterator<Item = String>) -> Self {
        Self { reason, message: abridged(problems.into_iter().map(shortened), LISTED, "; "), codes: &[] }
    }

    /// The cause is recorded elsewhere: on an item, or in what a user asked for.
    pub fn for_information(self) -> Self {
        Self { codes: &["ERR_FOR_INFO_ONLY"], ..self }
    }

    /// Not a failure, but Landscaper shows a job that waits as one. It names no item: a status
    /// write per item would move the whole Execution each time.
    pub fn unfinished() -> Self {
        let codes = &["ERR_UNFINISHED", "ERR_FOR_INFO_ONLY", "ERR_NO_RETRY"];
        Self { codes, ..Self::new("DeployItemsRunning", "waiting for deploy items to finish") }
    }

    pub fn interrupted() -> Self {
        Self::new("InterruptOperation", "the operation was interrupted").for_information()
    }
}

/// Why a pass stops short.
#[derive(Debug)]
pub enum StepError {
    /// Trying again would change nothing, so the job ends.
    Fail(JobError),
    Retry(anyhow::Error),
}

impl From<JobError> for StepError {
    fn from(error: JobError) -> Self {
        Self::Fail(error)
    }
}

impl From<ApiError> for StepError {
    fn from(error: ApiError) -> Self {
        if is_final_refusal(error.code, &error.message) {
            Self::Fail(JobError::new("RequestRefused", error.to_string()))
        } else {
            Self::Retry(error.into())
        }
    }
}

/// Whether the API server judged the request itself. Missing rights and full quotas pass, and share
/// their code with denials; etcd's size limits share theirs with outages. Only the text tells them apart.
fn is_final_refusal(code: Option<u16>, message: &str) -> bool {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    match code {
        Some(400 | 413 | 422) => true,
        Some(403) => says(&["denied the request", "denied request", "because it is being terminated"]),
        Some(500) => says(&["request is too large", "larger than max"]),
        _ => false,
    }
}

fn shortened(mut problem: String) -> String {
    if problem.len() > PROBLEM_LIMIT {
        problem.truncate(problem.floor_char_boundary(PROBLEM_LIMIT));
        problem.push('…');
    }
    problem
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_of_the_request_itself_fails_a_job() {
        for (code, message, is_final) in [
            (Some(422), "is invalid", true),
            (Some(403), r#"admission webhook "a.example" denied the request: no"#, true),
            (Some(403), "unable to create new content in namespace a because it is being terminated", true),
            (Some(500), "etcdserver: request is too large", true),
            (Some(403), "User cannot create resource", false),
            (Some(403), "exceeded quota", false),
            (Some(409), "the object has been modified", false),
            (Some(429), "too many requests", false),
            (Some(500), "failed calling webhook", false),
            (None, "connection refused", false),
        ] {
            assert_eq!(is_final_refusal(code, message), is_final, "{message}");
        }
    }

    #[test]
    fn a_message_stays_small_whatever_it_lists() {
        let failure = JobError::listing("Many", (0..500).map(|_| "é".repeat(5000)));
        assert!(failure.message.len() < 11 * PROBLEM_LIMIT);
        assert!(failure.message.ends_with("…; and 490 more"));
    }
}
