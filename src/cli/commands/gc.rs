//! `holdfast gc`: collects for a cluster that is already gone.

#[cfg(feature = "aws")]
mod aws;

use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;

use crate::cli::output::Format;
use crate::config::Duration;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    cloud: Cloud,
}

#[derive(clap::Subcommand)]
enum Cloud {
    /// Show or delete the load balancers, target groups, interfaces and security groups that a cluster left
    #[command(after_help = "Credentials come from the AWS SDK's usual sources, such as AWS_PROFILE.\n\n\
        Exit status: 0 if the plan was printed or everything was collected, 1 if the sweep was refused or \
        something is left, 2 on an error.")]
    Aws(AwsArgs),
}

#[derive(clap::Args)]
struct AwsArgs {
    /// The name in the tag kubernetes.io/cluster/NAME
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    cluster: String,
    /// The cluster's region, such as eu-west-1
    #[arg(long, value_parser = region)]
    region: String,
    /// The cluster's VPC. Nothing in another one is touched
    #[arg(long, value_name = "ID", value_parser = vpc)]
    vpc: String,
    /// Carry the plan out
    #[arg(long)]
    delete: bool,
    /// Also take the detached volumes of PersistentVolumeClaims, whatever their reclaim policy was
    #[arg(long)]
    delete_volumes: bool,
    /// How long to keep trying for what AWS has not let go of yet
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Duration,
    /// The output's format
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(Args { cloud: Cloud::Aws(args) }: Args) -> anyhow::Result<ExitCode> {
    #[cfg(feature = "aws")]
    return aws::run(args).await;
    #[cfg(not(feature = "aws"))]
    anyhow::bail!(
        "cannot collect for {:?}: this binary was built without the `aws` feature; \
         use the container image, or build with the default features",
        args.cluster
    )
}

fn region(text: &str) -> Result<String, &'static str> {
    let is_valid = text.ends_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    is_valid.then(|| text.to_owned()).ok_or("a region looks like eu-west-1")
}

fn vpc(text: &str) -> Result<String, &'static str> {
    let digits = text.strip_prefix("vpc-").filter(|digits| !digits.is_empty());
    let is_valid = digits.is_some_and(|digits| digits.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f')));
    is_valid.then(|| text.to_owned()).ok_or("a VPC's ID looks like vpc-0a1b2c3d4e5f60789")
}
