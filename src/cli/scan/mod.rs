//! The pure part of `holdfast scan`. Each object is counted into a census as it is listed, and then dropped. The
//! census gives risks, which are shown on one screen, or turned into rules.

pub mod census;
pub mod ranking;
pub mod risk;
pub mod screen;
pub mod values;

#[cfg(test)]
mod tests;
