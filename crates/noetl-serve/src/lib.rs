//! The Postgres protocol, the HTTP API and the console.
