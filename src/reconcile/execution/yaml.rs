//! YAML that came out of a Secret.

use serde::de::DeserializeOwned;

/// The error gives a position and nothing else, since the parser's own message quotes the text.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    serde_saphyr::from_slice(text).map_err(|error| match error.location() {
        Some(at) => format!("it is malformed at line {}, column {}", at.line(), at.column()),
        None => "it is malformed".to_owned(),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_never_quotes_the_text() {
        let error = super::parse::<std::collections::BTreeMap<String, u8>>(b"a: 1\ntoken: hunter2").unwrap_err();
        assert_eq!(error, "it is malformed at line 2, column 8");
    }
}
