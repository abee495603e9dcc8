//! AWS garbage collection: the real SDK, through a fault proxy, against moto.

mod capa;
mod cloud;
mod command;
mod faults;
mod identities;
mod proxy;
mod reconciler;
mod standalone;

const MANUAL: &str = include_str!("../../docs/reconcilers/aws-gc.md");
