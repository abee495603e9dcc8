//! Taking deletions back. The server records; the CLI restores, with the user's own credentials.
//!
//! Each replica's [`recorder`] queues the objects whose deletion it allowed, and writes them in batches as
//! [`record`]s to the [`store`]. Replicas do not coordinate: [`history`] groups the entries into rows when they are
//! read. Two things cannot wait for the queue, and happen before the review is answered: a CRD's [`instances`] are
//! stored, and the [`keeper`] stops a [`volume`] from being erased. The leader's [`upkeep`] lets both expire.

pub mod archive;
mod eviction;
mod heartbeat;
pub mod history;
mod instances;
pub mod keeper;
mod live;
pub mod losses;
mod metrics;
pub mod record;
pub mod recorder;
pub mod restore;
mod room;
mod space;
pub mod store;
pub mod upkeep;
pub mod volume;
