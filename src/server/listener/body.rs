//! Collecting request bodies in bounded memory.
//!
//! An ordinary body is bounded by its seat and never waits. A larger one claims its whole length
//! from a shared budget before it is read, so two half-read bodies cannot wait for each other.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Body;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::limits::Limits;

/// Nearly every review is smaller than this.
const ORDINARY: usize = 64 << 10;
/// How much of the budget may sit on the heap, where freed memory is quick to reuse but stays resident.
const ON_THE_HEAP: usize = 4 << 20;
/// The least that glibc always returns to the system when it is freed. Pages never written cost nothing.
const ALWAYS_UNMAPPED: usize = 32 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the request body is larger than the limit of {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("the request body did not arrive within {0:?}")]
    TooSlow(Duration),
    #[error("too many large requests are under way; try again")]
    Busy,
    #[error("the request body is cut short or badly framed")]
    Broken,
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            Self::Broken => StatusCode::BAD_REQUEST,
        }
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::TooLarge(_) => "too_large",
            Self::TooSlow(_) => "too_slow",
            Self::Busy => "busy",
            Self::Broken => "broken",
        }
    }

    pub fn peer_is_still_sending(&self) -> bool {
        matches!(self, Self::TooLarge(_) | Self::Busy)
    }
}

/// Not a semaphore, whose queue would make a CRD wait behind every larger body that came before it.
pub struct Budget {
    free: watch::Sender<usize>,
    used: Gauge,
}

/// Part of the budget, returned on drop.
pub struct Reservation<'a> {
    budget: &'a Budget,
    bytes: usize,
    /// What to allocate for it. Without the padding, each thread's heap would keep its share of a burst.
    capacity: usize,
}

impl Budget {
    pub fn new(bytes: usize, used: Gauge) -> Self {
        Self { free: watch::Sender::new(bytes), used }
    }

    async fn claim(&self, bytes: usize) -> Reservation<'_> {
        let mut returned = self.free.subscribe();
        loop {
            let mut taken = false;
            // Taking helps no waiter, so it is not announced.
            self.free.send_if_modified(|free| {
                taken = *free >= bytes;
                *free -= if taken { bytes } else { 0 };
                false
            });
            if taken {
                let used = self.used.inc_by(bytes as i64) as usize + bytes;
                let capacity = if used <= ON_THE_HEAP { bytes } else { bytes.max(ALWAYS_UNMAPPED) };
                return Reservation { budget: self, bytes, capacity };
            }
            // The sender is `self`, so the channel cannot close.
            let _ = returned.changed().await;
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.budget.used.dec_by(self.bytes as i64);
        self.budget.free.send_modify(|free| *free += self.bytes);
    }
}

