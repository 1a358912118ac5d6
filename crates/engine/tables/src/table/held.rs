//! Changes to rows that readers already have, held back briefly so that only their net effect is
//! emitted.

use std::mem::take;

use foldhash::HashMap;
use noetl_codec::Rows;
use noetl_core::Result;
use noetl_stream::{BATCH_ROWS, Change};

use super::hot::{HotRows, Version};
use crate::layout::{RelationCodec, Stamp, StoredRows};

const MOST_KEYS: usize = 4 * BATCH_ROWS;
const MOST_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Held {
    /// Each key's latest version, and whether readers have a row for it.
    keys: Vec<(Version, bool)>,
    /// The columns of the row that readers have.
    shown: Rows,
    by_version: HashMap<Version, usize>,
}

impl Held {
    #[inline]
    pub(super) fn holds(&self, version: Option<Version>) -> bool {
        version.is_some_and(|version| self.by_version.contains_key(&version))
    }

    /// Follows a key to its next version. False if it is not held.
    #[inline]
    pub(super) fn follow(&mut self, from: Option<Version>, to: Version) -> bool {
        let Some(number) = from.and_then(|from| self.by_version.remove(&from)) else {
            return false;
        };
        self.keys[number].0 = to;
        self.by_version.insert(to, number);
        true
    }

    pub(super) fn hold(&mut self, version: Version, shown: Option<&[u8]>) {
        self.by_version.insert(version, self.keys.len());
        self.keys.push((version, shown.is_some()));
        self.shown.push(shown.unwrap_or_default());
    }

    pub(super) fn is_full(&self) -> bool {
        self.keys.len() >= MOST_KEYS || self.shown.bytes().len() >= MOST_BYTES
    }

    /// A key's latest version, and the row that readers have for it.
    pub(super) fn get(&self, number: usize) -> (Version, Option<&[u8]>) {
        let (version, is_shown) = self.keys[number];
        (version, is_shown.then(|| self.shown.get(number)))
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
            let (version, shown) = self.get(number);
            let (key, value) = hot.get(version);
            let now = value.map(Stamp::split).transpose()?.map(|(_, rest)| rest);
            if shown != now || touch {
                shown.into_iter().for_each(|rest| rows.push(key, rest, -1));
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
