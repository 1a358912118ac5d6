//! Raft's state machine, which is held in memory. A restart loads the last snapshot and applies the log after it.

use std::{collections::BTreeMap, io::Cursor, sync::Arc};

use noetl_core::{Error, Result};
use openraft::{
    BasicNode, CommittedLeaderId, Entry, EntryPayload, LogId, LogIdOptionExt, RaftSnapshotBuilder,
    Snapshot, SnapshotMeta, StoredMembership, Vote, storage::RaftStateMachine,
};
use parking_lot::{RwLock, RwLockReadGuard};
use rocksdb::WriteBatch;
use tokio::sync::{Mutex, watch};

use super::{
    ApplyResult, Disk, Types, decode,
    disk::storage_error,
    encode,
    log::{LogStore, PURGED, StorageResult, VOTE, read_error, write_error},
};
use crate::state::{Outcome, State};

pub(super) const SNAPSHOT_HEADER: &[u8] = b"snapshot-header";
const SNAPSHOT_IMAGE: &[u8] = b"snapshot-image";

pub(super) type Header = SnapshotMeta<u64, BasicNode>;

/// This member's copy of the state, for reading.
pub(crate) struct Replica {
    state: RwLock<State>,
    changed: watch::Sender<()>,
}

impl Replica {
    /// Applying entries waits for this lock, so never hold it across an await, or take it twice.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    /// Wakes after each change from now on. Subscribe before reading, and none is missed.
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Calls `answer` now and after each change, until it returns `Some`.
    pub(crate) async fn until<T>(&self, mut answer: impl FnMut(&State) -> Option<T>) -> T {
        let mut changes = self.subscribe();
        loop {
            if let Some(found) = answer(&self.read()) {
                return found;
            }
            // The sender lives as long as `self`.
            let _ = changes.changed().await;
        }
    }
}

pub(crate) struct Machine {
    snapshots: SnapshotStore,
    replica: Arc<Replica>,
    /// The last applied entry, and the membership at that entry.
    position: Header,
}

/// Keeps the newest snapshot in RocksDB.
#[derive(Clone)]
struct SnapshotStore {
    disk: Disk,
    /// Serializes saves: a snapshot that is being built may finish after a newer one has been installed.
    writing: Arc<Mutex<()>>,
    /// The index of the first entry that the saved snapshot does not cover.
    end: watch::Sender<u64>,
}

impl SnapshotStore {
    fn load(&self) -> Result<Option<(Header, Vec<u8>)>> {
        let view = self.disk.db().snapshot();
        let get = |key| view.get(key).map_err(storage_error);
        let Some(header) = get(SNAPSHOT_HEADER)? else { return Ok(None) };
        let image = get(SNAPSHOT_IMAGE)?.ok_or_else(|| Error::corrupt("a snapshot has no body"))?;
        Ok(Some((decode(&header)?, image)))
    }

    async fn save(&self, header: &Header, image: &[u8]) -> Result<()> {
        let _guard = self.writing.lock().await;
        let saved = self.disk.get::<Header>(SNAPSHOT_HEADER)?;
        if saved.is_some_and(|saved| saved.last_log_id > header.last_log_id) {
            return Ok(());
        }
        let mut batch = WriteBatch::default();
        batch.put(SNAPSHOT_HEADER, encode(header));
        batch.put(SNAPSHOT_IMAGE, image);
        self.disk.write(batch).await?;
        self.end.send_replace(header.last_log_id.next_index());
        Ok(())
    }
}

impl Machine {
    pub(crate) fn open(disk: Disk) -> Result<Self> {
        let snapshots = SnapshotStore { disk, writing: Arc::default(), end: watch::Sender::new(0) };
        let (position, state) = match snapshots.load()? {
            Some((header, image)) => (header, State::from_image(&image)?),
            None => Default::default(),
        };
        snapshots.end.send_replace(position.last_log_id.next_index());
        let replica = Replica { state: RwLock::new(state), changed: watch::Sender::new(()) };
        Ok(Self { snapshots, replica: Arc::new(replica), position })
    }

