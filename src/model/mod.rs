//! The data that every other module speaks in. Nothing here does I/O.

mod graph;
mod json;
mod object;
mod protection;
mod resource;
mod safeguard;
pub mod syntax;

pub use graph::Graph;
pub use json::or_default;
pub use object::{Annotations, Claim, Labels, Metadata, Object, Owner, Role, Volume, parse_bool};
pub use protection::{Level, Mode};
pub use resource::GroupResource;
pub use safeguard::Safeguard;
