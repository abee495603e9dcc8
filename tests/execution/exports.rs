//! The DataObject that an Installation reads its items' exports from.

use serde_json::{Value, json};

use super::deployer::Deployer;
use super::installation::Installation;
use super::{LANDSCAPER, shared, templates};
use crate::sandbox::object;

/// The name that Landscaper computes for the Execution `test`.
const NAME: &str = "h77e4jaiejxqcur474m5snhph4wlduju";
const HASH: &str = "data.landscaper.gardener.cloud/hash";

fn exported(installation: &Installation) -> Value {
    assert_eq!(installation.ends("Succeeded")["exportRef"], json!({"name": NAME, "namespace": installation.namespace}));
    installation.api.get(&object(LANDSCAPER, "DataObject", &installation.namespace, NAME)).ok()
}

/// Finishes the item `a` with a reference to this Secret.
fn refer(installation: &Installation, namespace: &str, secret: &str) {
    let deployer = Deployer(installation);
    deployer.finish(
        &deployer.expect("a")[0],
        "Succeeded",
        json!({"exportRef": {"name": secret, "namespace": namespace}}),
    );
}

#[test]
fn an_execution_without_items_still_gets_its_data_object() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &[]);
    let object = exported(&installation);
    let metadata = &object["metadata"];
    assert_eq!(object["data"], json!({}));
    assert_eq!(metadata["annotations"][HASH], "bf21a9e8fbc5a3846fb05b4fa0859e0917b2202f");
    let labels = json!({
        "data.landscaper.gardener.cloud/context": "Exec.test",
        "data.landscaper.gardener.cloud/source": "Exec.test",
    });
    assert_eq!(metadata["labels"], labels);
    let uid = &installation.get()["metadata"]["uid"];
    let owner = json!({"apiVersion": LANDSCAPER, "kind": "Execution", "name": "test", "uid": uid});
    assert_eq!(metadata["ownerReferences"], json!([owner]));
}

#[test]
fn each_job_replaces_the_exports_and_keeps_nulls_and_large_integers() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &templates("a b:a"));
    let run = |key, content| {
        installation.write_secret("export", key, content);
        installation.start_job();
        refer(&installation, &installation.namespace, "export");
        Deployer(&installation).install("b");
        exported(&installation)
    };
    let large = json!({"a": {"id": 9_007_199_254_740_993_u64}, "b": null});
    assert_eq!(run("config", r#"{"id":9007199254740993}"#)["data"], large);

    let second = run("config", "k: v");
    assert_eq!(second["data"], json!({"a": {"k": "v"}, "b": null}));
    assert_eq!(second["metadata"]["annotations"][HASH], "8f94dfff9ba1df72aaaade0cee7961c8e630ad44");
    assert_eq!(run("config", r#"{"k":"v"}"#), second);
    assert_eq!(run("other", "k: v")["data"], json!({"a": null, "b": null}));
}

#[test]
fn an_export_that_is_missing_or_no_mapping_fails_the_job_without_being_quoted() {
    let sandbox = shared();
    let installation = Installation::new(&sandbox, &templates("a"));
    installation.write_secret("list", "config", "[hunter2]");
    installation.write_secret("broken", "config", "{password: hunter2");
    for (secret, words) in
        [("absent", "does not exist"), ("../x", "does not exist"), ("list", "not a mapping"), ("broken", "malformed")]
    {
        installation.start_job();
        refer(&installation, "", secret);
        installation.fails("UnusableExport", words);
        assert!(!installation.status().to_string().contains("hunter2"));
    }
    assert!(!sandbox.replica().logs().contains("hunter2"));
}

#[test]
fn exports_that_together_hold_too_many_objects_fail_the_job() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &templates("a b"));
    installation.write_secret("export", "config", &json!({"list": vec![json!({}); 25_000]}).to_string());
    let deployer = Deployer(&installation);
    for item in deployer.expect("a b") {
        deployer.finish(&item, "Succeeded", json!({"exportRef": {"name": "export", "namespace": ""}}));
    }
    installation.fails("UnusableExport", r#"with item "b" the exports exceed"#);
}

#[test]
fn a_secret_in_another_namespace_is_never_read() {
    let sandbox = shared();
    let (installation, neighbour) =
        (Installation::started(&sandbox, &templates("a")), Installation::new(&sandbox, &[]));
    neighbour.write_secret("export", "config", "k: v");
    refer(&installation, &neighbour.namespace, "export");
    installation.fails("UnusableExport", "outside the Execution's namespace");
    assert!(!sandbox.calls().iter().any(|call| call.resource == "secrets" && call.namespace == neighbour.namespace));
}
