//! Remembers the ids of recent messages, so that one which is sent again can be dropped.
//!
//! A key is `vnode 0 | day | digest of the id`, so that the oldest are together.

use std::collections::HashSet;

use noetl_codec::Rows;
use noetl_core::{Result, now_micros};
use noetl_pb::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::OperatorContext;
use xxhash_rust::xxh3::xxh3_128;

const SLOT: u8 = 2;
/// Whole days before today. Senders of webhooks give up within three.
const KEPT_DAYS: i64 = 3;
const DAY_MICROS: i64 = 86_400_000_000;
const FORGOTTEN_AT_ONCE: usize = 10_000;

pub(super) struct Repeats {
    table: StateTable,
    unsaved: HashSet<u128>,
    /// No id is left from before this day.
    first_day: i64,
}

fn prefix(day: i64) -> Vec<u8> {
    [&[0, 0][..], &(day as u32).to_be_bytes()].concat()
}

fn key(day: i64, digest: u128) -> Vec<u8> {
    [&prefix(day)[..], &digest.to_be_bytes()].concat()
}

impl Repeats {
    pub(super) fn new(context: &OperatorContext) -> Self {
        Self { table: context.table(SLOT), unsaved: HashSet::new(), first_day: 0 }
    }

    /// Notes an id, and says whether it is new.
    pub(super) async fn insert(&mut self, id: &[u8]) -> Result<bool> {
        let (digest, today) = (xxh3_128(id), now_micros() / DAY_MICROS);
        // Meta's clock, which dates the keys, may be into tomorrow.
        let keys: Rows = (today - KEPT_DAYS..=today + 1).map(|day| key(day, digest)).collect();
        let is_stored = self.table.get_many(&keys).await?.iter().any(Option::is_some);
        Ok(!is_stored && self.unsaved.insert(digest))
    }

    pub(super) async fn save(&mut self, barrier: &Barrier) -> Result<()> {
        let (mut batch, today) = (WriteBatch::default(), barrier.time_micros / DAY_MICROS);
        self.unsaved.drain().for_each(|digest| batch.put(&key(today, digest), &[1]));
        if self.first_day < today - KEPT_DAYS {
            let mut old = self.table.scan(&[], Some(&prefix(today - KEPT_DAYS)));
            match old.next(FORGOTTEN_AT_ONCE).await? {
                Some(entries) => entries.keys.iter().for_each(|key| batch.delete(key)),
                None => self.first_day = today - KEPT_DAYS,
            }
        }
        self.table.write(barrier.epoch, batch);
        Ok(())
    }
}
