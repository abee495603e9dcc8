//! What ends a server: a signal, or the end of one of its parts.

use std::collections::HashMap;

use anyhow::anyhow;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{Id, JoinSet};

/// The server's long-running tasks, by name. They are aborted on drop.
#[derive(Default)]
pub struct Parts {
    tasks: JoinSet<anyhow::Result<()>>,
    running: HashMap<Id, &'static str>,
}

impl Parts {
    pub fn spawn(&mut self, name: &'static str, part: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        self.running.insert(self.tasks.spawn(part).id(), name);
    }

    /// Waits for the next part to end, and says why it did. Safe to cancel.
    pub async fn failure(&mut self) -> anyhow::Error {
        let (id, cause) = match self.tasks.join_next_with_id().await {
            Some(Ok((id, outcome))) => (id, outcome.err().unwrap_or_else(|| anyhow!("it ended unasked"))),
            Some(Err(panic)) => (panic.id(), panic.into()),
            None => return anyhow!("nothing is running"),
        };
        cause.context(format!("cannot run the {}", self.running.remove(&id).unwrap_or("server")))
    }

    /// For shutdown, when parts are meant to end.
    pub async fn finished(&mut self, name: &str) {
        while self.running.values().any(|running| *running == name) {
            self.failure().await;
        }
    }
}

/// SIGTERM and SIGINT.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn failure_of(part: impl Future<Output = anyhow::Result<()>> + Send + 'static) -> String {
        let mut parts = Parts::default();
        parts.spawn("listener", std::future::pending());
        parts.spawn("inventory", part);
        let failure = format!("{:#}", parts.failure().await);
        parts.finished("inventory").await;
        failure
    }

    #[tokio::test]
    async fn a_part_that_returns_fails_or_panics_is_named() {
        assert_eq!(failure_of(async { Ok(()) }).await, "cannot run the inventory: it ended unasked");
        assert_eq!(failure_of(async { Err(anyhow!("no luck")) }).await, "cannot run the inventory: no luck");
        let panicked = failure_of(async { panic!("a bug") }).await;
        assert!(panicked.starts_with("cannot run the inventory: ") && panicked.contains("a bug"), "{panicked}");
    }
}
