//! A volume with real data, which the controller manager really erases.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Client, eventually, merged, object};

const CONTENT: &str = "1,000 orders\n";

pub struct Disk {
    pub volume: Value,
    pub claim: Value,
    dir: TempDir,
}

/// A claim that binds only to a volume that is reserved for it, or has no class.
pub fn claim(namespace: &str, name: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    merged(object("v1", "PersistentVolumeClaim", namespace, name), json!({"spec": spec}))
}

impl Disk {
    /// Creates `claim`, and binds it to a hostPath volume that has one file and the given reclaim policy.
    pub fn bound(user: &Client, claim: &Value, policy: &str) -> Self {
        // The deleter refuses any path outside /tmp.
        let dir = tempfile::Builder::new().prefix("holdfast-disk-").tempdir_in("/tmp").unwrap();
        std::fs::write(dir.path().join("orders.txt"), CONTENT).unwrap();
        let [namespace, name] = ["namespace", "name"].map(|field| claim["metadata"][field].as_str().unwrap());
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "hostPath": {"path": dir.path()},
            "persistentVolumeReclaimPolicy": policy,
            "claimRef": {"namespace": namespace, "name": name},
        });
        let volume =
            merged(object("v1", "PersistentVolume", "", &format!("{namespace}-{name}")), json!({"spec": spec}));
        user.create(&volume).ok();
        user.create(claim).ok();
        let bound = |object| Some(user.get(object).ok()).filter(|it| it["status"]["phase"] == "Bound");
        let (volume, claim) = eventually("the claim is bound", || bound(&volume).zip(bound(claim)));
        Self { volume, claim, dir }
    }

    pub fn name(&self) -> &str {
        self.volume["metadata"]["name"].as_str().unwrap()
    }

    pub fn file(&self) -> PathBuf {
        self.dir.path().join("orders.txt")
    }

    pub fn has_data(&self) -> bool {
        std::fs::read_to_string(self.file()).is_ok_and(|content| content == CONTENT)
    }
}
