//! Reads what a decision needs, for as long as there is time.

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use crate::guard::{self, Policy};
use crate::model::{Facts, Gap, Need, Object, Obstacle, Review};

/// The server reads with its inventory, and a command with its user's credentials.
pub trait FactSource {
    /// Adds what it finds to `facts`, and a gap for what it cannot read. `root` is the review's subject.
    fn fetch(&self, root: &Object, needs: &[Need], facts: &mut Facts) -> impl Future<Output = ()>;
}

pub async fn gather(source: &impl FactSource, policy: &Policy, review: &Review, deadline: Instant) -> Facts {
    let mut facts = Facts::default();
    facts.graph.insert(review.subject.clone());
    loop {
        let needs = guard::needs(policy, review, &facts, Timestamp::now());
        let Some(first) = needs.first() else { return facts };
        // Past the deadline, whatever is in memory is still fetched.
        if timeout_at(deadline, source.fetch(&review.subject, &needs, &mut facts)).await.is_err() {
            facts.gaps.push(Gap {
                need: first.clone(),
                what: subject_of(first),
                obstacle: Obstacle::Failed,
                cause: "the API server did not answer Holdfast in time".to_owned(),
                held_protected: false,
            });
        }
        facts.asked.extend(needs);
    }
}

fn subject_of(need: &Need) -> String {
    match need {
        Need::Namespace(_) => "namespaces".to_owned(),
        Need::Owner(_) => "its owners".to_owned(),
        Need::Claim(_) => "persistentvolumeclaims".to_owned(),
        Need::Volume(_) => "persistentvolumes".to_owned(),
        Need::Contents(_) | Need::Data(_) => "its contents".to_owned(),
        Need::Listing(resource, _) | Need::Instances(resource) | Need::InUse(resource) => resource.to_string(),
        Need::Collection(collection) => collection.resource.to_string(),
        Need::Dependents | Need::Infrastructure => "its dependents".to_owned(),
        Need::Admitted(_) | Need::Installed => "its own objects".to_owned(),
    }
}
