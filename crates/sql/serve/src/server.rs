//! What all sessions on a worker share, and the threads that they run on.

use std::{
    path::Path,
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use axum::{Router, extract::DefaultBodyLimit, routing::post};
use datafusion::execution::{
    SessionState,
    memory_pool::{MemoryConsumer, MemoryReservation},
    runtime_env::RuntimeEnv,
};
use noetl_core::{MB, Result, Settings};
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_pb::{forwarding_server::ForwardingServer, sql_server::SqlServer};
use parking_lot::Mutex;
use tokio::{net::TcpListener, runtime::Runtime, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::{
    Engine, Reads, SqlService,
    activity::Activities,
    catalog::Relations,
    console, http, postgres, query,
    write::{Overlays, Peers},
};

/// How long a new session waits for meta before it makes do with what the worker has.
const CATCH_UP: Duration = Duration::from_secs(2);

/// Sessions have threads of their own, so that they delay no barrier or heartbeat.
static SESSION_RUNTIME: LazyLock<Runtime> = LazyLock::new(|| runtime("noetl-sql"));

/// Its stacks hold the deepest expression that the parser lets through.
pub(crate) fn runtime(thread_name: &str) -> Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.thread_name(thread_name).thread_stack_size(256 * MB as usize).enable_all();
    // Queries hand their threads over all the time, and each idle one keeps memory of its own.
    builder.thread_keep_alive(Duration::from_millis(5));
    builder.build().expect("the process can start threads")
}

pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    SESSION_RUNTIME.spawn(work)
}

/// A worker's SQL fronts and its console.
#[derive(Clone)]
pub struct Server(Arc<ServerState>);

impl Server {
    pub fn new(
        engine: Arc<dyn Engine>,
        reads: Arc<dyn Reads>,
        settings: &Settings,
        spill_folder: &Path,
    ) -> Result<Self> {
        let memory_bytes = settings.memory_limit().statements() as usize;
        let runtime =
            query::runtime_env(memory_bytes, settings.parallelism() as usize, spill_folder)?;
        Ok(Self(Arc::new(ServerState {
            engine,
            reads,
            runtime,
            spill_folder: spill_folder.into(),
            time_limit: Duration::from_secs(settings.query_timeout_s.into()),
            max_connections: settings.max_connections as usize,
            parallelism: settings.parallelism() as usize,
            overlays: Overlays::default(),
            peers: Peers::default(),
            planner: OnceLock::new(),
            activities: Activities::default(),
            http_sessions: http::Sessions::default(),
            sequence_turn: tokio::sync::Mutex::default(),
            advisory_locks: Default::default(),
            catalog: Mutex::default(),
        })))
    }

    /// Speaks the Postgres protocol until `stop` is cancelled.
    pub async fn serve_postgres(
        self,
        listener: TcpListener,
        stop: CancellationToken,
    ) -> Result<()> {
        postgres::serve(self.0, listener, stop).await
    }

    /// Keeps dropping what sessions that have ended left behind.
    pub async fn drop_abandoned(self) {
        crate::activity::drop_abandoned(&self.0).await;
    }

    pub fn sql_service(&self) -> SqlServer<SqlService> {
        SqlServer::new(SqlService(self.0.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn forwarding_service(&self) -> ForwardingServer<SqlService> {
        let service = SqlService(self.0.clone());
        ForwardingServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// The routes that need the token.
    pub fn api_routes(&self) -> Router {
        let sql = post(http::post_sql).layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES));
        console::routes().route("/api/sql", sql).with_state(self.0.clone())
    }

    /// The console's page and assets, which hold no data.
    pub fn console_routes(&self) -> Router {
        console::assets()
    }
}

pub(crate) struct ServerState {
    pub engine: Arc<dyn Engine>,
    pub reads: Arc<dyn Reads>,
    pub runtime: Arc<RuntimeEnv>,
    pub spill_folder: Box<Path>,
    pub time_limit: Duration,
    pub max_connections: usize,
    pub parallelism: usize,
    pub overlays: Overlays,
    pub peers: Peers,
    pub activities: Activities,
    pub http_sessions: http::Sessions,
    /// Held while a sequence is advanced, so that this worker's sessions do not race each other.
    pub sequence_turn: tokio::sync::Mutex<()>,
    pub advisory_locks: crate::advisory::AdvisoryLocks,
    planner: OnceLock<SessionState>,
    catalog: Mutex<Arc<Relations>>,
}

impl ServerState {
    /// DataFusion, with no tables yet.
    pub(crate) fn planner(&self) -> &SessionState {
        let build = || {
            let mut state =
                noetl_plan::with_functions(noetl_expr::session_state(self.runtime.clone())).build();
            query::configure(&mut state, self.parallelism);
            state
        };
        self.planner.get_or_init(build)
    }

    /// The relations of a committed version. It is indexed once for each change of the catalog.
    pub(crate) fn catalog(&self, committed: &crate::Committed) -> Result<Arc<Relations>> {
        let mut cached = self.catalog.lock();
        if !Arc::ptr_eq(&cached.objects, &committed.catalog) {
            *cached = Arc::new(Relations::new(committed.catalog.clone(), &committed.pipelines)?);
        }
        Ok(cached.clone())
    }

    pub(crate) fn reservation(&self, what: &str) -> MemoryReservation {
        MemoryConsumer::new(what).register(&self.runtime.memory_pool)
    }

    /// Waits until this worker shows everything that was committed before the call.
    pub(crate) async fn reach_latest(&self) -> Result<()> {
        self.engine.latest().await.map(drop)
    }

    /// `reach_latest`, given up soon so that queries go on while meta is away. False if it was.
    pub(crate) async fn catch_up(&self) -> bool {
        self.reads.expect_reads();
        matches!(tokio::time::timeout(CATCH_UP, self.reach_latest()).await, Ok(Ok(())))
    }
}
