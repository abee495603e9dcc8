//! One user's view of the cluster: the API as JSON, and the command-line tools.
//!
//! A method that takes an object finds it by `apiVersion`, `kind`, `metadata.namespace` and `metadata.name`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::process::tool;
use super::{Http, Output, Reply, Run, eventually, merged, object};

#[derive(Clone)]
pub struct Client {
    http: Http,
    headers: Vec<(&'static str, String)>,
    kubeconfig: PathBuf,
    /// Plurals by `apiVersion` and `kind`.
    plurals: Arc<Mutex<HashMap<(String, String), String>>>,
}

impl Client {
    pub(super) fn new(http: Http, token: &str, kubeconfig: PathBuf) -> Self {
        let headers = vec![("authorization", format!("Bearer {token}")), ("user-agent", "sandbox".to_owned())];
        Self { http, headers, kubeconfig, plurals: Arc::default() }
    }

    /// Sends API requests as someone else. Commands still run as this user; give them `--as`.
    pub fn impersonate(&self, user: &str, groups: &[&str]) -> Self {
        let mut client = self.clone();
        client.headers.push(("impersonate-user", user.to_owned()));
        client.headers.extend(groups.iter().map(|&group| ("impersonate-group", group.to_owned())));
        client
    }

    /// Has a context for every user of the sandbox, by name. This user's is the current one.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Any request. A PATCH is a merge patch.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Reply {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        self.request_as(method, path, content_type, body)
    }

    /// Any request, with a content type of choice, such as another kind of patch.
    pub fn request_as(&self, method: &str, path: &str, content_type: &str, body: Option<&Value>) -> Reply {
        let mut headers: Vec<_> = self.headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
        headers.push(("content-type", content_type));
        let body = bytes::Bytes::from(body.map(Value::to_string).unwrap_or_default());
        eventually("the API server takes the request", || {
            let reply = self.http.send(method, path, &headers, body.clone());
            // It asks for a retry while it fills a cache, as it does for each new CRD.
            let busy = reply.code == 429 && reply.body["details"]["causes"].is_null();
            if busy { Err(reply) } else { Ok(reply) }
        })
    }

    /// The path of a collection. An empty namespace means all of them, or a cluster-scoped kind.
    #[track_caller]
    pub fn collection_path(&self, api_version: &str, kind: &str, namespace: &str) -> String {
        let key = (api_version.to_owned(), kind.to_owned());
        let known = self.plurals.lock().get(&key).cloned();
        let plural = known.unwrap_or_else(|| {
            let plural = eventually(&format!("{api_version} {kind} is served"), || self.discover(api_version, kind));
            self.plurals.lock().insert(key, plural.clone());
            plural
        });
        match namespace {
            "" => format!("{}/{plural}", group_path(api_version)),
            _ => format!("{}/namespaces/{namespace}/{plural}", group_path(api_version)),
        }
    }

    #[track_caller]
    pub fn path(&self, object: &Value) -> String {
        format!("{}/{}", self.collection_of(object), object["metadata"]["name"].as_str().expect("no metadata.name"))
    }

    #[track_caller]
    pub fn create(&self, object: &Value) -> Reply {
        self.request("POST", &self.collection_of(object), Some(object))
    }

    /// Creates objects in parallel, asserts that each succeeds, and returns them in order.
    pub fn create_all(&self, objects: &[Value]) -> Vec<Value> {
        in_parallel(objects, |object| self.create(object).ok())
    }

    #[track_caller]
    pub fn get(&self, object: &Value) -> Reply {
        self.request("GET", &self.path(object), None)
    }

    /// Panics on any answer but found or not found.
    #[track_caller]
    pub fn exists(&self, object: &Value) -> bool {
        let reply = self.get(object);
        assert!(matches!(reply.code, 200 | 404), "cannot read {}: {reply}", self.path(object));
        reply.code == 200
    }

    #[track_caller]
    pub fn list(&self, api_version: &str, kind: &str, namespace: &str) -> Vec<Value> {
        let mut list = self.request("GET", &self.collection_path(api_version, kind, namespace), None).ok();
        let mut items: Vec<Value> = serde_json::from_value(list["items"].take()).unwrap_or_default();
        for item in &mut items {
            item["apiVersion"] = api_version.into();
            item["kind"] = kind.into();
        }
        items
    }

    #[track_caller]
    pub fn replace(&self, object: &Value) -> Reply {
        self.request("PUT", &self.path(object), Some(object))
    }

