//! Outages, conflicts and crashes.

use serde_json::{Value, json};

use super::deployer::Deployer;
use super::installation::Installation;
use super::{install, shared, template, templates, with_crds};
use crate::sandbox::{Client, Launch, eventually, merged, object};

const OUTAGE: &str = "failed calling webhook";

/// Fails one kind of write in a namespace until dropped, as a webhook does whose Service is missing.
struct Outage {
    api: Client,
    webhook: Value,
}

impl Outage {
    /// `condition` is CEL over the request.
    fn of(installation: &Installation, operation: &str, resource: &str, condition: &str) -> Self {
        let (api, namespace) = (installation.api.clone(), &installation.namespace);
        let rule = |group, operation, resource| json!({"apiGroups": [group], "apiVersions": ["*"], "operations": [operation], "resources": [resource]});
        // A ConfigMap of this name probes whether the API server has learnt of the webhook.
        let name = format!("{namespace}-{}", resource.replace('/', "-") + &operation.to_lowercase());
        let condition = format!("request.kind.kind == 'ConfigMap' ? request.name == '{name}' : {condition}");
        let webhooks = json!([{
            "name": "outage.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"service": {"namespace": namespace, "name": "missing"}},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "matchConditions": [{"name": "affected", "expression": condition}],
            "rules": [rule("landscaper.gardener.cloud", operation, resource), rule("", "CREATE", "configmaps")],
        }]);
        let webhook = object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "", &name);
        let webhook = api.create(&merged(webhook, json!({"webhooks": webhooks}))).ok();
        let (path, probe) =
            (api.collection_path("v1", "ConfigMap", namespace), object("v1", "ConfigMap", namespace, &name));
        eventually("the outage has begun", || {
            api.request("POST", &format!("{path}?dryRun=All"), Some(&probe)).message().contains(OUTAGE)
        });
        Self { api, webhook }
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        self.api.delete(&self.webhook);
    }
}

#[test]
fn a_job_survives_an_outage_and_a_kill_in_every_phase_with_no_duplicate() {
    let (sandbox, launch) = (with_crds(), Launch::default().arg("--lease-duration=4s"));
    install(&sandbox, json!({}), &launch);
    let crash = |outage: Option<Outage>| {
        sandbox.kill_replicas();
        drop(outage);
        sandbox.start_replicas(&launch);
    };
    let installation = Installation::new(&sandbox, &templates("a b:a c:b"));
    let deployer = Deployer(&installation);
    let hold = |operation, resource, condition| Outage::of(&installation, operation, resource, condition);
    let creating = hold("CREATE", "deployitems", "request.name.startsWith('test-c-')");
    let triggering = hold("UPDATE", "deployitems/status", "request.name.startsWith('test-b-')");
    let exporting = hold("CREATE", "dataobjects", "true");
    let deleting = hold("DELETE", "deployitems", "request.name.startsWith('test-c-') && !request.dryRun");

    installation.start_job();
    installation.retries("Init", OUTAGE);
    assert_eq!(installation.items().len(), 2);
    crash(Some(creating));
    deployer.install("a");
    installation.retries("Progressing", OUTAGE);
    crash(Some(triggering));
    deployer.install("b, c");
    installation.retries("Completing", OUTAGE);
    crash(Some(exporting));
    installation.ends("Succeeded");

    installation.delete();
    installation.retries("InitDelete", OUTAGE);
    crash(Some(deleting));
    deployer.uninstall("c");
    deployer.expect("b");
    crash(None);
    deployer.uninstall("b, a");
    installation.vanishes();
    let writes = sandbox.writes(&installation.namespace);
    assert_eq!(writes.iter().filter(|call| call.resource == "deployitems" && call.code == 201).count(), 3);

    // This kill lands while creations are in flight.
    let many: Vec<_> = (0..100).map(|n| template(&format!("item-{n}"), &[])).collect();
    let installation = Installation::started(&sandbox, &many);
    eventually("the first item exists", || !installation.items().is_empty());
    crash(None);
    installation.wait_for("every item exists", |status| status["phase"] == "Progressing");
    assert_eq!(installation.items().len(), 100);
}

#[test]
fn an_interrupt_stays_until_it_has_been_carried_out() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &templates("a"));
    let deployer = Deployer(&installation);
    deployer.expect("a");
    let outage = Outage::of(&installation, "UPDATE", "deployitems/status", "true");
    installation.annotate("operation", "interrupt");
    installation.retries("Progressing", OUTAGE);
    assert_eq!(installation.get()["metadata"]["annotations"]["landscaper.gardener.cloud/operation"], "interrupt");
    drop(outage);
    installation.fails("InterruptOperation", "interrupted");
    assert_eq!(deployer.item("a")["status"]["phase"], "Failed");
}

#[test]
fn an_interrupt_outlasts_a_failure_to_end_the_job_and_spares_the_next() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &templates("a"));
    let creating = Outage::of(&installation, "CREATE", "deployitems", "true");
    let failing =
        Outage::of(&installation, "UPDATE", "executions/status", "object.status.?phase.orValue('') == 'Failed'");
    installation.start_job();
    installation.retries("Init", "cannot create");
    installation.annotate("operation", "interrupt");
    installation.retries("Init", "cannot patch the status of Execution");
    drop((creating, failing));
    installation.fails("InterruptOperation", "interrupted");
    assert_eq!(installation.items(), [] as [Value; 0]);

    installation.start_job();
    Deployer(&installation).install("a");
    installation.ends("Succeeded");
}

#[test]
fn an_item_that_vanishes_before_the_export_fails_the_job() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &templates("a"));
    let deployer = Deployer(&installation);
    let _outage = Outage::of(&installation, "CREATE", "dataobjects", "true");
    installation.start_job();
    deployer.install("a");
    installation.retries("Completing", OUTAGE);
    installation.api.delete(&deployer.item("a")).ok();
    deployer.release(&deployer.item("a"));
    installation.fails("DeployItemsFailed", r#"item "a" has no DeployItem"#);
}

#[test]
fn conflicts_never_fail_a_job() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &templates("a b:a"));
    let deployer = Deployer(&installation);
    eventually("a job has met a conflict", || {
        installation.start_job();
        // A rival writes to everything for a while, from the moment that the job opens.
        for round in 0..10 {
            let touch =
                json!({"metadata": {"annotations": {"example.com/rival": format!("{}-{round}", installation.job())}}});
            for object in installation.items().iter().chain([&installation.execution]) {
                installation.api.patch(object, touch.clone()).ok();
            }
        }
        deployer.install("a, b");
        installation.ends("Succeeded");
        sandbox.writes(&installation.namespace).iter().any(|call| call.code == 409)
    });
    assert_eq!(installation.items().len(), 2);
}
