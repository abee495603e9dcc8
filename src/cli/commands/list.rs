//! `holdfast list`: protected objects of every kind, and the state of their confirmations.

use std::collections::HashSet;
use std::process::ExitCode;

use anstream::print;
use jiff::Timestamp;
use serde::Serialize;

use crate::cli::credentials::Credentials;
use crate::cli::output::{self, Format};
use crate::cli::own_release::OwnRelease;
use crate::cli::session::{self, Session};
use crate::cluster::discovery::Catalog;
use crate::guard::{confirmation, gardener};
use crate::model::{Actor, GroupResource, LABEL, Level, Mode, Object, Problem, Protection};
use crate::report::causes::Identity;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  holdfast list -n shop\n  holdfast list -A -o json")]
pub struct Args {
    /// Look in every namespace, and at cluster-scoped objects
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The output's format
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(flatten)]
    object: Identity,
    rule: String,
    confirmation: Level,
    /// `confirmed`, `terminating`, or what is wrong with the confirmation.
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    confirmed_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confirmed_until: Option<Timestamp>,
    enforcement: Enforcement,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Enforcement {
    Enforce,
    Warn,
    /// Kubernetes sends no review for this kind.
    Unenforceable,
    /// An aggregated API server decides for itself whether to call webhooks.
    MaybeUnenforceable,
    /// Holdfast's webhook configuration is gone, was edited, or the user may not read it.
    Unknown,
}

pub async fn run(args: Args, cluster: session::Args) -> anyhow::Result<ExitCode> {
    let session = Session::open(cluster).await?;
    let namespace = (!args.all_namespaces).then_some(session.namespace.as_str());
    if namespace.is_some() {
        session.require_namespace().await?;
    }
    let credentials = Credentials::of(&session).await;
    let (objects, facts) = credentials.protected(namespace).await?;
    let aggregated = aggregated_groups(&session).await;

    let (policy, now, mut rows) = (&credentials.policy, Timestamp::now(), Vec::new());
    for object in &objects {
        // The strictest of Holdfast's, and Gardener's: each has its own confirmation.
        let holdfasts = policy.protections(object, facts.graph.namespace_labels(object));
        let strictest = holdfasts.into_iter().max_by_key(|it| (it.mode, it.level));
        let protections = strictest.into_iter().chain(gardener::protection_of(policy, object));
        rows.extend(protections.map(|protection| Row::new(object, &protection, &credentials, &aggregated, now)));
    }
    if let Some(drift) = OwnRelease::find(&session).await.ok().flatten().and_then(|it| it.drift().into_iter().next()) {
        output::warning(format_args!("{drift}; see `holdfast status`"));
        let promised = rows.iter_mut().filter(|row| matches!(row.enforcement, Enforcement::Enforce));
        promised.for_each(|row| row.enforcement = Enforcement::Unknown);
    }
    rows.sort_by(|a, b| (&a.object.namespace, &a.object).cmp(&(&b.object.namespace, &b.object)));

    match (args.output, namespace) {
        (Format::Json, _) => output::json(&rows)?,
        (Format::Text, Some(namespace)) if rows.is_empty() => output::note(format_args!(
            "Nothing is protected in namespace {namespace}. To see what is at risk: holdfast scan -n {namespace}"
        )),
        (Format::Text, None) if rows.is_empty() => {
            output::note("Nothing is protected. To see what is at risk: holdfast scan -A")
        }
        (Format::Text, _) => {
            let draw = |brief| table(&rows, &session.catalog, args.all_namespaces, brief, now);
            let full = draw(false)?;
            print!(
                "{}",
                if full.lines().all(|line| line.chars().count() <= output::WIDTH) { full } else { draw(true)? }
            );
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A `brief` table leaves out who confirmed, and the column of rules if the label is all that there is.
fn table(rows: &[Row], catalog: &Catalog, namespaces: bool, brief: bool, now: Timestamp) -> anyhow::Result<String> {
    let has_modes = rows.iter().any(|row| !matches!(row.enforcement, Enforcement::Enforce));
    let has_rules = !brief || rows.iter().any(|row| row.rule != LABEL);
    let shown = [namespaces, true, has_rules, true, has_modes, true];
    let heading = ["NAMESPACE", "NAME", "RULE", "NEEDS", "MODE", "STATE"].map(str::to_owned);
    let lines = [heading].into_iter().chain(rows.iter().map(|row| row.cells(catalog, brief, now)));
    let pick = |cells: [String; 6]| cells.into_iter().zip(shown).filter_map(|(it, shown)| shown.then_some(it));
    output::padded_table(lines.map(|cells| pick(cells).collect()), if brief { 2 } else { output::PADDING })
}

/// The groups that other API servers serve, as far as the user may see.
async fn aggregated_groups(session: &Session) -> HashSet<String> {
    let Some(services) = session.catalog.get(&GroupResource::new("apiregistration.k8s.io", "apiservices")) else {
        return HashSet::new();
    };
    let foreign = session.reader(services).list(None, Some("!kube-aggregator.kubernetes.io/automanaged")).await;
    foreign.iter().flatten().filter_map(|service| Some(service.name().split_once('.')?.1.to_owned())).collect()
}

impl Row {
    fn new(
        object: &Object,
        protection: &Protection,
        credentials: &Credentials,
        aggregated: &HashSet<String>,
        now: Timestamp,
    ) -> Self {
        let ttl = credentials.policy.confirmation_ttl().signed();
        let checked = credentials.policy.check_confirmation(object, protection.level, &Actor::default(), now);
        let given =
            confirmation::given_at(object).ok().filter(|_| checked.is_ok() && protection.level != Level::Gardener);
        let annotations = &object.metadata.annotations;
        Self {
            object: object.into(),
            rule: protection.source.rule().to_owned(),
            confirmation: protection.level,
            state: match checked {
                _ if object.is_terminating() => "terminating",
                Ok(()) => "confirmed",
                Err(Problem::Absent) => "unconfirmed",
                Err(problem) => problem.code(),
            },
            confirmed_by: given.filter(|_| protection.level == Level::Dual).and(annotations.confirmed_by.clone()),
            confirmed_until: given.and_then(|given| given.checked_add(ttl).ok()),
            enforcement: match protection.mode {
                _ if object.resource.escapes_admission() => Enforcement::Unenforceable,
                _ if aggregated.contains(&object.resource.group) => Enforcement::MaybeUnenforceable,
                _ if credentials.assumed.is_some() => Enforcement::Unknown,
                Mode::Enforce => Enforcement::Enforce,
                Mode::Warn => Enforcement::Warn,
            },
            reason: annotations.reason.clone(),
        }
    }

    fn cells(&self, catalog: &Catalog, brief: bool, now: Timestamp) -> [String; 6] {
        let left = self.confirmed_until.map(|until| (until.duration_since(now).as_secs() + 30) / 60);
        let state = match (left, self.confirmed_by.as_ref().filter(|_| !brief)) {
            (Some(minutes), Some(user)) if self.state == "confirmed" => {
                format!("confirmed by {}, {minutes}m", user.escape_debug())
            }
            (Some(minutes), None) if self.state == "confirmed" => format!("confirmed, {minutes}m"),
            _ => self.state.to_owned(),
        };
        [
            self.object.namespace.clone().unwrap_or_default(),
            format!("{}/{}", output::short_type(catalog, &self.object.resource), self.object.name.escape_debug()),
            if self.rule == LABEL { "(label)" } else { &self.rule }.to_owned(),
            self.confirmation.to_string(),
            self.enforcement.to_string(),
            state,
        ]
    }
}

impl std::fmt::Display for Enforcement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
