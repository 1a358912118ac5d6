//! Changes to rows that readers already have, held back briefly so that only their net effect is
//! emitted.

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

    /// The net changes. With `touch`, a row that is as it was is retracted and inserted too.
    pub(super) fn release(
        &mut self,
        hot: &HotRows,
        codec: &RelationCodec,
        touch: bool,
    ) -> Result<Vec<Change>> {
        let (mut changes, mut rows) = (Vec::new(), StoredRows::default());
        for ((version, is_shown), shown) in self.keys.iter().zip(self.shown.iter()) {
            let (key, value) = hot.get(*version);
            let now = value.map(Stamp::split).transpose()?.map(|(_, rest)| rest);
            let shown = is_shown.then_some(shown);
            if shown != now || touch {
                shown.into_iter().for_each(|rest| rows.push(key, rest, -1));
                now.into_iter().for_each(|rest| rows.push(key, rest, 1));
            }
            if rows.is_full() {
                changes.push(codec.decode(std::mem::take(&mut rows))?);
            }
        }
        if rows.len() > 0 {
            changes.push(codec.decode(rows)?);
        }
        *self = Self::default();
        Ok(changes)
    }
}
