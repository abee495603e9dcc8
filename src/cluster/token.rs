//! A bearer token that is renewed when it expires.

use std::path::Path;

use anyhow::Context;
use http::header::{AUTHORIZATION, HeaderValue};
use jiff::{SignedDuration, Timestamp};
use kube::config::AuthInfo;
use parking_lot::Mutex;

/// How long until a token's file is read again, or a renewal that failed is tried again.
const RETRY: SignedDuration = SignedDuration::from_mins(1);

pub struct Token {
    header: HeaderValue,
    expires: Timestamp,
}

pub struct Bearer {
    current: Mutex<Token>,
    renew: Box<dyn Fn() -> anyhow::Result<Token> + Send + Sync>,
}

impl Token {
    pub fn new(text: &str, expires: Timestamp) -> anyhow::Result<Self> {
        let header = HeaderValue::try_from(format!("Bearer {}", text.trim()));
        let mut header = header.context("the token has a line break or a control character in it")?;
        header.set_sensitive(true);
        Ok(Self { header, expires })
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(|text| Self::new(&text, Timestamp::now() + RETRY))
            .with_context(|| format!("cannot use the tokenFile {}", path.display()))
    }
}

impl Bearer {
    pub fn new(first: Token, renew: impl Fn() -> anyhow::Result<Token> + Send + Sync + 'static) -> Self {
        Self { current: Mutex::new(first), renew: Box::new(renew) }
    }

    /// Takes the `tokenFile` over from kube, which would send the file's last newline as part of the token.
    pub fn take_file(user: &mut AuthInfo) -> anyhow::Result<Option<Self>> {
        let Some(path) = user.token_file.take().filter(|path| !path.is_empty() && user.token.is_none()) else {
            return Ok(None);
        };
        // kube prefers the file to a plugin, and so would never have run it.
        user.exec = None;
        let read = move || Token::read(path.as_ref());
        Ok(Some(Self::new(read()?, read)))
    }

    /// If the token cannot be renewed, the old one is sent, and the API server says whether it still holds.
    pub fn authorize<B>(&self, mut request: http::Request<B>, now: Timestamp) -> http::Request<B> {
        let mut current = self.current.lock();
        if current.expires <= now {
            match (self.renew)() {
                Ok(renewed) => *current = renewed,
                Err(_) => current.expires = now + RETRY,
            }
        }
        request.headers_mut().insert(AUTHORIZATION, current.header.clone());
        request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_is_trimmed_and_read_again_and_may_then_go() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "first\n").unwrap();
        let mut user = AuthInfo { token_file: Some(file.path().display().to_string()), ..AuthInfo::default() };
        let bearer = Bearer::take_file(&mut user).unwrap().unwrap();
        let start = Timestamp::now();
        let sent = |minutes: i32| {
            bearer.authorize(http::Request::new(()), start + RETRY * minutes).headers()[AUTHORIZATION].clone()
        };

        std::fs::write(&file, " second\r\n").unwrap();
        assert_eq!(sent(-1), "Bearer first");
        assert_eq!(sent(2), "Bearer second");
        drop(file);
        assert_eq!(sent(100), "Bearer second");
    }
}
