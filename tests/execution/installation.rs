//! Stands in for the installation controller: writes one Execution, opens its jobs, and waits for them.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::{LANDSCAPER, text};
use crate::sandbox::{Client, Sandbox, eventually, merged, object};

pub struct Installation {
    pub api: Client,
    pub namespace: String,
    /// Names the Execution.
    pub execution: Value,
    jobs: AtomicU32,
}

/// A spec as Landscaper's own clients write it.
pub fn compressed(templates: &[Value]) -> Value {
    json!({"deployItemsCompressed": gzip(json!(templates).to_string().as_bytes())})
}

pub fn gzip(bytes: &[u8]) -> String {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    BASE64.encode(&gzip.finish().unwrap())
}

impl Installation {
    /// The Execution `test` in a namespace of its own, with no job yet.
    pub fn new(sandbox: &Sandbox, templates: &[Value]) -> Self {
        Self::named(sandbox, &sandbox.namespace("execution"), "test", compressed(templates))
    }

    /// The same, with its first job open.
    pub fn started(sandbox: &Sandbox, templates: &[Value]) -> Self {
        let installation = Self::new(sandbox, templates);
        installation.start_job();
        installation
    }

    pub fn named(sandbox: &Sandbox, namespace: &str, name: &str, spec: Value) -> Self {
        let (api, execution) = (sandbox.admin(), object(LANDSCAPER, "Execution", namespace, name));
        api.create(&merged(execution.clone(), json!({"spec": spec}))).ok();
        Self { api, namespace: namespace.to_owned(), execution, jobs: AtomicU32::new(0) }
    }

    pub fn get(&self) -> Value {
        self.api.get(&self.execution).ok()
    }

    pub fn status(&self) -> Value {
        self.get()["status"].take()
    }

    pub fn job(&self) -> String {
        format!("job-{}", self.jobs.load(Ordering::Relaxed))
    }

    pub fn start_job(&self) {
        self.jobs.fetch_add(1, Ordering::Relaxed);
        let now = format!("{:.0}", jiff::Timestamp::now());
        let times = json!({"triggerTime": now, "initTime": null, "waitTime": null, "finishedTime": null});
        self.api.patch_status(&self.execution, json!({"status": {"jobID": self.job(), "transitionTimes": times}})).ok();
    }

    /// Changes the templates and opens a job for them.
    pub fn apply(&self, templates: &[Value]) {
        self.api.patch(&self.execution, json!({"spec": compressed(templates)})).ok();
        self.start_job();
    }

    pub fn delete(&self) {
        self.api.delete(&self.execution).ok();
        self.start_job();
    }

    /// `key` is one of Landscaper's, without its prefix.
    pub fn annotate(&self, key: &str, value: &str) {
        let annotations = json!({format!("landscaper.gardener.cloud/{key}"): value});
        self.api.patch(&self.execution, json!({"metadata": {"annotations": annotations}})).ok();
    }

    #[track_caller]
    pub fn wait_for(&self, description: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(description, || {
            let status = self.status();
            if holds(&status) { Ok(status) } else { Err(status) }
        })
    }

    /// Waits until the job is finished, and returns the status.
    #[track_caller]
    pub fn ends(&self, phase: &str) -> Value {
        let status = self.wait_for("the job is finished", |status| status["jobIDFinished"] == self.job());
        assert_eq!(status["phase"], phase, "{status}");
        status
    }

    #[track_caller]
    pub fn fails(&self, reason: &str, words: &str) {
        let error = &self.ends("Failed")["lastError"];
        assert!(error["reason"] == reason && text(&error["message"]).contains(words), "{error}");
    }

    /// Waits until the open job shows an error in this phase.
    #[track_caller]
    pub fn retries(&self, phase: &str, words: &str) {
        let status = self.wait_for(&format!("{phase} retries after {words:?}"), |status| {
            status["phase"] == phase && text(&status["lastError"]["message"]).contains(words)
        });
        assert_ne!(status["jobIDFinished"], self.job());
    }

    #[track_caller]
    pub fn vanishes(&self) {
        eventually("the Execution is gone", || {
            let reply = self.api.get(&self.execution);
            if reply.code == 404 { Ok(()) } else { Err(reply.body["status"].clone()) }
        });
        assert_eq!(self.items(), [] as [Value; 0]);
    }

    /// Every DeployItem in the namespace.
    pub fn items(&self) -> Vec<Value> {
        self.api.list(LANDSCAPER, "DeployItem", &self.namespace)
    }

    /// Creates or replaces a Secret with one key.
    pub fn write_secret(&self, name: &str, key: &str, content: &str) {
        let data = json!({"data": {key: BASE64.encode(content.as_bytes())}});
        let secret = merged(object("v1", "Secret", &self.namespace, name), data);
        if self.api.exists(&secret) { self.api.replace(&secret) } else { self.api.create(&secret) }.ok();
    }
}
