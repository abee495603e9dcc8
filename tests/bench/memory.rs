//! Peak memory under input that is cheap to send and could be costly to hold.

use std::time::Instant;

use serde_json::{Value, json};

use crate::Size;
use crate::baseline::PATH;
use crate::report::{Finding, Target};
use crate::reviews::RECORDED;
use crate::sandbox::{Launch, Sandbox, merged, object};
use crate::setup::{create, wait_for_inventory};

const GARDENER_PATH: &str = "/webhooks/validate-crd-deletion";
/// Just under the largest body that is read at all.
const LARGEST: usize = 31 << 20;
/// In a review, stands for the text that [`filled`] puts there.
const HOLE: &str = "HOLE";

pub fn measure(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({}));
    let mut findings = bodies(&sandbox, size);
    findings.push(annotations(&sandbox, size));
    findings
}

/// The replica's peak in MiB. A new replica takes its place, since a peak never falls.
fn take_peak(sandbox: &Sandbox) -> f64 {
    let peak = sandbox.replica().memory("VmHWM") as f64 / f64::from(1 << 20);
    sandbox.kill_replicas();
    sandbox.start_replica(&Launch::default());
    peak
}

/// The recorded review with these changes to its request, and `text` in their hole.
fn filled(request: &Value, text: &str) -> String {
    let review = merged(serde_json::from_str(RECORDED).unwrap(), json!({"request": request}));
    review.to_string().replace(&json!(HOLE).to_string(), text)
}

fn array(item: &str, bytes: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(bytes / (item.len() + 1)))
}

fn map(bytes: usize) -> String {
    let pairs: Vec<_> = (0..bytes / 12).map(|index| format!(r#""{index:06x}":"""#)).collect();
    format!("{{{}}}", pairs.join(","))
}

fn bodies(sandbox: &Sandbox, size: Size) -> Vec<Finding> {
    let workers = json!({"group": "extensions.gardener.cloud", "version": "v1alpha1", "resource": "workers"});
    let list =
        json!({"resource": workers, "oldObject": {"kind": "WorkerList", "metadata": {"name": ""}, "items": HOLE}});
    let (six_megabytes, largest) = (filled(&list, &array("{}", size.of(6_000_000))), size.of(LARGEST));
    let start = Instant::now();
    let reply = sandbox.review(GARDENER_PATH, six_megabytes);
    let took = start.elapsed();
    assert!(reply.code != 0 && reply.body["response"]["allowed"] != true, "{reply}");
    let list_peak = take_peak(sandbox);

    let metadata = |field: &str| json!({"oldObject": {"metadata": {field: HOLE}}});
    let both = json!({"kind": "ConfigMap", "metadata": {"name": "both", "uid": "1", "labels": HOLE}});
    let reference = r#"{"apiVersion":"v1","kind":"A","name":"a","uid":"1"}"#;
    let cases = [
        ("List items", GARDENER_PATH, list, array("{}", largest)),
        ("labels", PATH, metadata("labels"), map(largest)),
        ("annotations", PATH, metadata("annotations"), map(largest)),
        ("finalizers", PATH, metadata("finalizers"), array(r#""a""#, largest)),
        ("owners", PATH, metadata("ownerReferences"), array(reference, largest)),
        ("groups", PATH, json!({"userInfo": {"groups": HOLE}}), array(r#""a""#, largest)),
        ("an update", PATH, json!({"operation": "UPDATE", "oldObject": both, "object": both}), map(largest / 2)),
    ];
    let peaks = cases.map(|(name, path, request, text)| {
        let reply = sandbox.review(path, filled(&request, &text));
        assert_ne!(reply.code, 0, "{name}: {reply}");
        (name, take_peak(sandbox))
    });

    let detail = peaks.map(|(name, peak)| format!("{name} {peak:.0}")).join(", ");
    vec![
        Finding::new(
            format!("Refusal of a List of {} empty objects", size.of(2_000_000)),
            took.as_secs_f64(),
            " s",
            Target::AtMost(1.0),
            format!("peak {list_peak:.0} MiB"),
        ),
        Finding::new(
            format!("Peak memory for one body of {:.1} MB of tiny parts", largest as f64 / 1e6),
            peaks.iter().map(|(_, peak)| *peak).fold(list_peak, f64::max),
            " MiB",
            Target::AtMost(150.0),
            detail,
        ),
    ]
}

/// `kubectl apply` keeps a copy of an object in its metadata, which is the part that Holdfast reads.
fn annotations(sandbox: &Sandbox, size: Size) -> Finding {
    let (count, namespace) = (size.of(500), sandbox.namespace("applied"));
    let applied = json!({"kubectl.kubernetes.io/last-applied-configuration": "x".repeat(200_000)});
    let fields = json!({"metadata": {"annotations": applied}});
    create(sandbox, count, |i| merged(object("v1", "ConfigMap", &namespace, &format!("map-{i}")), fields.clone()));

    let [running, restarted] = [(); 2].map(|()| {
        wait_for_inventory(sandbox, "v1", "Secret");
        sandbox.admin().dry_run(&object("v1", "Namespace", "", &namespace)).ok();
        take_peak(sandbox)
    });
    Finding::new(
        format!("Peak memory beside {count} ConfigMaps with annotations of 200 KB"),
        running.max(restarted),
        " MiB",
        Target::AtMost(96.0),
        format!("{running:.0} MiB when one becomes an owner; {restarted:.0} MiB after a restart"),
    )
}
