//! The build without the `aws` feature says what it lacks. `make test` builds it for these tests alone.

#![cfg(not(feature = "aws"))]

use std::process::Command;

/// The error of a command that finds `aws.yaml` in its directory, and no cluster or account.
#[track_caller]
fn complaint(line: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("aws.yaml"), "reconcilers: {awsGC: {enabled: true}}").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_holdfast"));
    command.args(line.split(' ')).current_dir(&dir).env_clear().env("HOME", dir.path());
    // In case the binary has the SDK after all.
    command.env("AWS_EC2_METADATA_DISABLED", "true").env("AWS_ENDPOINT_URL", "http://127.0.0.1:1");
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && stderr.lines().count() == 1, "{stderr}");
    stderr
}

#[test]
fn the_server_refuses_to_start_with_the_collector_enabled() {
    let complaint = complaint("serve --config=aws.yaml --listen=127.0.0.1:0 --admin-listen=127.0.0.1:0");
    assert!(complaint.contains("awsGC") && complaint.contains("`aws` feature"), "{complaint}");
}

#[test]
fn the_command_names_the_missing_feature() {
    let complaint = complaint("gc aws --cluster prod --region eu-west-1 --vpc vpc-1");
    assert!(complaint.contains("built without the `aws` feature"), "{complaint}");
}
