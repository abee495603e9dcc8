//! `holdfast serve` with certificate files and no cluster.

use std::net::SocketAddr;
use std::ops::Deref;

use serde_json::Value;
use tempfile::TempDir;

use super::peer::{PATH, Peer};
use crate::sandbox::process::scratch;
use crate::sandbox::{Authority, Http, Process, Reply, Run, SERVICE_HOST, authority};

pub const JSON: [(&str, &str); 1] = [("content-type", "application/json")];

/// A directory with a good `tls.crt` and `tls.key`.
pub struct Files {
    pub dir: TempDir,
    pub authority: Authority,
}

impl Files {
    pub fn new() -> Self {
        let files = Self { dir: scratch(), authority: Authority::generate() };
        let pair = files.authority.issue(&[SERVICE_HOST]);
        files.write("tls.crt", &pair.certificate);
        files.write("tls.key", &pair.key);
        files
    }

    pub fn write(&self, name: &str, content: &str) {
        std::fs::write(self.dir.path().join(name), content).unwrap();
    }

    /// The settings are variables, so that `args` can override them.
    pub fn serve(&self, args: &[&str]) -> Run {
        Run::new("holdfast", &[&["serve"], args].concat())
            .dir(self.dir.path())
            .env("HOLDFAST_LISTEN", "127.0.0.1:0")
            .env("HOLDFAST_ADMIN_LISTEN", "127.0.0.1:0")
            .env("HOLDFAST_TLS_CERT", "tls.crt")
            .env("HOLDFAST_TLS_KEY", "tls.key")
            .env("HOLDFAST_SHUTDOWN_DELAY", "0s")
    }
}

pub struct Standalone {
    process: Process,
    pub files: Files,
    pub address: SocketAddr,
    pub admin: Http,
}

impl Standalone {
    pub fn start(files: Files, args: &[&str]) -> Self {
        let process = files.serve(args).spawn(&files.dir.path().join("log"));
        let announcement = || {
            let logs = process.logs();
            logs.lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|it| it["message"] == "listening")
        };
        process.wait_until("it listens", || announcement().is_some());
        let address = |field: &str| announcement().unwrap()[field].as_str().unwrap().parse().unwrap();
        Self { address: address("address"), admin: Http::plain(address("admin_address")), files, process }
    }

    pub fn peer(&self) -> Peer {
        Peer::connect(self.address, &self.files.authority.pem()).unwrap()
    }

    pub fn review(&self, body: String) -> Reply {
        let client = Http::tls(self.address, SERVICE_HOST, authority::trusting(&self.files.authority.pem()));
        client.send("POST", PATH, &JSON, body)
    }

    /// Whether `/metrics` has this line.
    pub fn reports(&self, sample: &str) -> bool {
        self.admin.get("/metrics").message().lines().any(|line| line == sample)
    }
}

impl Deref for Standalone {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
