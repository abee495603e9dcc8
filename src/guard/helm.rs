//! Makes `helm uninstall` all or nothing.
//!
//! Helm deletes a release object by object, and carries on after a refusal. It would keep a protected claim, and
//! destroy the Secret that decrypts it. But first it labels the release's newest record `status=uninstalling`. So each
//! deletion in such a release is refused if that of any other of its objects would be.

use std::collections::HashSet;
use std::sync::Arc;

use super::copied::has_copied_labels;
use super::decide::unjudged;
use super::gardener;
use super::policy::Policy;
use crate::model::{
    Blocker, Change, Decision, Deletion, Object, Outcome, Release, Review, Role, Route, Source, Uninstall,
};

/// Whether it is part of a release, and its deletion may be refused even if it owns nothing.
pub fn may_hold_release(policy: &Policy, object: &Object) -> bool {
    let is_guarded = || !policy.protections(object, None).is_empty() || gardener::covers(object);
    object.metadata.annotations.release.is_some()
        && !object.is_terminating()
        && (!matches!(object.role(), Role::Plain | Role::Claim) || is_guarded())
}

/// The release whose uninstall this request may be part of.
pub fn release_of<'a>(policy: &Policy, review: &'a Review) -> Option<&'a Release> {
    let deletes = matches!(review.change, Change::Delete(_)) && !review.subject.is_terminating();
    // Kubernetes' controllers copy the annotations, as from a Deployment to its ReplicaSets.
    let by_helm = !review.actor.carries_deletions_on() && !has_copied_labels(&review.subject);
    let judged = review.route != Route::Gardener && unjudged(policy, review).is_none();
    review.subject.metadata.annotations.release.as_deref().filter(|_| deletes && by_helm && judged)
}

/// Selects the Secrets in which Helm records a release's revisions.
pub fn records_selector(release: &Release) -> String {
    format!("owner=helm,name={}", release.name())
}

/// The uninstall that has begun, and its record. A rollback adds a newer record, and leaves this one as it is.
pub fn under_way<'a>(release: &Release, records: &'a [Object]) -> Option<(Uninstall, &'a Object)> {
    let revisions = records.iter().filter_map(|record| Some((record.label("version")?.parse::<u64>().ok()?, record)));
    let (revision, record) = revisions.max_by_key(|(revision, _)| *revision)?;
    (record.label("status") == Some("uninstalling")).then(|| (Uninstall { release: release.clone(), revision }, record))
}

/// The requests that the same uninstall makes for `members`, each given with its resource's version.
pub fn reviews(like: &Review, release: &Release, mut members: Vec<(Object, String)>) -> Vec<Review> {
    let Change::Delete(Deletion { asks_to_orphan, .. }) = like.change else { return Vec::new() };
    members.retain(|(it, _)| it.metadata.annotations.release.as_deref() == Some(release) && !it.is_terminating());
    members.sort_by_key(|(member, _)| member.to_string());
    let review = |(member, version)| Review {
        route: Route::General,
        actor: like.actor.clone(),
        version,
        change: Change::Delete(Deletion { asks_to_orphan, ..Deletion::default() }),
        ..Review::of_deleting(member)
    };
    members.into_iter().map(review).collect()
}

/// What the decision on one member holds against the whole uninstall. `claim` is that of a volume.
pub fn objections(member: &Object, claim: Option<&Object>, mut decision: Decision) -> Decision {
    // Helm deletes claims before volumes, so by then this volume is not bound.
    if claim.is_some_and(|claim| claim.metadata.annotations.release == member.metadata.annotations.release) {
        decision.blockers.retain(|blocker| !matches!(blocker.protection.source, Source::Safeguard(_)));
    }
    match decision.outcome() {
        Outcome::Denied => {
            Decision { blockers: decision.deciding_blockers().into_iter().cloned().collect(), ..Decision::default() }
        }
        _ => Decision { failure: decision.failure, ..Decision::default() },
    }
}

/// Adds what stands against the whole uninstall to the decision on its part `subject`.
pub fn weigh(subject: &Arc<Object>, uninstall: Uninstall, whole: &Decision, decision: &mut Decision) {
    let key = |it: &Blocker| (it.object.uid().to_owned(), it.protection.source.rule().to_owned());
    let mut seen: HashSet<_> = decision.blockers.iter().map(key).collect();
    // A chain starts with the object of the request.
    let through_subject =
        |it: &Blocker| Blocker { via: [subject].into_iter().chain(&it.via).cloned().collect(), ..it.clone() };
    let others = whole.blockers.iter().filter(|it| it.object.uid() != subject.uid() && seen.insert(key(it)));
    decision.blockers.extend(others.map(through_subject));
    decision.failure = decision.failure.take().or(whole.failure.clone());
    decision.uninstall = (!whole.blockers.is_empty() && decision.outcome() == Outcome::Denied).then_some(uninstall);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::guard::examples::object;
    use crate::model::Annotations;

    #[test]
    fn only_the_newest_record_says_whether_an_uninstall_has_begun() {
        let release = Release::new("a".into(), "shop".into()).unwrap();
        let record =
            |(version, status)| object("secrets", "a/x").labelled("version", version).labelled("status", status);
        let revision = |records: [_; 2]| under_way(&release, &records.map(record)).map(|(it, _)| it.revision);
        assert_eq!(revision([("10", "uninstalling"), ("9", "superseded")]), Some(10));
        assert_eq!(revision([("10", "deployed"), ("9", "uninstalling")]), None);
    }

    #[test]
    fn an_object_that_helm_keeps_or_whose_release_cannot_exist_is_part_of_none() {
        let is_member = |name: &str, policy: &str| {
            let all = [(Release::NAME, name), (Release::NAMESPACE, "a"), ("helm.sh/resource-policy", policy)];
            Annotations::from(BTreeMap::from(all.map(|(key, it)| (key.to_owned(), it.to_owned())))).release.is_some()
        };
        assert!(is_member("shop.v2", ""));
        assert!(!is_member("shop", " Keep") && !is_member("", "") && !is_member("shop,owner!=helm", ""));
    }
}
