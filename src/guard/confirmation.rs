//! Confirmations: `<uid>@<time>`, and what can be wrong with one.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

use super::gardener;
use crate::model::Level;
use crate::model::Object;

/// How far ahead of ours the confirmer's clock may be.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);

/// How long after it lapsed the controllers that finish a deletion may still use a confirmation.
pub const CONTROLLER_GRACE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    Absent,
    Malformed,
    ForAnotherObject,
    InTheFuture,
    Lapsed(Timestamp),
    /// `dual`, and nobody signed it.
    Unsigned,
    /// `dual`, and the deleter signed it.
    Own,
}

impl Problem {
    /// For programs.
    pub fn code(self) -> &'static str {
        match self {
            Self::Absent => "absent",
            Self::Malformed => "malformed",
            Self::ForAnotherObject => "for-another-object",
            Self::InTheFuture => "in-the-future",
            Self::Lapsed(_) => "lapsed",
            Self::Unsigned => "unsigned",
            Self::Own => "own",
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("it has no confirmation"),
            Self::Malformed => f.write_str("its confirmation is malformed"),
            Self::ForAnotherObject => f.write_str("its confirmation is for another object"),
            Self::InTheFuture => f.write_str("its confirmation is dated in the future"),
            Self::Lapsed(at) => write!(f, "its confirmation lapsed at {at:.0}"),
            Self::Unsigned => f.write_str("its confirmation lacks holdfast.dev/confirmed-by"),
            Self::Own => f.write_str("its confirmation is your own"),
        }
    }
}

/// The annotation's value that confirms the object with `uid` from `now`.
pub fn value(uid: &str, now: Timestamp) -> String {
    format!("{uid}@{now:.0}")
}

/// When the object's own confirmation was given.
pub fn given_at(object: &Object) -> Result<Timestamp, Problem> {
    let text = object.metadata.annotations.confirmation.as_deref().ok_or(Problem::Absent)?;
    let (uid, time) = text.split_once('@').filter(|(uid, _)| !uid.is_empty()).ok_or(Problem::Malformed)?;
    let time = time.parse().map_err(|_| Problem::Malformed)?;
    if uid == object.uid() { Ok(time) } else { Err(Problem::ForAnotherObject) }
}

pub fn is_in_the_future(given: Timestamp, now: Timestamp) -> bool {
    given.duration_since(now) > CLOCK_SKEW
}

/// Who wants to use a confirmation, and when.
#[derive(Clone, Debug)]
pub struct Occasion<'a> {
    pub user: &'a str,
    pub now: Timestamp,
    pub ttl: SignedDuration,
    /// When the deletions began that this request only carries on. A confirmation that held then still holds.
    pub begun: Vec<Timestamp>,
    /// How long after it lapsed a confirmation still holds for this user.
    pub grace: SignedDuration,
}

impl<'a> Occasion<'a> {
    pub fn new(user: &'a str, now: Timestamp, ttl: SignedDuration) -> Self {
        Self { user, now, ttl, begun: Vec::new(), grace: SignedDuration::ZERO }
    }

    pub fn check(&self, object: &Object, level: Level) -> Result<(), Problem> {
        if level == Level::Gardener {
            return gardener::check(object);
        }
        let given = given_at(object)?;
        if is_in_the_future(given, self.now) {
            return Err(Problem::InTheFuture);
        }
        let lapses = given.saturating_add(self.ttl).unwrap_or(Timestamp::MAX);
        // A deletion timestamp is cut to the second, and is set just after the review that admitted it.
        if self.now.duration_since(lapses) >= self.grace && !self.begun.iter().any(|begun| *begun <= lapses) {
            return Err(Problem::Lapsed(lapses));
        }
        match (level, object.metadata.annotations.confirmed_by.as_deref()) {
            (Level::Dual, None | Some("")) => Err(Problem::Unsigned),
            (Level::Dual, Some(confirmer)) if confirmer == self.user => Err(Problem::Own),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::examples::{minutes, object};

    fn occasion() -> Occasion<'static> {
        Occasion::new("alice", minutes(0), SignedDuration::from_mins(15))
    }

    #[test]
    fn a_confirmation_holds_from_a_minute_ahead_until_its_ttl_ends() {
        let check = |at| occasion().check(&object("secrets", "a/x").confirmed(at), Level::Single);
        assert_eq!(check(2), Err(Problem::InTheFuture));
        assert_eq!([check(1), check(0), check(-14)], [Ok(()); 3]);
        assert_eq!(check(-15), Err(Problem::Lapsed(minutes(0))));
    }

    #[test]
    fn each_bad_value_has_its_own_problem() {
        let check = |text: &str| {
            let mut secret = object("secrets", "a/x");
            secret.metadata.annotations.confirmation = Some(text.replace("UID", secret.uid()));
            occasion().check(&secret, Level::Single)
        };
        for text in ["", "true", "UID", "UID@", "UID@now", "UID@2030-01-01T12:00:00", "@2030-01-01T12:00:00Z"] {
            assert_eq!(check(text), Err(Problem::Malformed), "{text:?}");
        }
        assert_eq!(check("other@2030-01-01T12:00:00Z"), Err(Problem::ForAnotherObject));
        assert_eq!(check("UID@9999-12-30T00:00:00Z"), Err(Problem::InTheFuture));
        assert_eq!(check("UID@2030-01-01T13:00:00.5+01:00"), Ok(()));
        assert_eq!(occasion().check(&object("secrets", "a/x"), Level::Single), Err(Problem::Absent));
    }

    #[test]
    fn dual_needs_another_name() {
        let secret = object("secrets", "a/x").confirmed(0);
        assert_eq!(occasion().check(&secret, Level::Dual), Err(Problem::Unsigned));
        assert_eq!(occasion().check(&secret.clone().signed("alice"), Level::Dual), Err(Problem::Own));
        assert_eq!(occasion().check(&secret.signed("bob"), Level::Dual), Ok(()));
    }
}
