//! Reading what Go and people write.

use serde::{Deserialize, Deserializer};

/// Reads null as the default: a key whose contents are all commented out, or a Go map that is nil.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
