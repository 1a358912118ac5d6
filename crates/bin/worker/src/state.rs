//! What every part of a worker uses: its stores, and its copy of meta's committed view.

use std::{
    collections::{HashSet, VecDeque},
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use noetl_cache::DiskCache;
use noetl_core::{Error, Result, TableId};
use noetl_ingest::{Host, Monitor, Receivers};
use noetl_meta_client::Client;
use noetl_objects::FencedStore;
use noetl_pb::{CatchUpRequest, Execution, LookupRequest, Record, RunId, ViewDelta};
use noetl_serve::{Committed, Reads};
use noetl_state::{Snapshot, StateStore};
use noetl_store::ResultStore;
use noetl_stream::MemoryBudget;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};

use crate::{currency::Currency, deployment::Deployments, exchange::Peers, view};

/// How long something that meta has promised may take to show in the view.
const VIEW_PATIENCE: Duration = Duration::from_secs(30);
/// How long a change to its own pipeline may take to show, before the worker asks for the revision.
const OWN_CHANGE_PATIENCE: Duration = Duration::from_millis(100);

pub(crate) struct Parts {
    pub(crate) name: String,
    pub(crate) host: Host,
    pub(crate) client: Client,
    pub(crate) objects: FencedStore,
    pub(crate) cache: DiskCache,
    pub(crate) state: StateStore,
    pub(crate) results: ResultStore,
    pub(crate) memory: MemoryBudget,
    pub(crate) vnode_count: u16,
    pub(crate) actors: Handle,
}

pub(crate) struct WorkerState {
    parts: Parts,
    /// 0 while the worker is not registered.
    pub(crate) id: watch::Sender<u64>,
    pub(crate) view: watch::Sender<Arc<Committed>>,
    pub(crate) executions: watch::Sender<Vec<Execution>>,
    pub(crate) deployments: Deployments,
    pub(crate) monitor: Monitor,
    pub(crate) receivers: Receivers,
    /// Serialises this worker's DDL, so that its statements do not conflict with each other.
    pub(crate) catalog_turn: tokio::sync::Mutex<()>,
    /// Each view's revision, oldest first, alive for as long as a snapshot of that view is.
    pins: Mutex<VecDeque<Weak<u64>>>,
    /// The runs of each table that a query reads, alive for as long as it does.
    run_pins: Mutex<Vec<Weak<Vec<RunId>>>>,
    pub(crate) currency: Currency,
    pub(crate) peers: Peers,
    leaving: AtomicBool,
}

impl Deref for WorkerState {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl WorkerState {
    pub(crate) fn new(parts: Parts) -> Self {
        let nothing = view::empty(parts.vnode_count);
        Self {
            peers: Peers::new(parts.client.security().clone()),
            parts,
            id: watch::Sender::new(0),
            view: watch::Sender::new(Arc::new(nothing)),
            executions: watch::Sender::default(),
            deployments: Deployments::default(),
            receivers: Receivers::default(),
            monitor: Monitor::default(),
            catalog_turn: Default::default(),
            pins: Mutex::default(),
            run_pins: Mutex::default(),
            currency: Currency::default(),
            leaving: AtomicBool::new(false),
        }
    }

    pub(crate) fn committed(&self) -> Arc<Committed> {
        self.view.borrow().clone()
    }

    /// Every record of meta's registry whose key starts with `prefix`.
    pub(crate) async fn records(&self, prefix: &str) -> Result<Vec<Record>> {
        let mut records: Vec<Record> = Vec::new();
        loop {
            let after = records.last().map(|last| last.key.clone()).unwrap_or_default();
            let page =
                self.client.lookup(LookupRequest { key: prefix.into(), prefix: true, after });
            let page = page.await?;
            records.extend(page.records);
            if !page.more {
                return Ok(records);
            }
        }
    }

    /// After an error, the stream that the delta came from must be opened again.
    pub(crate) fn accept_view(&self, mut delta: ViewDelta) -> Result<()> {
        let (last, roster) = (self.committed(), delta.roster.take());
        let (workers, executions) = roster.map(|own| (own.workers, own.executions)).unzip();
        workers.iter().for_each(|now| self.peers.forget_departed(&last.workers, now));
        let mut next = view::after(&last, delta, workers.unwrap_or_else(|| last.workers.clone()))?;
        let pin = Arc::new(next.complete_revision);
        self.pins.lock().push_back(Arc::downgrade(&pin));
        next.snapshots.extend(next.progress.iter().map(|(pipeline, progress)| {
            let tree = progress.tree.clone().unwrap_or_default();
            (*pipeline, self.state.snapshot(*pipeline, tree, pin.clone()))
        }));
        let committed = Arc::new(next);
        // First, so that a write is acknowledged only once queries show it.
        self.view.send_replace(committed.clone());
        self.deployments.catch_up(&committed);
        if let Some(executions) = executions {
            self.executions.send_replace(executions);
            // A driver that waits for its execution to be resumed looks again at each view.
            self.view.send_modify(|_| {});
        }
        Ok(())
    }

