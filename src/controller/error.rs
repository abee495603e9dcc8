//! A call to the API server that failed.

use crate::cluster::client::{describe, status_code};
use crate::report::causes::{BLOCKER, Cause};

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {message}")]
pub struct ApiError {
    action: String,
    /// The HTTP status, if the API server answered.
    pub code: Option<u16>,
    pub message: String,
    /// What stands in the way, if it was Holdfast's webhook that refused.
    pub blockers: Vec<Cause>,
}

impl ApiError {
    pub fn new(action: String, error: &kube::Error) -> Self {
        let causes = match error {
            kube::Error::Api(status) => status.details.as_ref().map(|details| &details.causes),
            _ => None,
        };
        let blockers = causes.into_iter().flatten().filter(|cause| cause.reason == BLOCKER);
        let blockers: Vec<Cause> = blockers.filter_map(|cause| serde_json::from_str(&cause.message).ok()).collect();
        let mut message = describe(error);
        // The later lines of Holdfast's denial hold the current time, which would make every retry a new Event.
        if !blockers.is_empty() {
            message.truncate(message.find('\n').unwrap_or(message.len()));
        }
        Self { action, code: status_code(error), message, blockers }
    }

    /// A failure that is not the API server's refusal.
    pub fn saying(action: String, message: String) -> Self {
        Self { action, code: None, message, blockers: Vec::new() }
    }

    /// The object changed since it was read, or already exists.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn denial(causes: Value) -> ApiError {
        let message = "admission webhook \"x.holdfast.dev\" denied the request: no\nnot at 12:00";
        let status = json!({"code": 403, "message": message, "details": {"causes": causes}});
        ApiError::new("delete it".to_owned(), &kube::Error::Api(serde_json::from_value(status).unwrap()))
    }

    #[test]
    fn holdfasts_denial_is_known_by_its_causes_and_not_by_its_words() {
        let blocker = json!({"resource": "configmaps", "kind": "ConfigMap", "name": "a", "uid": "1", "rule": "label",
                             "confirmation": "single", "problem": "missing", "message": "protected"});
        let own = denial(json!([{"reason": BLOCKER, "message": blocker.to_string()}]));
        assert_eq!(own.blockers[0].object.name, "a");
        assert!(own.message.ends_with("no"), "{own}");

        let other = denial(json!([{"reason": "FieldValueInvalid", "message": blocker.to_string()}]));
        assert!(other.blockers.is_empty() && other.message.ends_with("12:00"), "{other}");
    }
}
