//! One line of the report.

use serde::Serialize;

use crate::cluster::client::describe;

/// From the best to the worst. Only a fault sets the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// Worth knowing, and perhaps meant.
    Note,
    /// The user may not look.
    Unknown,
    Fault,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub state: State,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Finding {
    pub fn new(check: &'static str, state: State, message: impl Into<String>) -> Self {
        Self { check, state, message: message.into(), cure: None }
    }

    pub fn unknown(check: &'static str, error: &kube::Error) -> Self {
        Self::new(check, State::Unknown, describe(error))
    }

    pub fn cure(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }
}
