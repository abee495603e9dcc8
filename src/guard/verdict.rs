//! The answer to a request, as a value. The webhook puts it into words.

use std::borrow::Cow;
use std::sync::Arc;

use super::confirmation::Problem;
use super::policy::{LABEL, Protection, Source};
use crate::model::Object;
use crate::model::{Level, Mode};

/// Who sent a request.
#[derive(Clone, Debug, Default)]
pub struct Actor<'a> {
    pub username: Cow<'a, str>,
    pub groups: Vec<Cow<'a, str>>,
}

impl Actor<'_> {
    /// The name of the Kubernetes controller that this is. Empty when the controllers share one identity.
    pub(super) fn controller(&self) -> Option<&str> {
        let shared = (self.username == "system:kube-controller-manager").then_some("");
        self.username.strip_prefix("system:serviceaccount:kube-system:").or(shared)
    }
}

/// What a request does that needs confirming.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Delete,
    Relabel,
    RelabelNamespace,
    ChangeReclaimPolicy,
    ChangeClaim,
}

/// A protected object at stake, without a good confirmation.
#[derive(Clone, Debug)]
pub struct Blocker {
    pub object: Arc<Object>,
    pub protection: Protection,
    pub problem: Problem,
    /// How the request reaches it, from the root down. Empty when it is the request's own object.
    pub via: Vec<Arc<Object>>,
}

/// A refusal that no confirmation lifts.
#[derive(Clone, Debug, PartialEq)]
pub enum Objection {
    OwnNamespace,
    FutureConfirmation,
    /// `confirmed-by` names this other user.
    SignedForAnother(String),
    /// The confirmer of a `dual` object changes its owners.
    OwnersChangedByConfirmer,
    /// A `dual` object is confirmed while the garbage collector is waiting for it.
    Abandoned,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub act: Act,
    pub blockers: Vec<Blocker>,
    pub objection: Option<(Objection, Protection)>,
    /// The protected objects at stake whose confirmation is good.
    pub confirmed: Vec<(Arc<Object>, Protection)>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing protected is at stake.
    Allowed,
    Confirmed,
    /// Denied, but for `warn` mode.
    Warned,
    Denied,
}

impl Verdict {
    pub fn new(act: Act) -> Self {
        Self { act, blockers: Vec::new(), objection: None, confirmed: Vec::new(), warnings: Vec::new() }
    }

    /// Takes in the verdict on another part of the same request.
    pub fn merge(&mut self, other: Self) {
        self.blockers.extend(other.blockers);
        self.objection = self.objection.take().or(other.objection);
        self.confirmed.extend(other.confirmed);
        self.warnings.extend(other.warnings);
    }

    pub fn outcome(&self) -> Outcome {
        match self.refusing() {
            Some(Protection { mode: Mode::Enforce, .. }) => Outcome::Denied,
            Some(_) => Outcome::Warned,
            None if self.confirmed.is_empty() => Outcome::Allowed,
            None => Outcome::Confirmed,
        }
    }

    /// The protection that best explains the outcome.
    pub fn deciding(&self) -> Option<&Protection> {
        self.refusing().or(self.confirmed.first().map(|(_, protection)| protection))
    }

    /// The blockers behind the outcome: in a denial, those in `warn` mode are beside the point.
    pub fn deciding_blockers(&self) -> Vec<&Blocker> {
        let mode = self.refusing().map(|protection| protection.mode);
        self.blockers.iter().filter(|blocker| Some(blocker.protection.mode) == mode).collect()
    }

    fn refusing(&self) -> Option<&Protection> {
        let objecting = self.objection.iter().map(|(_, protection)| protection);
        let refusing = objecting.chain(self.blockers.iter().map(|blocker| &blocker.protection));
        refusing.min_by_key(|protection| std::cmp::Reverse(protection.mode))
    }

    /// Records an object at stake. The strictest enforced protection can deny, and the strictest of all can warn.
    pub(super) fn weigh(
        &mut self,
        object: &Arc<Object>,
        protections: &[Protection],
        check: impl Fn(Level) -> Result<(), Problem>,
        via: impl FnOnce() -> Vec<Arc<Object>>,
    ) {
        let Some(strictest) = protections.iter().max_by_key(|it| (it.level, it.mode)) else { return };
        let enforced = protections.iter().max_by_key(|it| (it.mode, it.level));
        let failing = enforced.into_iter().chain([strictest]).find_map(|it| Some((it, check(it.level).err()?)));
        match failing {
            Some((protection, problem)) => {
                self.blockers.push(Blocker {
                    object: object.clone(),
                    protection: protection.clone(),
                    problem,
                    via: via(),
                });
            }
            None => self.confirmed.push((object.clone(), strictest.clone())),
        }
    }

    pub(super) fn warn_of_odd_label(&mut self, protections: &[Protection]) {
        if let Some(Protection { source: Source::Label(value), .. }) = protections.first()
            && !matches!(value.as_str(), "true" | "dual")
        {
            self.warnings.push(format!("{LABEL}={value:?} is not true, dual or false, and protects like true"));
        }
    }
}
