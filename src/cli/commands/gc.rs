//! `holdfast gc`: collects for a cluster that is already gone.

mod args;
#[cfg(feature = "aws")]
mod aws;

use std::process::ExitCode;

use self::args::AwsArgs;

const EXAMPLE: &str = "Example:\n  holdfast gc aws --cluster prod --region eu-west-1 --vpc vpc-0a1b2c3d";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Args {
    #[command(subcommand)]
    cloud: Cloud,
}

#[derive(clap::Subcommand)]
enum Cloud {
    /// Show or delete the load balancers, target groups, interfaces and security groups that a cluster left
    #[command(after_help = format!("{EXAMPLE}\n\nCredentials come from the AWS SDK's usual sources, such as AWS_PROFILE.\n\n\
        Exit status: 0 if the plan was printed or everything was collected, 1 if the sweep was refused or \
        something is left, 2 on an error."))]
    Aws(AwsArgs),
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