    /// A JSON merge patch.
    #[track_caller]
    pub fn patch(&self, object: &Value, patch: Value) -> Reply {
        self.request("PATCH", &self.path(object), Some(&patch))
    }

    /// A JSON merge patch of the whole object, such as `{"status": {…}}`, sent to `/status`.
    #[track_caller]
    pub fn patch_status(&self, object: &Value, patch: Value) -> Reply {
        self.request("PATCH", &format!("{}/status", self.path(object)), Some(&patch))
    }

    #[track_caller]
    pub fn delete(&self, object: &Value) -> Reply {
        self.request("DELETE", &self.path(object), None)
    }

    /// With `DeleteOptions`, such as `{"dryRun": ["All"], "propagationPolicy": "Orphan"}`.
    #[track_caller]
    pub fn delete_with(&self, object: &Value, options: Value) -> Reply {
        let options = merged(json!({"apiVersion": "v1", "kind": "DeleteOptions"}), options);
        self.request("DELETE", &self.path(object), Some(&options))
    }

    /// A deletion that passes all of admission, and leaves out the Event and the write to etcd.
    #[track_caller]
    pub fn dry_run(&self, object: &Value) -> Reply {
        self.delete_with(object, json!({"dryRun": ["All"]}))
    }

    /// Confirms the object's deletion as of now, and asserts that the write passes.
    #[track_caller]
    pub fn confirm(&self, object: &Value) {
        self.patch(object, super::confirmation(object)).ok();
    }

    /// A command with this user's kubeconfig, to be given input or variables before it runs.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> Run {
        let home = self.kubeconfig.parent().unwrap();
        Run::new(program, args).env("KUBECONFIG", &self.kubeconfig).env("HOME", home)
    }

    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> Output {
        self.command(tool("kubectl"), args).run()
    }

    /// Helm 4.
    #[track_caller]
    pub fn helm(&self, args: &[&str]) -> Output {
        self.command(tool("helm"), args).run()
    }

    #[track_caller]
    pub fn holdfast(&self, args: &[&str]) -> Output {
        self.command("holdfast", args).run()
    }

    /// Runs a line as if pasted into a shell.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        self.command("sh", &["-c", script]).run()
    }

    /// Whether every served version of a CRD is in discovery and can be listed.
    pub(super) fn serves(&self, crd: &Value) -> bool {
        let spec = &crd["spec"];
        spec["versions"].as_array().unwrap().iter().filter(|version| version["served"] == true).all(|version| {
            let api_version = format!("{}/{}", spec["group"].as_str().unwrap(), version["name"].as_str().unwrap());
            self.discover(&api_version, spec["names"]["kind"].as_str().unwrap()).is_some_and(|plural| {
                self.request("GET", &format!("/apis/{api_version}/{plural}?limit=1"), None).is_ok()
            })
        })
    }

    #[track_caller]
    fn collection_of(&self, object: &Value) -> String {
        let (api_version, kind) = object["apiVersion"].as_str().zip(object["kind"].as_str()).expect("no type");
        self.collection_path(api_version, kind, object["metadata"]["namespace"].as_str().unwrap_or(""))
    }

    /// Creates an admission policy with this `spec`, and a binding that denies. Returns the binding.
    #[track_caller]
    pub fn enforce_policy(&self, name: &str, spec: Value) -> Value {
        let create = |kind, spec| {
            let named = object("admissionregistration.k8s.io/v1", kind, "", name);
            self.create(&merged(named, json!({"spec": spec}))).ok()
        };
        create("ValidatingAdmissionPolicy", spec);
        create("ValidatingAdmissionPolicyBinding", json!({"policyName": name, "validationActions": ["Deny"]}))
    }

    fn discover(&self, api_version: &str, kind: &str) -> Option<String> {
        let discovery = self.request("GET", &group_path(api_version), None).body;
        let of_kind = discovery["resources"].as_array()?.iter().filter(|resource| resource["kind"] == kind);
        of_kind.filter_map(|resource| resource["name"].as_str()).find(|name| !name.contains('/')).map(str::to_owned)
    }
}

fn group_path(api_version: &str) -> String {
    if api_version.contains('/') { format!("/apis/{api_version}") } else { format!("/api/{api_version}") }
}

/// Maps `items` on eight threads, keeping their order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    let Some(item) = items.get(index) else { break };
                    let result = work(item);
                    results.lock().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
