//! The leader's in-memory state and background tasks. They last for one tenure: from when this
//! member is elected until it stops leading.

mod barrier;
mod compaction;
mod coordinator;
mod figures;
mod flush;
mod handle;
mod links;
mod liveness;
mod placement;
mod retry;
mod scheduler;
mod steps;
mod versions;
mod view_deltas;

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    ops::Range,
    sync::Arc,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use noetl_core::{Error, Result, now_micros, version::Version};
use noetl_net::MAX_MESSAGE_BYTES;
use parking_lot::{Mutex, RwLockReadGuard};
use prost::Message;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::{compaction::Leases, coordinator::Coordinator, liveness::Liveness, view_deltas::Views};
pub(crate) use self::{handle::CoordinatorHandle, view_deltas::Demand};
use crate::{
    metrics, mirror,
    node::Node,
    state::{Lead, Op, Outcome, Proposal, State},
};

/// Epochs and task leases are reserved this many at a time, so that a barrier needs one entry.
const NUMBERS_PER_BLOCK: u64 = 4096;
/// An entry grows by a third in base64, and must then fit one message with those before it.
const MAX_PROPOSAL_BYTES: usize = MAX_MESSAGE_BYTES / 8 * 5;

type PendingWrite = Shared<BoxFuture<'static, Result<Outcome>>>;

pub(crate) struct Leader {
    pub node: Arc<Node>,
    /// Cancelled when the tenure ends.
    pub ended: CancellationToken,
    /// Cancelled to stop the coordinators while the tenure goes on.
    pub halted: CancellationToken,
    pub liveness: Liveness,
    pub views: Views,
    tenure: u64,
    began: Instant,
    /// By node.
    member_versions: Mutex<BTreeMap<u64, Version>>,
    /// The names of workers that were given up for a broken link to another.
    cut_off: Mutex<BTreeSet<String>>,
    /// Held while a pipeline that runs on only some workers picks them, so that the next sees its load.
    placing: tokio::sync::Mutex<()>,
    numbers: tokio::sync::Mutex<Range<u64>>,
    coordinators: Mutex<BTreeMap<u64, Arc<CoordinatorHandle>>>,
    leases: Mutex<Leases>,
    /// Proposals that are not applied yet, by the id of their call.
    pending_calls: Arc<Mutex<BTreeMap<u64, PendingWrite>>>,
}

fn deposed() -> Error {
    Error::unavailable("meta's leader changed")
}

impl Leader {
    /// Commits the tenure's first entry, which also applies all that earlier leaders committed.
    pub(crate) async fn begin(node: Arc<Node>) -> Result<Arc<Self>> {
        let configured_vnodes = node.settings.shard_count.into();
        let lead = Lead {
            cluster_id: uuid::Uuid::new_v4().to_string(),
            vnode_count: configured_vnodes,
            standby: node.standby,
        };
        let leader = Arc::new(Self {
            liveness: Liveness::new(node.security.clone()),
            node,
            ended: CancellationToken::new(),
            halted: CancellationToken::new(),
            views: Views::default(),
            tenure: rand::random(),
            began: Instant::now(),
            member_versions: Mutex::default(),
            cut_off: Mutex::default(),
            placing: Default::default(),
            numbers: Default::default(),
            coordinators: Mutex::default(),
            leases: Mutex::default(),
            pending_calls: Arc::default(),
        });
        leader.propose(Op::Lead(lead)).await?;
        leader.settle_versions().await?;
        let vnodes = leader.state().vnode_count;
        if vnodes != configured_vnodes {
            tracing::info!(
                "this catalog keeps its {vnodes} vnodes, whatever NOETL_SHARD_COUNT says"
            );
        }
        leader.spawn(leader.clone().start_coordinators());
        leader.spawn(leader.clone().watch_workers());
        leader.spawn(leader.clone().probe_workers());
        leader.spawn(leader.clone().watch_links());
        leader.spawn(leader.clone().watch_versions());
        if !leader.node.standby {
            leader.spawn(leader.clone().run_schedules());
        }
        leader.spawn(leader.clone().watch_steps());
        mirror::start(&leader);
        Ok(leader)
    }

