//! `holdfast gc aws`: the plan or the result on standard output, progress on standard error.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anstream::{print, println};
use anyhow::Context;
use serde::Serialize;

use super::args::AwsArgs;
use crate::cli::output::{self, BAD, DOUBTFUL, Format, GOOD};
use crate::cluster::backoff::Backoff;
use crate::reconcile::aws::{
    Account, AwsError, ControlPlane, Login, Plan, PlannedAction, PlannedResource, SweepResult, TargetCluster, Tasks,
    plan, snapshot, sweep,
};

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));

#[derive(Serialize)]
struct Report<'a> {
    cluster: &'a str,
    region: &'a str,
    vpc: &'a str,
    /// The last snapshot found nothing to delete or to wait for.
    complete: bool,
    refusal: Option<String>,
    resources: Vec<Row>,
}

#[derive(Clone, Serialize)]
struct Row {
    action: &'static str,
    kind: &'static str,
    id: String,
    name: String,
    reason: String,
    #[serde(skip)]
    label: String,
}

impl Row {
    fn planned(PlannedResource { resource, action, revoke, .. }: &PlannedResource) -> Self {
        let (action, reason) = match action {
            PlannedAction::Delete if revoke.is_empty() => ("delete", "the cluster's own".to_owned()),
            PlannedAction::Delete => {
                let mut groups: Vec<_> = revoke.iter().map(|rule| rule.group.as_str()).collect();
                groups.dedup();
                ("delete", format!("the cluster's own; revokes the rules that name it in {}", groups.join(", ")))
            }
            PlannedAction::Wait(why) => ("waiting", why.clone()),
            PlannedAction::Blocked(why) => ("blocked", why.clone()),
            PlannedAction::Spare(why) => ("spare", why.to_string()),
        };
        let (kind, id, name) = (resource.kind.as_str(), resource.id.clone(), resource.name.clone());
        Self { action, kind, id, name, reason, label: resource.label() }
    }

    fn cells(&self) -> Vec<String> {
        [self.action, self.kind, &self.label, &self.reason].map(printable).to_vec()
    }

    fn attempted(self, outcome: &SweepResult) -> Self {
        match outcome {
            SweepResult::Deleted => Self { action: "deleted", ..self },
            SweepResult::Skipped(_) => Self { action: "blocked", reason: outcome.to_string(), ..self },
            SweepResult::Failed(_) => Self { action: "failed", reason: outcome.to_string(), ..self },
        }
    }
}

pub async fn run(args: AwsArgs) -> anyhow::Result<ExitCode> {
    let target = TargetCluster {
        cluster: args.cluster.clone(),
        region: args.region.clone(),
        vpc: Some(args.vpc.clone()),
        control_plane: ControlPlane::Unknown,
        tasks: Tasks::all(args.delete_volumes),
        has_namesake: false,
        provider_name: None,
        account_is_chosen: true,
    };
    let (account, first) = look(&target).await.context("nothing was deleted, because AWS cannot be read")?;
    let (last, resources) = if args.delete {
        collect(&target, account, first, args.timeout.unsigned()).await?
    } else {
        let rows = first.entries.iter().map(Row::planned).collect();
        (first, rows)
    };
    let (cluster, region, vpc) = (&*args.cluster, &*args.region, &*args.vpc);
    let report = Report { cluster, region, vpc, complete: last.is_clean(), refusal: last.refusal, resources };
    match args.output {
        Format::Json => println!("{}", serde_json::to_string_pretty(&report)?),
        Format::Text if report.resources.is_empty() => {}
        Format::Text => {
            let heading = ["ACTION", "KIND", "RESOURCE", "WHY"].map(str::to_owned).to_vec();
            print!("{}", output::table([heading].into_iter().chain(report.resources.iter().map(Row::cells)))?);
        }
    }
    output::note(summary(&report, args.delete));
    Ok(ExitCode::from(u8::from(report.refusal.is_some() || (args.delete && !report.complete))))
}

