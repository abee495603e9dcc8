//! Who is connected, what each peer is doing, and who has to go.
//!
//! A full house never turns a newcomer away while somebody is idle or stalled: that peer loses its
//! seat instead. Otherwise anyone who can reach the port could keep the API server out.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::limits::Limits;
use super::stats::Stats;

/// At shutdown, how long a connection must have been silent before no request is expected on it.
const QUIET: Duration = Duration::from_secs(1);

/// What a connection waits for while no request is under way.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Handshake,
    Idle,
    Headers,
}

#[derive(Clone, Copy, Debug)]
struct Activity {
    phase: Phase,
    since: Instant,
    seats: usize,
    /// Requests whose headers have arrived and that have no response yet.
    requests: usize,
    /// Those of them that the router is working on.
    answering: usize,
    /// Whether the peer has ever sent a whole request.
    proven: bool,
}

impl Activity {
    fn new(now: Instant) -> Self {
        Self { phase: Phase::Handshake, since: now, seats: 1, requests: 0, answering: 0, proven: false }
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.since) = (phase, Instant::now());
    }

    /// The deadline that has passed, if any. Bodies and handlers have their own.
    fn overdue(&self, limits: &Limits, now: Instant) -> Option<&'static str> {
        let (limit, reason) = match self.phase {
            Phase::Handshake => (limits.step, "handshake_timeout"),
            Phase::Headers => (limits.step, "header_timeout"),
            Phase::Idle => (limits.idle, "idle_timeout"),
        };
        (self.requests == 0 && now.duration_since(self.since) >= limit).then_some(reason)
    }

    fn is_quiet(&self, now: Instant) -> bool {
        self.requests == 0 && self.phase == Phase::Idle && now.duration_since(self.since) >= QUIET
    }
}

/// Who loses a seat when more than `seats` are taken: the peer that has been silent longest.
///
/// Peers that never sent a request go first, which spares the API server's kept connections. They
/// keep a quarter of the seats, though, since each new connection of the API server starts as one.
fn surplus(activities: &[(u64, Activity)], seats: usize) -> Option<u64> {
    let taken = |by: fn(&Activity) -> bool| -> usize {
        activities.iter().filter(|(_, activity)| by(activity)).map(|(_, activity)| activity.seats).sum()
    };
    if taken(|_| true) <= seats {
        return None;
    }
    let spare_proven = taken(|activity| !activity.proven) > seats / 4;
    let candidates = activities.iter().filter(|(_, activity)| activity.answering == 0);
    candidates.min_by_key(|(id, activity)| (spare_proven && activity.proven, activity.since, *id)).map(|(id, _)| *id)
}

struct Shared {
    activity: Mutex<Activity>,
    dropped: Notify,
}

pub struct Connections {
    open: Mutex<HashMap<u64, Arc<Shared>>>,
    next_id: AtomicU64,
    limits: Limits,
    stats: Stats,
}

impl Connections {
    pub fn new(limits: Limits, stats: Stats) -> Arc<Self> {
        Arc::new(Self { open: Mutex::default(), next_id: AtomicU64::new(0), limits, stats })
    }

    pub fn admit(self: &Arc<Self>) -> Arc<Connection> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let shared = Arc::new(Shared { activity: Mutex::new(Activity::new(Instant::now())), dropped: Notify::new() });
        self.open.lock().insert(id, shared.clone());
        self.stats.connections.inc();
        self.make_room();
        Arc::new(Connection { id, shared, all: Arc::downgrade(self) })
    }

    pub fn drop_overdue(&self) {
        let now = Instant::now();
        for (id, activity) in self.activities() {
            if let Some(reason) = activity.overdue(&self.limits, now) {
                self.evict(id, reason);
            }
        }
    }

    /// For shutdown. Returns how many connections remain.
    pub fn drop_quiet(&self) -> usize {
        self.drop_overdue();
        let now = Instant::now();
        for (id, _) in self.activities().into_iter().filter(|(_, activity)| activity.is_quiet(now)) {
            self.evict(id, "shutdown");
        }
        self.open.lock().len()
    }

    fn make_room(&self) {
        while let Some(id) = surplus(&self.activities(), self.limits.seats) {
            self.evict(id, "evicted");
        }
    }

    fn activities(&self) -> Vec<(u64, Activity)> {
        self.open.lock().iter().map(|(id, shared)| (*id, *shared.activity.lock())).collect()
    }

    fn evict(&self, id: u64, reason: &'static str) {
        if let Some(shared) = self.remove(id) {
            self.stats.dropped_connections.get_or_create(&[("reason", reason)]).inc();
            shared.dropped.notify_one();
        }
    }

    fn remove(&self, id: u64) -> Option<Arc<Shared>> {
        let shared = self.open.lock().remove(&id)?;
        self.stats.connections.dec();
        Some(shared)
    }
}

/// One peer's seat, given up on drop.
pub struct Connection {
    id: u64,
    shared: Arc<Shared>,
    all: Weak<Connections>,
}

impl Connection {
    /// Resolves when this peer has to go.
    pub async fn dropped(&self) {
        self.shared.dropped.notified().await;
    }

    pub fn established(&self, seats: usize) {
        let mut activity = self.shared.activity.lock();
        activity.seats = seats;
        activity.enter(Phase::Idle);
        drop(activity);
        if let Some(all) = self.all.upgrade().filter(|_| seats > 1) {
            all.make_room();
        }
    }

    pub fn bytes_arrived(&self) {
        let mut activity = self.shared.activity.lock();
        if activity.phase == Phase::Idle {
            activity.enter(Phase::Headers);
        }
    }

    pub fn request_began(&self) -> Exchange<'_> {
        self.shared.activity.lock().requests += 1;
        Exchange { activity: &self.shared.activity, answering: false }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(all) = self.all.upgrade() {
            all.remove(self.id);
        }
    }
}

/// One request, from its headers to its response.
pub struct Exchange<'a> {
    activity: &'a Mutex<Activity>,
    answering: bool,
}

impl Exchange<'_> {
    pub fn body_arrived(&mut self) {
        let mut activity = self.activity.lock();
        activity.answering += 1;
        activity.proven = true;
        self.answering = true;
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.requests -= 1;
        activity.answering -= usize::from(self.answering);
        activity.enter(Phase::Idle);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Who goes, among peers listed from the longest silent: `s`talled, `i`dle, `a`nswering or on HTTP/`2`.
    fn surplus_of(peers: &str, seats: usize) -> Option<u64> {
        let start = Instant::now();
        let activity = |(id, kind)| {
            let new = Activity::new(start + Duration::from_secs(id));
            let seats = if kind == '2' { 8 } else { 1 };
            (id, Activity { proven: kind != 's', answering: usize::from(kind == 'a'), seats, ..new })
        };
        surplus(&(0..).zip(peers.chars()).map(activity).collect::<Vec<_>>(), seats)
    }

    #[test]
    fn nobody_goes_while_there_are_seats() {
        assert_eq!(surplus_of("iissaass", 8), None);
    }

    #[test]
    fn a_flood_of_stalled_peers_displaces_its_own_oldest() {
        assert_eq!(surplus_of("iiassssss", 8), Some(3));
    }

    #[test]
    fn a_house_full_of_idle_peers_lets_newcomers_shake_hands() {
        assert_eq!(surplus_of("iiiiiiiss", 8), Some(0));
    }

    #[test]
    fn a_review_under_way_is_never_cut_off() {
        assert_eq!(surplus_of("aaaaaaaas", 8), Some(8));
    }

    #[test]
    fn http2_pays_for_its_streams() {
        assert_eq!(surplus_of("2s", 8), Some(0));
    }
}
