//! Work that goes on in the background while a test breaks something, and must not notice.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::sandbox::{Sandbox, eventually, object, protected};

#[derive(Default)]
pub struct Traffic {
    stop: Arc<AtomicBool>,
    workers: Vec<(Arc<AtomicUsize>, JoinHandle<()>)>,
}

impl Traffic {
    /// Two users who protect, confirm and delete objects. Each of their reviews fails closed.
    pub fn deletions(sandbox: &Sandbox) -> Self {
        let (mut traffic, namespace) = (Self::default(), sandbox.namespace("traffic"));
        for name in ["one", "two"] {
            let (user, map) = (sandbox.admin(), protected(object("v1", "ConfigMap", &namespace, name)));
            traffic.add(move || {
                let map = user.create(&map).ok();
                let refused = user.delete(&map);
                assert_eq!(refused.code, 403, "{refused}");
                user.confirm(&map);
                user.delete(&map).ok();
            });
        }
        traffic.flow();
        traffic
    }

    /// Repeats `round`, which panics if a request fails.
    pub fn add(&mut self, round: impl Fn() + Send + 'static) {
        self.add_paced(Duration::from_millis(25), round);
    }

    /// The same, with this pause between rounds.
    pub fn add_paced(&mut self, pause: Duration, round: impl Fn() + Send + 'static) {
        let (stop, rounds) = (self.stop.clone(), Arc::new(AtomicUsize::new(0)));
        let done = rounds.clone();
        let worker = std::thread::spawn(move || {
            while !stop.load(Relaxed) {
                round();
                done.fetch_add(1, Relaxed);
                std::thread::sleep(pause);
            }
        });
        self.workers.push((rounds, worker));
    }

    /// Waits for a few more rounds of every worker, and asserts that no request has failed so far. Returns their sum.
    #[track_caller]
    pub fn flow(&self) -> usize {
        for (rounds, worker) in &self.workers {
            let target = rounds.load(Relaxed) + 3;
            eventually("the traffic flows", || worker.is_finished() || rounds.load(Relaxed) >= target);
            assert!(!worker.is_finished(), "a request failed");
        }
        self.workers.iter().map(|(rounds, _)| rounds.load(Relaxed)).sum()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        let failures = self.workers.drain(..).filter_map(|(_, worker)| worker.join().err()).count();
        assert!(failures == 0 || std::thread::panicking(), "a request failed");
    }
}
