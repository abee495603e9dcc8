//! Sandboxes that several tests use at once, because a control plane is slow to start.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Sandbox;

/// How long a sandbox waits for its next test. Tests run in the order of their names, so those of one area are close.
const LINGER: Duration = Duration::from_secs(15);

/// Locked while its sandbox starts.
type Slot = Arc<Mutex<Weak<Sandbox>>>;

static SLOTS: Mutex<BTreeMap<String, Slot>> = Mutex::new(BTreeMap::new());

/// One test's hold on a shared sandbox.
pub struct Shared(Arc<Sandbox>);

impl Sandbox {
    /// The sandbox of this name, started by `start` unless it is running. It stops soon after its last test.
    pub fn shared(name: &str, start: impl FnOnce() -> Self) -> Shared {
        let slot = Arc::clone(SLOTS.lock().entry(name.to_owned()).or_default());
        let mut slot = slot.lock();
        let sandbox = slot.upgrade().unwrap_or_else(|| Arc::new(start()));
        *slot = Arc::downgrade(&sandbox);
        Shared(sandbox)
    }
}

impl Deref for Shared {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.report_failure();
        let sandbox = Arc::clone(&self.0);
        std::thread::spawn(move || {
            std::thread::sleep(LINGER);
            drop(sandbox);
        });
    }
}
