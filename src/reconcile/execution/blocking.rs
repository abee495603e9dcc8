//! Work whose length a tenant chooses, kept off the threads that answer admission reviews.

use tokio::sync::Semaphore;

/// Parsing takes many times the memory of its input, so one piece of work runs at a time.
static TURN: Semaphore = Semaphore::const_new(1);

/// `work` runs to its end even if the pass is dropped, so it must have no effect but its result.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let turn = TURN.acquire().await;
    let finished = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    match finished.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this future next.
        Err(_) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_runtimes_only_thread_goes_on_meanwhile() {
        let (sender, receiver) = std::sync::mpsc::channel();
        let work = run(move || receiver.recv_timeout(Duration::from_secs(60)));
        let (received, _) = tokio::join!(biased; work, async { sender.send(7) });
        assert_eq!(received, Ok(7));
    }

    #[tokio::test]
    async fn a_panic_reaches_the_pass_and_frees_the_turn() {
        let panicking = std::panic::AssertUnwindSafe(run::<()>(|| panic!("on purpose")));
        assert!(panicking.catch_unwind().await.is_err());
        assert_eq!(run(|| 7).await, 7);
    }
}
