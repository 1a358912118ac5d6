//! What a source must do.
//!
//! A *read* is one pass over a source: an execution makes one, and one more for each poll, each pass
//! of a drain and each parent of a `for_each`. For a read, the engine
//!
//! 1. asks the [`Source`] for its [`Split`]s;
//! 2. opens each at its stored *offset*, or at its start, and takes [`Piece`]s from it. A piece has a
//!    [`Chunk`] of whole records that are not parsed yet, and the offset that follows them;
//! 3. has any number of [`Decoder`]s turn the chunks into columns, in parallel;
//! 4. stores each split's offset in the same checkpoint as the rows before it.
//!
//! After a crash the engine opens each split at its last stored offset, so a table gets each record
//! exactly once. One actor reads all of a source's splits, unless [`Source::share_inputs`] spreads
//! the work. An endless source is read through [`Source::subscribe`] or [`Source::capture`].
//!
//! After an `Unavailable` error the engine opens the splits again: for a minute, or under `--follow`
//! without end. Any other error fails the execution, unless it follows and the source has worked
//! before. So read credentials in [`Source::open`], where a changed one is found.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use noetl_core::{Error, Result};
use noetl_options::Report;
use noetl_pb::Column;
use serde::{Deserialize, Serialize};

use crate::{
    CapturedTable, ChangeStream, Chunk, ColumnSpec, DecodeOptions, Decoder, Environment, Fetches,
    Obstacle, Pushed, Refusal, Subscription, Variables,
};

/// The options of a source. No method here does I/O.
pub trait SourceConnector: Send + Sync {
    fn capabilities(&self) -> SourceCapabilities;

    /// Reports what is wrong across keys. Each key has been checked by itself.
    fn check(&self, _report: &mut Report<'_>) {}

    /// Names the server that its credential leads to, if that is up to the credential. A step keeps
    /// its state through a change of `auth` only if this stays the same.
    fn server(&self, _environment: &Environment) -> Result<Option<String>> {
        Ok(None)
    }

    /// For [`Envelope::Changes`]: the options, beside `auth`, that belong to the reader, and so must
    /// be the same in all its sources.
    fn reader_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Many reads may share what it returns, also at the same time.
    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>>;

    /// A parser of its chunks that gives just these columns. By default it reads the chunks that
    /// `noetl_format` makes.
    fn decoder(&self, columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
        noetl_format::decoder(columns, options)
    }
}

/// What a source can do. The default is a bounded, remote source of rows that cannot resume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceCapabilities {
    /// Each read goes on from the last one's offsets, even in a later execution. A bounded source
    /// starts each read from the beginning.
    pub endless: bool,
    /// Its messages come in requests, through [`Source::receive`]. It has one partition, and a
    /// checkpoint follows each message at once.
    pub pushed: bool,
    /// A split can be opened at an offset. If not, the engine stores a whole read before it uses
    /// any of it.
    pub resumable: bool,
    /// It is a list of files or objects, and has [`Source::end_of_last_read`].
    pub has_inputs: bool,
    /// It may have several, and has [`Source::share_inputs`].
    pub has_many_inputs: bool,
    /// It limits its own rate, so all the reads of a `for_each` must share one [`Source`].
    pub rate_limited: bool,
    /// It retries by itself, so without `--follow` the engine takes each of its errors as final.
    pub retries: bool,
    pub envelope: Envelope,
    pub replay: Replay,
    pub discovery: Discovery,
}

/// What a record means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Envelope {
    /// A row.
    #[default]
    Rows,
    /// A row to upsert, or a key to delete. Only a table with a key may read the source.
    Upserts,
    /// An insert, update, delete or truncate of a keyed table. The decoder adds the columns
    /// `_unchanged` and `_op`, chunks stay in order, and only a table may read the source. It is
    /// read through [`Source::capture`].
    Changes,
}

/// Where `--replay` gets the source's rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replay {
    /// From the source.
    #[default]
    Reread,
    /// From the chunks that the engine recorded in the last execution.
    Recorded,
    /// It cannot.
    Unsupported,
}

/// What [`Source::discover`] costs and gives, which decides when it is called.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Discovery {
    /// A sample, with no network. `noetl validate` and replays take one too.
    LocalSample,
    /// A sample, taken by each execution that may need it.
    #[default]
    Sample,
    /// A sample that uses up a quota, so an unedited source is not asked again.
    CostlySample,
    /// The declared types, cheaply. Each execution asks, which shows a wrong address at once.
    Exact,
}

#[async_trait]
pub trait Source: Send + Sync {
    /// What its rows are like. There are no columns if there is nothing to infer them from.
    async fn discover(&self, variables: &Variables) -> Result<Discovered>;

