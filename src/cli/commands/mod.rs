//! One file for each command.

pub mod check;
pub mod confirm;
pub mod gc;
pub mod list;
pub mod serve;
