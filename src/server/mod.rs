//! Listeners, certificates and health.
