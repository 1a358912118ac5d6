//! Splits a large write's rows by the hash of their keys. Equal keys then meet in one partition, and
//! only one partition's keys need to be in memory at a time. A partition is a range of vnodes, so its
//! lookups touch only that part of the table.

use arrow::{array::UInt32Array, compute::take_arrays};
use noetl_core::Result;

use super::target::Target;
use crate::query::{Batch, RowBuffer, capacity};

/// One partition's keys may take this fraction of the statements' memory.
const KEYS_FRACTION: usize = 8;
/// What a key takes in a set, beside its own bytes.
const SET_ENTRY_BYTES: usize = 48;
/// The pieces of a partition are joined up to either of these.
const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 1 << 20;

/// Rows that start with the table's columns. Those with one key keep their order.
pub(super) enum Partitions<'a> {
    One(&'a RowBuffer),
    /// With the numbers of each partition's batches.
    Many(RowBuffer, Vec<Vec<usize>>),
}

/// How many partitions the keys of these rows need.
pub(super) fn count(target: &Target, rows: &RowBuffer) -> Result<usize> {
    let Some(first) = rows.get(0).transpose()? else { return Ok(1) };
    let key_bytes = first.pick(&target.stored.key).bytes() / first.rows + SET_ENTRY_BYTES;
    let room = capacity(&*target.scope.server.runtime.memory_pool) / KEYS_FRACTION;
    Ok((rows.rows() * key_bytes).div_ceil(room.max(1)))
}

impl<'a> Partitions<'a> {
    pub(super) async fn new(
        target: &Target<'_>,
        rows: &'a RowBuffer,
        count: usize,
    ) -> Result<Self> {
        if count == 1 {
            return Ok(Self::One(rows));
        }
        let vnodes = u64::from(target.scope.committed.vnode_count);
        let (mut pieces, mut numbers) = (RowBuffer::on_disk(), vec![Vec::new(); count]);
        for batch in rows.batches() {
            let (batch, mut picked) = (batch?, vec![Vec::new(); count]);
            let keys = batch.pick(&target.stored.key).columns;
            for (row, hash) in (0..).zip(noetl_codec::hashes(&keys, batch.rows)?) {
                // The low bits divide a vnode, where there are more partitions than vnodes.
                let place = ((hash >> 32) % vnodes) << 16 | hash & 0xffff;
                picked[(place * count as u64 / (vnodes << 16)) as usize].push(row);
            }
            for (picked, numbers) in picked.into_iter().zip(&mut numbers) {
                let rows = picked.len();
                let columns = take_arrays(&batch.columns, &UInt32Array::from(picked), None)?;
                numbers.extend((rows > 0).then(|| pieces.batch_count()));
                pieces.push(target.scope.server, Batch { columns, rows })?;
            }
            target.yield_now().await?;
        }
        Ok(Self::Many(pieces, numbers))
    }

    pub(super) fn batches(
        &self,
        partition: usize,
    ) -> Box<dyn Iterator<Item = Result<Batch>> + Send + '_> {
        let (pieces, numbers) = match self {
            Self::One(rows) => return Box::new(rows.batches()),
            Self::Many(pieces, numbers) => (pieces, &numbers[partition]),
        };
        let mut pieces = numbers.iter().filter_map(|number| pieces.get(*number));
        let mut next = move || {
            let (mut joined, mut rows, mut bytes) = (Vec::new(), 0, 0);
            while rows < BATCH_ROWS
                && bytes < BATCH_BYTES
                && let Some(piece) = pieces.next().transpose()?
            {
                (rows, bytes) = (rows + piece.rows, bytes + piece.bytes());
                joined.push(piece);
            }
            (rows > 0).then(|| Batch::concat(&joined)).transpose()
        };
        Box::new(std::iter::from_fn(move || next().transpose()))
    }
}
