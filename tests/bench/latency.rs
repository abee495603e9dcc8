//! A DELETE as its sender feels it: through the API server, with Holdfast's webhook entries.
//!
//! Each kind of admission has a namespace of its own, so that they can take turns request by request. In
//! longer turns the API server's own moods outweigh the differences.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Size;
use crate::admission::{assert_confined, confine_holdfast, install_floor, install_policy};
use crate::baseline::{Baseline, Kind};
use crate::load::{Cost, settle};
use crate::report::{Finding, Target, median};
use crate::sandbox::{Client, Sandbox, eventually, object, protected};

pub fn measure(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({"protection": {"confirmationTTL": "24h"}}));
    let (admin, replica, floor) = (sandbox.admin(), sandbox.replica(), Baseline::start(&sandbox, Kind::Floor));
    let namespaces = ["holdfast", "floor", "policy", "none"].map(|name| sandbox.namespace(name));
    let create = |name, fields: fn(Value) -> Value| {
        namespaces.each_ref().map(|it| admin.create(&fields(object("v1", "ConfigMap", it, name))).ok())
    };
    let (unprotected, confirmed) = (create("unprotected", |it| it), create("confirmed", protected));
    confirmed.iter().for_each(|map| admin.confirm(map));

    let canaries = create("canary", protected);
    confine_holdfast(&sandbox, &namespaces[0]);
    install_floor(&sandbox, &namespaces[1], floor.address.port());
    install_policy(&admin, &namespaces[2]);
    eventually("only Holdfast and the policy refuse, each in its namespace", || {
        let [holdfast, floor, policy, none] = canaries.each_ref().map(|canary| admin.dry_run(canary));
        holdfast.message().contains("kubectl annotate")
            && policy.message().contains("ValidatingAdmissionPolicy")
            && (floor.is_ok() && none.is_ok())
    });
    settle(&sandbox);

    let count = size.of(2_500);
    let report = |(case, maps): (&str, [Value; 4])| {
        time_deletes(&admin, &maps, count.div_ceil(10));
        let (mut times, mut floor_cost) = (Default::default(), Cost::default());
        let holdfast_cost = Cost::of(&replica, count, || {
            floor_cost = Cost::of(&floor.process, count, || times = time_deletes(&admin, &maps, count));
        });
        assert!(!floor_cost.cpu.is_zero() || count < 1_000, "the floor was not called");
        assert_confined(&sandbox, &namespaces[0]);
        let [holdfast, floor, policy, none] = times.map(|times| median(&times));
        let detail = format!(
            "Holdfast {holdfast:.2?} ({:.0?} CPU); floor {floor:.2?} ({:.0?} CPU); \
             admission policy {policy:.2?}; no admission {none:.2?}",
            holdfast_cost.cpu_each(),
            floor_cost.cpu_each()
        );
        let measure = format!("Median DELETE of {case} object, against the floor");
        Finding::new(measure, holdfast.div_duration_f64(floor), "×", Target::AtMost(1.1), detail)
    };
    [("an unprotected", unprotected), ("a confirmed", confirmed)].map(report).into()
}

/// In shuffled turns, so that none always follows the same other.
fn time_deletes(user: &Client, objects: &[Value; 4], count: usize) -> [Vec<Duration>; 4] {
    let (mut random, mut turns, mut times) = (fastrand::Rng::with_seed(0), [0, 1, 2, 3], <[Vec<_>; 4]>::default());
    for _ in 0..count {
        random.shuffle(&mut turns);
        for turn in turns {
            let start = Instant::now();
            user.dry_run(&objects[turn]).ok();
            times[turn].push(start.elapsed());
        }
    }
    times
}
