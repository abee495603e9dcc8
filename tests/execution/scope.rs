//! The settings: `namespaces` and `dryRun`.

use serde_json::{Value, json};

use super::deployer::Deployer;
use super::installation::{Installation, compressed};
use super::{LANDSCAPER, install, templates, text, with_crds};
use crate::sandbox::{Launch, NAME, NAMESPACE, Sandbox, eventually};

fn may(sandbox: &Sandbox, verb: &str, resource: &str, namespace: &str) -> bool {
    let group = if resource == "secrets" { "" } else { LANDSCAPER.split('/').next().unwrap() };
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {
            "user": format!("system:serviceaccount:{NAMESPACE}:{NAME}"),
            "resourceAttributes": {"verb": verb, "group": group, "resource": resource, "namespace": namespace},
        },
    });
    sandbox.admin().create(&review).ok()["status"]["allowed"] == true
}

fn assert_untouched(sandbox: &Sandbox, installation: &Installation) {
    assert_eq!(installation.get()["metadata"]["finalizers"], Value::Null);
    assert!(installation.items().is_empty() && sandbox.writes(&installation.namespace).is_empty());
}

#[test]
fn limited_to_namespaces_it_neither_acts_nor_has_rights_elsewhere() {
    let sandbox = with_crds();
    let [first, second, outside] = [(); 3].map(|()| Installation::started(&sandbox, &templates("a")));
    install(&sandbox, json!({"namespaces": [first.namespace, second.namespace]}), &Launch::default());
    for installation in [&first, &second] {
        Deployer(installation).install("a");
        installation.ends("Succeeded");
    }
    assert_untouched(&sandbox, &outside);
    for (verb, resource) in [("list", "executions"), ("create", "deployitems"), ("get", "secrets")] {
        assert!(may(&sandbox, verb, resource, &first.namespace) && !may(&sandbox, verb, resource, &outside.namespace));
    }
}

#[test]
fn a_dry_run_says_what_a_job_would_do_and_cannot_write() {
    let sandbox = with_crds();
    install(&sandbox, json!({"dryRun": true}), &Launch::default());
    let namespace = sandbox.namespace("dry-run");
    for (name, spec, note) in [
        ("good", "a b:a", r#"job "job-1" would create 2, change 0 and delete 0 DeployItems"#),
        ("bad", "a:a", r#"job "job-1" would fail: items depend on each other in a cycle: a -> a"#),
    ] {
        let installation = Installation::named(&sandbox, &namespace, name, compressed(&templates(spec)));
        installation.start_job();
        let event = eventually("an Event tells the plan", || sandbox.events(&installation.get()).pop());
        assert_eq!((text(&event["reason"]), text(&event["note"])), ("DryRun", note));
        assert_untouched(&sandbox, &installation);
    }
    for (verb, resource) in
        [("patch", "executions"), ("create", "deployitems"), ("delete", "deployitems"), ("update", "dataobjects")]
    {
        assert!(!may(&sandbox, verb, resource, &namespace), "{verb} {resource}");
    }
}
