//! Listeners, authentication, TLS and telemetry, shared by every role.

mod channel;
mod grpc;
mod http_server;
mod listener;
mod nats;
pub mod scram;
mod security;
mod telemetry;
mod tls;

pub use channel::{CallMetadata, Channel, probe, version_of};
pub use grpc::serve_grpc;
pub use http_server::{Ready, serve_http};
pub use nats::{connect_nats, ensure_stream, nats_of_settings, nats_servers};
pub use security::{Caller, Security};
pub use telemetry::{Guard, init_telemetry, set_parent, traceparent};
use tokio::signal::unix::{SignalKind, signal};

/// The largest request from a client, or buffered HTTP body.
pub const MAX_MESSAGE_BYTES: usize = 64 * 1024 * 1024;

/// The largest message of rows that a worker sends. Batches are split to far less, but a single row
/// cannot be, and Arrow holds values of up to this size.
pub const MAX_BATCH_BYTES: usize = i32::MAX as usize;

/// Metadata on the refusal of a meta member that does not lead: the leader's address, or nothing.
pub const LEADER_METADATA: &str = "noetl-leader";

/// Metadata that names one logical call, so that meta applies it once however often it is sent.
pub const REQUEST_METADATA: &str = "noetl-request";

/// HTTP/2 windows wide enough that a batch of rows does not wait for acknowledgements.
const STREAM_WINDOW_BYTES: u32 = 8 * 1024 * 1024;
const CONNECTION_WINDOW_BYTES: u32 = 256 * 1024 * 1024;

/// Resolves at SIGINT or SIGTERM. The handlers are installed by the call, not by the first poll.
pub fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    let signals = signal(SignalKind::interrupt()).ok().zip(signal(SignalKind::terminate()).ok());
    async move {
        match signals {
            Some((mut interrupt, mut terminate)) => tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            },
            // The default action, which ends the process, is still in place.
            None => std::future::pending().await,
        }
    }
}
