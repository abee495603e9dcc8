//! How commands look. anstream drops the colours unless they go to a terminal.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;

use anstream::{eprintln, println};
use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::cluster::discovery::Catalog;
use crate::model::{GroupResource, Role};
use crate::report::causes::{Cause, Identity};

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
const STRONG: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();

/// The most objects that are spelled out for people. JSON has them all.
pub const SHOWN: usize = 40;
/// The columns that a table should fit.
pub const WIDTH: usize = 100;
/// Between the columns of a table.
pub const PADDING: usize = 3;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn json(items: &[impl Serialize]) -> anyhow::Result<()> {
    println!("{}", serde_json::to_string_pretty(&serde_json::json!({ "items": items }))?);
    Ok(())
}

pub fn error(text: impl Display) {
    eprintln!("{BAD}error:{BAD:#} {}", harmless(text));
}

pub fn warning(text: impl Display) {
    eprintln!("{DOUBTFUL}warning:{DOUBTFUL:#} {}", harmless(text));
}

pub fn note(text: impl Display) {
    eprintln!("{text}");
}

/// A message from the cluster, which may quote a name as it is, with nothing left for a terminal to act on.
pub fn harmless(text: impl Display) -> String {
    let escape = |c: char| if c.is_control() && c != '\n' { c.escape_debug().to_string() } else { c.to_string() };
    text.to_string().chars().map(escape).collect()
}

pub fn name(kind: &str, namespace: Option<&str>, name: &str) -> String {
    let namespace = namespace.map(|namespace| format!("{}/", namespace.escape_debug())).unwrap_or_default();
    format!("{} {namespace}{}", kind.escape_debug(), name.escape_debug())
}

pub fn identity(identity: &Identity) -> String {
    name(&identity.kind, identity.namespace.as_deref(), &identity.name)
}

/// What to type for `plural.group`: the plural alone if that is enough, and kubectl's short name for the longest.
pub fn short_type<'a>(catalog: &Catalog, resource: &'a str) -> &'a str {
    let name = GroupResource::from_name(resource);
    match Role::of(&name) {
        Role::Claim => "pvc",
        Role::Volume => "pv",
        Role::Definition => "crd",
        _ if catalog.resolve(&name.plural).is_some_and(|it| it.name == name) => &resource[..name.plural.len()],
        _ => resource,
    }
}

/// Aligned columns. Cells hold no tabs or line breaks.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> anyhow::Result<String> {
    padded_table(rows, PADDING)
}

pub fn padded_table(rows: impl IntoIterator<Item = Vec<String>>, padding: usize) -> anyhow::Result<String> {
    let mut table = TabWriter::new(Vec::new()).padding(padding);
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

/// Drawn on standard error, if that is a terminal, and gone when dropped.
pub fn progress(doing: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}").expect("the template is valid");
    ProgressBar::new(steps as u64).with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

#[derive(Default)]
struct Branch<'a> {
    /// An object may be both protected and safeguarded.
    why: Vec<&'a str>,
    children: BTreeMap<&'a Identity, Branch<'a>>,
}

/// The lines under a root: its blockers, each at the end of its chain.
pub fn tree(blockers: &[Cause], omitted: usize) -> Vec<String> {
    let mut root = Branch::default();
    for blocker in blockers.iter().take(SHOWN) {
        let chain = blocker.via.iter().chain([&blocker.object]).skip(1);
        chain.fold(&mut root, |branch, step| branch.children.entry(step).or_default()).why.push(&blocker.message);
    }
    let mut lines = Vec::new();
    root.draw("", &mut lines);
    let more = blockers.len().saturating_sub(SHOWN) + omitted;
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines
}

impl Branch<'_> {
    fn draw(&self, indent: &str, lines: &mut Vec<String>) {
        let stem = if self.children.is_empty() { "  " } else { "│ " };
        lines.extend(self.why.iter().map(|why| format!("{indent}{stem}{FAINT}{why}{FAINT:#}")));
        for (position, (object, branch)) in self.children.iter().enumerate() {
            let (fork, below) =
                if position + 1 == self.children.len() { ("└─", "   ") } else { ("├─", "│  ") };
            let style = if branch.why.is_empty() { Style::new() } else { STRONG };
            lines.push(format!("{indent}{fork} {style}{}{style:#}", identity(object)));
            branch.draw(&format!("{indent}{below}"), lines);
        }
    }
}
