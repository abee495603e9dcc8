//! The serving certificate: where it comes from, and how it is replaced without a restart.
//!
//! A source, `files` or `managed`, checks a pair and hands it to [`Tls`]. New connections get the
//! new pair; open ones are left alone.

pub mod files;
mod issue;
pub mod managed;
mod plan;
mod stored;
#[cfg(test)]
mod tests;
mod tls;
mod x509;

pub use tls::Tls;
