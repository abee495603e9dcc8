//! What needs a server of its own.

use serde_json::{Value, json};

use super::site::{Site, by_holdfast, controlled_by, crds, policy, values};
use crate::sandbox::{Crd, Helm, Launch, Sandbox, eventually};

#[test]
fn a_dry_run_waits_for_the_crds_then_says_what_it_would_do_and_writes_nothing() {
    let sandbox = Sandbox::start(values(json!({"dryRun": true})));
    let waiting = || sandbox.replica().metric("holdfast_reconciler_waiting", &[("reconciler", "azureGroups")]);
    eventually("the reconciler waits", || waiting() == 1.0);
    sandbox.install_crds(&crds());

    let mut site = Site::new(&sandbox);
    let cluster = site.cluster(by_holdfast());
    site.until_event(&cluster, "DryRun", "Would create ResourceGroup");
    site.existing_group([controlled_by(&cluster), policy("skip")]);
    site.until_event(&cluster, "DryRun", "Would manage ResourceGroup");
    assert_eq!(sandbox.writes(&site.name).len(), 0);

    let manifest = sandbox.release(Helm::V4).manifest();
    let role = manifest.iter().find(|o| o["kind"] == "ClusterRole" && o["metadata"]["name"] == "holdfast-azure-groups");
    for rule in role.unwrap()["rules"].as_array().unwrap() {
        let reads = |verb: &Value| ["get", "list", "watch"].contains(&verb.as_str().unwrap());
        assert!(rule["verbs"].as_array().unwrap().iter().all(reads), "{rule}");
    }
}

#[test]
fn a_denied_list_deletes_nothing_and_a_killed_server_resumes() {
    let sandbox = Sandbox::bare();
    let launch = Launch::default().arg("--lease-duration=4s");
    sandbox.install_crds(&crds());
    sandbox.release(Helm::V4).install(&values(json!({}))).ok();
    sandbox.start_replicas(&launch);
    let mut site = Site::new(&sandbox);
    let cluster = site.managed_cluster();
    site.network(&cluster);

    // The chart knows nothing of this API group, so Holdfast may not list it.
    sandbox.install_crds(&[Crd::new("novel.azure.com/v20270101", "Novelty", "novelties").build()]);
    site.admin.delete(&cluster).ok();
    site.until_event(&cluster, "ReconcileFailed", "cannot list Novelty");
    assert_eq!(site.get(&site.group())["metadata"]["deletionTimestamp"], Value::Null);

    site.operator.locked.insert(site.name.clone());
    sandbox.release(Helm::V4).upgrade(&values(json!({}))).ok();
    site.until_condition(&cluster, "ScopeLocked");
    sandbox.kill_replicas();
    site.operator.locked.clear();
    site.until("the group is gone", |site| !site.admin.exists(&site.group()));
    assert!(site.admin.exists(&cluster));

    sandbox.start_replicas(&launch);
    site.until_gone(&cluster);
    assert_eq!(site.destroyed(), ["rg"]);
}
