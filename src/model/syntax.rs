//! What Kubernetes accepts as a name or a label.

/// The longest label value.
pub const LABEL_LIMIT: usize = 63;

/// As a namespace's name is.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= LABEL_LIMIT && is_lowercase_word(text)
}

/// A DNS subdomain, as most objects' names are.
pub fn is_object_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_lowercase_word)
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || text.len() <= LABEL_LIMIT && is_word(text, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}

fn is_lowercase_word(text: &str) -> bool {
    is_word(text, |c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

fn is_word(text: &str, allowed: fn(char) -> bool) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(edge) && text.ends_with(edge) && text.chars().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert!(is_dns_label("a-0") && !["", "a.b", "A", "-a", &"a".repeat(64)].into_iter().any(is_dns_label));
        assert!(is_label_value("") && is_label_value("My_Item") && !is_label_value("_a"));
    }
}
