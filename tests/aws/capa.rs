//! Cluster API's objects, as its controllers would leave them. None of those controllers runs.

use serde_json::{Value, json};

use super::cloud::Cloud;
use super::proxy::PROXY;
use crate::sandbox::{Crd, Helm, Launch, Sandbox, Shared, eventually, merged, object};

pub const CORE: &str = "cluster.x-k8s.io/v1beta2";
pub const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io/v1beta2";
pub const CONTROL_PLANE: &str = "controlplane.cluster.x-k8s.io/v1beta2";
pub const FINALIZER: &str = "holdfast.dev/aws-gc";
/// Stands for the provider's, which it keeps until the VPC is gone: after Holdfast's work.
const PROVIDER_FINALIZER: &str = "example.com/provider";

pub fn shared() -> Shared {
    Sandbox::shared("aws", || start(json!({})))
}

/// With reads narrowed, so that the reconciler has its own role's rights and no others.
pub fn start(settings: Value) -> Sandbox {
    let sandbox = Sandbox::bare();
    sandbox.install_crds(&crds());
    sandbox.admin().create(&object("v1", "Namespace", "", "capa-system")).ok();
    sandbox.admin().create(&identity("Controller", "default", json!({"allowedNamespaces": {}}))).ok();
    let values = json!({
        "protection": {"watchedResources": ["configmaps"]},
        "reconcilers": {"awsGC": merged(json!({"enabled": true}), settings)},
    });
    sandbox.release(Helm::V4).install(&values).ok();
    sandbox.start_replicas(&launch());
    sandbox
}

pub fn launch() -> Launch {
    PROXY.environment().iter().fold(Launch::default(), |launch, (name, value)| launch.env(name, value))
}

fn crds() -> Vec<Value> {
    let mut crds = vec![Crd::new(CONTROL_PLANE, "KubeadmControlPlane", "kubeadmcontrolplanes").build()];
    for (directory, api, kinds) in [
        ("cluster-api", CORE, "Cluster Machine MachinePool"),
        ("aws", CONTROL_PLANE, "AWSManagedControlPlane"),
        ("aws", INFRASTRUCTURE, "AWSCluster AWSMachine AWSMachinePool AWSManagedMachinePool"),
        ("aws", INFRASTRUCTURE, "AWSClusterControllerIdentity AWSClusterRoleIdentity AWSClusterStaticIdentity"),
    ] {
        for kind in kinds.split(' ') {
            let plural = format!("{}s", kind.to_lowercase().replace("identity", "identitie"));
            let crd = Crd::new(api, kind, &plural);
            let crd = if kind.ends_with("Identity") { crd.cluster_scoped() } else { crd };
            crds.push(crd.or_upstream(&format!("{directory}/{plural}.yaml")));
        }
    }
    crds
}

/// `kind` is `Controller`, `Static` or `Role`.
pub fn identity(kind: &str, name: &str, spec: Value) -> Value {
    merged(object(INFRASTRUCTURE, &format!("AWSCluster{kind}Identity"), "", name), json!({"spec": spec}))
}

/// A Cluster and its AWS object, in a namespace of their own.
pub struct Workload<'a> {
    sandbox: &'a Sandbox,
    pub namespace: String,
    pub cluster: Value,
    pub object: Value,
}

impl<'a> Workload<'a> {
    /// A Cluster `prod` and its AWSCluster, once Holdfast holds that.
    pub fn new(sandbox: &'a Sandbox, cloud: &Cloud) -> Self {
        Self::with(sandbox, cloud, json!({})).held()
    }

    /// `overlay` goes over the AWSCluster, and may change its kind.
    pub fn with(sandbox: &'a Sandbox, cloud: &Cloud, overlay: Value) -> Self {
        Self::in_namespace(sandbox, sandbox.namespace("aws"), cloud, overlay)
    }

    pub fn in_namespace(sandbox: &'a Sandbox, namespace: String, cloud: &Cloud, overlay: Value) -> Self {
        let plane =
            json!({"apiGroup": "controlplane.cluster.x-k8s.io", "kind": "KubeadmControlPlane", "name": "plane"});
        let cluster = json!({"metadata": {"finalizers": [PROVIDER_FINALIZER]}, "spec": {"controlPlaneRef": plane}});
        let cluster = sandbox.admin().create(&merged(object(CORE, "Cluster", &namespace, "prod"), cluster)).ok();
        let owner = json!({"apiVersion": CORE, "kind": "Cluster", "name": "prod", "uid": cluster["metadata"]["uid"]});
        let details = json!({
            "metadata": {"ownerReferences": [owner], "finalizers": [PROVIDER_FINALIZER]},
            "spec": {"region": cloud.region, "network": {"vpc": {"id": cloud.vpc}}},
        });
        let written = merged(object(INFRASTRUCTURE, "AWSCluster", &namespace, "infrastructure"), details);
        let object = sandbox.admin().create(&merged(written, overlay)).ok();
        Self { sandbox, namespace, cluster, object }
    }

    pub fn held(self) -> Self {
        eventually("Holdfast adds its finalizer", || self.is_held());
        self
    }

    pub fn is_held(&self) -> bool {
        let current = self.sandbox.admin().get(&self.object).ok();
        current["metadata"]["finalizers"].as_array().unwrap().contains(&json!(FINALIZER))
    }

    /// `null` removes the annotation.
    pub fn annotate(&self, key: &str, value: impl Into<Value>) {
        self.sandbox.admin().patch(&self.object, json!({"metadata": {"annotations": {key: value.into()}}})).ok();
    }

    pub fn pause(&self, paused: bool) {
        self.sandbox.admin().patch(&self.cluster, json!({"spec": {"paused": paused}})).ok();
    }

    pub fn delete(&self) {
        self.sandbox.admin().delete(&self.cluster).ok();
        self.sandbox.admin().delete(&self.object).ok();
    }

    #[track_caller]
    pub fn wait_released(&self) {
        eventually("Holdfast releases its finalizer", || if self.is_held() { Err(self.events()) } else { Ok(()) });
    }

    #[track_caller]
    pub fn wait_event(&self, reason: &str, text: &str) {
        eventually(&format!("a {reason} Event says {text:?}"), || {
            let events = self.events();
            let is_it = |line: &str| line.starts_with(&format!("{reason}:")) && line.contains(text);
            if events.lines().any(is_it) { Ok(()) } else { Err(events) }
        });
    }

    /// Waits for the Event that says why, and checks that the finalizer and the cloud are as they were.
    #[track_caller]
    pub fn assert_stalled(&self, cloud: &Cloud, reason: &str, text: &str) {
        self.wait_event(reason, text);
        assert!(self.is_held());
        cloud.assert_untouched();
    }

    fn events(&self) -> String {
        let line = |event: &Value| format!("{}: {}\n", event["reason"].as_str().unwrap(), event["note"]);
        self.sandbox.events(&self.object).iter().map(line).collect()
    }
}
