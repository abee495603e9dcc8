//! A garden made of CRDs, with admission policies in the place of Gardener's plugins.

use std::net::SocketAddr;

use data_encoding::BASE64;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::sandbox::{Call, Client, Crd, Helm, Http, Launch, Sandbox, Shared, eventually, merged, object};

pub const CORE: &str = "core.gardener.cloud/v1beta1";
pub const SECURITY: &str = "security.gardener.cloud/v1alpha1";
pub const ADMISSION: &str = "admissionregistration.k8s.io/v1";
pub const EXPIRY: &str = "shoot.gardener.cloud/expiration-timestamp";
pub const CONFIRMATION: &str = "confirmation.gardener.cloud/deletion";
pub const RECONCILER: (&str, &str) = ("reconciler", "quotaExpiry");

/// The garden that tests share, each in a [`Project`] of its own.
pub fn shared() -> Shared {
    Sandbox::shared("quota", || {
        let rule = |name, confirmation, selector: &str| {
            json!({
                "name": name,
                "resources": ["shoots.core.gardener.cloud"],
                "confirmation": confirmation,
                selector: {"matchLabels": {"rule": name}},
            })
        };
        let trial =
            merged(rule("trial", "single", "objectSelector"), json!({"resources": ["configmaps"], "mode": "warn"}));
        let rules =
            [rule("by-shoot", "single", "objectSelector"), rule("by-project", "gardener", "namespaceSelector"), trial];
        let sandbox = installed(json!({"protection": {"rules": rules}}));
        sandbox.start_replicas(&Launch::default());
        sandbox
    })
}

/// A garden with the chart installed and no replica started.
pub fn installed(values: Value) -> Sandbox {
    let sandbox = bare();
    sandbox.release(Helm::V4).install(&merged(enabled(json!({})), values)).ok();
    sandbox
}

/// A garden without Holdfast.
pub fn bare() -> Sandbox {
    let sandbox = Sandbox::bare();
    sandbox.install_crds(&[core_crds(), vec![security_crd()]].concat());
    let confirmed = format!("oldObject.metadata.?annotations[?'{CONFIRMATION}'].orValue('') in ['true', 'True']");
    let message = format!("must have a \"{CONFIRMATION}\" annotation to delete");
    admit_only(&sandbox, "deletion-confirmation", "DELETE", json!({}), &confirmed, &message);
    sandbox
}

pub fn enabled(settings: Value) -> Value {
    json!({"reconcilers": {"quotaExpiry": merged(json!({"enabled": true}), settings)}})
}

pub fn core_crds() -> Vec<Value> {
    let kinds = [("Shoot", "shoots"), ("SecretBinding", "secretbindings"), ("Quota", "quotas")];
    kinds.map(|(kind, plural)| Crd::new(CORE, kind, plural).build()).into()
}

pub fn security_crd() -> Value {
    Crd::new(SECURITY, "CredentialsBinding", "credentialsbindings").build()
}

pub fn shoot_rule(operation: &str) -> Value {
    json!({"apiGroups": ["core.gardener.cloud"], "apiVersions": ["*"], "resources": ["shoots"], "operations": [operation]})
}

/// Like Gardener's plugins, a policy answers before any webhook is called. Returns its binding.
fn admit_only(sandbox: &Sandbox, name: &str, operation: &str, namespaces: Value, test: &str, message: &str) -> Value {
    let spec = json!({
        "matchConstraints": {"resourceRules": [shoot_rule(operation)], "namespaceSelector": namespaces},
        "validations": [{"expression": test, "message": message, "reason": "Forbidden"}],
    });
    sandbox.admin().enforce_policy(name, spec)
}

pub fn hours_from_now(hours: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + hours * 3600).unwrap()
}

pub fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub fn expiring(expiry: impl ToString) -> Value {
    annotated(json!({EXPIRY: expiry.to_string()}))
}

pub fn days_after_creation(shoot: &Value, days: i64) -> String {
    let created: Timestamp = shoot["metadata"]["creationTimestamp"].as_str().unwrap().parse().unwrap();
    (created + SignedDuration::from_hours(days * 24)).to_string()
}

/// A namespace for Shoots.
pub struct Project<'a> {
    sandbox: &'a Sandbox,
    pub admin: Client,
    pub namespace: String,
}

impl<'a> Project<'a> {
    pub fn empty(sandbox: &'a Sandbox) -> Self {
        Self { sandbox, admin: sandbox.admin(), namespace: sandbox.namespace("garden") }
    }

    /// With the Quota `trial` of one day, and the SecretBinding `trial` that names it.
    pub fn with_trial(sandbox: &'a Sandbox) -> Self {
        let project = Self::empty(sandbox);
        project.quota("trial", json!(1));
        project.binding("SecretBinding", "trial", json!([{"name": "trial"}]));
        project
    }

