//! A DeployItem's timeout, spelled as Go spells it. Another spelling would bump the item's generation.

use std::fmt;
use std::str::FromStr;

use jiff::SignedDuration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeout {
    nanos: i64,
}

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let nanos = if matches!(text, "none" | "0") { Some(0) } else { nanos(text) };
        nanos.map(|nanos| Self { nanos }).ok_or_else(|| "the timeout is neither `none` nor a duration like 10m".into())
    }
}

/// Go takes a fraction on any unit and the units in any order, so each term is read on its own.
fn nanos(text: &str) -> Option<i64> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    let mut total = SignedDuration::ZERO;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
        let unit = match unit {
            "h" | "m" | "s" | "ms" | "us" | "ns" => unit,
            "µs" | "μs" => "us",
            _ => return None,
        };
        number.contains(|c: char| c.is_ascii_digit()).then_some(())?;
        total = total.checked_add(format!("0{}{unit}", number.trim_end_matches('.')).parse().ok()?)?;
        rest = tail;
        if rest.is_empty() {
            return i64::try_from(total.as_nanos()).ok().map(|n| if text.starts_with('-') { -n } else { n });
        }
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MINUTE: u64 = 60_000_000_000;
        let decimal = |nanos: u64, unit: u64| nanos as f64 / unit as f64;
        let sign = if self.nanos < 0 { "-" } else { "" };
        let nanos = self.nanos.unsigned_abs();
        let (minutes, seconds) = (nanos / MINUTE, decimal(nanos % MINUTE, 1_000_000_000));
        match nanos {
            0 => f.write_str("none"),
            1..1_000 => write!(f, "{sign}{nanos}ns"),
            1_000..1_000_000 => write!(f, "{sign}{}µs", decimal(nanos, 1_000)),
            1_000_000..1_000_000_000 => write!(f, "{sign}{}ms", decimal(nanos, 1_000_000)),
            _ if minutes == 0 => write!(f, "{sign}{seconds}s"),
            _ if minutes < 60 => write!(f, "{sign}{minutes}m{seconds}s"),
            _ => write!(f, "{sign}{}h{}m{seconds}s", minutes / 60, minutes % 60),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_written_as_go_writes_them() {
        for (given, written) in [
            ("10m", "10m0s"),
            ("90s", "1m30s"),
            ("1.5h30m", "2h0m0s"),
            (".5s", "500ms"),
            ("1500us", "1.5ms"),
            ("30s1h", "1h0m30s"),
            ("-1m", "-1m0s"),
            ("0s", "none"),
            ("0", "none"),
            ("none", "none"),
        ] {
            assert_eq!(given.parse::<Timeout>().unwrap().to_string(), written);
        }
    }

    #[test]
    fn what_go_cannot_read_is_refused() {
        for text in ["", "10", "m", ".s", "1d", "10 m", "PT1M", "1..2s", "-", "9999999h"] {
            assert!(text.parse::<Timeout>().is_err(), "{text}");
        }
    }

    #[test]
    fn every_timeout_reads_back_as_itself() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let timeout = Timeout { nanos: random.i64(-i64::MAX..) >> random.u32(..63) };
            assert_eq!(timeout.to_string().parse(), Ok(timeout), "seed 6");
        }
    }
}
