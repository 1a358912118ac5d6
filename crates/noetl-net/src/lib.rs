//! Listeners, authentication, TLS and telemetry.
