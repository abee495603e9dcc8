//! Lists in messages, which must stay short however long the list is.

/// Up to `most` items, and a count of the rest.
pub fn abridged(items: impl IntoIterator<Item = impl ToString>, most: usize, separator: &str) -> String {
    let mut items = items.into_iter().fuse();
    let shown = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(separator);
    match items.count() {
        0 => shown,
        rest => format!("{shown}{separator}and {rest} more"),
    }
}

/// As many as suit an Event's note.
pub fn first_few(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    abridged(items, 3, separator)
}
