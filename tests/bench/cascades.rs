//! Cascades in numbers: many namespaces at once, and one owner of many.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::Size;
use crate::load::settle;
use crate::report::{Finding, Target};
use crate::sandbox::client::in_parallel;
use crate::sandbox::{Reply, Sandbox, object, owned_by, protected};
use crate::setup::{create, install_crds, wait_for_inventory};

/// What `work` gives, how long it takes, and how many API calls Holdfast makes meanwhile.
fn observe<T>(sandbox: &Sandbox, work: impl FnOnce() -> T) -> (T, Duration, usize) {
    let start = Timestamp::now();
    let outcome = work();
    let end = Timestamp::now();
    let calls = sandbox.calls().iter().filter(|call| (start..=end).contains(&call.received)).count();
    (outcome, end.duration_since(start).unsigned_abs(), calls)
}

fn delete_at_once(sandbox: &Sandbox, objects: &[Value]) -> Vec<Reply> {
    let (admin, gate) = (sandbox.admin(), Barrier::new(objects.len()));
    let delete = |object| {
        gate.wait();
        admin.delete(object)
    };
    std::thread::scope(|scope| {
        let deleters: Vec<_> = objects.iter().map(|object| scope.spawn(|| delete(object))).collect();
        deleters.into_iter().map(|deleter| deleter.join().unwrap()).collect()
    })
}

pub fn burst(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({}));
    let crds = size.of(30);
    install_crds(&sandbox, crds);
    let [(few, few_refused, few_time, few_calls), (many, refused, time, calls)] = [20, 200].map(|count| {
        let count = size.of(count);
        let namespaces = in_parallel(&vec!["burst"; count], |it| object("v1", "Namespace", "", &sandbox.namespace(it)));
        settle(&sandbox);
        let (replies, time, calls) = observe(&sandbox, || delete_at_once(&sandbox, &namespaces));
        // A warning means that Holdfast passed the deletion without having seen everything.
        let refused = replies.iter().filter(|reply| !reply.is_ok() || !reply.warnings.is_empty()).count();
        (count, refused, time, calls)
    });
    vec![
        Finding::new(
            format!("Refusals and warnings for {many} empty namespaces deleted at once, with {crds} CRDs"),
            refused as f64,
            "",
            Target::AtMost(0.0),
            format!("all answered in {time:.2?}, after {calls} API calls"),
        ),
        Finding::new(
            format!("API calls for {few} of them at once"),
            few_calls as f64,
            "",
            Target::AtMost(200.0),
            format!("all answered in {few_time:.2?}; {few_refused} refusals and warnings"),
        ),
    ]
}

pub fn owner(size: Size) -> Vec<Finding> {
    const EACH: usize = 20;
    let sandbox = Sandbox::start(json!({}));
    let (admin, namespaces) = (sandbox.admin(), size.of(100));
    let owner = admin.create(&object("rbac.authorization.k8s.io/v1", "ClusterRole", "", "tenant")).ok();
    let namespace = |index: usize| format!("tenant-{index}");
    create(&sandbox, namespaces, |i| owned_by(&owner, object("v1", "Namespace", "", &namespace(i))));
    let count = namespaces * EACH;
    create(&sandbox, count, |i| protected(object("v1", "ConfigMap", &namespace(i / EACH), &format!("data-{i}"))));
    wait_for_inventory(&sandbox, "v1", "ConfigMap");

    let (reply, time, calls) = observe(&sandbox, || admin.delete(&owner));
    assert!(!reply.is_ok(), "the owner was deleted");
    let named = reply.message().contains(&format!("{count} protected objects"));
    let detail = if named { format!("names all {count}") } else { format!("no verdict: HTTP {}", reply.code) };
    vec![
        Finding::new(
            format!("Verdict on an owner of {namespaces} namespaces with {EACH} protected objects each"),
            if named { time.as_secs_f64() } else { f64::INFINITY },
            " s",
            Target::AtMost(1.5),
            detail,
        ),
        Finding::new("API calls for that verdict", calls as f64, "", Target::AtMost(200.0), String::new()),
        confirm_and_delete(&sandbox, &owner, count),
    ]
}

/// Confirms all that stands in the way of `root` with one command, and deletes it.
pub fn confirm_and_delete(sandbox: &Sandbox, root: &Value, blockers: usize) -> Finding {
    let (alice, start) = (sandbox.alice(), Instant::now());
    let [kind, name] = [&root["kind"], &root["metadata"]["name"]].map(|field| field.as_str().unwrap());
    let output = alice.holdfast(&["confirm", &kind.to_lowercase(), name, "--cascade", "--yes"]);
    let took = start.elapsed();
    let (reply, time, calls) = observe(sandbox, || alice.delete(root));
    let passed = output.stdout.contains(&format!("Confirmed {blockers} object")) && reply.is_ok();
    if !passed {
        eprintln!("  {output}\n  {reply}");
    }
    Finding::new(
        format!("Failures to confirm those {blockers} with one command, and then delete"),
        f64::from(!passed),
        "",
        Target::AtMost(0.0),
        format!("confirmed in {took:.1?}; deleted in {time:.2?}, after {calls} API calls"),
    )
}
