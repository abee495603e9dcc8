//! Review bodies posted straight to the webhook: recorded ones, and damaged ones.

use serde_json::{Value, json};

use super::world::*;
use crate::sandbox::repository;

const ROUTE: &str = "/webhooks/validate";

/// Recorded from kube-apiserver 1.34 with the label `protected`, which becomes Holdfast's.
fn recorded(name: &str) -> String {
    let text = std::fs::read_to_string(repository(&format!("tests/fixtures/reviews/{name}.json"))).unwrap();
    text.replace("\"protected\":", &format!("\"{LABEL}\":"))
}

#[test]
fn every_recorded_review_gets_its_verdict_in_both_versions() {
    let sandbox = cluster();
    let allowed = ["delete-already-terminating", "delete-crd", "delete-pod-kubelet-style"];
    let denied = [
        "delete-configmap",
        "delete-custom-resource",
        "delete-dry-run",
        "delete-namespace",
        "deletecollection-crd",
        "deletecollection-item",
        "garbage-collector",
        "namespace-controller",
        "update-label-removal",
        "update-label-removal-via-status",
    ];
    for (name, code) in
        denied.map(|it| (it, 403)).into_iter().chain(allowed.map(|it| (it, 200))).chain([("eviction", 200)])
    {
        for version in ["admission.k8s.io/v1", "admission.k8s.io/v1beta1"] {
            let review = recorded(name).parse::<Value>().unwrap().with(json!({"apiVersion": version}));
            let answer = sandbox.review(ROUTE, review.to_string()).ok();
            let response = &answer["response"];
            assert_eq!((&answer["apiVersion"], &response["uid"]), (&review["apiVersion"], &review["request"]["uid"]));
            assert_eq!(
                (&response["allowed"], &response["status"]["code"]),
                (&json!(code == 200), &json!(code)),
                "{name}: {answer}"
            );
        }
    }
}

#[test]
fn a_label_spelled_with_escapes_still_protects() {
    let review = recorded("delete-configmap").replace(LABEL, r"holdfast.dev\/\u0070rotected");
    assert_eq!(cluster().review(ROUTE, review).ok()["response"]["status"]["code"], 403);
}

#[test]
fn a_body_that_is_no_review_is_refused_with_the_cause_and_without_its_content() {
    let sandbox = cluster();
    let nested = format!(r#"{{"request": {{"object": {}"#, "[".repeat(200_000));
    let mistyped = recorded("delete-configmap").replace("\"dryRun\": false", "\"dryRun\": \"hunter2\"");
    let cases = [("", "EOF"), ("[]", "not an AdmissionReview"), (&nested, "EOF"), (&mistyped, "expected a boolean")];
    for (body, cause) in cases {
        let response = &sandbox.review(ROUTE, body).ok()["response"];
        assert_eq!((&response["allowed"], &response["status"]["code"]), (&json!(false), &json!(400)));
        mentions(response["status"]["message"].as_str().unwrap(), &[cause]);
        assert!(!response.to_string().contains("hunter2"));
    }
    let answer =
        sandbox.webhook().send("POST", ROUTE, &[("content-type", "text/plain")], recorded("delete-configmap")).ok();
    mentions(&answer["response"]["status"].to_string(), &["400", "application/json"]);
}

#[test]
fn no_mutation_of_a_review_panics_or_lets_a_protected_object_go() {
    let sandbox = cluster();
    let webhook = sandbox.webhook();
    let originals =
        ["delete-configmap", "delete-custom-resource", "deletecollection-item", "garbage-collector"].map(recorded);
    let mut still_protected = 0;
    for seed in 0..2000 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let body = mutate(&originals[random.usize(..originals.len())], random);
        let reply = webhook.send("POST", ROUTE, &[("content-type", "application/json")], body.clone());
        assert_eq!(reply.code, 200, "seed {seed}: {reply}");

        // Judged by a second, plain reading of the body.
        let request = &serde_json::from_slice::<Value>(&body).unwrap_or_default()["request"];
        let metadata = &request["oldObject"]["metadata"];
        let protected = metadata["labels"][LABEL].as_str().is_some_and(|value| value != "false");
        if request.is_null() || request["operation"] == "DELETE" && protected && metadata["deletionTimestamp"].is_null()
        {
            assert_eq!(reply.body["response"]["allowed"], false, "seed {seed}: {}", String::from_utf8_lossy(&body));
            still_protected += usize::from(protected);
        }
    }
    assert!(still_protected > 500, "only {still_protected} mutations kept the label");
}

fn mutate(original: &str, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut review: Value = original.parse().unwrap();
    if random.bool() {
        let mut field = &mut review["request"];
        for _ in 0..random.usize(1..5) {
            let Some(key) = field.as_object().and_then(|fields| random.choice(fields.keys()).cloned()) else { break };
            field = &mut field[key];
        }
        *field = random
            .choice([json!(null), json!(""), json!("List"), json!(-1), json!(true), json!([[]]), json!({})])
            .unwrap();
        // `dryRun` keeps two thousand denials from becoming Events.
        return review.with(json!({"request": {"dryRun": true}})).to_string().into_bytes();
    }
    let mut body = review.with(json!({"request": {"dryRun": true}})).to_string().into_bytes();
    let at = random.usize(..body.len());
    match random.u8(..4) {
        0 => body.truncate(at),
        1 => body[at] = random.u8(..),
        2 => drop(body.drain(at..body.len().min(at + random.usize(1..20)))),
        _ => body.insert(at, random.choice(*b"\"\\{}[],:x").unwrap()),
    }
    body
}
