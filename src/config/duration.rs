//! A length of time as people write it: `90s`, `15m`, `1h30m`.

use std::fmt;
use std::str::FromStr;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer, de::Error};

/// Never negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
#[cfg_attr(test, schemars(extend(
    "minLength" = 2,
    "pattern" = "^([0-9]{1,6}h)?([0-9]{1,8}m)?([0-9]{1,9}s)?([0-9]{1,9}ms)?$",
)))]
pub struct Duration(#[cfg_attr(test, schemars(with = "String"))] SignedDuration);

impl Duration {
    pub const fn from_mins(minutes: u32) -> Self {
        Self(SignedDuration::from_mins(minutes as i64))
    }

    /// For arithmetic on timestamps.
    pub fn signed(self) -> SignedDuration {
        self.0
    }

    /// For timers.
    pub fn unsigned(self) -> std::time::Duration {
        self.0.unsigned_abs()
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<SignedDuration>() {
            Ok(duration) if !duration.is_negative() => Ok(Self(duration)),
            _ => Err(format!("{text:?} is not a duration in h, m and s, such as 15m or 1h30m")),
        }
    }
}

impl TryFrom<String> for Duration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

pub fn positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    match Duration::deserialize(deserializer)? {
        duration if duration.0.is_zero() => Err(D::Error::custom("the duration must be longer than zero")),
        duration => Ok(duration),
    }
}
