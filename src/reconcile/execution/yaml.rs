//! YAML that came out of a Secret.

use serde::de::DeserializeOwned;
use serde_saphyr::Error;

const NODE_LIMIT: usize = 250_000;
const DEPTH_LIMIT: usize = 64;

/// The error gives a position and nothing else, since the parser's own message quotes the text.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    // Aliases repeat what they name, so a few kilobytes could fill the memory.
    let budget = serde_saphyr::budget! {
        max_nodes: NODE_LIMIT.min(text.len() / 2 + 16),
        max_total_scalar_bytes: 8 * text.len() + 64,
        max_depth: DEPTH_LIMIT,
    };
    let options = serde_saphyr::options! { budget: budget, emit_comments: false };
    serde_saphyr::from_slice_with_options(text, options).map_err(|error| match error.location() {
        _ if is_over_budget(&error) => {
            format!("it has over {NODE_LIMIT} values, over {DEPTH_LIMIT} levels, or aliases that multiply its size")
        }
        Some(at) => format!("it is malformed at line {}, column {}", at.line(), at.column()),
        None => "it is malformed".to_owned(),
    })
}

fn is_over_budget(error: &Error) -> bool {
    match error.without_snippet() {
        Error::AliasError { error, .. } => is_over_budget(error),
        error => matches!(error, Error::Budget { .. }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn aliases_may_repeat_a_value_but_not_multiply_the_text() {
        let parse = |text: &str| super::parse::<Value>(text.as_bytes());
        assert_eq!(parse("a: &x {k: v}\nb: *x"), Ok(json!({"a": {"k": "v"}, "b": {"k": "v"}})));
        let dense = json!({"a": vec![0; 10_000]});
        assert_eq!(parse(&dense.to_string()), Ok(dense));
        for repeated in ["x".repeat(10_000), json!(vec![[0; 0]; 1000]).to_string()] {
            let problem = parse(&format!("a: &x {repeated}\nb: [{}]", "*x, ".repeat(90))).unwrap_err();
            assert!(problem.contains("aliases that multiply"), "{problem}");
        }
    }

    #[test]
    fn an_error_never_quotes_the_text() {
        let error = super::parse::<std::collections::BTreeMap<String, u8>>(b"a: 1\ntoken: hunter2").unwrap_err();
        assert_eq!(error, "it is malformed at line 2, column 8");
    }
}
