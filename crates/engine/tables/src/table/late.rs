//! Keeps changes that are behind a table's watermark out of the table.
//!
//! A late row waits with the other pending changes, and is judged by the net change to its key. So
//! reading an old row again, unchanged, is no error.

use noetl_codec::Encoder;
use noetl_core::Result;
use noetl_pb::table::Feed;
use noetl_stream::Change;

use super::{KeyLookup, Table, pending::PendingChanges};
use crate::layout::RowOrigin;

impl Table {
    /// Refuses a late upsert at once, if waiting would also undo an earlier write to its key.
    pub(super) fn refuse_if_overwriting(
        &mut self,
        lookup: KeyLookup<'_>,
        change: &Change,
        encoder: &Encoder<'_>,
        row: usize,
    ) -> Result<bool> {
        // A read's earlier rows for a key are no writes of their own: only its last one counts.
        let pending = self.pending.emitted_row(lookup.probe.version);
        let pending = pending.filter(|_| self.plan.feed() != Feed::Reads);
        let Some((emitted, watermark)) = pending.zip(self.watermark.as_ref()) else {
            return Ok(false);
        };
        self.new_row.clear();
        encoder.write(row, &mut self.new_row);
        if emitted == Some(&self.new_row[..]) {
            return Ok(false);
        }
        self.moved = None;
        watermark.refuse(change, row).map(|()| true)
    }

    /// Takes the late changes out of `change`, and gives their keys back the rows that readers
    /// have. `keys` has each row's number in `pending`.
    pub(super) fn without_late_changes(
        &mut self,
        change: Change,
        keys: &[usize],
        pending: &PendingChanges,
    ) -> Result<Change> {
        let Some(watermark) = &mut self.watermark else { return Ok(change) };
        let (change, refused) = watermark.admit(change, |row| keys[row])?;
        for (version, emitted) in refused.into_iter().map(|number| pending.get(number)) {
            let (key, value) = self.hot.get(version);
            // With this read's origin, a mirror does not go on to delete the row.
            let origin = match value {
                Some(value) => RowOrigin::split(value)?.0,
                None => RowOrigin { read: self.read, position: 0 },
            };
            let key = key.to_vec();
            let probe = self.hot.find(&key, self.hot.hash(&key));
            match emitted {
                Some(rest) => self.hot.put_with(probe, &key, |value| {
                    origin.put(value);
                    value.extend_from_slice(rest);
                }),
                None => self.hot.delete(probe, &key),
            };
        }
        Ok(change)
    }
}
