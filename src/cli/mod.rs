//! The command line: one file per command.

mod gc;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Governs deletion in a Kubernetes cluster
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the admission webhook and the enabled reconcilers
    Serve(serve::Args),
    /// Collect what a deleted cluster left in a cloud
    Gc(gc::Args),
}

#[tokio::main]
pub async fn run() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Serve(args) => serve::run(args).await,
        Command::Gc(args) => gc::run(args).await,
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
