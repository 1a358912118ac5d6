//! What a source of changes must do.
//!
//! A database has one log, so all the tables that a pipeline captures from it share one *reader*: a
//! [`Source`](crate::Source) that is opened with the list of those tables. It has one offset for all
//! of them, so a checkpoint never falls inside a transaction.

use bytes::Bytes;
use futures::stream::BoxStream;
use noetl_core::Result;
use noetl_options::Options;
use serde::{Deserialize, Serialize};

use crate::{Chunk, Discovered, Environment, ToolSpec};

/// The values of a change's `_op`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Upsert = 0,
    Delete = 1,
    Truncate = 2,
    /// Deletes a row that the next one replaces, perhaps under another key.
    Move = 3,
    /// An upsert with unchanged values that is passed over if the table has no such row.
    Patch = 4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnSchemaChange {
    #[default]
    Ignore,
    Follow,
    Fail,
}

/// One table step that reads a capture. Two of them may read one table of the database.
#[derive(Clone, Debug)]
pub struct CapturedTable {
    /// Never used again. It is the `position` of this table's chunks.
    pub id: u64,
    /// Those of its source step.
    pub tool: ToolSpec,
    pub environment: Environment,
    pub on_schema_change: OnSchemaChange,
    /// The step to blame for an error.
    pub step: String,
    /// The database's table as it was when this one was planned.
    pub planned: Discovered,
    /// The columns that it takes.
    pub columns: Vec<String>,
    /// They are not declared, so a new plan would give it those of the database's table.
    pub is_inferred: bool,
    /// It does not go by the key of the database's table, so a delete must carry every column.
    pub needs_whole_rows: bool,
    /// It counts equal rows, so a change may not be repeated.
    pub counts_rows: bool,
    pub append_only: bool,
    /// It is being filled for an edit, and nobody reads it yet.
    pub is_candidate: bool,
    /// If not, its place in the log is kept, and it gets no changes.
    pub is_read: bool,
    pub former_reader: Option<FormerReader>,
}

/// The reader that a table had to itself in release 0.1.0.
#[derive(Clone, Debug)]
pub struct FormerReader {
    /// As [`Environment::identity`].
    pub identity: String,
    pub offset: Option<Bytes>,
}

#[derive(Debug, Default)]
pub struct Changes {
    pub chunks: Vec<Chunk>,
    /// Absent where no checkpoint may fall, as inside a transaction.
    pub progress: Option<CaptureProgress>,
}

#[derive(Debug, Default)]
pub struct CaptureProgress {
    /// Opens the reader after these changes.
    pub offset: Bytes,
    /// The tables whose first copy is complete, and as recent as the others.
    pub whole: Vec<u64>,
    /// Those of them that have later transactions than others, which are not being read.
    pub ahead: Vec<u64>,
    /// The tables that a new plan would give other columns, under `on_schema_change: follow`.
    pub outdated: Vec<u64>,
    /// The live tables have every change that existed when the reader was opened.
    pub caught_up: bool,
}

pub type ChangeStream = BoxStream<'static, Result<Changes>>;

/// Something that keeps a source from working, for `noetl doctor`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub problem: String,
    /// What the server's administrator must run, if a statement can mend it.
    pub statement: Option<String>,
}

impl Obstacle {
    pub fn new(problem: impl Into<String>, statement: impl Into<String>) -> Self {
        Self { problem: problem.into(), statement: Some(statement.into()) }
    }
}
