//! What is protected, and what that means for a request. Everything here is a function of data and `now`.
//!
//! The [`Policy`] gives an [`Object`] its [`Protection`]s. A request puts objects at stake: a deletion through
//! the edges of a [`Graph`], an update by taking protection away. Each object at stake either has a good
//! confirmation or becomes a [`Blocker`] in the [`Verdict`].

pub mod confirmation;
pub mod deletion;
pub mod gardener;
mod policy;
pub mod update;
mod verdict;

#[cfg(test)]
pub mod examples;
#[cfg(test)]
mod simulation;

pub use policy::{Installation, LABEL, Policy, Protection, Source};
pub use verdict::{Act, Actor, Blocker, Objection, Outcome, Verdict};
