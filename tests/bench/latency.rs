//! A DELETE as its sender feels it: through the API server, with the chart's webhook entries.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::baseline::{Baseline, Kind};
use crate::load::{Cost, settle};
use crate::report::{Finding, Target, median};
use crate::sandbox::{Client, NAME, NAMESPACE, Reply, Sandbox, eventually, merged, object};
use crate::scale::protected;
use crate::{ROUNDS, Size};

const ADMISSION: &str = "admissionregistration.k8s.io/v1";

#[derive(Clone, Copy, PartialEq)]
enum Admission {
    Holdfast,
    Floor,
    Policy,
    None,
}

/// Those that refuse the canary alternate with those that allow it, so each switch can be seen to have happened.
const TURNS: [Admission; 4] = [Admission::Holdfast, Admission::Floor, Admission::Policy, Admission::None];

#[derive(Clone, Default)]
struct Samples {
    times: Vec<Duration>,
    cost: Cost,
}

pub fn measure(size: Size) -> Vec<Finding> {
    let sandbox = Sandbox::start(json!({"protection": {"confirmationTTL": "24h"}}));
    let (admin, namespace, replica) = (sandbox.admin(), sandbox.namespace("latency"), sandbox.replica());
    let floor = Baseline::start(&sandbox, Kind::Floor);
    let switch = Switch::new(&sandbox, &namespace, floor.address.port());

    let unprotected = admin.create(&object("v1", "ConfigMap", &namespace, "unprotected")).ok();
    let confirmed = admin.create(&protected(object("v1", "ConfigMap", &namespace, "confirmed"))).ok();
    let confirmation = format!("{}@{:.0}", confirmed["metadata"]["uid"].as_str().unwrap(), jiff::Timestamp::now());
    admin.patch(&confirmed, json!({"metadata": {"annotations": {"holdfast.dev/confirm-deletion": confirmation}}})).ok();
    settle(&sandbox);

    let cases = [("an unprotected", unprotected), ("a confirmed", confirmed)];
    let mut samples: [[Samples; 4]; 2] = Default::default();
    let count = size.of(500);
    for _ in 0..ROUNDS {
        for (turn, admission) in TURNS.into_iter().enumerate() {
            switch.to(admission);
            let server = if admission == Admission::Floor { &floor.process } else { &**replica };
            for ((_, object), samples) in cases.iter().zip(&mut samples) {
                time_deletes(&admin, object, count.div_ceil(5));
                let Samples { times, cost } = &mut samples[turn];
                *cost += Cost::of(server, count, || times.extend(time_deletes(&admin, object, count)));
            }
        }
    }

    let report = |((case, _), samples): (&(&str, Value), [Samples; 4])| {
        let [holdfast, floor, policy, none] = samples.each_ref().map(|samples| median(&samples.times));
        let [holdfast_cpu, floor_cpu, ..] = samples.map(|samples| samples.cost.cpu_each());
        let detail = format!(
            "Holdfast {holdfast:.2?} ({holdfast_cpu:.0?} CPU); floor {floor:.2?} ({floor_cpu:.0?} CPU); \
             admission policy {policy:.2?}; no admission {none:.2?}"
        );
        let measure = format!("Median DELETE of {case} object, against the floor");
        Finding::new(measure, holdfast.div_duration_f64(floor), "×", Target::AtMost(1.1), detail)
    };
    cases.iter().zip(samples).map(report).collect()
}

/// A dry run passes all of admission, and leaves out the Event and the write to etcd.
pub fn dry_run(user: &Client, object: &Value) -> Reply {
    user.delete_with(object, json!({"dryRun": ["All"]}))
}

fn time_deletes(user: &Client, object: &Value, count: usize) -> Vec<Duration> {
    let time = |_| {
        let start = Instant::now();
        dry_run(user, object).ok();
        start.elapsed()
    };
    (0..count).map(time).collect()
}

/// Puts one kind of admission in the path of every deletion.
struct Switch {
    admin: Client,
    configuration: Value,
    floor_port: u16,
    binding: Value,
    /// Protected and never confirmed.
    canary: Value,
}

impl Switch {
    fn new(sandbox: &Sandbox, namespace: &str, floor_port: u16) -> Self {
        let admin = sandbox.admin();
        let service = object("v1", "Service", NAMESPACE, NAME);
        let port = json!([{"op": "add", "path": "/spec/ports/-", "value": {"name": "floor", "port": floor_port}}]);
        admin.request_as("PATCH", &admin.path(&service), "application/json-patch+json", Some(&port)).ok();

        // As much of Holdfast as a policy can express: it has no clock, and sees no cascade.
        let expression = "oldObject.metadata.?labels[?'holdfast.dev/protected'].orValue('false') == 'false' \
            || oldObject.metadata.?annotations[?'holdfast.dev/confirm-deletion'].orValue('')\
            .startsWith(oldObject.metadata.uid + '@')";
        let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["DELETE"]});
        let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": expression}]});
        admin.create(&merged(object(ADMISSION, "ValidatingAdmissionPolicy", "", "bench"), json!({"spec": spec}))).ok();

        let binding = json!({"spec": {"policyName": "bench", "validationActions": ["Deny"]}});
        Self {
            configuration: sandbox.webhook_configuration(),
            floor_port,
            binding: merged(object(ADMISSION, "ValidatingAdmissionPolicyBinding", "", "bench"), binding),
            canary: admin.create(&protected(object("v1", "ConfigMap", namespace, "canary"))).ok(),
            admin,
        }
    }

    fn to(&self, admission: Admission) {
        let mut entries = self.configuration["webhooks"].as_array().unwrap().clone();
        match admission {
            Admission::Holdfast => {}
            Admission::Floor => {
                entries.iter_mut().for_each(|entry| entry["clientConfig"]["service"]["port"] = self.floor_port.into());
            }
            Admission::Policy => {
                entries.clear();
                self.admin.create(&self.binding).ok();
            }
            Admission::None => {
                entries.clear();
                self.admin.delete(&self.binding).ok();
            }
        }
        self.admin.patch(&self.configuration, json!({"webhooks": entries})).ok();

        eventually("the switch takes effect", || {
            let reply = dry_run(&self.admin, &self.canary);
            let switched = match admission {
                Admission::Holdfast => reply.message().contains("kubectl annotate"),
                Admission::Policy => reply.message().contains("ValidatingAdmissionPolicy"),
                Admission::Floor | Admission::None => reply.is_ok(),
            };
            if switched { Ok(()) } else { Err(reply) }
        });
    }
}
