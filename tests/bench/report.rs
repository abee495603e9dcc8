//! Results beside their targets, as a Markdown table.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

pub struct Finding {
    measure: String,
    result: String,
    target: String,
    met: bool,
    detail: String,
}

impl Finding {
    /// `detail` holds the figures behind the value.
    pub fn new(measure: impl Into<String>, value: f64, unit: &str, target: Target, detail: String) -> Self {
        let (met, target) = match target {
            Target::AtLeast(least) => (value >= least, format!("≥ {least}{unit}")),
            Target::AtMost(most) => (value <= most, format!("≤ {most}{unit}")),
        };
        let decimals = if value.fract() == 0.0 { 0 } else { 2 };
        Self { measure: measure.into(), result: format!("{value:.decimals$}{unit}"), target, met, detail }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { measure, result, target, met, detail } = self;
        write!(f, "| {measure} | {result} | {target} | {} | {detail} |", if *met { "yes" } else { "**no**" })
    }
}

pub fn print(findings: &[Finding]) {
    println!("\n| Measure | Result | Target | Met | Detail |\n|---|---|---|---|---|");
    findings.iter().for_each(|finding| println!("{finding}"));
}

pub fn median(samples: &[Duration]) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort();
    sorted[sorted.len() / 2]
}
