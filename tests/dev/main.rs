//! The sandbox for people: `make demo` and `make up`.

mod demo;
#[path = "../sandbox/mod.rs"]
pub mod sandbox;
mod up;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Show an undo, refusals and confirmed deletions, then stop
    Demo,
    /// Start a sandbox in the background, in place of the previous one
    Up { values: Option<PathBuf> },
    /// Run a sandbox until .local/env is removed
    #[command(hide = true)]
    Hold { values: Option<PathBuf> },
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let binary = sandbox::holdfast_binary();
    ensure!(binary.is_file(), "there is no holdfast binary at {}", binary.display());
    match command {
        Command::Demo => demo::run(),
        Command::Up { values } => up::start(values.as_deref()),
        Command::Hold { values } => up::hold(values.as_deref()),
    }
}
