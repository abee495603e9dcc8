//! Large clusters: many protected objects, CRDs, blockers and Shoots.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::cascades::confirm_and_delete;
use crate::load::{Cost, settle};
use crate::report::{Finding, Target, median};
use crate::reviews::against_the_floor;
use crate::sandbox::client::in_parallel;
use crate::sandbox::{Call, Crd, Helm, Launch, Replica, Sandbox, eventually, merged, object, owned_by, protected};
use crate::setup::{create, install_crds, wait_for_inventory};
use crate::{ROUNDS, Size};

fn memory(measure: String, replica: &Replica, most: f64) -> Finding {
    let [now, peak] = ["VmRSS", "VmHWM"].map(|field| replica.memory(field) as f64 / f64::from(1 << 20));
    Finding::new(measure, now, " MiB", Target::AtMost(most), format!("peak {peak:.1} MiB"))
}

pub fn idle() -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({}));
    settle(&sandbox);
    vec![memory("Resident memory, idle".to_owned(), &sandbox.replica(), 25.0)]
}

pub fn inventory(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({}));
    let (count, namespace) = (size.of(100_000), sandbox.namespace("inventory"));
    // Without owners, the inventory would have no edges to keep.
    let map = |name: String| object("v1", "ConfigMap", &namespace, &name);
    let owners = sandbox.admin().create_all(&Vec::from_iter((0..size.of(1_000)).map(|i| map(format!("owner-{i}")))));
    create(&sandbox, count, |i| protected(owned_by(&owners[i % owners.len()], map(format!("protected-{i}")))));
    wait_for_inventory(&sandbox, "v1", "ConfigMap");

    let calls_since = |start: Timestamp| sandbox.calls().into_iter().filter(move |call| call.received >= start);
    let start = Timestamp::now();
    let measure = format!("Reviews of 1 KB against the floor, with {count} protected objects");
    let rate = against_the_floor(&sandbox, size, &measure);
    // Watches, discovery and the refresh of those owners go on whether reviews come or not.
    let is_upkeep = |call: &Call| call.verb == "watch" || call.resource.is_empty() || call.namespace == namespace;
    let (upkeep, calls): (Vec<_>, Vec<_>) = calls_since(start).partition(is_upkeep);
    let named: String = calls.iter().take(3).map(|call| format!("{} {}, ", call.verb, call.uri)).collect();
    let detail = format!("{named}and {} to keep the inventory fresh", upkeep.len());
    let calls = Finding::new("API calls for those reviews", calls.len() as f64, "", Target::AtMost(0.0), detail);

    // A new API server has no history to resume a watch from, once there has been a write since its last event.
    sandbox.namespace("later");
    let start = Timestamp::now();
    sandbox.restart_api_server();
    let is_relist = |call: Call| {
        call.resource == "configmaps"
            && call.code == 200
            && (call.verb == "list" || call.uri.contains("sendInitialEvents"))
    };
    eventually("Holdfast lists the objects again", || calls_since(start).any(is_relist));
    wait_for_inventory(&sandbox, "v1", "ConfigMap");
    let measure = format!("Resident memory with {count} protected objects, after a relist");
    vec![rate, calls, memory(measure, &sandbox.replica(), 100.0)]
}

/// The slowest of several verdicts on a namespace, against a fifth of the default timeout.
fn namespace_verdict(sandbox: &Sandbox, measure: String, namespace: &str, code: u16) -> Finding {
    let (admin, namespace) = (sandbox.admin(), object("v1", "Namespace", "", namespace));
    let (mut times, mut total) = (Vec::new(), Cost::default());
    for _ in 0..ROUNDS {
        let cost = Cost::of(&sandbox.replica(), 1, || {
            let reply = admin.dry_run(&namespace);
            assert_eq!(reply.code, code, "{reply}");
        });
        times.push(cost.wall);
        total += cost;
    }
    let detail = format!("slowest of {ROUNDS}; median {:.0?}, {:.0?} CPU", median(&times), total.cpu_each());
    Finding::new(measure, times.iter().max().unwrap().as_secs_f64(), " s", Target::AtMost(2.0), detail)
}

pub fn crds(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({}));
    let count = size.of(500);
    install_crds(&sandbox, count);

    let measure = format!("Verdict on a namespace, with {count} CRDs");
    let verdict = namespace_verdict(&sandbox, measure, &sandbox.namespace("empty"), 200);
    vec![verdict, memory(format!("Resident memory with {count} CRDs"), &sandbox.replica(), 80.0)]
}

pub fn blockers(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({}));
    let (count, namespace) = (size.of(5_000), sandbox.namespace("blockers"));
    create(&sandbox, count, |i| protected(object("v1", "ConfigMap", &namespace, &format!("blocker-{i}"))));
    settle(&sandbox);
    let verdict = namespace_verdict(&sandbox, format!("Verdict on a namespace with {count} blockers"), &namespace, 403);
    vec![verdict, confirm_and_delete(&sandbox, &object("v1", "Namespace", "", &namespace), count)]
}

