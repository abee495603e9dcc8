//! What an Execution of many items costs the API server. The benchmark has a larger one.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::deployer::{Deployer, is_triggered, template_of};
use super::installation::Installation;
use super::{shared, template};
use crate::sandbox::client::in_parallel;
use crate::sandbox::{Call, Sandbox, eventually};

const SIZE: usize = 60;

fn name(n: usize) -> String {
    format!("item-{n:03}")
}

fn created(installation: &Installation) -> Vec<Value> {
    installation.wait_for("every item exists", |status| status["phase"] == "Progressing");
    let mut items = installation.items();
    items.sort_by_key(|item| template_of(item).to_owned());
    assert_eq!(items.len(), SIZE);
    items
}

fn triggered(installation: &Installation, item: &Value) -> Value {
    eventually("the item is triggered", || Some(installation.api.get(item).ok()).filter(is_triggered))
}

/// Checks the calls after the first `skipped`, and returns how many there are in all.
///
/// A list or an Execution is as large as all items, so a constant number of those keeps the bytes linear too.
#[track_caller]
fn assert_linear(sandbox: &Sandbox, installation: &Installation, skipped: usize) -> usize {
    let calls: Vec<Call> =
        sandbox.calls().into_iter().filter(|call| call.namespace == installation.namespace).collect();
    let job = &calls[skipped..];
    let mut counts = BTreeMap::new();
    job.iter().for_each(|call| *counts.entry(format!("{} {}", call.verb, call.resource)).or_insert(0) += 1);
    println!("{} calls: {counts:?}", job.len());
    let large = job.iter().filter(|call| call.verb == "list" || call.resource == "executions").count();
    assert!(job.len() <= 7 * SIZE && large <= 30, "{counts:?}");
    calls.len()
}

#[test]
fn a_long_chain_comes_and_goes_in_linear_calls_and_rests_without_writes() {
    let sandbox = shared();
    let link = |n: usize| if n == 0 { template(&name(n), &[]) } else { template(&name(n), &[&name(n - 1)]) };
    let installation = Installation::started(&sandbox, &(0..SIZE).map(link).collect::<Vec<_>>());
    let (deployer, items) = (Deployer(&installation), created(&installation));
    items.iter().for_each(|item| deployer.finish(&triggered(&installation, item), "Succeeded", json!({})));
    installation.ends("Succeeded");
    let so_far = assert_linear(&sandbox, &installation, 0);

    // Changes that bring passes, and then a whole job elsewhere, by which time they are over.
    let rest = jiff::Timestamp::now();
    installation.annotate("touch", "1");
    installation.api.patch(&items[0], json!({"metadata": {"labels": {"touched": "1"}}})).ok();
    Installation::started(&sandbox, &[]).ends("Succeeded");
    assert!(sandbox.writes(&installation.namespace).iter().all(|call| call.received < rest));

    installation.delete();
    items.iter().rev().for_each(|item| deployer.release(&triggered(&installation, item)));
    installation.vanishes();
    assert_linear(&sandbox, &installation, so_far);
}

#[test]
fn many_independent_items_finish_in_linear_calls() {
    let sandbox = shared();
    let installation = Installation::started(&sandbox, &(0..SIZE).map(|n| template(&name(n), &[])).collect::<Vec<_>>());
    in_parallel(&created(&installation), |item| {
        Deployer(&installation).finish(&triggered(&installation, item), "Succeeded", json!({}));
    });
    installation.ends("Succeeded");
    assert_linear(&sandbox, &installation, 0);
}
