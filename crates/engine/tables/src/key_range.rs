//! Reads the rows whose keys start with given values, or lie in a range.
//!
//! Rows are sorted only within a vnode. Unless the given values decide the vnode, each is searched.

use arrow::array::ArrayRef;
use futures::Stream;
use noetl_core::Result;
use noetl_state::{BATCH_BYTES, Cursor, Entries, StateTable};
use noetl_stream::BATCH_ROWS;

use crate::layout::RelationCodec;

/// Finding the start of a range costs about as much as scanning this many rows.
const ROWS_PER_SEEK: u64 = 200;
/// This many seeks are cheap whatever the table's size.
const FEW_SEEKS: u64 = 4;
/// Ranges that hold more than one row in this many are left to a scan, which reads by column.
const WIDEST_SHARE: u64 = 16;
/// The same for an index, each of whose entries costs a lookup.
const WIDEST_INDEX_SHARE: u64 = 128;
/// How many ranges are read to estimate the size of all.
const SAMPLED_RANGES: usize = 3;
const CONCURRENT_SEEKS: usize = 32;

/// Ranges of a relation's key.
#[derive(Clone, Debug)]
pub struct KeyRanges {
    /// The key's leading columns, with one row for each range. No two rows are equal.
    pub prefixes: Vec<ArrayRef>,
    /// Inclusive bounds of the key's next column, as one value each.
    pub least: Option<ArrayRef>,
    pub greatest: Option<ArrayRef>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RangeUse {
    /// What the ranges hold is wanted for itself.
    Rows,
    /// It is the keys of rows to look up.
    Lookups,
}

impl KeyRanges {
    pub(crate) fn count(&self) -> usize {
        self.prefixes.first().map_or(1, |column| column.len())
    }

    /// About how many of a table's `rows` they hold, or `None` if a scan would be quicker.
    pub(crate) async fn estimate(
        &self,
        codec: &RelationCodec,
        table: &StateTable,
        rows: u64,
        used_for: RangeUse,
    ) -> Result<Option<u64>> {
        let vnodes = codec.hashed_columns(&self.prefixes).map_or(codec.used_vnodes(), |_| 1);
        let seeks = self.count() as u64 * u64::from(vnodes);
        if seeks > FEW_SEEKS.max(rows / ROWS_PER_SEEK) {
            return Ok(None);
        }
        let bounds = codec.bounds(self)?;
        let share = if used_for == RangeUse::Rows { WIDEST_SHARE } else { WIDEST_INDEX_SHARE };
        let most = (rows / share / seeks).clamp(2, BATCH_ROWS as u64) as usize;
        let sample: Vec<_> = bounds.iter().step_by(bounds.len().div_ceil(SAMPLED_RANGES)).collect();
        let mut found = 0;
        for (from, below) in &sample {
            let entries = table.scan(from, below.as_deref()).next(most).await?;
            found += entries.map_or(0, |entries| entries.keys.len());
        }
        // A few vnodes are a small share of the rows, however many those are.
        let is_few_vnodes = used_for == RangeUse::Rows && seeks <= FEW_SEEKS && vnodes == 1;
        let is_narrow = found < most * sample.len() || is_few_vnodes;
        Ok(is_narrow.then(|| (found as u64 * seeks / sample.len() as u64).max(1)))
    }

    pub(crate) fn entries(
        &self,
        codec: &RelationCodec,
        table: StateTable,
    ) -> impl Stream<Item = Result<Entries>> + use<> {
        let bounds = codec.bounds(self);
        async_stream::try_stream! {
            let mut batch = Entries::default();
            for bounds in bounds?.chunks(CONCURRENT_SEEKS) {
                let mut cursors: Vec<_> =
                    bounds.iter().map(|(from, below)| table.scan(from, below.as_deref())).collect();
                Cursor::start_all(&mut cursors).await?;
                for mut cursor in cursors {
                    while let Some(entries) = cursor.next(BATCH_ROWS - batch.keys.len()).await? {
                        entries.keys.iter().for_each(|key| batch.keys.push(key));
                        entries.values.iter().for_each(|value| batch.values.push(value));
                        let bytes = batch.keys.bytes().len() + batch.values.bytes().len();
                        if batch.keys.len() >= BATCH_ROWS || bytes >= BATCH_BYTES {
                            yield std::mem::take(&mut batch);
                        }
                    }
                }
            }
            yield batch;
        }
    }
}
