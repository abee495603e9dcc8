//! The entries' selectors and CEL only filter: a request gets the same answer with them as without.

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::{Client, Sandbox, object};

const VALUES: [Option<&str>; 8] =
    [None, None, None, Some("true"), Some("true"), Some("dual"), Some("Dual"), Some("false")];
const USERS: [&str; 6] = [
    "alice",
    "alice",
    "bob",
    "system:kube-scheduler",
    "system:serviceaccount:kube-system:replicaset-controller",
    "system:serviceaccount:kube-system:persistent-volume-binder",
];

fn pick<T>(random: &mut Rng, choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> T {
    random.choice(choices).unwrap()
}

fn relabelling(random: &mut Rng) -> Value {
    match random.u8(..6) {
        0..3 => label(LABEL, pick(random, VALUES)),
        3 => label("tier", pick(random, [None, Some("critical"), Some("low")])),
        4 => label("rule", pick(random, [None, Some("legacy"), Some("shallow")])),
        _ => label("env", pick(random, [None, Some("prod")])),
    }
}

fn confirming(random: &mut Rng, object: &Value) -> Value {
    let at = Timestamp::now() + pick(random, [-2, 0, 0, 2]) * TTL;
    let signer = pick(random, [None, Some("alice"), Some("bob")]);
    confirmation_at(object, at).with(json!({"metadata": {"annotations": {CONFIRMED_BY: signer}}}))
}

fn owning(random: &mut Rng, owner: &Value) -> Value {
    let mut patch = owned_by(&[owner]);
    patch["metadata"]["ownerReferences"][0]["controller"] = random.bool().into();
    patch
}

/// Objects in every state of protection, each with an owner that it may be given.
fn population(sandbox: &Sandbox, exempt: &Client, random: &mut Rng) -> Vec<(Value, Value)> {
    let mut population = Vec::new();
    for (key, value) in [("env", "dev"), ("env", "prod"), ("env", "prod"), ("approval", "dual")] {
        let ns = sandbox.namespace("filters");
        exempt.patch(&namespace(&ns), label(key, Some(value))).ok();
        let owner = object("v1", "ServiceAccount", &ns, "owner").create(sandbox);
        let (volume, claim) = bound_volume(sandbox, &ns, pick(random, ["Delete", "Retain"]));
        let unbound = reserved_volume(&format!("{ns}-absent"), pick(random, ["Delete", "Retain"])).create(sandbox);
        let mut objects = vec![volume, unbound, claim, exempt.get(&namespace(&ns)).ok()];
        for name in ["a", "b", "c"] {
            let pod = object("v1", "Pod", &ns, name).with(json!({"spec": pod_spec()}));
            let others = ["ConfigMap", "Secret", "LimitRange", "Endpoints"].map(|kind| object("v1", kind, &ns, name));
            objects.extend(exempt.create_all(&[&others[..], &[pod]].concat()));
        }
        for object in objects {
            let mut state = label(LABEL, pick(random, VALUES)).with(relabelling(random));
            if random.u8(..3) == 0 {
                state = state.with(confirming(random, &object));
            }
            if random.u8(..3) == 0 && object["metadata"]["namespace"].is_string() {
                state = state.with(owning(random, &owner));
            }
            exempt.patch(&object, state).ok();
            population.push((object, owner.clone()));
        }
    }
    population
}

/// A subresource and a merge patch for it.
fn update(random: &mut Rng, object: &Value, owner: &Value) -> (&'static str, Value) {
    if object["kind"] == "PersistentVolume" && random.u8(..4) > 0 {
        let changes = [
            ("", json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})),
            ("", json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})),
            ("", json!({"spec": {"claimRef": {"uid": "stale"}}})),
            ("", json!({"spec": {"claimRef": {"name": "other"}}})),
            ("", json!({"spec": {"claimRef": null}})),
            ("status", json!({"status": {"phase": "Released"}})),
        ];
        return pick(random, changes);
    }
    let patch = match random.u8(..6) {
        0..3 => relabelling(random),
        3 => confirming(random, object),
        4 => owning(random, owner),
        _ => json!({"metadata": {"ownerReferences": null}}),
    };
    ("", if random.u8(..4) == 0 { patch.with(relabelling(random)) } else { patch })
}

#[test]
fn generated_requests_get_the_same_answer_through_the_api_server_as_straight_from_the_route() {
    let sandbox = cluster();
    let (random, webhook) = (&mut Rng::with_seed(1), sandbox.webhook());
    let exempt = sandbox.admin().impersonate("break-glass", &["developers"]);
    let population = population(&sandbox, &exempt, random);
    let mut refusals = 0;
    for _ in 0..600 {
        let ((object, owner), username) = (pick(random, &population), pick(random, USERS));
        let (user, old) = (sandbox.admin().impersonate(username, &["developers"]), exempt.get(object).ok());
        let (through_api, change) = if random.u8(..4) == 0 {
            (user.dry_run(&old), json!({"operation": "DELETE", "options": {"propagationPolicy": "Background"}}))
        } else {
            let (subresource, patch) = update(random, &old, owner);
            let path = format!("{}/{subresource}", user.path(&old)).trim_end_matches('/').to_owned() + "?dryRun=All";
            let new = exempt.request("PATCH", &path, Some(&patch)).ok();
            let change = json!({"operation": "UPDATE", "subResource": subresource, "object": new});
            (user.request("PATCH", &path, Some(&patch)), change)
        };
        let collection = user.collection_path("v1", old["kind"].as_str().unwrap(), "");
        let request = change.with(json!({
            "uid": "1", "dryRun": true, "userInfo": {"username": username, "groups": ["developers"]},
            "kind": {"group": "", "version": "v1", "kind": old["kind"]},
            "resource": {"group": "", "version": "v1", "resource": collection.rsplit('/').next()},
            "namespace": old["metadata"]["namespace"].as_str().unwrap_or(""), "name": name(&old), "oldObject": old,
        }));
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let direct =
            webhook.send("POST", "/webhooks/validate", &[("content-type", "application/json")], review.to_string());
        let direct = direct.ok()["response"].take();
        assert_eq!(through_api.code, direct["status"]["code"], "{through_api}\nbut {direct}\nfor {request}");
        refusals += usize::from(through_api.code == 403);
    }
    assert!((60..400).contains(&refusals), "{refusals} refusals tell little");
}
