//! Updates and deletes that a table has applied but not yet emitted. They wait briefly, so that only
//! the net change to each key is emitted.

use std::mem::take;

use foldhash::HashMap;
use noetl_codec::Rows;
use noetl_core::Result;
use noetl_stream::{BATCH_ROWS, Change};

use super::hot::{HotRows, Version};
use crate::layout::{RelationCodec, RowOrigin, StoredRows};

const MAX_KEYS: usize = 4 * BATCH_ROWS;
const MAX_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct PendingChanges {
    /// Each key's latest version, and whether readers have a row for it.
    keys: Vec<(Version, bool)>,
    /// For each key, the encoded columns of the row that readers have.
    emitted: Rows,
    by_version: HashMap<Version, usize>,
}

impl PendingChanges {
    #[inline]
    pub(super) fn contains(&self, version: Option<Version>) -> bool {
        version.is_some_and(|version| self.by_version.contains_key(&version))
    }

    /// Notes that a key was written again. False if it has no pending change.
    #[inline]
    pub(super) fn replace_version(&mut self, from: Option<Version>, to: Version) -> bool {
        let Some(number) = from.and_then(|from| self.by_version.remove(&from)) else {
            return false;
        };
        self.keys[number].0 = to;
        self.by_version.insert(to, number);
        true
    }

    pub(super) fn insert(&mut self, version: Version, emitted: Option<&[u8]>) {
        self.by_version.insert(version, self.keys.len());
        self.keys.push((version, emitted.is_some()));
        self.emitted.push(emitted.unwrap_or_default());
    }

    pub(super) fn is_full(&self) -> bool {
        self.keys.len() >= MAX_KEYS || self.emitted.bytes().len() >= MAX_BYTES
    }

    /// A key's latest version, and the row that readers have for it.
    pub(super) fn get(&self, number: usize) -> (Version, Option<&[u8]>) {
        let (version, has_row) = self.keys[number];
        (version, has_row.then(|| self.emitted.get(number)))
    }

    /// The row that readers have for a key. `None` if the key has no change waiting.
    pub(super) fn emitted_row(&self, version: Option<Version>) -> Option<Option<&[u8]>> {
        Some(self.get(*self.by_version.get(&version?)?).1)
    }

    /// The net changes, each with the numbers of its rows' keys. With `touch`, a row that is as it
    /// was is retracted and inserted too.
    pub(super) fn net_changes(
        &self,
        hot: &HotRows,
        codec: &RelationCodec,
        touch: bool,
    ) -> Result<Vec<(Change, Vec<usize>)>> {
        let (mut changes, mut rows, mut numbers) = (Vec::new(), StoredRows::default(), Vec::new());
        for number in 0..self.keys.len() {
            let (version, emitted) = self.get(number);
            let (key, value) = hot.get(version);
            let now = value.map(RowOrigin::split).transpose()?.map(|(_, rest)| rest);
            if emitted != now || touch {
                emitted.into_iter().for_each(|rest| rows.push(key, rest, -1));
                now.into_iter().for_each(|rest| rows.push(key, rest, 1));
                numbers.resize(rows.len(), number);
            }
            if rows.is_full() {
                changes.push((codec.decode(take(&mut rows))?, take(&mut numbers)));
            }
        }
        if rows.len() > 0 {
            changes.push((codec.decode(rows)?, numbers));
        }
        Ok(changes)
    }
}
