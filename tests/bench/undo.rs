//! What undo costs: to record, to restore, and to read.

use std::io::Write;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use data_encoding::{BASE64, HEXLOWER};
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::Size;
use crate::load::settle;
use crate::report::{Finding, Target, median};
use crate::sandbox::client::in_parallel;
use crate::sandbox::{Client, NAMESPACE, Sandbox, eventually, eventually_within, merged, noise, object};
use crate::setup::create;

const MIB: f64 = (1 << 20) as f64;

fn with_undo() -> Sandbox {
    Sandbox::start(json!({"undo": {"enabled": true}}))
}

/// About 1 KB in a review, of which a third cannot be compressed.
fn map(namespace: &str, index: usize) -> Value {
    let fields = json!({"metadata": {"labels": {"app": "shop"}}, "data": {"key": noise(256)}});
    merged(object("v1", "ConfigMap", namespace, &format!("map-{index}")), fields)
}

fn recorded(sandbox: &Sandbox) -> usize {
    sandbox.replica().metric("holdfast_undo_recorded_total", &[]) as usize
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (work(), start.elapsed())
}

/// Undo is a setting of the whole installation, so two clusters take turns, request by request.
pub fn recording(size: Size) -> Vec<Finding> {
    let sandboxes = [with_undo(), Sandbox::start(json!({}))];
    let (warm_up, count, pods) = (size.of(300), size.of(2_500), size.of(100));
    let pod = |index: usize| {
        let containers = json!({"spec": {"containers": [{"name": "app", "image": "app"}]}});
        merged(object("v1", "Pod", "default", &format!("pod-{index}")), containers)
    };
    create(&sandboxes[0], pods, pod);
    sandboxes.iter().for_each(|sandbox| create(sandbox, warm_up + count, |index| map("default", index)));
    sandboxes.iter().for_each(settle);

    let users = sandboxes.each_ref().map(Sandbox::admin);
    let reviews = || sandboxes[0].replica().metric("holdfast_reviews_total", &[]);
    let before = reviews();
    (0..pods).for_each(|index| drop(users[0].delete(&pod(index)).ok()));
    let calls = reviews() - before;

    let (mut random, mut turns, mut times) = (fastrand::Rng::with_seed(0), [0, 1], <[Vec<_>; 2]>::default());
    for index in 0..warm_up + count {
        let map = map("default", index);
        random.shuffle(&mut turns);
        for turn in turns {
            times[turn].push(timed(|| users[turn].delete(&map).ok()).1);
        }
    }
    eventually("every deletion is recorded", || recorded(&sandboxes[0]) >= warm_up + count);
    let [on, off] = times.map(|times| median(&times[warm_up..]));
    vec![
        Finding::new(
            "Median recorded DELETE, against the same with undo off",
            on.div_duration_f64(off),
            "×",
            Target::AtMost(1.15),
            format!("{on:.2?} against {off:.2?}"),
        ),
        Finding::new(
            format!("Reviews for deleting {pods} Pods, with undo on"),
            calls,
            "",
            Target::AtMost(0.0),
            String::new(),
        ),
    ]
}

/// Deletes a namespace, and waits until it is gone and nothing more is recorded. Returns how many objects were.
fn delete_namespace(sandbox: &Sandbox, user: &Client, name: &str) -> usize {
    let (namespace, before) = (object("v1", "Namespace", "", name), recorded(sandbox));
    user.delete(&namespace).ok();
    eventually_within(Duration::from_secs(900), "the namespace is gone", || !user.exists(&namespace));
    // Two rounds, since `holdfast undo` waits for the last records of a deletion that has only just ended.
    (0..2).for_each(|_| settle(sandbox));
    recorded(sandbox) - before
}

/// Takes back the user's only deletion.
fn restore(user: &Client, name: &str, namespace: &str, count: usize) -> Duration {
    let history = user.holdfast(&["history", "-A", "--user", name, "-o", "json"]).ok();
    let history: Value = serde_json::from_str(&history).unwrap();
    let (_, time) = timed(|| user.holdfast(&["undo", "--yes", history["items"][0]["id"].as_str().unwrap()]).ok());
    assert_eq!(user.list("v1", "ConfigMap", namespace).len(), count, "not everything is back");
    time
}