    /// Makes an empty disk the only voter of a group that starts from this state. No log leads up
    /// to it, so members that join are sent it as a snapshot.
    pub(crate) async fn seed(disk: Disk, state: &State) -> Result<()> {
        let node = disk.node();
        let last_log_id = Some(LogId::new(CommittedLeaderId::new(1, node), 1));
        let nodes = BTreeMap::from([(node, BasicNode::default())]);
        let last_membership = StoredMembership::new(last_log_id, nodes.into());
        let header = Header { last_log_id, last_membership, snapshot_id: "restored".to_owned() };
        let mut batch = WriteBatch::default();
        batch.put(SNAPSHOT_HEADER, encode(&header));
        batch.put(SNAPSHOT_IMAGE, state.to_image());
        batch.put(PURGED, encode(&last_log_id));
        batch.put(VOTE, encode(&Vote::new_committed(1, node)));
        disk.write(batch).await
    }

    /// The log that goes with this machine, which purges only what a saved snapshot covers.
    pub(crate) fn log_store(&self) -> LogStore {
        LogStore::new(self.snapshots.disk.clone(), self.snapshots.end.subscribe())
    }

    pub(crate) fn replica(&self) -> Arc<Replica> {
        self.replica.clone()
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(
        &mut self,
    ) -> StorageResult<(Option<LogId<u64>>, StoredMembership<u64, BasicNode>)> {
        Ok((self.position.last_log_id, self.position.last_membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> StorageResult<Vec<ApplyResult>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let mut answers = Vec::new();
        let mut state = self.replica.state.write();
        for Entry { log_id, payload } in entries {
            let mut answer = Ok(Outcome::default());
            match payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    self.position.last_membership = StoredMembership::new(Some(log_id), members);
                }
                // Skipping it would leave this member with another state than its peers.
                EntryPayload::Normal(proposal) if proposal.op.is_none() => {
                    return Err(read_error(Error::corrupt("a log entry is from a newer NoETL")));
                }
                EntryPayload::Normal(proposal) => answer = state.apply(proposal),
            }
            self.position.last_log_id = Some(log_id);
            answers.push(ApplyResult(answer));
        }
        drop(state);
        self.replica.changed.send_replace(());
        Ok(answers)
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let snapshot_id = format!("{:016x}", rand::random::<u64>());
        let header = Header { snapshot_id, ..self.position.clone() };
        SnapshotBuilder {
            snapshots: self.snapshots.clone(),
            header,
            image: self.replica.read().to_image(),
        }
    }

    async fn begin_receiving_snapshot(&mut self) -> StorageResult<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        header: &Header,
        image: Box<Cursor<Vec<u8>>>,
    ) -> StorageResult<()> {
        let state = State::from_image(image.get_ref()).map_err(read_error)?;
        self.snapshots.save(header, image.get_ref()).await.map_err(write_error)?;
        tracing::info!(bytes = image.get_ref().len(), "installed a snapshot from the leader");
        self.position = header.clone();
        *self.replica.state.write() = state;
        self.replica.changed.send_replace(());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> StorageResult<Option<Snapshot<Types>>> {
        let saved = self.snapshots.load().map_err(read_error)?;
        Ok(saved.map(|(meta, image)| Snapshot { meta, snapshot: Box::new(Cursor::new(image)) }))
    }
}

/// A snapshot that has been taken and not yet saved.
pub(crate) struct SnapshotBuilder {
    snapshots: SnapshotStore,
    header: Header,
    image: Vec<u8>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    async fn build_snapshot(&mut self) -> StorageResult<Snapshot<Types>> {
        self.snapshots.save(&self.header, &self.image).await.map_err(write_error)?;
        let snapshot = Box::new(Cursor::new(self.image.clone()));
        Ok(Snapshot { meta: self.header.clone(), snapshot })
    }
}
