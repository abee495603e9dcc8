//! The flags of `holdfast gc aws`. A build without AWS has them too.

use clap::builder::NonEmptyStringValueParser;

use crate::cli::output::Format;
use crate::config::Duration;

#[derive(clap::Args)]
pub struct AwsArgs {
    /// The name in the tag kubernetes.io/cluster/NAME
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub cluster: String,
    /// The cluster's region, such as eu-west-1
    #[arg(long, value_parser = region)]
    pub region: String,
    /// The cluster's VPC. Nothing in another one is touched
    #[arg(long, value_name = "ID", value_parser = vpc)]
    pub vpc: String,
    /// Carry the plan out
    #[arg(long)]
    pub delete: bool,
    /// Also take the detached volumes of PersistentVolumeClaims, whatever their reclaim policy was
    #[arg(long)]
    pub delete_volumes: bool,
    /// How long to keep trying for what AWS has not let go of yet
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    pub timeout: Duration,
    /// The output's format
    #[arg(short, long, value_enum, default_value_t)]
    pub output: Format,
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
