//! The Raft log and vote. Whatever Raft relies on is synced before it is acknowledged.

use std::{
    fmt::Debug,
    ops::{Bound, RangeBounds},
};

use noetl_core::{Error, Result};
use openraft::{
    Entry, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote,
    storage::{LogFlushed, RaftLogStorage},
};
use rocksdb::{IteratorMode, ReadOptions, WriteBatch};
use tokio::sync::watch;

use super::{Disk, Types, decode, disk::storage_error, encode};

pub(super) const VOTE: &[u8] = b"vote";
pub(super) const COMMITTED: &[u8] = b"committed";
pub(super) const PURGED: &[u8] = b"purged";
/// An entry's key is a zero byte and then its index, so every entry sorts below this.
const AFTER_ENTRIES: &[u8] = &[1];
/// Keeps an append to a follower well inside gRPC's message limit.
const APPEND_BYTES: usize = 1 << 20;

pub(super) type StorageResult<T> = std::result::Result<T, StorageError<u64>>;

pub(super) fn read_error(error: Error) -> StorageError<u64> {
    StorageIOError::read(&error).into()
}

pub(super) fn write_error(error: Error) -> StorageError<u64> {
    StorageIOError::write(&error).into()
}

fn entry_key(index: u64) -> Vec<u8> {
    [&[0], &index.to_be_bytes()[..]].concat()
}

/// The index in an entry's key, or `None` for any other key.
pub(super) fn entry_index(key: &[u8]) -> Option<u64> {
    Some(u64::from_be_bytes(key.strip_prefix(&[0])?.try_into().ok()?))
}

#[derive(Clone)]
pub(crate) struct LogStore {
    disk: Disk,
    /// The index of the first entry that the saved snapshot does not cover.
    snapshot_end: watch::Receiver<u64>,
}

impl LogStore {
    pub(crate) fn new(disk: Disk, snapshot_end: watch::Receiver<u64>) -> Self {
        Self { disk, snapshot_end }
    }

    /// openraft would let a leader that restarts lead again at once, though it may now be at an
    /// address that workers cannot resolve yet. This makes it a candidate that has not won.
    pub(super) async fn give_up_leadership(&mut self, node: u64) -> Result<()> {
        let vote = self.disk.get::<Vote<u64>>(VOTE)?;
        let Some(own) = vote.filter(|vote| vote.committed && vote.leader_id.node_id == node) else {
            return Ok(());
        };
        self.save_vote(&Vote::new(own.leader_id.term, node)).await.map_err(Error::failed)
    }

    /// Entries from `start` and below `end`. It stops after the one that passes `max_bytes`.
    fn entries(
        &self,
        (start, end): (u64, u64),
        mode: IteratorMode,
        max_bytes: usize,
    ) -> Result<Vec<Entry<Types>>> {
        let mut options = ReadOptions::default();
        options.set_iterate_lower_bound(entry_key(start));
        options.set_iterate_upper_bound(entry_key(end.max(start)));
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for stored in self.disk.db().iterator_opt(mode, options) {
            let (_, json) = stored.map_err(storage_error)?;
            entries.push(decode(&json)?);
            bytes += json.len();
            if bytes > max_bytes {
                break;
            }
        }
        Ok(entries)
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> StorageResult<Vec<Entry<Types>>> {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.entries((start, end), IteratorMode::Start, usize::MAX).map_err(read_error)
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> StorageResult<Vec<Entry<Types>>> {
        self.entries((start, end), IteratorMode::Start, APPEND_BYTES).map_err(read_error)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> StorageResult<LogState<Types>> {
        let last_purged_log_id = self.disk.get(PURGED).map_err(read_error)?;
        let last = self.entries((0, u64::MAX), IteratorMode::End, 0).map_err(read_error)?;
        let last_log_id = last.first().map(|entry| entry.log_id).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<u64>) -> StorageResult<()> {
        let mut batch = WriteBatch::default();
        batch.put(VOTE, encode(vote));
        self.disk.write(batch).await.map_err(write_error)
    }

    async fn read_vote(&mut self) -> StorageResult<Option<Vote<u64>>> {
        self.disk.get(VOTE).map_err(read_error)
    }

    /// Not synced: a leader serves nothing until an entry of its own has been applied.
    async fn save_committed(&mut self, committed: Option<LogId<u64>>) -> StorageResult<()> {
        self.disk
            .db()
            .put(COMMITTED, encode(&committed))
            .map_err(storage_error)
            .map_err(write_error)
    }

    async fn read_committed(&mut self) -> StorageResult<Option<LogId<u64>>> {
        self.disk.get(COMMITTED).map(Option::flatten).map_err(read_error)
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> StorageResult<()>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let mut batch = WriteBatch::default();
        for entry in entries {
            batch.put(entry_key(entry.log_id.index), encode(&entry));
        }
        self.disk.write(batch).await.map_err(write_error)?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, since: LogId<u64>) -> StorageResult<()> {
        let mut batch = WriteBatch::default();
        batch.delete_range(entry_key(since.index).as_slice(), AFTER_ENTRIES);
        self.disk.write(batch).await.map_err(write_error)
    }

    /// openraft asks for this while it is still installing a snapshot. A crash between the two would
    /// leave neither the entries nor the snapshot, so it waits until the snapshot is saved.
    async fn purge(&mut self, upto: LogId<u64>) -> StorageResult<()> {
        if self.snapshot_end.wait_for(|end| *end > upto.index).await.is_err() {
            return Err(write_error(Error::failed("the leader's snapshot could not be installed")));
        }
        let mut batch = WriteBatch::default();
        batch.put(PURGED, encode(&upto));
        batch.delete_range(entry_key(0), entry_key(upto.index + 1));
        self.disk.write(batch).await.map_err(write_error)
    }
}
