//! Holdfast as its users meet it: installed by Helm on a real control plane.

mod admission;
#[cfg(feature = "aws")]
mod aws;
mod azure;
mod chart;
mod commands;
mod execution;
mod faults;
mod layers;
mod manual;
mod quota;
mod safeguards;
pub mod sandbox;
mod undo;
