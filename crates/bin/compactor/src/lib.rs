//! The compactor: runs the tasks that meta leases to it, and deletes the objects that meta says
//! nobody can need. It keeps no state, so any number may run, and any may die at any moment.

mod garbage;
mod metrics;
mod tasks;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::Router;
use noetl_core::{Error, Result, Settings};
use noetl_meta_client::Client;
use noetl_net::{Security, serve_http};
use noetl_objects::Fence;
use noetl_state::StateStore;
use object_store::ObjectStore;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

/// Two, so that small merges go on beside a long one.
const CONCURRENT_TASKS: usize = 2;

pub struct CompactorOptions {
    pub settings: Settings,
    pub security: Security,
    pub meta: Vec<String>,
    pub http_listen: Option<String>,
}

pub struct Compactor {
    role: Arc<CompactorState>,
    loops: JoinSet<()>,
}

struct CompactorState {
    name: String,
    client: Client,
    objects: Arc<dyn ObjectStore>,
    fence: Fence,
    state: StateStore,
    /// The most that one merge uses.
    cores: usize,
    stop: CancellationToken,
    /// The cluster that the object store is known to belong to.
    cluster: Mutex<Option<String>>,
    merged: Notify,
    ready: AtomicBool,
}

impl Compactor {
    /// Returns at once. Meta need not be up yet.
    pub async fn start(options: CompactorOptions) -> Result<Self> {
        let CompactorOptions { settings, security, meta, http_listen } = options;
        let objects = noetl_objects::cloud(&settings)?;
        let limit = settings.memory_limit();
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "compactor".to_owned());
        let client = Client::new(&meta, security.clone());
        let role = Arc::new(CompactorState {
            name: format!("{host}-{:04x}", rand::random::<u16>()),
            fence: Fence::new(objects.clone(), &client),
            client,
            state: StateStore::within(objects.clone(), None, limit.merge_cache(), limit),
            cores: u64::from(settings.parallelism()).min(limit.merge_cores()) as usize,
            objects,
            stop: CancellationToken::new(),
            cluster: Mutex::default(),
            merged: Notify::new(),
            ready: AtomicBool::new(false),
        });
        metrics::register();

        let mut loops = JoinSet::new();
        if let Some(address) = http_listen {
            let listener = security.bind(&address).await?;
            let (watched, stop) = (role.clone(), role.stop.clone());
            let ready = Arc::new(move || watched.ready.load(Relaxed));
            let serving = serve_http(listener, Router::new(), Router::new(), security, ready, stop);
            loops.spawn(async {
                serving.await.unwrap_or_else(|error| tracing::error!(%error, "HTTP has stopped"));
            });
        }
        for _ in 0..CONCURRENT_TASKS {
            loops.spawn(tasks::work(role.clone()));
        }
        loops.spawn(garbage::collect(role.clone()));
        Ok(Self { role, loops })
    }

    /// Resolves if another copy of the catalog has taken the object store over.
    pub async fn failed(&self) -> Error {
        self.role.fence.fenced().await
    }

    /// Finishes a merge that is small or long overdue, and gives any other back. Call it before
    /// meta stops.
    pub async fn shutdown(mut self) {
        self.role.stop.cancel();
        while self.loops.join_next().await.is_some() {}
    }
}

impl CompactorState {
    /// Refuses to touch an object store that is another cluster's.
    async fn check_store(&self, cluster_id: &str) -> Result<()> {
        if self.cluster.lock().as_deref() != Some(cluster_id) {
            self.ready.store(false, Relaxed);
            noetl_objects::claim_for_catalog(&*self.objects, cluster_id, &self.client).await?;
            *self.cluster.lock() = Some(cluster_id.to_owned());
        }
        self.ready.store(true, Relaxed);
        Ok(())
    }

    /// Resolves a while after the compactor is told to stop.
    async fn stopped_for(&self, grace: Duration) {
        self.stop.cancelled().await;
        if !grace.is_zero() {
            sleep(grace).await;
        }
    }
}
