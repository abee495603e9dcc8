//! Two replicas, of which one reconciles.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::garden::{self, Project, expiring, hours_from_now};
use crate::sandbox::{Launch, NAME, NAMESPACE, Relay, Replica, Sandbox, Signal, eventually, merged, object};

const LEASE_SECONDS: i64 = 10;

struct Pair<'a> {
    sandbox: &'a Sandbox,
    project: Project<'a>,
}

/// One control plane serves all the ways to lose a leader.
#[test]
fn leadership_passes_on_when_the_leader_is_cut_off_killed_frozen_or_stopped_and_no_shoot_is_acted_on_twice() {
    let sandbox = garden::installed(json!({"replicaCount": 2}));
    let pair = Pair { sandbox: &sandbox, project: Project::with_trial(&sandbox) };
    let cable = Relay::to(sandbox.api_server());
    let first = sandbox.start_replica(&launch().api_server(cable.address()));
    pair.await_leader(&first);
    let second = sandbox.start_replica(&launch());
    pair.expire_shoots("both-up", &first);
    assert_eq!(second.metric("holdfast_leader", &[]), 0.0);

    cable.freeze();
    pair.await_leader(&second);
    assert!(logged(&first, "stopped leading") < logged(&second, "started leading"));
    assert_eq!(first.metric("holdfast_leader", &[]), 0.0);
    assert_eq!(first.metric("holdfast_quota_expiry_shoots", &[]), 0.0);
    cable.restore();
    pair.expire_shoots("cut-off", &second);

    second.kill();
    let abandoned = pair.lease();
    let taken = pair.await_leader(&first);
    // The claim is what a standby waits out; the rest of the lease duration is its time to notice.
    let claim = abandoned["leaseDurationSeconds"].as_i64().unwrap();
    assert!(claim < LEASE_SECONDS);
    let handover = time(&abandoned["renewTime"]).duration_until(time(&taken["acquireTime"]));
    // A unit test holds the timing to one lease duration. The second is for a busy machine.
    assert!((claim..2 * LEASE_SECONDS).contains(&handover.as_secs()), "{handover:?}");
    pair.expire_shoots("killed", &first);

    let third = sandbox.start_replica(&launch());
    first.signal(Signal::STOP);
    pair.await_leader(&third);
    first.signal(Signal::CONT);
    pair.expire_shoots("frozen", &third);
    eventually("the old leader knows", || first.metric("holdfast_leader", &[]) == 0.0);

    first.kill();
    third.signal(Signal::TERM);
    assert!(third.wait_exit().success());
    assert_eq!(pair.lease()["holderIdentity"], Value::Null);
}

fn launch() -> Launch {
    Launch::default().arg(&format!("--lease-duration={LEASE_SECONDS}s")).arg("--shutdown-delay=0s")
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

/// When the replica last logged `message`.
fn logged(replica: &Replica, message: &str) -> Timestamp {
    let record = eventually(message, || replica.log_records().into_iter().rfind(|record| record["message"] == message));
    time(&record["timestamp"])
}

impl Pair<'_> {
    fn lease(&self) -> Value {
        self.project.admin.get(&object("coordination.k8s.io/v1", "Lease", NAMESPACE, NAME)).body["spec"].clone()
    }

    fn await_leader(&self, replica: &Replica) -> Value {
        eventually(&format!("{} leads", replica.name()), || {
            Some(self.lease()).filter(|lease| lease["holderIdentity"] == replica.name())
        })
    }

    /// Each Shoot is confirmed once and deleted once, by `leader`, and stays as a terminating one for later leaders.
    fn expire_shoots(&self, stage: &str, leader: &Replica) {
        let fields =
            merged(expiring(hours_from_now(-1)), json!({"metadata": {"finalizers": ["gardener.cloud/gardenlet"]}}));
        let waiting = self.project.shoot(&format!("{stage}-waiting"), expiring(hours_from_now(1)));
        let shoots: Vec<_> =
            (0..5).map(|number| self.project.shoot(&format!("{stage}-{number}"), fields.clone())).collect();
        self.project.await_event(&waiting, "ExpiresSoon", "will be deleted");
        for shoot in &shoots {
            self.project.await_event(shoot, "Expired", "Deleted the Shoot");
        }

        let writes = self.sandbox.writes(&self.project.namespace);
        for write in &writes {
            let alike = writes.iter().filter(|other| (&other.name, &other.verb) == (&write.name, &write.verb));
            assert_eq!(alike.filter(|other| other.code == 200).count(), 1, "{write:?} among {writes:?}");
            assert!(!write.name.starts_with(stage) || write.replica == leader.name(), "{write:?}");
        }
        assert_eq!(writes.iter().filter(|write| write.name.starts_with(stage)).count(), 3 * shoots.len());
    }
}
