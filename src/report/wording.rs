//! A verdict in words. Names and reasons are users' text: escaped in prose, quoted in commands.

use std::fmt::Write;

use jiff::Timestamp;

use crate::guard::confirmation::{self, Problem};
use crate::guard::{Act, Blocker, Objection, Policy, Source, Verdict};
use crate::model::Level;
use crate::model::{Annotations, Object, Role};
use crate::report::prose::abridged;

/// How many blockers a denial spells out.
const SHOWN: usize = 5;
const LONGEST_REASON: usize = 200;

/// Gardener's own sentence, which its tests and tools look for.
const GARDENERS_SENTENCE: &str = r#"must have a "confirmation.gardener.cloud/deletion" annotation to delete"#;
/// Signs for whoever pastes the line, who need not be the one who was refused.
const SIGNATURE: &str = r#"$(kubectl auth whoami -o jsonpath='{.status.userInfo.username}')"#;

/// The whole denial: what is at stake, then the commands that confirm it.
pub fn denial(subject: &Object, verdict: &Verdict, policy: &Policy, now: Timestamp) -> String {
    let mut text = explanation(subject, verdict);
    let blockers = verdict.deciding_blockers();
    if blockers.is_empty() || verdict.objection.is_some() {
        return text;
    }
    if verdict.act == Act::Delete && blockers.iter().any(|blocker| !blocker.via.is_empty()) {
        _ = write!(text, "\nTo confirm everything at once: {}", confirm_command(subject, verdict));
    }
    let lapses = blockers.iter().any(|blocker| blocker.protection.level != Level::Gardener);
    let period = if lapses { format!(" for the next {}", policy.confirmation_ttl()) } else { String::new() };
    let dual = blockers.iter().any(|blocker| blocker.protection.level == Level::Dual);
    let who = if dual { "have someone else run" } else { "run" };
    let which = if blockers.len() > SHOWN { " those shown" } else { "" };
    _ = write!(text, "\nTo confirm{which}{period}, {who}:");
    for blocker in blockers.iter().take(SHOWN) {
        _ = write!(text, "\n  {}", annotate_command(blocker, now));
    }
    text
}

/// What is at stake. It has no current time in it, so a controller's retries read alike.
pub fn explanation(subject: &Object, verdict: &Verdict) -> String {
    if let Some((objection, protection)) = &verdict.objection {
        return object_to(subject, objection, &protection.source);
    }
    let blockers = verdict.deciding_blockers();
    let mut text = match blockers[..] {
        [only] if only.protection.source == Source::Gardener => {
            return format!("{GARDENERS_SENTENCE}: {}", only.object);
        }
        [only] if only.object.uid() == subject.uid() && only.via.is_empty() => {
            return match verdict.act {
                Act::Delete => format!("{subject} is {}", why(only)),
                act => format!("{} needs a confirmation: it is {}", doing(act, subject), why(only)),
            };
        }
        [first, ..] if first.protection.source == Source::Gardener => format!("{GARDENERS_SENTENCE}:"),
        _ => {
            let harm = if verdict.act == Act::Delete { "destroy" } else { "expose" };
            format!("{} would {harm} {}:", doing(verdict.act, subject), count(blockers.len()))
        }
    };
    for blocker in blockers.iter().take(SHOWN) {
        _ = write!(text, "\n  {}\n    {}", chain(blocker), why(blocker));
    }
    if blockers.len() > SHOWN {
        _ = write!(text, "\n  and {} more", blockers.len() - SHOWN);
    }
    text
}

pub fn doing(act: Act, subject: &Object) -> String {
    match act {
        Act::Delete => format!("deleting {subject}"),
        Act::Relabel => format!("weakening the protection of {subject}"),
        Act::RelabelNamespace => format!("relabelling {subject}"),
        Act::ChangeReclaimPolicy => format!("changing the reclaim policy of {subject}"),
        Act::ChangeClaim => format!("changing the claim of {subject}"),
    }
}

pub fn count(objects: usize) -> String {
    format!("{objects} protected object{}", if objects == 1 { "" } else { "s" })
}

/// Why the object is protected, and what is wrong with its confirmation.
pub fn why(blocker: &Blocker) -> String {
    let reason = blocker.object.metadata.annotations.reason.as_deref().map(str::trim).filter(|it| !it.is_empty());
    let reason = reason.map(|text| {
        let shown = &text[..text.floor_char_boundary(LONGEST_REASON)];
        format!(" ({shown:?}{})", if shown.len() < text.len() { "…" } else { "" })
    });
    let remedy = if blocker.problem == Problem::Own { ": it takes two people" } else { "" };
    format!("protected by {}{}, and {}{remedy}", blocker.protection.source, reason.unwrap_or_default(), blocker.problem)
}

/// `Tenant acme → Namespace shop → PersistentVolumeClaim data`. A namespace is named once.
fn chain(blocker: &Blocker) -> String {
    let mut named = None;
    let steps = blocker.via.iter().chain([&blocker.object]).map(|step| {
        let text = match step.namespace() {
            Some(namespace) if named == Some(namespace) => format!("{} {}", step.kind, step.name().escape_debug()),
            _ => step.to_string(),
        };
        named = if step.role() == Role::Namespace { Some(step.name()) } else { step.namespace() };
        text
    });
    steps.collect::<Vec<_>>().join(" → ")
}