    pub fn selector(&self) -> Value {
        json!({"matchLabels": {"kubernetes.io/metadata.name": self.namespace}})
    }

    pub fn quota(&self, name: &str, days: Value) {
        self.admin.create(&merged(object(CORE, "Quota", &self.namespace, name), lifetime(days))).ok();
    }

    pub fn set_lifetime(&self, quota: &str, days: Value) {
        self.admin.patch(&object(CORE, "Quota", &self.namespace, quota), lifetime(days)).ok();
    }

    pub fn binding(&self, kind: &str, name: &str, quotas: Value) -> Value {
        let api_version = if kind == "SecretBinding" { CORE } else { SECURITY };
        self.admin.create(&merged(object(api_version, kind, &self.namespace, name), json!({"quotas": quotas}))).ok()
    }

    /// Under the SecretBinding `trial`, unless `fields` has a spec.
    pub fn shoot(&self, name: &str, mut fields: Value) -> Value {
        if fields["spec"].is_null() {
            fields["spec"] = json!({"secretBindingName": "trial"});
        }
        self.admin.create(&merged(object(CORE, "Shoot", &self.namespace, name), fields)).ok()
    }

    /// A Shoot that was created ten days ago. The API server lets nobody say so, so the stored copy is edited.
    pub fn old_shoot(&self, name: &str, spec: Value) -> Value {
        let mut shoot = self.shoot(name, json!({"spec": spec}));
        shoot["metadata"]["creationTimestamp"] = hours_from_now(-240).to_string().into();
        shoot["metadata"].as_object_mut().unwrap().remove("resourceVersion");
        let key = format!("/registry/core.gardener.cloud/shoots/{}/{name}", self.namespace);
        let put = json!({"key": BASE64.encode(key.as_bytes()), "value": BASE64.encode(shoot.to_string().as_bytes())});
        let etcd = Http::plain(SocketAddr::new(self.sandbox.api_server().ip(), 12379));
        etcd.send("POST", "/v3/kv/put", &[], put.to_string()).ok();
        self.admin.get(&shoot).ok()
    }

    /// Refuses an `operation` on this project's Shoots unless the CEL `test` holds. Delete the result to lift that.
    pub fn admit_only(&self, operation: &str, test: &str, message: &str) -> Value {
        let test = format!("oldObject.metadata.name != 'probe' && ({test})");
        let binding = admit_only(self.sandbox, &self.namespace, operation, self.selector(), &test, message);
        let probe = self.probe();
        eventually("the policy is in force", || {
            let reply = match operation {
                "DELETE" => self.admin.dry_run(&probe),
                _ => self.admin.patch(&probe, json!({})),
            };
            reply.message().contains(message)
        });
        binding
    }

    /// A confirmed Shoot under no Quota, for finding out whether admission has learnt of a change.
    pub fn probe(&self) -> Value {
        self.shoot("probe", merged(annotated(json!({CONFIRMATION: "true"})), json!({"spec": {}})))
    }

    #[track_caller]
    pub fn annotations(&self, shoot: &Value) -> Value {
        self.admin.get(shoot).ok()["metadata"]["annotations"].take()
    }

    #[track_caller]
    pub fn await_expiry(&self, shoot: &Value, expected: impl Into<Value>) {
        let expected = expected.into();
        eventually(&format!("the expiry is {expected}"), || {
            let annotations = self.annotations(shoot);
            if annotations[EXPIRY] == expected { Ok(()) } else { Err(annotations) }
        });
    }

    #[track_caller]
    pub fn await_deletion(&self, shoot: &Value) {
        eventually(&format!("{} is deleted", shoot["metadata"]["name"]), || !self.admin.exists(shoot));
    }

    #[track_caller]
    pub fn await_event(&self, shoot: &Value, reason: &str, text: &str) -> Value {
        eventually(&format!("an Event {reason} says {text:?}"), || {
            let events = self.sandbox.events(shoot);
            let matching = |event: &&Value| event["reason"] == reason && event["note"].as_str().unwrap().contains(text);
            let notes = || json!(events.iter().map(|event| [&event["reason"], &event["note"]]).collect::<Vec<_>>());
            events.iter().find(matching).cloned().ok_or_else(notes)
        })
    }

    /// Holdfast's writes to a Shoot, dry runs included.
    pub fn writes(&self, shoot: &Value) -> Vec<Call> {
        let mut writes = self.sandbox.writes(&self.namespace);
        writes.retain(|call| shoot["metadata"]["name"] == call.name);
        writes
    }

    #[track_caller]
    pub fn assert_untouched(&self, shoot: &Value) {
        assert_eq!(self.admin.get(shoot).ok(), *shoot);
        let writes = self.writes(shoot);
        assert!(writes.is_empty(), "{writes:?}");
    }
}

fn lifetime(days: Value) -> Value {
    json!({"spec": {"clusterLifetimeDays": days}})
}
