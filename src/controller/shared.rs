//! One read for all the passes that need it at the same time, so that a list is not paid for once for each object.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::error::ApiError;

/// The next read waits this many times as long as the last one took. Meanwhile its callers add up.
const REST: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(3);

struct Read<T> {
    began: Instant,
    rested: Instant,
    result: Result<Arc<T>, ApiError>,
}

pub struct SharedRead<T>(Mutex<Option<Read<T>>>);

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> SharedRead<T> {
    /// The result of a read that began at most `max_age` before this call. With zero, it is as good as one's own.
    pub async fn get(
        &self,
        max_age: Duration,
        read: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<Arc<T>, ApiError> {
        let called = Instant::now();
        let mut latest = self.0.lock().await;
        match &*latest {
            Some(latest) if latest.began + max_age > called => return latest.result.clone(),
            Some(latest) => sleep_until(latest.rested).await,
            None => {}
        }
        let began = Instant::now();
        let result = read.await.map(Arc::new);
        let rested = Instant::now() + (began.elapsed() * REST).min(LONGEST_REST);
        latest.insert(Read { began, rested, result }).result.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn callers_share_a_read_but_never_one_that_began_before_they_asked() {
        let (shared, reads) = (SharedRead::default(), AtomicU32::new(0));
        let get = async |max_age| {
            let read = async {
                let number = reads.fetch_add(1, Relaxed);
                tokio::time::sleep(Duration::from_millis(5)).await;
                Ok(number)
            };
            *shared.get(max_age, read).await.unwrap()
        };
        let answers = futures::future::join_all((0..20).map(|_| get(Duration::ZERO))).await;
        assert_eq!(answers, [vec![0], vec![1; 19]].concat());
        assert_eq!(get(Duration::from_secs(3600)).await, 1);
        assert_eq!(get(Duration::ZERO).await, 2);
    }
}
