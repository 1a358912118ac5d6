//! What a capture needs of a database.

use std::{fmt::Display, sync::Arc};

use async_trait::async_trait;
use futures::stream::BoxStream;
use noetl_connect::{CapturedTable, Chunk, ColumnSpec, Discovered};
use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Assembler, TableState};

/// Stored in checkpoints.
pub trait Stored: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Stored for T {}

/// A place in a log, which stands for the set of transactions before it.
pub trait Position: Stored + PartialEq {
    fn covers(&self, other: &Self) -> bool;

    /// Adds the other's transactions.
    fn merge(&mut self, other: &Self);

    /// The transactions that both have.
    fn common(&self, other: &Self) -> Self;
}

/// An offset in a log of bytes.
impl Position for u64 {
    fn covers(&self, other: &Self) -> bool {
        self >= other
    }

    fn merge(&mut self, other: &Self) {
        *self = (*self).max(*other);
    }

    fn common(&self, other: &Self) -> Self {
        (*self).min(*other)
    }
}

/// A column of a database's table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    /// The same for two of the database's types if a value of one is as good as a value of the other.
    pub family: String,
    /// Its values are filled up with spaces.
    pub is_padded: bool,
}

/// A table as it is now.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// Each with the name of its type in NoETL.
    pub columns: Vec<(SourceColumn, String)>,
    pub key: Vec<String>,
    /// Its deletes carry every column.
    pub whole_rows: bool,
}

impl Description {
    pub fn discovered(&self) -> Discovered {
        let spec = |(column, name): &(SourceColumn, String)| ColumnSpec {
            name: column.name.clone(),
            r#type: name.clone(),
        };
        let columns = self.columns.iter().map(spec).collect();
        Discovered { columns, key: self.key.clone(), whole_rows: self.whole_rows }
    }

    pub fn source_columns(&self) -> Vec<SourceColumn> {
        self.columns.iter().map(|(column, _)| column.clone()).collect()
    }
}

/// What has happened to a table that its log does not show.
pub enum Finding {
    Nothing,
    /// Rows may have changed, for this reason, so it must be copied again.
    Rewritten(String),
    /// Another table has its name, or its changes were not all logged. It is copied again under
    /// `on_schema_change: follow`, and otherwise this is the error.
    Lost(Error),
}

/// The rows whose keys are at least `from` and less than `below`, in the database's own terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    pub from: Option<Vec<String>>,
    pub below: Option<Vec<String>>,
}

impl KeyRange {
    /// The ranges that these keys, which are in order, cut a table into.
    pub fn between(keys: Vec<Vec<String>>) -> Vec<Self> {
        let starts = [None].into_iter().chain(keys.iter().cloned().map(Some));
        let ends = keys.iter().cloned().map(Some).chain([None]);
        starts.zip(ends).map(|(from, below)| Self { from, below }).collect()
    }

    /// How many ranges a table of this size is copied in. A crash costs the unfinished ones.
    pub fn count_for(table_bytes: u64) -> usize {
        const LEAST_BYTES: u64 = 4 << 20;
        const MOST_RANGES: u64 = 32;
        (table_bytes / LEAST_BYTES).clamp(1, MOST_RANGES) as usize
    }
}

/// A table to be copied.
pub struct CopyRequest<D: Database> {
    pub table: D::Table,
    /// A change may not be repeated, so the copy must be from exactly the position that it claims.
    pub must_be_exact: bool,
    /// If an earlier snapshot has given some of its rows, what that said of it.
    pub resumed: Option<D::Origin>,
}

/// A table in a snapshot.
pub struct Copied<D: Database> {
    pub origin: D::Origin,
    pub description: Description,
    /// Empty if it was resumed.
    pub ranges: Vec<KeyRange>,
}

/// A view of some tables that several connections can read.
#[async_trait]
pub trait Snapshot<D: Database>: Send + Sync {
    /// It has all these transactions. A later one that it has too is either left out by the log, or
    /// does no harm when it is repeated.
    fn start(&self) -> D::Position;

    /// The rows of a range of the table with this place among the requests.
    fn read(self: Arc<Self>, table: usize, range: KeyRange) -> BoxStream<'static, Result<Chunk>>;

    /// After all reads: it has no transaction past this.
    async fn end(&self) -> Result<D::Position>;
}

/// A table whose changes a [`Log`] gives.
pub struct Followed<'a, D: Database> {
    /// What the [`Assembler`] knows it by.
    pub index: usize,
    pub table: &'a D::Table,
    pub origin: &'a D::Origin,
}

#[async_trait]
pub trait Log<D: Database>: Send {
    /// Waits for news, and passes on all that has arrived, or until the assembler is full. It must be
    /// safe to cancel.
    async fn receive(&mut self, to: &mut Assembler<D>) -> Result<()>;

    /// Tells the server what it may discard, and asks it where its log ends. With `is_held`, that
    /// will stay behind what was received for long.
    async fn report(&mut self, _durable: Option<&D::Position>, _is_held: bool) -> Result<()> {
        Ok(())
    }

    async fn close(self: Box<Self>) {}
}

/// One is made each time that a reader is opened, so that a changed credential is used. Where a
/// method takes `former`, that is the identity of another reader, whose slot is meant.
#[async_trait]
pub trait Database: Sized + Send + Sync + 'static {
    type Position: Position;
    /// A table's options. It displays as the table's name.
    type Table: Clone + Display + Send + Sync + 'static;
    /// What the copied rows of a table rest on.
    type Origin: Stored;

    fn table(captured: &CapturedTable) -> Result<Self::Table>;

    /// Reads the offset that release 0.1.0 stored for one table.
    fn import(_offset: &[u8]) -> Result<TableState<Self>> {
        Err(crate::state::unreadable())
    }

    /// How long the log may be silent before its connection counts as dead.
    fn silence_limit(&self) -> std::time::Duration;

    /// The transactions that are committed now.
    async fn end(&self) -> Result<Self::Position>;

    /// Fails unless the server has every change after a position. No other reader may go on after it.
    async fn claim(&self, position: &Self::Position, former: Option<&str>) -> Result<()>;

    /// Frees what the server keeps for any tables but these.
    async fn retain(&self, _tables: &[(&Self::Table, Option<&Self::Origin>)]) -> Result<()> {
        Ok(())
    }

    /// Stays the same for as long as no audit of these tables could find anything new.
    async fn catalog_version(&self, tables: &[&Self::Table]) -> Result<String>;

    /// Describes a table, and compares it with its origin, which it then brings up to date.
    async fn audit(
        &self,
        table: &Self::Table,
        origin: Option<&mut Self::Origin>,
        former: Option<&str>,
    ) -> Result<(Description, Finding)>;

    /// It answers for each request in turn.
    async fn snapshot(
        &self,
        requests: Vec<CopyRequest<Self>>,
    ) -> Result<(Arc<dyn Snapshot<Self>>, Vec<Copied<Self>>)>;

    async fn follow(
        &self,
        from: &Self::Position,
        tables: &[Followed<'_, Self>],
        former: Option<&str>,
    ) -> Result<Box<dyn Log<Self>>>;

    /// Has this reader's log carry the changes of tables that had another reader, and returns the
    /// position from which it does.
    async fn adopt(&self, _tables: &[&Self::Table]) -> Result<Self::Position> {
        self.end().await
    }

    /// Such a table has reached this position, and goes on in this reader's log.
    fn adopted(_origin: &mut Self::Origin, _position: &Self::Position) {}

    /// Frees what the server keeps for a reader.
    async fn release(&self, _former: Option<&str>) -> Result<()> {
        Ok(())
    }
}
