//! How one side of a join is stored.
//!
//! - A unique row is `key | row` → time, count, degree.
//! - Appended rows are packed, as `key | epoch | part` → latest time, then each count and row. The
//!   key of a pack that was spilled ends with the number of that spill too.
//! - The expiry index is `vnode | side | time | the rest of a row's key` → count, key length.

use noetl_codec::{Rows, VNODE_BYTES};
use noetl_core::{Epoch, Result};
use noetl_state::{Cursor, Entries, WriteBatch};

use super::side::JoinSide;
use crate::state::{
    CONCURRENT_SCANS, Groups, LOOK_AHEAD, SCAN_ENTRIES, Sweep, ValueReader, put_bytes, put_int,
};

const PACK_BYTES: usize = if cfg!(test) { 16 } else { 32 << 10 };
/// Packs are large, so a scan takes few at a time.
const SCAN_PACKS: usize = if cfg!(test) { 2 } else { 8 };
const SCAN_ROWS: usize = if cfg!(test) { 2 } else { SCAN_ENTRIES };
/// About what a row takes in memory, beyond its own bytes.
const ENTRY_BYTES: usize = 48;
const TIME_PREFIX_BYTES: usize = 9;
/// How many keys' new rows are gathered, then packed. Few enough to stay in the processor's cache.
const STORED_KEYS: usize = if cfg!(test) { 3 } else { 512 };

#[derive(Default)]
struct SideWrites {
    rows: WriteBatch,
    index: WriteBatch,
    key: Vec<u8>,
    /// How many bytes of `key` are the vnode and the join key.
    prefix: usize,
    /// Scratch space for the row's key in the expiry index.
    index_key: Vec<u8>,
}

impl SideWrites {
    fn start(&mut self, keys: &Groups, key: u32) {
        keys.storage_key(key, &mut self.key);
        self.prefix = self.key.len();
    }

    /// Adds the current key to the expiry index under `time`, or removes it if `count` is 0.
    fn index(&mut self, side: u8, time: i64, count: i64) {
        if time == i64::MAX {
            return;
        }
        let (vnode, rest) = self.key.split_at(VNODE_BYTES);
        self.index_key.clear();
        for part in [vnode, &time_prefix(side, time), rest] {
            self.index_key.extend_from_slice(part);
        }
        if count == 0 {
            return self.index.delete(&self.index_key);
        }
        self.index.put_with(&self.index_key, |out| {
            [count, self.prefix as i64].into_iter().for_each(|n| put_int(out, n))
        });
    }
}

fn time_prefix(side: u8, time: i64) -> [u8; TIME_PREFIX_BYTES] {
    let mut prefix = [side; TIME_PREFIX_BYTES];
    prefix[1..].copy_from_slice(&(time ^ i64::MIN).to_be_bytes());
    prefix
}

impl JoinSide {
    /// Brings all the rows of these keys into memory. Gives up, and returns false, once that has
    /// taken more than `max_bytes`; the side must then be stored and evicted.
    pub(super) async fn load(
        &mut self,
        keys: &Groups,
        wanted: &[u32],
        max_bytes: usize,
    ) -> Result<bool> {
        let mut cold = Vec::new();
        for (step, &key) in wanted.iter().enumerate() {
            self.prefetch_lists(wanted.get(step + 2 * LOOK_AHEAD), wanted.get(step + LOOK_AHEAD));
            self.probes += usize::from(self.total(key) != 0);
            cold.extend(Some(key).filter(|key| !self.lists[*key as usize].loaded));
        }
        let (mut reader, mut bytes_left) = (StoredRows::of(cold), max_bytes);
        while let Some(key) = reader.next_key(self, keys).await? {
            let appended = self.rows.are_appended();
            let new_rows = if appended { self.detach_new_rows(key) } else { Vec::new() };
            let is_whole = reader.read_key(self, &mut bytes_left).await?;
            new_rows.into_iter().for_each(|entry| self.add(key, entry, 0));
            if !is_whole {
                return Ok(false);
            }
            self.lists[key as usize].loaded = true;
        }
        Ok(true)
    }

    /// Puts one stored entry's rows in memory, and returns about how many bytes they take there.
    fn restore_entry(&mut self, key: u32, rest_of_key: &[u8], value: &[u8]) -> Result<usize> {
        let (before, bytes) = (self.rows.entries.len(), rest_of_key.len() + value.len());
        let mut value = ValueReader::new(value);
        let time = value.int()?;
        if !self.rows.are_appended() {
            self.restore(key, rest_of_key, [value.int()?, value.int()?, time]);
        }
        while !value.is_empty() {
            let count = value.int()?;
            self.restore(key, value.bytes()?, [count, 0, time]);
        }
        Ok(bytes + (self.rows.entries.len() - before) * ENTRY_BYTES)
    }