async fn look(target: &TargetCluster) -> Result<(Account, Plan), AwsError> {
    output::note(format_args!("Looking for what {} left in {}", printable(&target.cluster), target.region));
    let account = Account::open(&target.region, Login::default()).await?;
    let snapshot = snapshot(&account, target).await?;
    if let Some(failure) = &snapshot.tagging_failure {
        output::warning(format_args!("using Describe calls alone: {}", printable(failure)));
    }
    if !target.is_seen_in(&snapshot.resources) {
        output::warning("the VPC is not in this account and region: it is deleted, or the credentials are for another");
    }
    Ok((account, plan(target, &snapshot)))
}

/// Runs passes until one is clean, only a person can help, or time is up. Returns the last plan.
async fn collect(
    target: &TargetCluster,
    mut account: Account,
    mut plan: Plan,
    timeout: Duration,
) -> anyhow::Result<(Plan, Vec<Row>)> {
    let started = Instant::now();
    let (mut attempts, mut setbacks) = (BTreeMap::new(), 0);
    while !plan.is_clean() && plan.refusal.is_none() {
        let rows: BTreeMap<_, _> =
            plan.doomed().map(|entry| (entry.resource.id.clone(), Row::planned(entry))).collect();
        let mut may_pass = plan.entries.iter().any(|entry| matches!(entry.action, PlannedAction::Wait(_)));
        let mut progressed = false;
        let progress = output::progress("Deleting", rows.len());
        sweep(&account, &plan, |resource, outcome| {
            progress.inc(1);
            progress.suspend(|| output::note(printable(&format!("{resource}: {outcome}"))));
            let row = rows[&resource.id].clone().attempted(&outcome);
            let before = attempts.insert((resource.kind, resource.id.clone()), row);
            // AWS may go on listing what it has deleted. Deleting that again is waiting, not progress.
            progressed |= outcome == SweepResult::Deleted && before.is_none_or(|row| row.action != "deleted");
            may_pass |= outcome == SweepResult::Deleted || outcome.is_worth_retrying();
        })
        .await;
        drop(progress);
        if !may_pass {
            break;
        }
        let left = timeout.saturating_sub(started.elapsed());
        if !progressed {
            setbacks += 1;
            tokio::time::sleep(RETRY.after(setbacks).min(left)).await;
        }
        (account, plan) = loop {
            match look(target).await {
                Err(failure) if failure.is_worth_retrying() && started.elapsed() < timeout => {
                    output::warning(printable(&failure.to_string()));
                    setbacks += 1;
                    tokio::time::sleep(RETRY.after(setbacks)).await;
                }
                looked => break looked.context("the sweep is unfinished, because AWS cannot be read")?,
            }
        };
        if left.is_zero() {
            break;
        }
    }

    // What the last plan lists is still there. Whatever else was attempted is gone, by whoever's hand.
    let mut rows = BTreeMap::new();
    for entry in &plan.entries {
        let key = (entry.resource.kind, entry.resource.id.clone());
        let attempt = attempts.remove(&key).filter(|_| entry.action == PlannedAction::Delete);
        rows.insert(key, attempt.unwrap_or_else(|| Row::planned(entry)));
    }
    rows.extend(attempts.into_iter().filter(|(_, row)| row.action == "deleted"));
    Ok((plan, rows.into_values().collect()))
}

fn summary(report: &Report, deleting: bool) -> String {
    let count = |action| report.resources.iter().filter(|row| row.action == action).count();
    let (doomed, deleted, spared) = (count("delete"), count("deleted"), count("spare"));
    let held = report.resources.len() - doomed - deleted - spared;
    match &report.refusal {
        Some(why) => format!("{BAD}Refused:{BAD:#} {}.", printable(why)),
        None if report.resources.is_empty() => {
            format!("Nothing in {} is tagged for {}.", report.region, printable(report.cluster))
        }
        None if !deleting && doomed == 0 => format!("Nothing to delete, {held} blocked, {spared} spared."),
        None if !deleting => format!("{doomed} to delete, {held} blocked, {spared} spared. Add --delete to go ahead."),
        None if report.complete => {
            format!("{deleted} deleted, {spared} spared. {GOOD}Nothing is left to delete.{GOOD:#}")
        }
        None => format!(
            "{deleted} deleted, {held} left, {spared} spared. {DOUBTFUL}Not finished:{DOUBTFUL:#} run this again."
        ),
    }
}

/// Tags and descriptions are anybody's text, and must not steer a terminal or split a row.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}
