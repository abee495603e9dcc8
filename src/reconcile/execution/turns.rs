//! Which passes may work now, so that no namespace keeps the others waiting.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A pass at work holds its templates and items in memory.
const WORKING: usize = 8;
/// Fewer, so that a namespace whose writes hang on a webhook leaves room.
const WORKING_PER_NAMESPACE: usize = 6;
/// Each holds a connection.
const WAITING_PER_NAMESPACE: usize = 8;

type Permit = Option<OwnedSemaphorePermit>;

pub struct Turns {
    working: Arc<Semaphore>,
    working_by_namespace: PerNamespace<WORKING_PER_NAMESPACE>,
    waiting_by_namespace: PerNamespace<WAITING_PER_NAMESPACE>,
}

impl Turns {
    pub fn new() -> Self {
        Self {
            working: Arc::new(Semaphore::new(WORKING)),
            working_by_namespace: PerNamespace::default(),
            waiting_by_namespace: PerNamespace::default(),
        }
    }

    pub async fn take<'a>(&'a self, namespace: &'a str) -> Turn<'a> {
        Turn { turns: self, namespace, permits: Mutex::new(self.permits(namespace).await) }
    }

    async fn permits(&self, namespace: &str) -> [Permit; 2] {
        [self.working_by_namespace.acquire(namespace).await, self.working.clone().acquire_owned().await.ok()]
    }
}

/// One pass's leave to work.
pub struct Turn<'a> {
    turns: &'a Turns,
    namespace: &'a str,
    permits: Mutex<[Permit; 2]>,
}

impl Turn<'_> {
    /// Lets other passes work while this one waits for another cluster. Any number of passes may be
    /// queued here, so hold nothing large across it.
    pub async fn give_way<T>(&self, wait: impl Future<Output = T>) -> T {
        *self.permits.lock() = [None, None];
        let waiting = self.turns.waiting_by_namespace.acquire(self.namespace).await;
        let outcome = wait.await;
        drop(waiting);
        let permits = self.turns.permits(self.namespace).await;
        *self.permits.lock() = permits;
        outcome
    }
}

/// A semaphore for each namespace that is using one.
#[derive(Default)]
struct PerNamespace<const PERMITS: usize>(Mutex<HashMap<String, Weak<Semaphore>>>);

impl<const PERMITS: usize> PerNamespace<PERMITS> {
    async fn acquire(&self, namespace: &str) -> Permit {
        self.semaphore(namespace).acquire_owned().await.ok()
    }

    fn semaphore(&self, namespace: &str) -> Arc<Semaphore> {
        let mut all = self.0.lock();
        all.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, semaphore| semaphore.strong_count() > 0);
            let semaphore = Arc::new(Semaphore::new(PERMITS));
            all.insert(namespace.to_owned(), Arc::downgrade(&semaphore));
            semaphore
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_namespace_that_hangs_leaves_turns_for_the_others() {
        let turns = Turns::new();
        let take_all = |namespace| std::iter::from_fn(|| turns.take(namespace).now_or_never()).collect::<Vec<_>>();
        let (hanging, others) = (take_all("a"), take_all("b"));
        assert_eq!((hanging.len(), others.len()), (WORKING_PER_NAMESPACE, WORKING - WORKING_PER_NAMESPACE));
    }

    #[test]
    fn passes_that_wait_for_another_cluster_hold_no_turn_and_few_connections() {
        let (turns, connections) = (Turns::new(), AtomicUsize::new(0));
        let silence = || async {
            connections.fetch_add(1, Ordering::Relaxed);
            std::future::pending::<()>().await;
        };
        let pass = || Box::pin(async { turns.take("a").await.give_way(silence()).await });
        let mut waiting: Vec<_> = std::iter::repeat_with(pass).take(100).collect();
        assert!(waiting.iter_mut().all(|pass| pass.now_or_never().is_none()));
        assert!(turns.take("a").now_or_never().is_some());
        assert_eq!(connections.load(Ordering::Relaxed), WAITING_PER_NAMESPACE);
    }
}
