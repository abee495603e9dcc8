//! The AdmissionReview that goes back. HTTP always says 200; the code is inside.

use jiff::Timestamp;
use serde::Serialize;

use super::Answer;
use super::review::{Request, Version};
use crate::guard::{Outcome, Policy};
use crate::model::Mode;
use crate::report::causes::{self, StatusCause};
use crate::report::wording;

#[derive(Debug, Serialize)]
pub struct Response {
    pub allowed: bool,
    status: Status,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
struct Status {
    code: u16,
    #[serde(skip_serializing_if = "str::is_empty")]
    reason: &'static str,
    #[serde(skip_serializing_if = "String::is_empty")]
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Debug, Serialize)]
struct Details {
    causes: Vec<StatusCause>,
}

impl Response {
    pub fn to(request: &Request, answer: &Answer, policy: &Policy, now: impl FnOnce() -> Timestamp) -> Self {
        let judged = match answer {
            Answer::Pass(reason) => return Self::allow(reason, Vec::new()),
            Answer::Failed(cause) if policy.mode() == Mode::Warn => {
                return Self::allow("", wording::as_warnings(cause));
            }
            Answer::Failed(cause) => return Self::error(500, cause.clone()),
            Answer::Judged(judged) => judged,
        };
        let denial = || wording::denial(&judged.subject, &judged.verdict, policy, now());
        let warnings = judged.verdict.warnings.clone();
        match judged.verdict.outcome() {
            Outcome::Allowed | Outcome::Confirmed => Self::allow("", warnings),
            Outcome::Warned if judged.echo => Self::allow("", Vec::new()),
            Outcome::Warned => Self::allow("", [warnings, wording::as_warnings(&denial())].concat()),
            Outcome::Denied => {
                let details = Some(Details { causes: causes::encode(&judged.verdict, request.dry_run) });
                Self {
                    allowed: false,
                    status: Status { code: 403, reason: "Forbidden", message: denial(), details },
                    warnings,
                }
            }
        }
    }

    fn allow(message: &str, warnings: Vec<String>) -> Self {
        Self { allowed: true, status: Status { code: 200, message: message.to_owned(), ..Status::default() }, warnings }
    }

    pub fn error(code: u16, message: String) -> Self {
        Self { allowed: false, status: Status { code, message, ..Status::default() }, warnings: Vec::new() }
    }

    pub fn encode(&self, api_version: Version, uid: &str) -> Vec<u8> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Review<'a> {
            api_version: Version,
            kind: &'static str,
            response: Addressed<'a>,
        }
        #[derive(Serialize)]
        struct Addressed<'a> {
            uid: &'a str,
            #[serde(flatten)]
            response: &'a Response,
        }

        let review = Review { api_version, kind: "AdmissionReview", response: Addressed { uid, response: self } };
        let mut json = Vec::with_capacity(256);
        serde_json::to_writer(&mut json, &review).expect("strings and numbers serialise into memory");
        json
    }
}
