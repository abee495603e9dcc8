//! The label that protects an object.

pub const LABEL: &str = "holdfast.dev/protected";

/// Whether a key was probably meant to be [`LABEL`], or is.
pub fn resembles_the_label(key: &str) -> bool {
    key.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("hold")) && key.to_ascii_lowercase().contains("prot")
}
