//! Rows that a statement keeps until it ends: in memory while they are few, and else on disk.

use std::ops::Range;

use datafusion::execution::memory_pool::MemoryReservation;
use noetl_core::{Error, MB, Result};
use noetl_stream::SpillFile;

use super::{
    Batch, OUT_OF_MEMORY,
    memory::{DISK_PER_MEMORY, capacity},
};
use crate::server::ServerState;

/// A buffer spills once it has this fraction of the statements' memory.
const HELD_FRACTION: usize = 8;
/// What a column takes beside its values, which tells in batches of one row.
pub(crate) const COLUMN_BYTES: usize = 256;

#[derive(Default)]
pub(crate) struct RowBuffer {
    /// Empty once it has spilled.
    held: Vec<Batch>,
    spilled: Option<(SpillFile, Vec<Range<u64>>)>,
    rows: usize,
    /// The size of the batches that were pushed, wherever they are.
    bytes: usize,
    memory: Option<MemoryReservation>,
    holds_none: bool,
}

/// For batches whose memory is counted elsewhere.
impl From<Vec<Batch>> for RowBuffer {
    fn from(held: Vec<Batch>) -> Self {
        Self { rows: held.iter().map(|batch| batch.rows).sum(), held, ..Self::default() }
    }
}

impl RowBuffer {
    /// For rows that are known to be many.
    pub(crate) fn on_disk() -> Self {
        Self { holds_none: true, ..Self::default() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its batches, unless it has spilled.
    pub(crate) fn in_memory(&self) -> Option<&[Batch]> {
        self.spilled.is_none().then_some(&self.held)
    }

    pub(crate) fn push(&mut self, server: &ServerState, batch: Batch) -> Result<()> {
        if batch.rows == 0 {
            return Ok(());
        }
        let (bytes, pool_bytes) = (batch.bytes(), capacity(&*server.runtime.memory_pool));
        (self.rows, self.bytes) = (self.rows + batch.rows, self.bytes + bytes);
        let taken = bytes + COLUMN_BYTES * batch.columns.len();
        self.held.push(batch);
        let memory = self.memory.get_or_insert_with(|| server.reservation("rows of a write"));
        let is_small = !self.holds_none && memory.size() + taken <= pool_bytes / HELD_FRACTION;
        if is_small && memory.try_grow(taken).is_ok() {
            return Ok(());
        }
        let most_bytes = pool_bytes as u64 * DISK_PER_MEMORY;
        if self.bytes as u64 > most_bytes {
            let message = format!(
                "a write of more than {} MB is too large for NOETL_MEMORY_LIMIT_MB: raise that, or \
                 split the write",
                most_bytes / MB
            );
            return Err(Error::exhausted(message).with_sqlstate(OUT_OF_MEMORY));
        }
        let (file, extents) = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert((SpillFile::new(&server.spill_folder)?, Vec::new())),
        };
        for batch in self.held.drain(..) {
            extents.push(file.append(&batch.to_ipc()?)?);
        }
        (self.memory, self.holds_none) = (None, true);
        Ok(())
    }

    /// `None` past the last.
    pub(crate) fn get(&self, number: usize) -> Option<Result<Batch>> {
        let Some((file, extents)) = &self.spilled else {
            return self.held.get(number).cloned().map(Ok);
        };
        let bytes = file.read(extents.get(number)?.clone());
        Some(bytes.and_then(|bytes| noetl_types::ipc::decode(bytes.into())).map(Batch::from))
    }

    pub(crate) fn batch_count(&self) -> usize {
        self.spilled.as_ref().map_or(self.held.len(), |(_, extents)| extents.len())
    }

    pub(crate) fn batches(&self) -> impl Iterator<Item = Result<Batch>> + Send {
        (0..).map_while(|number| self.get(number))
    }

    pub(crate) fn into_batches(self) -> impl Iterator<Item = Result<Batch>> + Send {
        (0..).map_while(move |number| self.get(number))
    }
}
