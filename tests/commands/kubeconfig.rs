//! The credentials that a kubeconfig can hold.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::fails_in_one_line;
use crate::admission::world::*;
use crate::sandbox::{Output, Sandbox, read_yaml};

/// Alice's kubeconfig, in a directory of its own.
struct Login<'a> {
    sandbox: &'a Sandbox,
    dir: PathBuf,
    kubeconfig: Value,
}

impl<'a> Login<'a> {
    fn new(sandbox: &'a Sandbox, name: &str) -> Self {
        let dir = sandbox.dir().join(name);
        std::fs::create_dir(&dir).unwrap();
        Self { sandbox, dir, kubeconfig: read_yaml(sandbox.alice().kubeconfig()).remove(0) }
    }

    fn token(&self) -> &str {
        let users = self.kubeconfig["users"].as_array().unwrap();
        users.iter().find(|user| user["name"] == "alice").unwrap()["user"]["token"].as_str().unwrap()
    }

    fn check_as(&self, user: Value) -> Output {
        let path = self.dir.join("kubeconfig");
        let kubeconfig = self.kubeconfig.clone().with(json!({"users": [{"name": "alice", "user": user}]}));
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        self.sandbox.alice().holdfast(&["check", "sa/default", "-n", "default", "--kubeconfig", path.to_str().unwrap()])
    }

    /// Also returns how often the plugin ran.
    fn check_with_plugin(&self, status: Value) -> (Output, usize) {
        const API: &str = "client.authentication.k8s.io/v1";
        let runs = self.dir.join("runs");
        std::fs::write(&runs, "").unwrap();
        let answer = json!({"apiVersion": API, "kind": "ExecCredential", "status": status}).to_string();
        let output = self.check_as(json!({"exec": {
            "apiVersion": API,
            "command": "sh",
            "args": ["-c", r#"printf '%s\n' "$KUBERNETES_EXEC_INFO" >> "$0"; printf %s "$ANSWER""#, runs],
            "env": [{"name": "ANSWER", "value": answer}],
            "provideClusterInfo": true,
        }}));
        let runs = std::fs::read_to_string(runs).unwrap();
        mentions(&runs, &[API, &self.sandbox.api_server().to_string()]);
        (output, runs.lines().count())
    }
}

#[test]
fn a_token_file_may_end_in_a_newline() {
    let sandbox = cluster();
    let login = Login::new(&sandbox, "token-file");
    fails_in_one_line(login.check_as(json!({"tokenFile": "token"})), "cannot use the tokenFile");
    for ending in ["", "\n", "\r\n"] {
        std::fs::write(login.dir.join("token"), format!("{}{ending}", login.token())).unwrap();
        mentions(&login.check_as(json!({"tokenFile": "token"})).ok(), &["passes"]);
    }
}

#[test]
fn a_credential_plugin_runs_once_unless_its_token_expires() {
    let sandbox = cluster();
    let login = Login::new(&sandbox, "credential-plugin");
    let runs = |status: Value| {
        let (output, runs) = login.check_with_plugin(status);
        output.ok();
        runs
    };
    let expiring = |minutes| json!({"token": login.token(), "expirationTimestamp": Timestamp::now() + SignedDuration::from_mins(minutes)});
    assert_eq!(runs(json!({"token": login.token()})), 1);
    assert_eq!(runs(expiring(1)), 1);
    assert!(runs(expiring(-1)) > 1);

    let pair = sandbox.authority().issue(&["carol"]);
    let (output, runs) =
        login.check_with_plugin(json!({"clientCertificateData": pair.certificate, "clientKeyData": pair.key}));
    fails_in_one_line(output, "User \"carol\" cannot");
    assert_eq!(runs, 1);

    fails_in_one_line(login.check_with_plugin(json!({})).0, "neither a token nor a certificate");
    fails_in_one_line(login.check_as(json!({"exec": {"command": "false"}})), "plugin false failed");
}

#[test]
fn clusters_that_are_commented_out_do_no_harm() {
    let sandbox = cluster();
    let login = Login::new(&sandbox, "commented");
    let old = "# - name: old\n".repeat(100);
    let entries = login.kubeconfig.as_object().unwrap().iter().map(|(key, value)| format!("{key}:\n{old}  {value}\n"));
    let path = login.dir.join("kubeconfig");
    std::fs::write(&path, entries.collect::<String>()).unwrap();
    sandbox.alice().holdfast(&["check", "sa/default", "-n", "default", "--kubeconfig", path.to_str().unwrap()]).ok();
}