    /// The oldest view that something here may still read.
    pub(crate) fn pinned_revision(&self) -> u64 {
        let latest = self.view.borrow().complete_revision;
        let mut pins = self.pins.lock();
        pins.retain(|pin| pin.strong_count() > 0);
        pins.iter().find_map(Weak::upgrade).map_or(latest, |revision| *revision)
    }

    /// Call it after `pinned_revision`. A query pins its runs before it lets go of its view, so in
    /// that order one of the two always covers them.
    pub(crate) fn pinned_runs(&self) -> Vec<RunId> {
        let pins: Vec<_> = self.run_pins.lock().iter().filter_map(Weak::upgrade).collect();
        let runs: HashSet<_> = pins.iter().flat_map(|runs| runs.iter().copied()).collect();
        runs.into_iter().collect()
    }

    /// The first view that passes a test, however long that takes.
    pub(crate) async fn until(&self, mut passes: impl FnMut(&Committed) -> bool) -> Arc<Committed> {
        let mut views = self.view.subscribe();
        let found = views.wait_for(|view| passes(view)).await.map(|view| view.clone());
        found.expect("the sender lives as long as `self`")
    }

    pub(crate) async fn wait_for(
        &self,
        passes: impl FnMut(&Committed) -> bool,
    ) -> Result<Arc<Committed>> {
        let found = tokio::time::timeout(VIEW_PATIENCE, self.until(passes)).await;
        found.map_err(|_| {
            Error::unavailable("this worker has heard nothing new from meta; is there a quorum?")
        })
    }

    /// A view with everything up to a revision.
    pub(crate) async fn reach(&self, revision: u64) -> Result<Arc<Committed>> {
        let view = self.wait_for(|view| view.complete_revision >= revision || view.partial).await?;
        if view.complete_revision >= revision { Ok(view) } else { self.latest().await }
    }

    /// Like `reach`, for a change to a pipeline that this worker drives. Others may be behind.
    pub(crate) async fn reach_own(&self, revision: u64) -> Result<()> {
        let shown = self.until(|view| view.revision >= revision);
        match tokio::time::timeout(OWN_CHANGE_PATIENCE, shown).await {
            Ok(_) => Ok(()),
            Err(_) => self.reach(revision).await.map(drop),
        }
    }

    /// A view with everything that was committed before this call.
    pub(crate) async fn latest(&self) -> Result<Arc<Committed>> {
        let (asked, everything) = (Instant::now(), self.currency.wants_everything());
        let request = CatchUpRequest { worker: self.name.clone(), everything };
        let revision = self.client.catch_up(request).await?.revision;
        let view = self.wait_for(|view| view.complete_revision >= revision).await?;
        self.currency.note_current(asked);
        Ok(view)
    }

    pub(crate) fn is_joined(&self) -> bool {
        *self.id.borrow() != 0 && !self.is_leaving()
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.load(Relaxed)
    }

    /// Keeps the worker from registering again, and returns its id.
    pub(crate) fn start_leaving(&self) -> u64 {
        self.leaving.store(true, Relaxed);
        *self.id.borrow()
    }
}

impl WorkerState {
    /// A snapshot that keeps the runs of one table, or else of all, from garbage collection.
    fn pin_runs(
        &self,
        committed: &Committed,
        pipeline: u64,
        table: Option<TableId>,
    ) -> Option<Snapshot> {
        let tree = committed.progress.get(&pipeline)?.tree.clone().unwrap_or_default();
        let runs = tree.runs.iter().filter(|run| {
            table.is_none_or(|table| run.tables.iter().any(|held| held.table == table))
        });
        let runs = runs.map(|run| RunId { lease: run.lease, sequence: run.sequence });
        let pin: Arc<Vec<_>> = Arc::new(runs.collect());
        let mut pins = self.run_pins.lock();
        if pins.len() == pins.capacity() {
            pins.retain(|pin| pin.strong_count() > 0);
        }
        pins.push(Arc::downgrade(&pin));
        Some(self.state.snapshot(pipeline, tree, pin))
    }
}

impl Reads for WorkerState {
    fn pin(&self, committed: &Committed, pipeline: u64, table: TableId) -> Option<Snapshot> {
        self.pin_runs(committed, pipeline, Some(table))
    }

    fn pin_version(&self, committed: &Committed) -> Committed {
        let pinned = |pipeline: &u64| Some((*pipeline, self.pin_runs(committed, *pipeline, None)?));
        Committed {
            snapshots: committed.snapshots.keys().filter_map(pinned).collect(),
            ..committed.clone()
        }
    }

    fn staleness(&self) -> Duration {
        self.currency.staleness()
    }

    fn expect_reads(&self) -> bool {
        self.currency.note_read();
        self.currency.should_catch_up(self.view.borrow().partial)
    }
}

pub(crate) fn snapshot_of(view: &Committed, pipeline: u64) -> Result<Snapshot> {
    let snapshot = view.snapshots.get(&pipeline).cloned();
    snapshot.ok_or_else(|| Error::not_found("the pipeline has been dropped"))
}
