//! Makes verdicts visible, since Helm and the garbage collector hide them: a metric, a log line and an Event.

use std::borrow::Cow;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use super::review::{Operation, Request};
use super::{Answer, Judged};
use crate::cluster::events::{Event, Events, Severity};
use crate::guard::{Act, LABEL, Outcome, Policy, Source};
use crate::report::wording;
use crate::server::metrics::Metrics;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Labels {
    operation: &'static str,
    verdict: &'static str,
    rule: Cow<'static, str>,
    dry_run: bool,
}

pub struct Reporter {
    events: Events,
    reviews: Family<Labels, Counter>,
    /// The series of the usual review, kept at hand.
    allowed_deletions: Counter,
    duration: Histogram,
}

impl Reporter {
    pub fn new(policy: &Policy, events: Events, metrics: &Metrics) -> Self {
        let reviews: Family<Labels, Counter> =
            metrics.register("reviews", "Admission reviews, by verdict and deciding rule", Family::default());
        let series = |verdict, rule: &str| {
            reviews
                .get_or_create(&Labels { operation: "DELETE", verdict, rule: rule.to_owned().into(), dry_run: false })
                .clone()
        };
        // A series that starts at 1 hides the first denial from increase().
        for rule in policy.rules().iter().map(|rule| rule.name.as_str()).chain([LABEL, Source::Gardener.rule()]) {
            series("denied", rule);
        }
        let allowed_deletions = series("allowed", "");
        let buckets = Histogram::new(exponential_buckets(0.000_1, 4.0, 9));
        let duration = metrics.register("review_duration_seconds", "Time from a review's body to its answer", buckets);
        Self { events, reviews, allowed_deletions, duration }
    }

    pub fn took(&self, time: Duration) {
        self.duration.observe(time.as_secs_f64());
    }

    pub fn malformed(&self, cause: &str) {
        self.reviews
            .get_or_create(&Labels { operation: "", verdict: "malformed", rule: "".into(), dry_run: false })
            .inc();
        tracing::warn!(cause, "malformed review");
    }

    pub fn report(&self, request: &Request, answer: &Answer) {
        match answer {
            Answer::Judged(judged) if judged.echo => {}
            Answer::Judged(judged) if judged.verdict.outcome() != Outcome::Allowed => self.verdict(request, judged),
            Answer::Failed(cause) => {
                self.count(request, "error", "");
                let (user, namespace, name) = (&*request.actor.username, &*request.namespace, &*request.name);
                tracing::error!(user, resource = request.resource.to_string(), namespace, name, cause, "review failed");
            }
            _ if request.operation == Operation::Delete && !request.dry_run => _ = self.allowed_deletions.inc(),
            _ => self.count(request, "allowed", ""),
        }
    }

    fn count(&self, request: &Request, verdict: &'static str, rule: &str) {
        let labels =
            Labels { operation: operation(request), verdict, rule: rule.to_owned().into(), dry_run: request.dry_run };
        self.reviews.get_or_create(&labels).inc();
    }

    fn verdict(&self, request: &Request, judged: &Judged) {
        let Judged { subject, verdict, .. } = judged;
        let (word, reasons) = match verdict.outcome() {
            Outcome::Denied => ("denied", ["DeletionDenied", "UpdateDenied"]),
            Outcome::Warned => ("warned", ["DeletionWouldBeDenied", "UpdateWouldBeDenied"]),
            Outcome::Confirmed | Outcome::Allowed => ("confirmed", ["DeletionConfirmed", "ProtectionWeakened"]),
        };
        let rule = verdict.deciding().map_or("", |protection| protection.source.rule());
        self.count(request, word, rule);
        let blockers = verdict.deciding_blockers();
        tracing::info!(
            verdict = word,
            user = &*request.actor.username,
            operation = operation(request),
            resource = request.resource.to_string(),
            namespace = subject.namespace(),
            name = subject.name(),
            rule,
            blockers = blockers.len(),
            blocker = blockers.first().map(|blocker| blocker.object.to_string()),
            problem = blockers.first().map(|blocker| blocker.problem.code()),
            dry_run = request.dry_run,
            "reviewed"
        );
        if !request.dry_run && !subject.name().is_empty() {
            let deletes = verdict.act == Act::Delete;
            self.events.emit(Event {
                regarding: reference(request, judged),
                severity: if word == "confirmed" { Severity::Normal } else { Severity::Warning },
                reason: reasons[usize::from(!deletes)],
                action: if deletes { "Delete" } else { "Update" },
                note: note(&request.actor.username, judged),
            });
        }
    }
}

fn operation(request: &Request) -> &'static str {
    match request.operation {
        Operation::Create => "CREATE",
        Operation::Update => "UPDATE",
        Operation::Delete => "DELETE",
        Operation::Connect => "CONNECT",
    }
}

fn reference(request: &Request, Judged { subject, .. }: &Judged) -> ObjectReference {
    let api_version = format!("{}/{}", request.resource.group, request.resource_version);
    ObjectReference {
        api_version: Some(api_version.trim_start_matches('/').to_owned()),
        kind: Some(subject.kind.clone()),
        namespace: subject.namespace().map(str::to_owned),
        name: Some(subject.name().to_owned()),
        uid: Some(subject.uid().to_owned()),
        ..ObjectReference::default()
    }
}

fn note(user: &str, Judged { subject, verdict, .. }: &Judged) -> String {
    let user = user.escape_debug();
    if verdict.outcome() == Outcome::Confirmed {
        let doing = wording::doing(verdict.act, subject);
        return format!("{user} is {doing}, with {} confirmed", wording::count(verdict.confirmed.len()));
    }
    let refused = if verdict.outcome() == Outcome::Denied { "was refused" } else { "would have been refused" };
    let explanation = wording::explanation(subject, verdict).lines().map(str::trim).collect::<Vec<_>>().join(" ");
    let mut note = format!("{user} {refused}: {explanation}");
    if verdict.objection.is_none() && verdict.act != Act::RelabelNamespace {
        note += &format!(". To confirm: {}", wording::confirm_command(subject, verdict));
    }
    note
}
