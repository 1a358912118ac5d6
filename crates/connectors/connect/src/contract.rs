//! What a source and a sink must do.
//!
//! A source is read in two stages: one sequential reader cuts the input into [`Chunk`]s without
//! parsing it, and any number of [`Decoder`](crate::Decoder)s turn those into columns. A sink is
//! handed the net changes of one committed epoch at a time.

use arrow::record_batch::RecordBatch;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{future::BoxFuture, stream::BoxStream};
use noetl_core::{Epoch, Error, Result};
use noetl_proto::Column;

use crate::{Chunk, Delivery, Mode, Variables};

#[derive(Clone, Debug)]
pub enum Piece {
    Data {
        chunk: Chunk,
        /// Opens the read after this chunk.
        resume: Bytes,
        /// False inside a CDC transaction, where no barrier may fall.
        boundary: bool,
    },
    /// For CDC: the read has everything that existed when it was opened. It is repeated as the
    /// position advances while idle.
    CaughtUp { resume: Bytes },
}

pub type Pieces = BoxStream<'static, Result<Piece>>;

#[async_trait]
pub trait Source: Send + Sync {
    /// The columns, inferred from a sample; none if there is nothing to infer from.
    async fn discover(&self, variables: &Variables) -> Result<Vec<Column>>;

    /// Starts one sequential read, or goes on after a piece. Input that has changed since that
    /// piece is refused.
    async fn open(&self, variables: &Variables, resume: Option<Bytes>) -> Result<Pieces>;

    /// If not, the worker spools the whole read before it uses any of it.
    fn resumable(&self) -> bool;

    /// For CDC: everything up to this piece is durable.
    async fn acknowledge(&self, _resume: Bytes) -> Result<()> {
        Ok(())
    }

    /// For CDC: the pipeline is dropped, so free what the server keeps for it.
    async fn release(&self) -> Result<()> {
        Ok(())
    }
}

/// The net changes of one epoch, in an order that is the same on a repeat.
#[derive(Clone, Debug)]
pub struct SinkBatch {
    /// Made of the incarnation and the epoch, so the same on a repeat.
    pub name: String,
    pub epoch: Epoch,
    pub rows: RecordBatch,
    /// Each is +1 or -1. In upsert mode there is one row a key, to upsert or delete. In append
    /// mode retractions come first.
    pub weights: Vec<i64>,
    /// The source rows to run `pop` for, together with this batch.
    pub pop: Option<RecordBatch>,
}

#[derive(Clone, Debug)]
pub struct SinkSetup {
    pub columns: Vec<Column>,
    pub key: Option<Vec<u32>>,
    pub mode: Mode,
    pub delivery: Delivery,
    /// Tells this sink from any other, and from itself before a rebuild.
    pub incarnation: String,
}

/// The worker retries an `Unavailable` error. Any other stops the sink, and names the row.
#[async_trait]
pub trait Sink: Send {
    /// Connects, and creates the target if it is missing.
    async fn prepare(&mut self) -> Result<()>;

    /// Delivers one whole epoch. Epochs rise, but any may be repeated.
    async fn write(&mut self, batch: &SinkBatch) -> Result<()>;

    /// For file and bucket sinks in upsert mode: swaps the target, atomically, for one that holds
    /// these rows. It returns their number. Await `confirm` between writing the rows and the swap:
    /// it fails if another worker has taken the sink over.
    async fn replace(
        &mut self,
        _rows: BoxStream<'static, Result<RecordBatch>>,
        _confirm: BoxFuture<'_, Result<()>>,
    ) -> Result<u64> {
        Err(Error::internal("this sink takes changes, and cannot rewrite its target"))
    }
}
