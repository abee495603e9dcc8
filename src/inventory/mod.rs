//! What is protected, and what reaches it.
//!
//! Watches keep an `index` of protected objects and their ancestors. It only says where to look: a review that may
//! reach something protected reads those objects [live](Live), so no decision rests on a stale label or confirmation.

mod contents;
mod definitions;
mod follower;
mod handle;
mod health;
mod index;
mod live;
mod shared;
mod sought;
mod watch;

pub use handle::Inventory;
pub use live::{Live, gap};