    /// `spill` is absent at a barrier.
    pub(super) async fn store(
        &mut self,
        keys: &Groups,
        epoch: Epoch,
        spill: Option<i64>,
    ) -> Result<()> {
        let mut writes = SideWrites::default();
        if self.rows.are_appended() {
            let new_keys = self.keys_with_new_rows();
            for new_keys in new_keys.chunks(STORED_KEYS) {
                let entries = self.take_new_entries(new_keys);
                self.store_appended(keys, &entries, (epoch, spill), &mut writes);
            }
        } else {
            let dirty = self.dirty.take().into_iter().map(|entry| (self.rows.key(entry), entry));
            let dirty: Vec<_> = dirty.collect();
            self.read_counts(keys, &dirty).await?;
            for (step, &(key, entry)) in dirty.iter().enumerate() {
                dirty.get(step + LOOK_AHEAD).inspect(|(ahead, _)| keys.prefetch(*ahead));
                writes.start(keys, key);
                self.store_unique(key, entry, &mut writes);
            }
        }
        self.table.write(epoch, writes.rows);
        self.time_index.write(epoch, writes.index);
        Ok(())
    }

    /// Reads the stored counts of the rows that changed while their key was not loaded.
    async fn read_counts(&mut self, keys: &Groups, dirty: &[(u32, u32)]) -> Result<()> {
        let (mut unknown, mut storage_keys, mut storage_key) =
            (Vec::new(), Rows::default(), Vec::new());
        for (step, &(key, entry)) in dirty.iter().enumerate() {
            self.prefetch_lists(dirty.get(step + LOOK_AHEAD).map(|(ahead, _)| ahead), None);
            if self.lists[key as usize].loaded {
                self.resolve(key, entry, 0);
            } else if self.rows.entries[entry as usize].stored.is_none() {
                keys.storage_key(key, &mut storage_key);
                storage_key.extend_from_slice(self.rows.bytes(entry));
                storage_keys.push(&storage_key);
                unknown.push((key, entry));
            }
        }
        if unknown.is_empty() {
            return Ok(());
        }
        for ((key, entry), stored) in
            unknown.into_iter().zip(self.table.get_many(&storage_keys).await?)
        {
            let count = stored.map_or(Ok(0), |value| {
                let mut value = ValueReader::new(&value);
                value.int().and_then(|_time| value.int())
            })?;
            self.resolve(key, entry, count);
        }
        Ok(())
    }

    /// Drops a row that has expired before it was stored.
    fn discard(&mut self, key: u32, entry: u32) {
        self.lists[key as usize].total -=
            std::mem::take(&mut self.rows.entries[entry as usize].count);
    }

    /// Drops the new appended rows that have expired, and returns the keys of the others.
    fn keys_with_new_rows(&mut self) -> Vec<u32> {
        let end = self.rows.entries.len();
        for entry in std::mem::replace(&mut self.first_new, end) as u32..end as u32 {
            if self.rows.entries[entry as usize].stored != Some(false) {
                continue;
            }
            if self.is_closed(self.rows.time(entry)) {
                self.discard(self.rows.key(entry), entry);
                self.garbage += 1;
            } else {
                self.dirty.mark(self.rows.key(entry));
            }
        }
        self.dirty.take()
    }

    fn store_unique(&mut self, key: u32, entry: u32, writes: &mut SideWrites) {
        let time = self.rows.time(entry);
        let was_stored = self.rows.entries[entry as usize].stored == Some(true);
        if !was_stored && self.is_closed(time) {
            self.discard(key, entry);
        }
        let count = self.count(entry);
        self.rows.entries[entry as usize].stored = Some(count != 0);
        self.garbage += usize::from(count == 0);
        writes.key.extend_from_slice(self.rows.bytes(entry));
        if count != 0 {
            let value = [time, count, self.degree(entry)];
            writes
                .rows
                .put_with(&writes.key, |out| value.into_iter().for_each(|n| put_int(out, n)));
        } else if was_stored {
            writes.rows.delete(&writes.key);
        } else {
            return;
        }
        writes.index(self.number, time, count);
    }

    /// The entries of these keys that storage does not have, each beside its key.
    fn take_new_entries(&mut self, keys: &[u32]) -> Vec<(u32, u32)> {
        let mut entries = Vec::new();
        for (step, &key) in keys.iter().enumerate() {
            self.prefetch_lists(keys.get(step + 2 * LOOK_AHEAD), keys.get(step + LOOK_AHEAD));
            let mut next = self.first(key);
            while let Some(entry) = next {
                self.rows.entries[entry as usize].stored = Some(true);
                entries.push((key, entry));
                next = self
                    .next(entry)
                    .filter(|next| self.rows.entries[*next as usize].stored == Some(false));
            }
        }
        entries
    }

