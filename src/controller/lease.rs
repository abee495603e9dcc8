//! Leader election on a Lease.
//!
//! No clock is compared with another machine's. A standby times how long the Lease has stayed
//! unchanged, from when it *saw* the last renewal. The leader times its tenure from before it *sent*
//! that renewal, and the tenure is the shorter of the two, so it always stops first.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::PostParams;
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::client::{describe, status_code, within};

/// The Lease that picks the leader, and this replica's name in it.
pub struct Election {
    pub namespace: String,
    pub lease: String,
    pub identity: String,
    /// The longest that a dead leader goes unreplaced.
    pub lease_duration: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Timing {
    /// Written into the Lease. The rest of the lease duration is a standby's time to notice and take over.
    claim: Duration,
    /// How long one renewal lets the leader act.
    tenure: Duration,
    renew: Duration,
    poll: Duration,
}

impl Timing {
    fn of(lease_duration: Duration) -> Self {
        let claim = Duration::from_secs((lease_duration.as_secs().min(i32::MAX as u64) * 4 / 5).max(1));
        Self { claim, tenure: claim * 2 / 3, renew: claim / 6, poll: claim / 12 }
    }
}

/// The right to act, for as long as renewals extend it.
#[derive(Clone)]
pub struct Tenure(Arc<Mutex<Instant>>);

impl Tenure {
    pub fn until(end: Instant) -> Self {
        Self(Arc::new(Mutex::new(end)))
    }

    /// A process that was frozen wakes with its timers unfired, so writers ask before each write.
    pub fn holds(&self) -> bool {
        Instant::now() < self.end()
    }

    fn end(&self) -> Instant {
        *self.0.lock()
    }
}

/// Another replica's claim, and when this one first saw it.
struct Sighting {
    claim: LeaseSpec,
    at: Instant,
}

pub struct Candidate {
    leases: Api<Lease>,
    election: Election,
    timing: Timing,
    rival: Option<Sighting>,
    last_error: Option<String>,
}

impl Candidate {
    pub fn new(client: Client, election: Election) -> Self {
        let leases = Api::namespaced(client, &election.namespace);
        Self { leases, timing: Timing::of(election.lease_duration), election, rival: None, last_error: None }
    }

    /// Returns once this replica leads.
    pub async fn acquire(&mut self) -> Tenure {
        loop {
            let end = Instant::now() + self.timing.tenure;
            if self.attempt().await == Some(true) {
                return Tenure::until(end);
            }
            sleep(self.timing.poll).await;
        }
    }

    /// Renews the Lease. Returns when the tenure is over.
    pub async fn hold(&mut self, tenure: &Tenure) {
        let mut pause = self.timing.renew;
        loop {
            let renewal = async {
                sleep(pause).await;
                (Instant::now(), self.attempt().await)
            };
            match timeout_at(tenure.end(), renewal).await {
                Ok((sent, Some(true))) if tenure.holds() => {
                    *tenure.0.lock() = sent + self.timing.tenure;
                    pause = self.timing.renew;
                }
                Ok((_, None)) => pause = self.timing.poll,
                _ => break,
            }
        }
        *tenure.0.lock() = Instant::now();
    }

    /// Lets a standby take over at once. Call it only when nothing acts any more.
    pub async fn release(&self) {
        let release = async {
            let Some(mut lease) = self.leases.get_opt(&self.election.lease).await? else { return Ok(()) };
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.take().as_ref() == Some(&self.election.identity) {
                self.leases.replace(&self.election.lease, &PostParams::default(), &lease).await?;
            }
            Ok(())
        };
        if let Err(error) = within(Duration::from_secs(3), release).await {
            tracing::warn!(error = describe(&error), "cannot release the Lease; it will lapse");
        }
    }

    /// Whether the Lease is this replica's now, if that could be found out.
    async fn attempt(&mut self) -> Option<bool> {
        match within(self.timing.tenure / 2, self.claim()).await {
            Ok(won) => {
                self.last_error = None;
                Some(won)
            }
            // Somebody wrote first. The next read tells who.
            Err(error) if status_code(&error) == Some(409) => None,
            Err(error) => {
                let error = describe(&error);
                if self.last_error.as_ref() != Some(&error) {
                    tracing::warn!(error, "cannot claim the Lease");
                }
                self.last_error = Some(error);
                None
            }
        }
    }

