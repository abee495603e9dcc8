//! Warnings that still hold. Kubernetes forgets an Event after an hour, so they are sent again before that.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::cluster::events::{Event, Events};

pub const REPEAT_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Thousands at once would overflow the queue of Events, and crowd out the webhook's.
const BETWEEN_REPEATS: Duration = Duration::from_millis(20);

/// A warning is repeated for as long as one of these is kept.
#[derive(Clone)]
pub struct Standing {
    _event: Arc<Event>,
}

#[derive(Clone)]
pub struct Warnings {
    pub events: Events,
    standing: Arc<Mutex<Vec<Weak<Event>>>>,
}

impl Warnings {
    pub fn new(events: Events) -> Self {
        Self { events, standing: Arc::default() }
    }

    /// Logs the warning and sends its Event.
    pub fn raise(&self, event: Event) -> Standing {
        let (regarding, reason, note) = (&event.regarding, event.reason, &event.note);
        let (kind, namespace, name) = (&regarding.kind, &regarding.namespace, &regarding.name);
        tracing::warn!(kind, namespace, name, reason, note, "needs attention");
        self.events.emit(event.clone());
        let event = Arc::new(event);
        self.standing.lock().push(Arc::downgrade(&event));
        Standing { _event: event }
    }

    /// Runs until dropped.
    pub async fn repeat(&self, interval: Duration) {
        loop {
            sleep(interval).await;
            self.standing.lock().retain(|event| event.strong_count() > 0);
            let standing = self.standing.lock().clone();
            for event in standing {
                if let Some(event) = event.upgrade() {
                    self.events.emit(Event::clone(&event));
                }
                sleep(BETWEEN_REPEATS).await;
            }
        }
    }
}
