//! What every part of a worker uses: its stores, and its copy of meta's committed view.

use std::{
    collections::{HashMap, VecDeque},
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use noetl_cache::DiskCache;
use noetl_client::Client;
use noetl_core::{Error, Result};
use noetl_ingest::Host;
use noetl_net::Channel;
use noetl_proto::{Execution, GetRevisionRequest, View};
use noetl_serve::Committed;
use noetl_state::{Snapshot, StateStore};
use noetl_store::ResultStore;
use noetl_stream::MemoryBudget;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};

use crate::deployment::Deployments;

/// How long something that meta has promised may take to show in the view.
const VIEW_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Parts {
    pub(crate) host: Host,
    pub(crate) client: Client,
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
    /// Serialises this worker's DDL, so that its statements do not conflict with each other.
    pub(crate) catalog_turn: tokio::sync::Mutex<()>,
    /// Each view's revision, oldest first, alive for as long as a snapshot of that view is.
    pins: Mutex<VecDeque<Weak<u64>>>,
    peers: Mutex<HashMap<String, Channel>>,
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
        let nothing = Committed {
            revision: 0,
            pipelines: Arc::default(),
            progress: Default::default(),
            snapshots: HashMap::new(),
            workers: Vec::new(),
            vnode_count: parts.vnode_count,
        };
        Self {
            parts,
            id: watch::Sender::new(0),
            view: watch::Sender::new(Arc::new(nothing)),
            executions: watch::Sender::default(),
            deployments: Deployments::default(),
            catalog_turn: Default::default(),
            pins: Mutex::default(),
            peers: Mutex::default(),
            leaving: AtomicBool::new(false),
        }
    }

    pub(crate) fn committed(&self) -> Arc<Committed> {
        self.view.borrow().clone()
    }

    pub(crate) fn accept_view(&self, view: View) {
        let last = self.committed();
        if view.revision < last.revision {
            return;
        }
        let pin = Arc::new(view.revision);
        self.pins.lock().push_back(Arc::downgrade(&pin));
        let snapshots = view.progress.iter().map(|(pipeline, progress)| {
            let tree = progress.tree.clone().unwrap_or_default();
            (*pipeline, self.state.snapshot(*pipeline, tree, pin.clone()))
        });
        let committed = Arc::new(Committed {
            revision: view.revision,
            pipelines: view
                .catalog
                .map_or_else(|| last.pipelines.clone(), |new| Arc::new(new.pipelines)),
            snapshots: snapshots.collect(),
            progress: view.progress,
            workers: view.workers,
            vnode_count: self.vnode_count,
        });
        self.peers
            .lock()
            .retain(|address, _| committed.workers.iter().any(|w| w.address == *address));
        // First, so that a write is acknowledged only once queries show it.
        self.view.send_replace(committed.clone());
        self.deployments.catch_up(&committed);
        self.executions.send_replace(view.executions);
    }

    /// The oldest view that something here may still read.
    pub(crate) fn pinned_revision(&self) -> u64 {
        let latest = self.view.borrow().revision;
        let mut pins = self.pins.lock();
        pins.retain(|pin| pin.strong_count() > 0);
        pins.iter().find_map(Weak::upgrade).map_or(latest, |revision| *revision)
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

    pub(crate) async fn reach(&self, revision: u64) -> Result<Arc<Committed>> {
        self.wait_for(|view| view.revision >= revision).await
    }

    /// A view with everything that was committed before this call.
    pub(crate) async fn latest(&self) -> Result<Arc<Committed>> {
        self.reach(self.client.get_revision(GetRevisionRequest {}).await?.revision).await
    }

    /// One connection to each other worker.
    pub(crate) fn peer(&self, address: &str) -> Result<Channel> {
        if let Some(channel) = self.peers.lock().get(address) {
            return Ok(channel.clone());
        }
        let channel = self.client.security().channel(address)?;
        self.peers.lock().insert(address.to_owned(), channel.clone());
        Ok(channel)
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

pub(crate) fn snapshot_of(view: &Committed, pipeline: u64) -> Result<Snapshot> {
    let snapshot = view.snapshots.get(&pipeline).cloned();
    snapshot.ok_or_else(|| Error::not_found("the pipeline has been dropped"))
}
