//! Holdfast governs deletion in Kubernetes. `docs/architecture.md` is the map of this crate.

mod app;
mod cli;
mod cluster;
mod config;
mod inventory;
mod prose;
mod protection;
mod reconcile;
mod server;
mod telemetry;
mod webhook;

fn main() -> std::process::ExitCode {
    cli::run()
}
