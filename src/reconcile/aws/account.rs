//! The SDK's clients for one account and region.

use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};

use super::error::{AwsError, Class, root_cause};

/// The SDK sets no limit on an answer by itself.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);

/// How to become the principal that sweeps. The default is the process's own credentials.
#[derive(Default)]
pub struct Login {
    pub keys: Option<Credentials>,
    /// Assumed in this order, each with the credentials of the one before.
    pub roles: Vec<AssumedRole>,
}

pub struct AssumedRole {
    pub arn: String,
    pub session_name: Option<String>,
    pub external_id: Option<String>,
    pub duration_seconds: Option<i32>,
    pub inline_policy: Option<String>,
}

pub struct Account {
    pub(super) tagging: aws_sdk_resourcegroupstagging::Client,
    pub(super) classic: aws_sdk_elasticloadbalancing::Client,
    pub(super) elb: aws_sdk_elasticloadbalancingv2::Client,
    pub(super) ec2: aws_sdk_ec2::Client,
    pub(super) eks: aws_sdk_eks::Client,
    sts: aws_sdk_sts::Client,
}

impl Account {
    /// Good for one pass: credentials are fetched here, so that a failure names its step, and never renewed.
    pub async fn open(region: &str, login: Login) -> Result<Self, AwsError> {
        let config = aws_config::defaults(BehaviorVersion::latest())
            .region(Region::new(region.to_owned()))
            .timeout_config(TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_TIMEOUT).build())
            .load()
            .await;
        let mut credentials = match login.keys {
            Some(keys) => keys,
            None => ambient(&config).await?,
        };
        for role in login.roles {
            credentials = assume(&signed(&config, credentials), role).await?;
        }
        let config = signed(&config, credentials);
        Ok(Self {
            tagging: aws_sdk_resourcegroupstagging::Client::new(&config),
            classic: aws_sdk_elasticloadbalancing::Client::new(&config),
            elb: aws_sdk_elasticloadbalancingv2::Client::new(&config),
            ec2: aws_sdk_ec2::Client::new(&config),
            eks: aws_sdk_eks::Client::new(&config),
            sts: aws_sdk_sts::Client::new(&config),
        })
    }

    /// The account's number. Asking takes no permission.
    pub async fn id(&self) -> Result<String, AwsError> {
        const ACTION: &str = "sts:GetCallerIdentity";
        let caller = self.sts.get_caller_identity().send().await.map_err(AwsError::of(ACTION))?;
        let cause = "no account came back".to_owned();
        caller.account.ok_or(AwsError { action: ACTION, class: Class::Transient, cause })
    }
}

fn signed(config: &SdkConfig, credentials: Credentials) -> SdkConfig {
    config.to_builder().credentials_provider(SharedCredentialsProvider::new(credentials)).build()
}

async fn ambient(config: &SdkConfig) -> Result<Credentials, AwsError> {
    let failure = |cause| AwsError { action: "loading AWS credentials", class: Class::Transient, cause };
    let provider = config.credentials_provider().ok_or_else(|| failure("none are configured".to_owned()))?;
    provider.provide_credentials().await.map_err(|error| failure(root_cause(&error)))
}

async fn assume(config: &SdkConfig, role: AssumedRole) -> Result<Credentials, AwsError> {
    const ACTION: &str = "sts:AssumeRole";
    let request = aws_sdk_sts::Client::new(config)
        .assume_role()
        .role_arn(role.arn)
        .role_session_name(role.session_name.as_deref().unwrap_or("holdfast"))
        .set_external_id(role.external_id)
        .set_duration_seconds(role.duration_seconds)
        .set_policy(role.inline_policy);
    let Some(issued) = request.send().await.map_err(AwsError::of(ACTION))?.credentials else {
        return Err(AwsError { action: ACTION, class: Class::Transient, cause: "no credentials came back".to_owned() });
    };
    Ok(Credentials::new(issued.access_key_id, issued.secret_access_key, Some(issued.session_token), None, "role"))
}
