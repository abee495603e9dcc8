//! Judges a Helm uninstall whole, once rather than for each of its deletions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::gather::{FactSource, gather};
use crate::cluster::client::{describe, within};
use crate::guard::{self, helm};
use crate::inventory::Inventory;
use crate::model::{Decision, Object, Release, Review, Warning};

const CONCURRENT_MEMBERS: usize = 8;
/// A judgement goes on after the request that began it has given up, so that the next attempt finds it.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Most entries give a review little longer than this.
const SLOW: Duration = Duration::from_secs(1);
const KEPT_FOR: Duration = Duration::from_secs(60);
const SLOW_REFUSAL_KEPT_FOR: Duration = Duration::from_secs(10);

/// By the UID of Helm's record, and the user.
#[derive(Default)]
pub struct Uninstalls(Mutex<HashMap<(String, String), Judgement>>);

struct Judgement {
    /// The record's resourceVersion, which each attempt changes.
    attempt: String,
    started: Instant,
    /// What stands against the uninstall, and when that was known.
    result: Shared<BoxFuture<'static, (Arc<Decision>, Instant)>>,
}

impl Judgement {
    /// A quick refusal is never reused, so that a confirmation counts at once. A pass is reused for the same attempt,
    /// and each object still has its own review.
    fn holds_for(&self, attempt: &str) -> bool {
        let Some((whole, ended)) = self.result.peek() else { return true };
        let was_slow = *ended - self.started > SLOW;
        match whole.blockers.is_empty() && whole.failure.is_none() {
            true => (was_slow || attempt == self.attempt) && ended.elapsed() < KEPT_FOR,
            false => was_slow && attempt == self.attempt && ended.elapsed() < SLOW_REFUSAL_KEPT_FOR,
        }
    }
}

impl Uninstalls {
    /// If the request is part of an uninstall, adds what `judge` holds against that. It is given the release.
    pub async fn weigh(
        &self,
        inventory: &Inventory,
        review: &Review,
        deadline: Instant,
        decision: &mut Decision,
        judge: impl FnOnce(Release) -> BoxFuture<'static, Decision>,
    ) {
        let Some(release) = helm::release_of(inventory.policy(), review) else { return };
        let time_left = deadline.saturating_duration_since(Instant::now());
        let Ok(records) = within(time_left, inventory.helm_records(release, &review.subject)).await else {
            return decision.warnings.push(Warning::LeftOut(vec![format!("the Helm release {}", release.name())]));
        };
        let Some((uninstall, record)) = helm::under_way(release, &records) else { return };
        let whole = match timeout_at(deadline, self.judgement(record, review, || judge(release.clone()))).await {
            Ok((whole, _)) => whole,
            Err(_) => Arc::new(failed(release, "it is still looking. Run helm uninstall again")),
        };
        helm::weigh(&review.subject, uninstall, &whole, decision);
    }

    fn judgement(
        &self,
        record: &Object,
        review: &Review,
        judge: impl FnOnce() -> BoxFuture<'static, Decision>,
    ) -> Shared<BoxFuture<'static, (Arc<Decision>, Instant)>> {
        let (key, attempt) =
            ((record.uid().to_owned(), review.actor.username.clone()), &record.metadata.resource_version);
        let mut all = self.0.lock();
        all.retain(|other, it| it.holds_for(if *other == key { attempt } else { &it.attempt }));
        let begin = || {
            let result = judge().map(|whole| (Arc::new(whole), Instant::now())).boxed().shared();
            tokio::spawn(result.clone());
            Judgement { attempt: attempt.clone(), started: Instant::now(), result }
        };
        all.entry(key).or_insert_with(begin).result.clone()
    }
}

/// What stands against deleting any object of the release, as `like` deletes one.
pub async fn judge(source: &impl FactSource, inventory: &Inventory, release: &Release, like: &Review) -> Decision {
    let (policy, deadline) = (inventory.policy(), Instant::now() + TIMEOUT);
    let members = match within(TIMEOUT, inventory.members(release)).await {
        Ok(members) => members,
        Err(error) => return failed(release, &describe(&error)),
    };
    let decisions = helm::reviews(like, release, members).into_iter().map(|review| async move {
        let facts = gather(source, policy, &review, deadline).await;
        let decision = guard::decide(policy, &review, &facts, Timestamp::now());
        helm::objections(&review.subject, facts.graph.claim_of(&review.subject).map(Arc::as_ref), decision)
    });
    let (mut decisions, mut whole) =
        (stream::iter(decisions.collect::<Vec<_>>()).buffered(CONCURRENT_MEMBERS), Decision::default());
    while let Some(decision) = decisions.next().await {
        whole.merge(decision);
    }
    whole
}

fn failed(release: &Release, cause: &str) -> Decision {
    let failure =
        format!("Holdfast cannot tell what uninstalling the Helm release {} would destroy: {cause}", release.name());
    Decision { failure: Some(failure), ..Decision::default() }
}
