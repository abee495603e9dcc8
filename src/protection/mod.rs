//! What is protected, and what that means for a request.

/// Where this Holdfast runs, so that it cannot lock itself out.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    pub namespace: String,
    pub webhook_configuration: String,
    pub tls_secret: String,
}

pub struct Policy;

impl Policy {
    pub fn new(_: crate::config::Protection, _: Installation) -> Self {
        Self
    }
}