fn object_to(subject: &Object, objection: &Objection, source: &Source) -> String {
    match objection {
        Objection::OwnNamespace => format!(
            "{subject} runs Holdfast, and without it no namespace could be deleted. Uninstall Holdfast first: helm uninstall"
        ),
        Objection::FutureConfirmation => {
            format!("the confirmation of {subject} is dated more than a minute ahead; check your clock")
        }
        Objection::SignedForAnother(confirmer) => format!(
            "{subject} takes two people ({source}), so {} must name you, not {confirmer:?}. Write your own name, or remove the confirmation",
            Annotations::CONFIRMED_BY
        ),
        Objection::OwnersChangedByConfirmer => format!(
            "{subject} takes two people ({source}), and you confirmed it, so you cannot change its owners: \
             the garbage collector could delete it on your name alone"
        ),
        Objection::Abandoned => format!(
            "{subject} takes two people ({source}), and its owners are gone, so the garbage collector would delete it \
             on your name alone. Remove its ownerReferences first"
        ),
    }
}

/// The `holdfast confirm` line that lifts a denial.
pub fn confirm_command(subject: &Object, verdict: &Verdict) -> String {
    let cascade = verdict.act == Act::Delete && verdict.blockers.iter().any(|blocker| !blocker.via.is_empty());
    format!("holdfast confirm {}{}", target(subject), if cascade { " --cascade" } else { "" })
}

fn annotate_command(blocker: &Blocker, now: Timestamp) -> String {
    let confirmation =
        || quote(&format!("{}={}", Annotations::CONFIRMATION, confirmation::value(blocker.object.uid(), now)));
    let annotations = match blocker.protection.level {
        Level::Gardener => format!("{}=true", Annotations::GARDENER_CONFIRMATION),
        // Left in place, another's signature would make this a forgery under any dual rule for the resource.
        Level::Single if blocker.object.metadata.annotations.confirmed_by.is_some() => {
            format!("{} {}-", confirmation(), Annotations::CONFIRMED_BY)
        }
        Level::Single => confirmation(),
        Level::Dual => format!(r#"{} "{}={SIGNATURE}""#, confirmation(), Annotations::CONFIRMED_BY),
    };
    format!("kubectl annotate --overwrite {} {annotations}", target(&blocker.object))
}

/// `TYPE/NAME`, which holds even when the name starts with a hyphen.
fn target(object: &Object) -> String {
    let target = quote(&format!("{}/{}", object.resource, object.name()));
    match object.namespace() {
        Some(namespace) => format!("{target} -n {}", quote(namespace)),
        None => target,
    }
}

fn quote(word: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or_default().into_owned()
}

/// A denial in `warn` mode. The API server drops a warning that has a line break.
pub fn as_warnings(denial: &str) -> Vec<String> {
    format!("Holdfast would refuse this: {denial}").lines().map(str::to_owned).collect()
}

pub fn left_out(resources: &[String]) -> String {
    format!("Holdfast cannot read {}, and did not look for protected objects there", abridged(resources, SHOWN, ", "))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::guard::deletion::Deletion;
    use crate::guard::examples::{actor, graph, minutes, object, policy};

    fn deny(root: &Object, around: &[Object]) -> String {
        let deletion = Deletion { root: &Arc::new(root.clone()), actor: &actor("alice"), asks_to_orphan: None };
        denial(root, &deletion.judge(&policy(""), &graph(around), minutes(0)), &policy(""), minutes(0))
    }

    #[test]
    fn a_direct_denial_says_why_and_ends_with_the_command() {
        let mut secret = object("secrets", "shop/db").protected("true").confirmed(-20);
        secret.metadata.annotations.reason = Some("the only copy".into());
        let expected = "\
Secret shop/db is protected by label holdfast.dev/protected=true (\"the only copy\"), and its confirmation lapsed at 2030-01-01T11:55:00Z
To confirm for the next 15m, run:
  kubectl annotate --overwrite secrets/db -n shop 'holdfast.dev/confirm-deletion=secrets:shop/db@2030-01-01T12:00:00Z'";
        assert_eq!(deny(&secret, &[]), expected);
    }

    #[test]
    fn a_cascade_shows_its_chains_and_counts_the_rest() {
        let tenant = object("tenants.example.com", "acme");
        let mut around = vec![object("namespaces", "shop").owned_by(&tenant)];
        around.extend((0..8).map(|n| object("secrets", &format!("shop/s{n}")).protected("true")));
        let text = deny(&tenant, &around);
        assert!(
            text.starts_with(
                "deleting Tenant acme would destroy 8 protected objects:\n  Tenant acme → Namespace shop → Secret s0\n"
            ),
            "{text}"
        );
        assert!(
            text.contains(
                "\n  and 3 more\nTo confirm everything at once: holdfast confirm tenants.example.com/acme --cascade\n"
            ),
            "{text}"
        );
        assert_eq!(text.matches("kubectl annotate").count(), 5);
    }

    #[test]
    fn any_name_comes_back_whole_from_the_command_and_no_reason_adds_a_line() {
        let alphabet: Vec<char> = "a-:$`'\"\\ ;&|*!#()é\u{1b}".chars().collect();
        for seed in 0..500 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let name: String = (0..random.usize(1..12)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let mut role = object("clusterroles.rbac.authorization.k8s.io", &name).protected("true");
            role.metadata.annotations.reason = Some(format!("{name}\n  kubectl delete"));
            let text = deny(&role, &[]);
            let [prose, _, command] = text.lines().collect::<Vec<_>>()[..] else { panic!("seed {seed}: {text}") };
            assert!(!prose.contains(char::is_control), "seed {seed}");
            assert_eq!(shlex::split(command).unwrap()[3], format!("{}/{name}", role.resource), "seed {seed}");
        }
    }
}
