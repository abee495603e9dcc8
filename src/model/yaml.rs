//! YAML that people wrote.

use anyhow::anyhow;
use serde::de::DeserializeOwned;
use serde_saphyr::{Options, UserMessageFormatter};

/// An error is one line, and leaves out the text around it, which may hold a credential.
pub fn documents<T: DeserializeOwned>(text: &str, mut options: Options) -> anyhow::Result<Vec<T>> {
    options.with_snippet = false;
    // A parser that keeps comments gives up on a block of more than 32 lines of them.
    options.emit_comments = false;
    serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| anyhow!(error.render_with_formatter(&UserMessageFormatter)))
}
