//! Admission, through the real API server and its real controllers.

mod cascades;
mod deleting;
mod dual;
mod gardener;
mod inventory;
mod modes;
mod reviews;
mod uninstall;
mod visibility;
mod weakening;
mod workloads;
pub mod world;