    pub(crate) fn state(&self) -> RwLockReadGuard<'_, State> {
        self.node.replica.read()
    }

    /// Runs a task until the tenure ends.
    pub(crate) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        let ended = self.ended.clone();
        tokio::spawn(async move { drop(ended.run_until_cancelled(task).await) });
    }

    /// Runs `work`, or fails with a transient error if the tenure ends first.
    pub(crate) async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.ended.run_until_cancelled(work).await.unwrap_or_else(|| Err(deposed()))
    }

    pub(crate) async fn propose(&self, op: Op) -> Result<Outcome> {
        self.propose_for(0, op).await
    }

    /// Proposes a change for the call with this id, or for none if it is 0. A transient error leaves
    /// the outcome unknown, and ends the tenure.
    pub(crate) async fn propose_for(&self, request: u64, op: Op) -> Result<Outcome> {
        let proposal =
            Proposal { tenure: self.tenure, request, at_micros: now_micros(), op: Some(op) };
        let bytes = proposal.encoded_len();
        if bytes > MAX_PROPOSAL_BYTES && !self.node.members.is_alone() {
            return Err(Error::exhausted(format!(
                "a change of {bytes} bytes is more than meta can replicate: {MAX_PROPOSAL_BYTES}"
            )));
        }
        self.during(self.write(proposal)).await.inspect_err(|error| {
            if error.is_transient() {
                self.ended.cancel();
            }
        })
    }

    /// A caller that tires of waiting sends its call again. That must not append a second entry,
    /// or a slow link would fill with copies of the one that it is slow to carry.
    async fn write(&self, proposal: Proposal) -> Result<Outcome> {
        let (request, raft) = (proposal.request, self.node.raft.clone());
        let write = async move { raft.client_write(proposal).await.map_err(|_| deposed())?.data.0 };
        if request == 0 {
            return write.await;
        }
        let pending = match self.pending_calls.lock().entry(request) {
            Entry::Occupied(pending) => pending.get().clone(),
            Entry::Vacant(slot) => {
                if let Some(outcome) = self.state().answers.get(&request) {
                    return Ok(*outcome);
                }
                let pending = slot.insert(write.boxed().shared()).clone();
                let (calls, written) = (self.pending_calls.clone(), pending.clone());
                self.spawn(written.map(move |_| drop(calls.lock().remove(&request))));
                pending
            }
        };
        pending.await
    }

    /// Makes sure that no other leader has committed anything, so the state can be read as current.
    pub(crate) async fn confirm(&self) -> Result<()> {
        let checked = self.during(async { Ok(self.node.raft.ensure_linearizable().await) });
        match checked.await? {
            Ok(_) => Ok(()),
            // openraft waits one heartbeat interval for the followers, which is too short on a slow
            // link. Committing an entry that changes nothing proves the same.
            Err(_) => self.propose(Op::Allocate(0)).await.map(drop),
        }
    }

    /// A number from the catalog's counter, higher than any that this returned before.
    async fn next_number(&self) -> Result<u64> {
        let mut block = self.numbers.lock().await;
        loop {
            if let Some(number) = block.next() {
                return Ok(number);
            }
            let first = self.propose(Op::Allocate(NUMBERS_PER_BLOCK)).await?.id;
            *block = first..first + NUMBERS_PER_BLOCK;
        }
    }

    /// The handle of a pipeline's coordinator, which is started if there is none yet.
    pub(crate) fn coordinator(self: &Arc<Self>, pipeline: u64) -> Option<Arc<CoordinatorHandle>> {
        let mut coordinators = self.coordinators.lock();
        if !coordinators.contains_key(&pipeline) {
            let name = self.state().pipelines.get(&pipeline)?.definition.name.clone();
            let handle = Arc::new(CoordinatorHandle::default());
            coordinators.insert(pipeline, handle.clone());
            let leader = self.clone();
            self.spawn(async move {
                let coordinator = Coordinator::new(leader.clone(), pipeline, handle.clone());
                let returned = leader.halted.run_until_cancelled(coordinator.run()).await;
                if returned.is_some() && !leader.ended.is_cancelled() {
                    leader.coordinators.lock().remove(&pipeline);
                    handle.close();
                    metrics::forget_pipeline(&name);
                }
            });
        }
        coordinators.get(&pipeline).cloned()
    }

    async fn start_coordinators(self: Arc<Self>) {
        let mut changes = self.node.replica.subscribe();
        loop {
            let (catalog, pipelines) = {
                let state = self.state();
                (state.catalog_revision, state.pipelines.keys().copied().collect::<Vec<_>>())
            };
            for pipeline in pipelines {
                self.coordinator(pipeline);
            }
            while self.state().catalog_revision == catalog {
                let _ = changes.changed().await;
            }
        }
    }
}