pub fn collection(size: Size) -> Vec<Finding> {
    const API: &str = "extensions.gardener.cloud/v1alpha1";
    let sandbox = Sandbox::start(json!({}));
    sandbox.install_crds(&[Crd::new(API, "Worker", "workers").build()]);
    let (admin, replica) = (sandbox.admin(), sandbox.replica());
    let confirmed = json!({"metadata": {"annotations": {"confirmation.gardener.cloud/deletion": "true"}}});

    let counts = [size.of(200), size.of(200) * 10];
    let mut costs = [Cost::default(); 2];
    for _ in 0..3 {
        for (&count, cost) in counts.iter().zip(&mut costs) {
            let namespace = sandbox.namespace("collection");
            create(&sandbox, count, |i| {
                merged(object(API, "Worker", &namespace, &format!("w-{i}")), confirmed.clone())
            });
            settle(&sandbox);
            let path = admin.collection_path(API, "Worker", &namespace);
            *cost += Cost::of(&replica, 1, || drop(admin.request("DELETE", &path, None).ok()));
            assert!(admin.list(API, "Worker", &namespace).is_empty());
        }
    }
    let [few, many] = costs.map(|cost| format!("{:.2?} ({:.0?} CPU)", cost.wall_each(), cost.cpu_each()));
    vec![Finding::new(
        format!("DELETECOLLECTION of {} confirmed Gardener objects, against {}", counts[1], counts[0]),
        costs[1].wall.div_duration_f64(costs[0].wall),
        "×",
        Target::AtMost(12.0),
        format!("{many} against {few}"),
    )]
}

pub fn expiry(size: Size) -> Vec<Finding> {
    const API: &str = "core.gardener.cloud/v1beta1";
    let sandbox = Sandbox::bare();
    let kinds = [("Shoot", "shoots"), ("Quota", "quotas"), ("SecretBinding", "secretbindings")];
    sandbox.install_crds(&kinds.map(|(kind, plural)| Crd::new(API, kind, plural).build()));
    let (admin, namespace) = (sandbox.admin(), sandbox.namespace("garden"));
    let named = |kind, name: &str, fields| merged(object(API, kind, &namespace, name), fields);
    admin.create(&named("Quota", "trial", json!({"spec": {"clusterLifetimeDays": 30}}))).ok();
    admin.create(&named("SecretBinding", "trial", json!({"quotas": [{"name": "trial", "namespace": namespace}]}))).ok();

    let expiring = |at: Timestamp| json!({"metadata": {"annotations": {"shoot.gardener.cloud/expiration-timestamp": format!("{at:.0}")}}});
    let later = expiring(Timestamp::now() + SignedDuration::from_hours(30 * 24));
    let shoot = |i| named("Shoot", &format!("shoot-{i}"), json!({"spec": {"secretBindingName": "trial"}}));
    let (count, due_count) = (size.of(10_000), size.of(100));
    create(&sandbox, count, |i| merged(shoot(i), later.clone()));
    sandbox.release(Helm::V4).install(&json!({"reconcilers": {"quotaExpiry": {"enabled": true}}})).ok();
    let replica = sandbox.start_replica(&Launch::default());
    settle(&sandbox);

    let wait = Duration::from_secs(15);
    let (start, due) = (Instant::now(), Timestamp::from_second((Timestamp::now() + wait).as_second()).unwrap());
    let doomed = Vec::from_iter((0..due_count).map(shoot));
    in_parallel(&doomed, |shoot| admin.patch(shoot, expiring(due)).ok());
    assert!(Timestamp::now() < due, "the Shoots were not ready in time");
    // Polling would compete with the deletions, so it starts only when they should be over.
    let cost = Cost::of(&replica, due_count, || {
        std::thread::sleep((wait + Duration::from_secs(5)).saturating_sub(start.elapsed()));
        eventually("the due Shoots are gone", || doomed.iter().all(|shoot| !admin.exists(shoot)));
    });

    // A Shoot's last successful DELETE is the real one; any before it were dry runs.
    let deletes = sandbox.writes(&namespace).into_iter().filter(|call| call.verb == "delete" && call.code == 200);
    let deleted: HashMap<_, _> = deletes.map(|call| (call.name.clone(), call)).collect();
    let last = deleted.values().map(|call| call.answered).max().unwrap().duration_since(due).as_secs_f64();
    let not_due = count - due_count - admin.list(API, "Shoot", &namespace).len();
    let early = deleted.values().filter(|call| call.received < due).count().max(not_due);
    vec![
        Finding::new(
            format!("Last deletion of {due_count} Shoots due at once, among {count}"),
            last,
            " s",
            Target::AtMost(5.0),
            format!("{:.0?} CPU; {} MiB resident", cost.cpu, replica.memory("VmRSS") >> 20),
        ),
        Finding::new("Shoots deleted early", early as f64, "", Target::AtMost(0.0), String::new()),
    ]
}