    async fn claim(&mut self) -> kube::Result<bool> {
        let Election { lease: name, identity, .. } = &self.election;
        let found = self.leases.get_opt(name).await?;
        let spec = found.as_ref().map(|lease| lease.spec.clone().unwrap_or_default());
        if !is_free(spec.as_ref(), identity, &mut self.rival, Instant::now()) {
            return Ok(false);
        }
        let spec = Some(claimed(spec.unwrap_or_default(), identity, self.timing.claim, Timestamp::now()));
        match found {
            // The resourceVersion that was read travels along, so only one of two claimants wins.
            Some(lease) => self.leases.replace(name, &PostParams::default(), &Lease { spec, ..lease }).await?,
            None => {
                let labels = [("app.kubernetes.io/name".to_owned(), "holdfast".to_owned())].into();
                let metadata = ObjectMeta { name: Some(name.clone()), labels: Some(labels), ..ObjectMeta::default() };
                self.leases.create(&PostParams::default(), &Lease { metadata, spec }).await?
            }
        };
        Ok(true)
    }
}

/// Notes what the Lease says at `now`, and tells whether `identity` may claim it.
fn is_free(lease: Option<&LeaseSpec>, identity: &str, rival: &mut Option<Sighting>, now: Instant) -> bool {
    // Deleting the Lease does not stop its holder, so the last sighting then still counts.
    if let Some(claim) = lease {
        if claim.holder_identity.as_deref().is_none_or(|holder| holder.is_empty() || holder == identity) {
            *rival = None;
        } else if rival.as_ref().is_none_or(|seen| seen.claim != *claim) {
            *rival = Some(Sighting { claim: claim.clone(), at: now });
        }
    }
    rival.as_ref().is_none_or(|Sighting { claim, at }| {
        now - *at >= Duration::from_secs(claim.lease_duration_seconds.unwrap_or(0).unsigned_abs().into())
    })
}

fn claimed(mut spec: LeaseSpec, identity: &str, claim: Duration, now: Timestamp) -> LeaseSpec {
    if spec.holder_identity.as_deref() != Some(identity) {
        spec.holder_identity = Some(identity.to_owned());
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
    }
    spec.lease_duration_seconds = claim.as_secs().try_into().ok();
    spec.renew_time = Some(MicroTime(now));
    spec
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLAIM: Duration = Duration::from_secs(12);

    fn held_by(holder: &str, second: i64) -> LeaseSpec {
        claimed(LeaseSpec::default(), holder, CLAIM, Timestamp::from_second(second).unwrap())
    }

    /// What a standby concludes from seeing each Lease at each second.
    fn verdicts<const N: usize>(sightings: [(u64, Option<&LeaseSpec>); N]) -> [bool; N] {
        let (start, mut rival) = (Instant::now(), None);
        sightings.map(|(second, lease)| is_free(lease, "me", &mut rival, start + Duration::from_secs(second)))
    }

    #[test]
    fn a_missing_a_released_and_ones_own_lease_are_free_at_once() {
        for lease in [None, Some(&LeaseSpec::default()), Some(&held_by("", 0)), Some(&held_by("me", 0))] {
            assert_eq!(verdicts([(0, lease)]), [true], "{lease:?}");
        }
        assert_eq!(verdicts([(0, Some(&held_by("rival", 0))), (1, Some(&LeaseSpec::default()))]), [false, true]);
    }

    #[test]
    fn a_claim_lapses_by_the_standbys_own_clock_whatever_time_it_states() {
        for stated in [0, 4_000_000_000] {
            let lease = Some(&held_by("rival", stated));
            assert_eq!(verdicts([(0, lease), (11, lease), (12, lease)]), [false, false, true]);
        }
    }

    #[test]
    fn each_renewal_starts_the_wait_again() {
        let (first, renewed) = (Some(&held_by("rival", 0)), Some(&held_by("rival", 2)));
        assert_eq!(verdicts([(0, first), (10, renewed), (21, renewed), (22, renewed)]), [false, false, false, true]);
    }

    #[test]
    fn deleting_the_lease_does_not_cut_the_wait_short() {
        assert_eq!(verdicts([(0, Some(&held_by("rival", 0))), (1, None), (12, None)]), [false, false, true]);
    }

    #[test]
    fn only_a_change_of_holder_is_a_transition() {
        let later = Timestamp::from_second(5).unwrap();
        let [renewed, taken] = ["first", "second"].map(|holder| claimed(held_by("first", 0), holder, CLAIM, later));
        assert_eq!(
            (renewed.lease_transitions, renewed.acquire_time),
            (Some(0), Some(MicroTime(Timestamp::UNIX_EPOCH)))
        );
        assert_eq!((taken.lease_transitions, taken.acquire_time), (Some(1), Some(MicroTime(later))));
    }

    #[test]
    fn the_leader_stops_before_its_claim_lapses_and_a_standby_follows_within_the_lease_duration() {
        for lease_duration in (2..=600).map(Duration::from_secs) {
            let Timing { claim, tenure, renew, poll } = Timing::of(lease_duration);
            assert!(3 * renew < tenure && tenure < claim, "{lease_duration:?}");
            // One poll to see the last renewal, and one to see that it has lapsed.
            assert!(claim + 2 * poll < lease_duration, "{lease_duration:?}");
        }
    }
}
