//! What an endless source of messages must do, such as a Kafka topic.
//!
//! Its *partitions* are numbered from 0. The engine shares them among its actors on all workers, and
//! lists them again while it follows. Each actor opens its own with one [`Subscription`], and stores
//! each offset in the same checkpoint as the rows before it, so a table gets each message once.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use noetl_core::Result;
use noetl_pb::Column;

use crate::Chunk;

#[derive(Clone, Debug, Default)]
pub struct Subscription {
    pub partitions: Vec<(u32, Start)>,
    /// All the source's columns, in their order.
    pub columns: Vec<Column>,
    /// A message that cannot be read is set aside, and stops nothing.
    pub is_lenient: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    /// Where the source's options say.
    Configured,
    /// The partition has been added since the source began, so all of it is wanted.
    Beginning,
    /// The offset of an earlier [`Fetched`]. If the messages after it are gone, the read must fail.
    After(Bytes),
}

/// The next messages of a partition, or only its offset.
#[derive(Clone, Debug, Default)]
pub struct Fetched {
    pub partition: u32,
    pub chunk: Option<Chunk>,
    /// It is stored, so give it a version, as [`resume::encode`](crate::resume::encode) does.
    pub offset: Bytes,
    /// The offset as the server's own tools show it.
    pub position: u64,
    /// The age of the last message, if there are more to read.
    pub lag: Duration,
    /// The partition has now given all that it had when it was opened. The first that says so must
    /// have no later message, since a run that does not follow stops there.
    pub caught_up: bool,
    /// The engine drops the chunk if it has lately had another with this id.
    pub id: Option<Bytes>,
}

/// It never ends.
pub type Fetches = BoxStream<'static, Result<Fetched>>;

/// An HTTP request that brings messages.
#[derive(Clone, Debug, Default)]
pub struct Pushed {
    /// By names in lower case.
    pub headers: std::collections::BTreeMap<String, String>,
    pub body: Bytes,
}

/// The most that the body of a [`Pushed`] may have.
pub const MAX_PUSHED_BYTES: usize = 16 << 20;

/// Why a [`Pushed`] was not taken, with the HTTP status that says so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
}

impl Refusal {
    pub fn new(status: u16, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }
}
