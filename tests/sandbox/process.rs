//! Child processes, none of which outlives this one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
pub use rustix::process::Signal;
use tempfile::TempDir;

use super::{eventually, eventually_within, holdfast_binary, repository};

/// A shell that leads the process group of all children, and waits for its standard input to close.
/// That happens however this process ends, even by SIGKILL.
struct Reaper {
    shell: Child,
    dir: PathBuf,
}

static REAPER: LazyLock<Reaper> = LazyLock::new(|| {
    let dir = tempfile::Builder::new().prefix("holdfast-").tempdir().unwrap().keep();
    // The kernel sends SIGHUP to an orphaned group that has a stopped member.
    let script = r#"trap '' HUP; read -r _; rm -rf "$1"; kill -s KILL 0"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "reaper"]).arg(&dir).process_group(0);
    let shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

    std::fs::create_dir(dir.join("bin")).unwrap();
    for name in ["bin/holdfast", "bin/kubectl-holdfast"] {
        std::os::unix::fs::symlink(holdfast_binary(), dir.join(name)).unwrap();
    }
    Reaper { shell, dir }
});

/// A directory that is removed when dropped, or else when this process ends.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(&REAPER.dir).unwrap()
}

/// The directories that hold `holdfast` and the pinned tools.
pub fn tool_dirs() -> [PathBuf; 2] {
    [REAPER.dir.join("bin"), repository(".local/bin")]
}

/// A pinned tool, never one that happens to be on the `PATH`.
pub fn tool(name: &str) -> PathBuf {
    let path = repository(".local/bin").join(name);
    assert!(path.exists(), "{} is missing: run `make tools`", path.display());
    path
}

fn search_path() -> OsString {
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    std::env::join_paths(tool_dirs().into_iter().chain(std::env::split_paths(&inherited))).unwrap()
}

fn spawn(command: &mut Command) -> Child {
    let child = command.process_group(REAPER.shell.id() as i32).spawn();
    child.unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()))
}

/// A background process that logs to a file and is killed when dropped.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Appends both output streams to `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { child: Mutex::new(spawn(command)), log: log.to_owned() }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// A field of `/proc/PID/status` in bytes: `VmRSS` is resident memory, and `VmHWM` its peak.
    pub fn memory(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() * 1024
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().try_wait().unwrap().is_none()
    }

    /// Such as `Signal::TERM`, `Signal::STOP` or `Signal::CONT`. Does nothing once the process has ended.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        if child.try_wait().unwrap().is_none() {
            rustix::process::kill_process(rustix::process::Pid::from_child(&child), signal).unwrap();
        }
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    #[track_caller]
    pub fn wait_exit(&self) -> ExitStatus {
        eventually("the process ends", || self.child.lock().try_wait().unwrap())
    }

    /// Polls like [`eventually`], but gives up at once, with the log, if the process ends.
    #[track_caller]
    pub fn wait_until(&self, description: &str, mut condition: impl FnMut() -> bool) {
        eventually(description, || {
            assert!(self.is_running(), "the process ended before {description}:\n{}", self.log_tail());
            if condition() { Ok(()) } else { Err(self.log_tail()) }
        });
    }

    pub fn log_path(&self) -> &Path {
        &self.log
    }

    pub fn logs(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self) -> String {
        let logs = self.logs();
        let lines: Vec<_> = logs.lines().collect();
        lines[lines.len().saturating_sub(40)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A command to run to its end. It inherits no variable, so it cannot find anyone's real cluster or cloud.
pub struct Run {
    command: Command,
    stdin: Vec<u8>,
}

impl Run {
    /// `kubectl`, `helm`, `helm3` and `holdfast` come first on its `PATH`.
    pub fn new(program: impl AsRef<OsStr>, args: &[&str]) -> Self {
        let mut command = Command::new(program);
        command.args(args).env_clear().env("PATH", search_path()).env("HOME", &REAPER.dir);
        command.env("AWS_EC2_METADATA_DISABLED", "true").current_dir(&REAPER.dir);
        Self { command, stdin: Vec::new() }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn dir(mut self, dir: &Path) -> Self {
        self.command.current_dir(dir);
        self
    }

    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.stdin = input.into();
        self
    }

    /// Starts it in the background instead, with no input.
    pub fn spawn(mut self, log: &Path) -> Process {
        Process::spawn(&mut self.command, log)
    }

    #[track_caller]
    pub fn run(mut self) -> Output {
        let [mut stdout, mut stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.command.stdin(Stdio::piped()).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let mut child = spawn(&mut self.command);
        let mut pipe = child.stdin.take().unwrap();
        // A command may end without reading its input.
        std::thread::spawn(move || pipe.write_all(&self.stdin).ok());

        let words = std::iter::once(self.command.get_program()).chain(self.command.get_args());
        let command = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let limit = Duration::from_secs(300);
        let status = eventually_within(limit, &format!("`{command}` ends"), || child.try_wait().unwrap());
        Output { command, code: status.code().unwrap_or(-1), stdout: read(&mut stdout), stderr: read(&mut stderr) }
    }
}

fn read(file: &mut File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    /// -1 after a signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts success and returns the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.code == 0, "{self}");
        self.stdout
    }

    /// Asserts failure and returns the standard error.
    #[track_caller]
    pub fn failed(self) -> String {
        assert!(self.code != 0, "expected a failure: {self}");
        self.stderr
    }
}

impl std::fmt::Display for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` exited with {}\n{}{}", self.command, self.code, self.stdout, self.stderr)
    }
}
