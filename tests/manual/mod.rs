//! The README and `docs/` tell the truth.

mod links;
mod tutorial;
