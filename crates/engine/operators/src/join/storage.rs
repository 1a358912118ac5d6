//! How one side of a join is stored.
//!
//! - A unique row is `key | row` → time, count, degree.
//! - Appended rows are packed, as `key | epoch | part` → latest time, then each count and row.
//! - The expiry index is `vnode | side | time | the rest of a row's key` → count, key length.

use noetl_codec::{Rows, VNODE_BYTES};
use noetl_core::{Epoch, Result};
use noetl_proto::Barrier;
use noetl_state::{Cursor, WriteBatch};
use noetl_stream::Frontier;

use super::side::JoinSide;
use crate::state::{
    CONCURRENT_SCANS, Groups, LOOK_AHEAD, SCAN_ENTRIES, ValueReader, put_bytes, put_int,
};

const PACK_BYTES: usize = if cfg!(test) { 16 } else { 32 << 10 };
/// Packs are large, so a scan takes few at a time.
const SCAN_PACKS: usize = 64;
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

fn time_prefix(side: u8, time: i64) -> [u8; 9] {
    let mut prefix = [side; 9];
    prefix[1..].copy_from_slice(&(time ^ i64::MIN).to_be_bytes());
    prefix
}

impl JoinSide {
    /// Brings all the rows of these keys into memory.
    pub(super) async fn load(&mut self, keys: &Groups, wanted: &[u32]) -> Result<()> {
        let mut cold = Vec::new();
        for &key in wanted {
            self.probes += usize::from(self.total(key) != 0);
            if !std::mem::replace(&mut self.lists[key as usize].loaded, true) {
                cold.push(key);
            }
        }
        let mut prefix = Vec::new();
        for cold in cold.chunks(CONCURRENT_SCANS) {
            let scan = |key: &u32| {
                keys.storage_key(*key, &mut prefix);
                (prefix.len(), self.table.scan_prefix(&prefix))
            };
            let (prefix_bytes, mut cursors): (Vec<_>, Vec<_>) = cold.iter().map(scan).unzip();
            Cursor::start_all(&mut cursors).await?;
            for ((key, prefix_bytes), cursor) in cold.iter().zip(prefix_bytes).zip(cursors) {
                self.load_key(*key, prefix_bytes, cursor).await?;
            }
        }
        Ok(())
    }

    async fn load_key(&mut self, key: u32, prefix_bytes: usize, mut cursor: Cursor) -> Result<()> {
        let appended = self.rows.are_appended();
        let new_rows = if appended { self.detach_new_rows(key) } else { Vec::new() };
        let step = if appended { SCAN_PACKS } else { SCAN_ENTRIES };
        while let Some(entries) = cursor.next(step).await? {
            for (stored_key, value) in entries.keys.iter().zip(entries.values.iter()) {
                let mut value = ValueReader::new(value);
                let time = value.int()?;
                if !appended {
                    let row = &stored_key[prefix_bytes..];
                    self.restore(key, row, [value.int()?, value.int()?, time]);
                }
                while !value.is_empty() {
                    let count = value.int()?;
                    self.restore(key, value.bytes()?, [count, 0, time]);
                }
            }
        }
        new_rows.into_iter().for_each(|entry| self.add(key, entry, 0));
        Ok(())
    }

    pub(super) async fn store(
        &mut self,
        keys: &Groups,
        barrier: &Barrier,
        frontier: &Frontier,
    ) -> Result<()> {
        if let Some((expiry, _)) = &mut self.expiry {
            expiry.advance(barrier, frontier);
        }
        let mut writes = SideWrites::default();
        if self.rows.are_appended() {
            let new_keys = self.keys_with_new_rows();
            for new_keys in new_keys.chunks(STORED_KEYS) {
                let entries = self.take_new_entries(new_keys);
                self.store_appended(keys, &entries, barrier.epoch, &mut writes);
            }
        } else {
            let dirty = self.dirty.take().into_iter().map(|entry| (self.rows.key(entry), entry));
            let dirty: Vec<_> = dirty.collect();
            self.read_counts(keys, &dirty).await?;
            for (key, entry) in dirty {
                writes.start(keys, key);
                self.store_unique(key, entry, &mut writes);
            }
        }
        self.table.write(barrier.epoch, writes.rows);
        self.time_index.write(barrier.epoch, writes.index);
        Ok(())
    }

    /// Reads the stored counts of the rows that changed while their key was not loaded.
    async fn read_counts(&mut self, keys: &Groups, dirty: &[(u32, u32)]) -> Result<()> {
        let (mut unknown, mut storage_keys, mut storage_key) =
            (Vec::new(), Rows::default(), Vec::new());
        for &(key, entry) in dirty {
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
        epoch: Epoch,
        writes: &mut SideWrites,
    ) {
        let (mut pack, mut part, mut latest, mut total) = (Vec::new(), 0, i64::MIN, 0);
        for (step, &(key, entry)) in entries.iter().enumerate() {
            let ahead = |steps| entries.get(step + steps).map(|(_, entry)| *entry);
            self.rows.prefetch(ahead(2 * LOOK_AHEAD), ahead(LOOK_AHEAD));
            put_int(&mut pack, self.count(entry));
            put_bytes(&mut pack, self.rows.bytes(entry));
            (latest, total) = (latest.max(self.rows.time(entry)), total + self.count(entry));
            let key_goes_on = entries.get(step + 1).is_some_and(|(next, _)| *next == key);
            if pack.len() >= PACK_BYTES || !key_goes_on {
                writes.start(keys, key);
                [epoch as i64, part].into_iter().for_each(|n| put_int(&mut writes.key, n));
                writes.rows.put_with(&writes.key, |out| {
                    put_int(out, latest);
                    out.append(&mut pack);
                });
                writes.index(self.number, latest, total);
                (part, latest, total) = (if key_goes_on { part + 1 } else { 0 }, i64::MIN, 0);
            }
        }
    }

    /// Deletes the stored rows that expired at this barrier. For each stored entry it returns the
    /// join key, the count and the rest of the storage key.
    pub(super) async fn sweep(
        &self,
        keys: &mut Groups,
        epoch: Epoch,
    ) -> Result<Vec<(u32, i64, Vec<u8>)>> {
        let (mut expired, mut deletes) = (Vec::new(), WriteBatch::default());
        let Some((expiry, _)) = &self.expiry else { return Ok(expired) };
        let Some(closing) = expiry.closing() else { return Ok(expired) };
        let [from, below] = closing.map(|time| time_prefix(self.number, time));
        let delete = |index_key: &[u8], value: &[u8]| {
            let key = [&index_key[..VNODE_BYTES], &index_key[VNODE_BYTES + from.len()..]].concat();
            let mut value = ValueReader::new(value);
            let count = value.int()?;
            let (join_key, rest) = key.split_at(value.int()? as usize);
            expired.push((keys.assign_stored(join_key), count, rest.to_vec()));
            deletes.delete(&key);
            Ok(())
        };
        expiry.sweep(&self.time_index, [&from, &below], epoch, delete).await?;
        self.table.write(epoch, deletes);
        Ok(expired)
    }
}
