//! AWS errors, classed by what to do next.

use std::error::Error;

use aws_sdk_sts::error::{ProvideErrorMetadata, SdkError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// The resource no longer exists.
    Gone,
    /// Something still uses the resource.
    InUse,
    /// Throttling, a fault at AWS or no answer, beyond the SDK's own retries.
    Transient,
    /// A listing took too long, and must start again.
    ExpiredPage,
    /// Each pass fetches its own credentials, so the next one has new ones.
    ExpiredCredentials,
    /// Denied access, deletion protection, and every refusal that is not known to pass.
    NeedsPerson,
}

impl Class {
    fn of(code: Option<&str>, status: Option<u16>) -> Self {
        match code {
            Some(
                "LoadBalancerNotFound"
                | "TargetGroupNotFound"
                | "InvalidGroup.NotFound"
                | "InvalidVolume.NotFound"
                | "InvalidNetworkInterfaceID.NotFound"
                | "InvalidPermission.NotFound",
            ) => Self::Gone,
            Some("DependencyViolation" | "ResourceInUse" | "VolumeInUse" | "InvalidNetworkInterface.InUse") => {
                Self::InUse
            }
            Some(
                "Throttling"
                | "ThrottlingException"
                | "ThrottledException"
                | "RequestLimitExceeded"
                | "InternalServiceException",
            ) => Self::Transient,
            Some("PaginationTokenExpiredException") => Self::ExpiredPage,
            Some("ExpiredToken" | "ExpiredTokenException" | "RequestExpired") => Self::ExpiredCredentials,
            _ if status.is_some_and(|status| (400..500).contains(&status) && status != 429) => Self::NeedsPerson,
            _ => Self::Transient,
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{action}: {cause}")]
pub struct AwsError {
    /// As IAM names it, such as `ec2:DeleteSecurityGroup`.
    pub action: &'static str,
    pub class: Class,
    pub cause: String,
}

impl AwsError {
    /// Whether the same call may succeed later with nobody's help.
    pub fn is_worth_retrying(&self) -> bool {
        self.class != Class::NeedsPerson
    }

    /// For `map_err` on a call of any of the SDK's clients.
    pub fn of<E: ProvideErrorMetadata + Error + 'static>(action: &'static str) -> impl Fn(SdkError<E>) -> Self {
        move |error| {
            let status = error.raw_response().map(|response| response.status().as_u16());
            let cause = match (error.code(), error.message().map(without_appendix), status) {
                (Some(code), Some(message), _) => format!("{code}: {message}"),
                (Some(code), None, _) => code.to_owned(),
                (None, _, Some(status)) => format!("an unreadable answer with HTTP status {status}"),
                (None, _, None) => root_cause(&error),
            };
            Self { action, class: Class::of(error.code(), status), cause }
        }
    }
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    without_appendix(&root.to_string()).to_owned()
}

/// AWS answers a wrong signature by quoting the request, session token included. EC2 appends a
/// kilobyte of ciphertext to a denial, different each time.
fn without_appendix(message: &str) -> &str {
    let starts = ["The Canonical String", "Encoded authorization failure"].map(|start| message.find(start));
    message[..starts.into_iter().flatten().min().unwrap_or(message.len())].trim_end()
}

#[cfg(test)]
mod tests {
    use aws_sdk_sts::config::http::HttpResponse;
    use aws_sdk_sts::error::ErrorMetadata;
    use aws_sdk_sts::operation::assume_role::AssumeRoleError;

    use super::*;

    #[test]
    fn a_failure_repeats_neither_a_session_token_nor_ciphertext() {
        for message in [
            "Refused.\n\nThe Canonical String for this request should have been\n'POST\nx-amz-security-token:hush'",
            "Refused. Encoded authorization failure message: hush",
        ] {
            let error = AssumeRoleError::generic(ErrorMetadata::builder().code("Denied").message(message).build());
            let cause = root_cause(&error);
            assert!(cause.contains("Refused.") && !cause.contains("hush"), "{cause}");
            let answer = HttpResponse::new(403_u16.try_into().unwrap(), "".into());
            assert_eq!(
                AwsError::of("sts:AssumeRole")(SdkError::service_error(error, answer)).cause,
                "Denied: Refused."
            );
        }
    }

    #[test]
    fn errors_are_classed_by_code_and_then_by_status() {
        for (code, status, class) in [
            (Some("InvalidGroup.NotFound"), Some(400), Class::Gone),
            (Some("TargetGroupNotFound"), Some(400), Class::Gone),
            (Some("DependencyViolation"), Some(400), Class::InUse),
            (Some("Throttling"), Some(400), Class::Transient),
            (Some("TooManyRequestsException"), Some(429), Class::Transient),
            (Some("Unheard"), Some(503), Class::Transient),
            (None, None, Class::Transient),
            (Some("PaginationTokenExpiredException"), Some(400), Class::ExpiredPage),
            (Some("RequestExpired"), Some(400), Class::ExpiredCredentials),
            (Some("OperationNotPermitted"), Some(400), Class::NeedsPerson),
            (Some("UnauthorizedOperation"), Some(403), Class::NeedsPerson),
            (Some("Unheard"), Some(400), Class::NeedsPerson),
        ] {
            assert_eq!(Class::of(code, status), class, "{code:?}");
        }
    }

    #[test]
    fn a_bare_404_does_not_mean_that_the_resource_is_gone() {
        assert_eq!(Class::of(None, Some(404)), Class::NeedsPerson);
    }
}
