//! A sandbox that outlives the command that started it.
//!
//! It runs while `.local/env` exists, and holds `.local/sandbox.lock` until it has stopped.
//! So stopping it takes no process ID, which could be stale.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde_json::{Value, json};

use crate::sandbox::process::tool_dirs;
use crate::sandbox::{Helm, Launch, Replica, Sandbox, render, repository};

const ENV: &str = ".local/env";
const LOCK: &str = ".local/sandbox.lock";
const OWN_LOG: &str = ".local/sandbox.log";
const SERVER_LOG: &str = ".local/holdfast.log";
const POLL: Duration = Duration::from_millis(100);

pub fn start(values: Option<&Path>) -> anyhow::Result<()> {
    // A mistake in the values must not cost the sandbox that is running.
    render(Helm::V4, &read_values(values)?)
        .map_err(|complaint| anyhow!("{}", complaint.trim_start_matches("Error: ").trim()))?;
    fs::remove_file(repository(ENV)).ok();
    File::create(repository(LOCK))?.lock()?;

    let mut holder = Command::new(std::env::current_exe()?);
    holder.arg("hold").args(values).process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
    let mut holder = holder.stderr(File::create(repository(OWN_LOG))?).spawn()?;
    while !repository(ENV).exists() {
        if holder.try_wait()?.is_some() {
            bail!("the sandbox did not start:\n{}", fs::read_to_string(repository(OWN_LOG))?.trim());
        }
        std::thread::sleep(POLL);
    }
    println!("The sandbox is up, and Holdfast logs to {SERVER_LOG}. Stop it with `make down`. Use it with:\n");
    println!("  . {ENV}");
    Ok(())
}

pub fn hold(values: Option<&Path>) -> anyhow::Result<()> {
    let lock = File::create(repository(LOCK))?;
    lock.try_lock().context("another sandbox is starting")?;

    let sandbox = Sandbox::bare();
    sandbox.release(Helm::V4).install(&read_values(values)?).ok();
    let aws = std::env::vars().filter(|(name, _)| name.starts_with("AWS_"));
    sandbox.start_replicas(&aws.fold(Launch::default(), |launch, (name, value)| launch.env(&name, &value)));
    let replica = sandbox.replica();

    fs::remove_file(repository(SERVER_LOG)).ok();
    std::os::unix::fs::symlink(replica.log_path(), repository(SERVER_LOG))?;
    let draft = repository(ENV).with_extension("part");
    fs::write(&draft, environment(&sandbox, &replica)?)?;
    fs::rename(draft, repository(ENV))?;

    while repository(ENV).exists() {
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn read_values(path: Option<&Path>) -> anyhow::Result<Value> {
    let Some(path) = path else { return Ok(json!({})) };
    let read = || anyhow::Ok(serde_saphyr::from_str::<Option<Value>>(&fs::read_to_string(path)?)?);
    Ok(read().with_context(|| format!("cannot read the values in {}", path.display()))?.unwrap_or(json!({})))
}

fn environment(sandbox: &Sandbox, replica: &Replica) -> anyhow::Result<String> {
    let quote = |path: &Path| anyhow::Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned());
    let [binaries, tools] = tool_dirs();
    Ok([
        format!("export KUBECONFIG={}\n", quote(sandbox.admin().kubeconfig())?),
        format!("export PATH={}:{}:\"$PATH\"\n", quote(&binaries)?, quote(&tools)?),
        format!("export HOLDFAST_URL=https://{}\n", sandbox.service_address()),
        format!("export HOLDFAST_ADMIN_URL=http://{}\n", replica.admin_address()),
    ]
    .concat())
}
