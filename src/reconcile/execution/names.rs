//! What Kubernetes accepts as a name or a label, and the names that Landscaper derives.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

/// The longest label value.
pub const LABEL_LIMIT: usize = 63;

/// A DNS subdomain, as most objects' names are.
pub fn is_object_name(text: &str) -> bool {
    let is_part = |part| is_word(part, |c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    text.len() <= 253 && text.split('.').all(is_part)
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || text.len() <= LABEL_LIMIT && is_word(text, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}

fn is_word(text: &str, allowed: fn(char) -> bool) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(edge) && text.ends_with(edge) && text.chars().all(allowed)
}

/// How Landscaper refers to an Execution in the labels of its exports.
pub fn export_source(execution: &str) -> String {
    format!("Exec.{execution}")
}

/// The installation controller computes this name too, and ignores `status.exportRef`.
pub fn data_object(execution: &str) -> String {
    hashed(&format!("{}/", export_source(execution)))
}

/// A name of the shape that `generateName` gives, but the same for the same `seed`.
pub fn generated(prefix: &str, seed: &str) -> String {
    const SUFFIX: usize = 5;
    format!("{}{}", &prefix[..prefix.floor_char_boundary(LABEL_LIMIT - SUFFIX)], &hashed(seed)[..SUFFIX])
}

fn hashed(text: &str) -> String {
    let sum = digest(&SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes());
    data_encoding::BASE32_NOPAD.encode(sum.as_ref()).to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_objects_have_the_names_that_landscaper_computes() {
        assert_eq!(data_object("test"), "h77e4jaiejxqcur474m5snhph4wlduju");
        assert_eq!(data_object("exec-1"), "pqc5albznmuqh5cuwlo7em6zg4hkcsuu");
        assert_eq!(data_object("my-app"), "bfg5nunzkvexotcwwp3agkh66edgryz4");
    }

    #[test]
    fn names_and_labels_follow_the_api_servers_rules() {
        for name in ["a", "a-b.c", "0"] {
            assert!(is_object_name(name), "{name}");
        }
        for name in ["", "My_Item", "a-", "a..b", "a.-b", "..", "a/b", "foo:443", "é", &"a".repeat(254)] {
            assert!(!is_object_name(name), "{name}");
        }
        for key in ["a", "A_b", "example.com/A"] {
            assert!(is_label_key(key), "{key}");
        }
        for key in ["", "/a", "a/", "a/b/c", "Example.com/a", "a b", &"a".repeat(64)] {
            assert!(!is_label_key(key), "{key}");
        }
        assert!(is_label_value("") && is_label_value("My_Item") && !is_label_value("_a"));
    }

    #[test]
    fn a_generated_name_fits_a_label_wherever_its_prefix_is_cut() {
        for length in 50..64 {
            let name = generated(&format!("{}.b-c-", "a".repeat(length)), "seed");
            assert!(is_object_name(&name) && is_label_value(&name), "{name}");
        }
    }
}
