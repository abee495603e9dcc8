//! The commands, run as a user runs them.

mod check;
mod confirm;
mod kubeconfig;
mod list;
mod protect;
mod reach;
mod scan;
mod selection;

use serde_json::Value;

use crate::sandbox::Output;

#[track_caller]
fn items(output: &Output) -> Vec<Value> {
    let json: Value = output.stdout.parse().unwrap_or_else(|_| panic!("no JSON: {}{}", output.stdout, output.stderr));
    json["items"].as_array().unwrap().clone()
}

/// Asserts exit status 2, with one line that mentions `cause`.
#[track_caller]
fn fails_in_one_line(output: Output, cause: &str) {
    assert_eq!((output.code, output.stderr.lines().count()), (2, 1), "{}: {}", output.command, output.stderr);
    crate::admission::world::mentions(&output.stderr, &["error: ", cause]);
}