pub fn restoring(size: Size) -> Vec<Finding> {
    let sandbox = with_undo();
    let (alice, bob, few, many) = (sandbox.alice(), sandbox.bob(), size.of(1_000), size.of(10_000));
    let (small, large) = (sandbox.namespace("small"), sandbox.namespace("large"));

    let manifests: String = (0..few).map(|index| format!("{}\n", map(&small, index))).collect();
    settle(&sandbox);
    let (_, kubectl) = timed(|| alice.command("kubectl", &["create", "-f", "-"]).stdin(manifests).run().ok());
    delete_namespace(&sandbox, &alice, &small);
    let restored_few = restore(&alice, "alice", &small, few);

    create(&sandbox, many, |index| map(&large, index));
    // With the namespace itself, and its ServiceAccount.
    let missing = (many + 2).saturating_sub(delete_namespace(&sandbox, &bob, &large));
    let replica = sandbox.replica();
    let (dropped, peak) = (replica.metric("holdfast_undo_dropped_total", &[]), replica.memory("VmHWM"));
    let restored_many = restore(&bob, "bob", &large, many);
    vec![
        Finding::new(
            format!("Objects that go unrecorded in a namespace of {many}"),
            missing as f64,
            "",
            Target::AtMost(0.0),
            format!("{dropped} counted as dropped"),
        ),
        Finding::new(
            "Peak memory while it is recorded",
            peak as f64 / MIB,
            " MiB",
            Target::AtMost(100.0),
            String::new(),
        ),
        Finding::new(
            format!("Restoring {few} objects, against `kubectl create`"),
            restored_few.div_duration_f64(kubectl),
            "×",
            Target::AtMost(1.0),
            format!("{restored_few:.2?} against {kubectl:.2?}"),
        ),
        Finding::new(
            format!("Restoring {many} objects, against restoring {few}"),
            restored_many.div_duration_f64(restored_few),
            "×",
            Target::AtMost(12.0),
            format!("{restored_many:.2?}"),
        ),
    ]
}

/// Writes one deletion of `count` objects as `docs/reference/formats.md` describes it, and returns its bytes.
fn write_record(admin: &Client, number: usize, count: usize) -> usize {
    let gzip = |value: Value| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(value.to_string().as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let (namespace, time) =
        (format!("team-{}", number % 200), Timestamp::now() - SignedDuration::from_mins(number as i64));
    let entry = |index: usize| {
        json!({
            "time": time + SignedDuration::from_micros(1_237 * index as i64), "user": format!("user-{}", number % 20),
            "resource": "configmaps", "version": "v1", "kind": "ConfigMap", "namespace": namespace,
            "name": format!("map-{index}"), "uid": format!("{:036x}", fastrand::u128(..)), "created": "2020-01-01T00:00:00Z",
        })
    };
    let objects = gzip((0..count).map(|index| map(&namespace, index)).collect());
    let (parts, sha256) = (usize::from(count > 1), HEXLOWER.encode(digest(&SHA256, &objects).as_ref()));
    let index = gzip(json!({"parts": parts, "sha256": sha256, "entries": (0..count).map(entry).collect::<Value>()}));

    let head = format!("holdfast-record-{number}");
    let write = |name: &str, labels: Value, data: &[(&str, &Vec<u8>)]| {
        let bytes: usize = data.iter().map(|(_, value)| value.len()).sum();
        let metadata = json!({"labels": labels, "annotations": {"holdfast.dev/bytes": bytes.to_string()}});
        let data: Value = data.iter().map(|(key, value)| (*key, BASE64.encode(value))).collect();
        let fields = json!({"metadata": metadata, "type": "holdfast.dev/record.v1", "immutable": true, "data": data});
        admin.create(&merged(object("v1", "Secret", NAMESPACE, name), fields)).ok();
    };
    let data = [("index.json.gz", &index), ("objects.json.gz", &objects)];
    if parts == 1 {
        write(&format!("{head}-1"), json!({"holdfast.dev/part-of": head}), &data[1..]);
    }
    write(&head, json!({}), &data[..2 - parts]);
    index.len() + objects.len()
}

/// Half of the store is single deletions, and half is deletions of a thousand objects.
pub fn history(size: Size) -> Vec<Finding> {
    let sandbox = with_undo();
    let (admin, single) = (sandbox.admin(), size.of(2_200));
    // Together they fill 85% of the store; at 90% records are evicted.
    let large = size.of(27_500_000).div_ceil(write_record(&admin, 0, 1_000));
    in_parallel(&Vec::from_iter(1..single + large), |&it| write_record(&admin, it, if it < large { 1_000 } else { 1 }));
    let level = |name| sandbox.replica().metric(name, &[]);
    // The leader measures the store every 30 s.
    let mut written = 0.0;
    eventually("the store is measured", || {
        written = level("holdfast_undo_stored_bytes");
        written >= 0.8 * level("holdfast_undo_max_bytes") * (single as f64 / 2_200.0)
    });
    settle(&sandbox);

    let runs = [(); crate::ROUNDS].map(|()| timed(|| admin.holdfast(&["history", "-A"]).ok()));
    let rows = runs[0].0.lines().count() - 1;
    assert_eq!(rows, single + large, "records were evicted or skipped");
    let detail = format!("{rows} rows of {} objects, which count for {:.0} MiB", single + 1_000 * large, written / MIB);
    let time = median(&runs.map(|(_, time)| time));
    vec![Finding::new("`holdfast history` over a full store", time.as_secs_f64(), " s", Target::AtMost(2.0), detail)]
}