    fn store_appended(
        &self,
        keys: &Groups,
        entries: &[(u32, u32)],
        (epoch, spill): (Epoch, Option<i64>),
        writes: &mut SideWrites,
    ) {
        let (mut pack, mut part, mut latest, mut total) = (Vec::new(), 0, i64::MIN, 0);
        for (step, &(key, entry)) in entries.iter().enumerate() {
            let ahead = |steps| entries.get(step + steps).map(|(_, entry)| *entry);
            self.rows.prefetch(ahead(2 * LOOK_AHEAD), ahead(LOOK_AHEAD));
            entries.get(step + LOOK_AHEAD).inspect(|(ahead, _)| keys.prefetch(*ahead));
            put_int(&mut pack, self.count(entry));
            put_bytes(&mut pack, self.rows.bytes(entry));
            (latest, total) = (latest.max(self.rows.time(entry)), total + self.count(entry));
            let key_goes_on = entries.get(step + 1).is_some_and(|(next, _)| *next == key);
            if pack.len() >= PACK_BYTES || !key_goes_on {
                writes.start(keys, key);
                [epoch as i64, part]
                    .into_iter()
                    .chain(spill)
                    .for_each(|n| put_int(&mut writes.key, n));
                writes.rows.put_with(&writes.key, |out| {
                    put_int(out, latest);
                    out.append(&mut pack);
                });
                writes.index(self.number, latest, total);
                (part, latest, total) = (if key_goes_on { part + 1 } else { 0 }, i64::MIN, 0);
            }
        }
    }

    /// Starts to delete the entries of the expiry index that this barrier closed.
    pub(super) fn sweep(&self, epoch: Epoch) -> Option<Sweep> {
        let (expiry, _) = self.expiry.as_ref()?;
        let [from, below] = expiry.closing()?.map(|time| time_prefix(self.number, time));
        Some(expiry.sweep(&self.time_index, [&from, &below], epoch))
    }

    /// Deletes the stored rows of entries of the expiry index. For each it returns the join key, the
    /// count and the rest of the storage key.
    pub(super) fn delete_expired(
        &self,
        index: &Entries,
        keys: &mut Groups,
        epoch: Epoch,
    ) -> Result<Vec<(u32, i64, Vec<u8>)>> {
        let (mut expired, mut deletes) = (Vec::new(), WriteBatch::default());
        for (index_key, value) in index.keys.iter().zip(index.values.iter()) {
            let (vnode, rest) = index_key.split_at(VNODE_BYTES);
            let key = [vnode, &rest[TIME_PREFIX_BYTES..]].concat();
            let mut value = ValueReader::new(value);
            let count = value.int()?;
            let (join_key, rest) = key.split_at(value.int()? as usize);
            expired.push((keys.assign_stored(join_key), count, rest.to_vec()));
            deletes.delete(&key);
        }
        self.table.write(epoch, deletes);
        Ok(expired)
    }
}

/// Reads the stored rows of some keys into a side, in steps.
pub(super) struct StoredRows {
    /// The keys whose scans have not started, and then those whose have, each with its prefix's
    /// length. The last is the one being read.
    waiting: Vec<u32>,
    started: Vec<(u32, usize, Cursor)>,
}

impl StoredRows {
    pub(super) fn of(mut keys: Vec<u32>) -> Self {
        keys.sort_unstable();
        keys.dedup();
        Self { waiting: keys, started: Vec::new() }
    }

    /// The key that [`Self::read_key`] reads, or `None` when all have been read.
    async fn next_key(&mut self, side: &JoinSide, keys: &Groups) -> Result<Option<u32>> {
        if self.started.is_empty() && !self.waiting.is_empty() {
            let next = self.waiting.split_off(self.waiting.len().saturating_sub(CONCURRENT_SCANS));
            let mut prefix = Vec::new();
            let scan = |key: &u32| {
                keys.storage_key(*key, &mut prefix);
                (prefix.len(), side.table.scan_prefix(&prefix))
            };
            let (lengths, mut cursors): (Vec<_>, Vec<_>) = next.iter().map(scan).unzip();
            Cursor::start_all(&mut cursors).await?;
            let started = next.into_iter().zip(lengths).zip(cursors);
            self.started.extend(started.map(|((key, length), cursor)| (key, length, cursor)));
        }
        Ok(self.started.last().map(|(key, ..)| *key))
    }

    /// Returns whether it came to the end of the key before `bytes_left` ran out.
    async fn read_key(&mut self, side: &mut JoinSide, bytes_left: &mut usize) -> Result<bool> {
        let step = if side.rows.are_appended() { SCAN_PACKS } else { SCAN_ROWS };
        while let Some((key, prefix_bytes, cursor)) =
            self.started.last_mut().filter(|_| *bytes_left > 0)
        {
            let Some(entries) = cursor.next(step).await? else {
                self.started.pop();
                return Ok(true);
            };
            for (stored_key, value) in entries.keys.iter().zip(entries.values.iter()) {
                let bytes = side.restore_entry(*key, &stored_key[*prefix_bytes..], value)?;
                *bytes_left = bytes_left.saturating_sub(bytes);
            }
        }
        Ok(false)
    }

    /// Reads about `bytes` more into a side that has been evicted. Returns whether any may be left.
    pub(super) async fn read_page(
        &mut self,
        side: &mut JoinSide,
        keys: &Groups,
        mut bytes: usize,
    ) -> Result<bool> {
        while self.next_key(side, keys).await?.is_some() {
            if !self.read_key(side, &mut bytes).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