    /// The parts of one read, each with an id of its own. They are read in this order.
    async fn splits(&self, _variables: &Variables) -> Result<Vec<Split>> {
        Ok(vec![Split::default()])
    }

    /// Reads a split from its start, or from the offset of one of its pieces. If the input has
    /// changed so that the offset means something else, it must fail. The stream may end only when
    /// the split has: a table deletes the rows that a finished read did not return.
    ///
    /// A row is known by its position, so the chunks of two splits must not share any.
    async fn open(
        &self,
        _variables: &Variables,
        _split: &Split,
        _offset: Option<Bytes>,
    ) -> Result<Pieces> {
        Err(Error::internal("an endless source has no splits to open"))
    }

    /// The offset after the last read that it finished, if all that that read gave is still the same
    /// and comes first. Opened there, it gives only what is new.
    async fn end_of_last_read(&self, _variables: &Variables) -> Result<Option<Bytes>> {
        Ok(None)
    }

    /// As [`Self::open`], but each chunk is a *share*: it only names some inputs, for any worker to read.
    /// Its context is the offset after the last share.
    async fn share_inputs(&self, _variables: &Variables, _offset: Option<Bytes>) -> Result<Pieces> {
        Err(Error::internal("the source has no inputs to share"))
    }

    /// Fails if an input has changed since the shares that have this context were made.
    async fn check_shares(&self, _variables: &Variables, _context: Bytes) -> Result<()> {
        Ok(())
    }

    /// As [`Self::open`], for the inputs of one share.
    async fn open_share(
        &self,
        _variables: &Variables,
        _share: Chunk,
        _offset: Option<Bytes>,
    ) -> Result<Pieces> {
        Err(Error::internal("the source has no inputs to share"))
    }

    /// For an endless source of messages: how many partitions it has now.
    async fn partitions(&self) -> Result<u32> {
        Ok(1)
    }

    /// For an endless source of messages, in place of [`Self::open`].
    async fn subscribe(&self, _subscription: Subscription) -> Result<Fetches> {
        Err(Error::internal("the source has no messages to follow"))
    }

    /// Passes a request's messages to the open subscription, and waits until they are acknowledged.
    async fn receive(&self, _request: Pushed) -> Result<(), Refusal> {
        Err(Refusal::new(404, "the source takes no requests"))
    }

    /// For [`Envelope::Changes`], in place of [`Self::open`]: copies those of the tables that the
    /// offset does not have, and follows the changes to all.
    fn capture(&self, _tables: Vec<CapturedTable>, _offset: Option<Bytes>) -> Result<ChangeStream> {
        Err(Error::internal("the source has no changes to capture"))
    }

    /// Asks the server what would keep the source from being read. It changes nothing.
    async fn obstacles(&self) -> Result<Vec<Obstacle>> {
        Ok(Vec::new())
    }

    /// For an endless source: everything in the partition before this offset is committed, so the
    /// server may discard it.
    async fn acknowledge(&self, _partition: u32, _offset: Bytes) -> Result<()> {
        Ok(())
    }

    /// Asks the server of an endless source how far behind it is. It is called every few seconds,
    /// whether or not a read is open.
    async fn backlog(&self) -> Result<Option<Backlog>> {
        Ok(None)
    }

    /// A capture has been removed: free what the server keeps for it. It may be called again.
    async fn release(&self) -> Result<()> {
        Ok(())
    }
}

/// A source's place in its server's log. The numbers count bytes of that log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// `acknowledged`, as the server writes it.
    pub position: String,
    /// Where the part that the server keeps for this source starts.
    pub retained_from: u64,
    pub acknowledged: u64,
    pub end: u64,
}

/// A part of a source that is read in order and has an offset of its own, such as a file.
/// The default is the only split of a source that has no parts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Split {
    /// Names the same part in every listing. The split's offset is stored under it.
    pub id: String,
}

#[derive(Clone, Debug)]
pub struct Piece {
    pub chunk: Chunk,
    /// Opens the split after this chunk. It is stored, so give it a version, as
    /// [`resume::encode`](crate::resume::encode) does.
    pub offset: Bytes,
}

pub type Pieces = BoxStream<'static, Result<Piece>>;

/// What a source says about its rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Discovered {
    pub columns: Vec<ColumnSpec>,
    /// For [`Envelope::Changes`]: the columns that identify a row.
    pub key: Vec<String>,
    /// Its deletes carry every column, and not only that key.
    pub whole_rows: bool,
}

impl From<Vec<Column>> for Discovered {
    fn from(columns: Vec<Column>) -> Self {
        let spec = |column: Column| ColumnSpec { name: column.name, r#type: column.r#type };
        Self { columns: columns.into_iter().map(spec).collect(), ..Self::default() }
    }
}