/// The whole body in one buffer. Keep the claim for as long as the bytes.
pub async fn collect<'a>(
    body: &mut (impl Body<Data = Bytes> + Unpin),
    limits: &Limits,
    budget: &'a Budget,
) -> Result<(Bytes, Option<Reservation<'a>>), Refusal> {
    let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if declared.is_some_and(|length| length > limits.body) {
        return Err(Refusal::TooLarge(limits.body));
    }
    let longest = declared.unwrap_or(limits.body);

    let mut deadline = Instant::now() + limits.step;
    let mut buffer = Vec::new();
    let mut claim = None;
    while let Some(frame) = timeout_at(deadline, body.frame()).await.map_err(|_| Refusal::TooSlow(limits.step))? {
        let Ok(chunk) = frame.map_err(|_| Refusal::Broken)?.into_data() else { continue };
        let length = buffer.len() + chunk.len();
        if length > longest {
            return Err(Refusal::TooLarge(limits.body));
        }
        if buffer.is_empty() && declared == Some(length) && length <= ORDINARY {
            return Ok((chunk, None));
        }
        // Claiming only now means that a peer which stalls early holds none of the budget.
        if length > ORDINARY && claim.is_none() {
            claim = Some(timeout(limits.step, budget.claim(longest)).await.map_err(|_| Refusal::Busy)?);
            deadline = Instant::now() + limits.step;
        }
        let capacity = claim.as_ref().map_or(longest.min(ORDINARY), |claim| claim.capacity);
        buffer.reserve_exact(capacity - buffer.len());
        buffer.extend_from_slice(&chunk);
    }
    Ok((buffer.into(), claim))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;

    use futures::{FutureExt, poll, stream};
    use http_body_util::{Full, StreamBody};
    use hyper::body::Frame;

    use super::*;

    const MIB: usize = 1 << 20;
    const LIMITS: Limits = Limits { body: 2 * MIB, budget: 5 * MIB, ..Limits::WEBHOOK };

    fn sized(length: usize) -> Full<Bytes> {
        Full::new(vec![b'x'; length].into())
    }

    fn chunked(bytes: &[u8], size: usize) -> impl Body<Data = Bytes> + Unpin {
        let frames = bytes.chunks(size).map(|chunk| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(chunk))));
        StreamBody::new(stream::iter(frames))
    }

    #[tokio::test]
    async fn a_body_arrives_unchanged_however_it_is_cut() {
        let budget = Budget::new(LIMITS.budget, Gauge::default());
        for length in [0, 1, ORDINARY, ORDINARY + 1, LIMITS.body] {
            let sent: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            for size in [1000, ORDINARY, LIMITS.body] {
                let (received, claim) = collect(&mut chunked(&sent, size), &LIMITS, &budget).await.unwrap();
                assert!(received == sent, "{length} bytes in chunks of {size}");
                assert_eq!(claim.is_some(), length > ORDINARY);
            }
        }
        assert_eq!(budget.used.get(), 0);
    }

    #[tokio::test]
    async fn one_byte_past_the_limit_is_refused_with_or_without_a_length() {
        let budget = Budget::new(LIMITS.budget, Gauge::default());
        let refusal = Some(Refusal::TooLarge(LIMITS.body));
        assert_eq!(collect(&mut sized(LIMITS.body + 1), &LIMITS, &budget).await.err(), refusal);
        assert_eq!(collect(&mut chunked(&vec![0; LIMITS.body + 1], 1000), &LIMITS, &budget).await.err(), refusal);
        assert_eq!(budget.used.get(), 0);
    }

    #[tokio::test]
    async fn a_large_body_waits_for_the_budget_while_smaller_ones_pass_it() {
        let budget = Budget::new(LIMITS.budget, Gauge::default());
        let take = async |length| collect(&mut sized(length), &LIMITS, &budget).await.unwrap();
        let (first, _second) = (take(2 * MIB).await, take(2 * MIB).await);
        let mut third = pin!(take(2 * MIB));
        assert!(poll!(&mut third).is_pending());

        let _smaller = take(MIB).now_or_never().unwrap();
        assert_eq!(budget.used.get(), LIMITS.budget as i64);
        assert!(take(ORDINARY).now_or_never().is_some());

        drop(first);
        assert_eq!(third.await.0.len(), 2 * MIB);
    }

    #[tokio::test]
    async fn a_burst_is_kept_off_the_heap() {
        let budget = Budget::new(Limits::WEBHOOK.budget, Gauge::default());
        let claims = [budget.claim(3 * MIB).await, budget.claim(3 * MIB).await];
        assert_eq!(claims.each_ref().map(|claim| claim.capacity), [3 * MIB, ALWAYS_UNMAPPED]);
    }

    #[tokio::test]
    async fn waiting_for_the_budget_has_an_end() {
        let budget = Budget::new(0, Gauge::default());
        let limits = Limits { step: Duration::from_millis(10), ..LIMITS };
        assert_eq!(collect(&mut sized(MIB), &limits, &budget).await.err(), Some(Refusal::Busy));
    }
}
