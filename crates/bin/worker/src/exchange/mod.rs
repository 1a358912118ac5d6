//! Carries edges between workers. All those from one worker to another share one gRPC stream.
//!
//! The receiver grants an edge a credit for each message that its actor's channel has taken. So a
//! slow actor holds back only its own edge, and the stream itself never waits for one.

mod receive;
mod send;

use noetl_core::{Error, ErrorKind};

pub(crate) use self::{receive::receive_edges, send::Peers};

/// The most messages of one edge that are on their way.
const CREDITS: u32 = 4;

fn closed_by_peer() -> Error {
    Error::unavailable("the other worker closed it")
}

/// A message that is too large would be so again. Anything else may pass with a new deployment.
fn exchange_failure(error: Error) -> Error {
    let kind = match error.kind() {
        ErrorKind::Exhausted => ErrorKind::Exhausted,
        _ => ErrorKind::Unavailable,
    };
    error.with_kind(kind).context("an exchange between workers broke")
}
