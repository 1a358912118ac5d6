//! Starts a worker's parts, and stops them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use noetl_cache::DiskCache;
use noetl_core::{Error, Result, Settings};
use noetl_ingest::Host;
use noetl_meta_client::Client;
use noetl_net::{MAX_BATCH_BYTES, Security};
use noetl_objects::FencedStore;
use noetl_pb::{
    ClusterStatus, LeaveRequest, WorkerInfo, changes_server::ChangesServer,
    links_server::LinksServer, playbooks_server::PlaybooksServer, webhooks_server::WebhooksServer,
    worker_server::WorkerServer,
};
use noetl_serve::Server;
use noetl_state::StateStore;
use noetl_store::{ResultStore, StoreOptions};
use noetl_stream::MemoryBudget;
use tokio::{net::TcpListener, runtime::Runtime, sync::SetOnce, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::{
    driver, membership, memory, probes,
    records::MetaRecords,
    service::Service,
    set_aside,
    state::{Parts, WorkerState},
    subscribe,
};

/// Within Kubernetes' default grace period, with time left for uploads.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(20);
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct WorkerOptions {
    pub settings: Settings,
    pub security: Security,
    pub meta: Vec<String>,
    /// If empty, the advertised address is the name.
    pub name: String,
    pub listen: String,
    pub advertise: Option<String>,
    pub http_listen: Option<String>,
    pub pg_listen: Option<String>,
    /// Whether playbooks may reach files outside `NOETL_FILE_ROOT`.
    pub any_file: bool,
    /// Whether it waits for an object store that is down when it starts, or fails.
    pub waits_for_store: bool,
    pub connectors: Arc<noetl_connect::Registry>,
}

pub struct Worker {
    role: Arc<WorkerState>,
    address: String,
    http_address: Option<String>,
    pg_address: Option<String>,
    /// Why meta would not take the worker back.
    refusal: Arc<SetOnce<Error>>,
    stop: CancellationToken,
    tasks: JoinSet<()>,
    _actors: ActorThreads,
}

/// Actors have threads of their own, so that heartbeats and queries never wait for a batch.
struct ActorThreads(Option<Runtime>);

impl Drop for ActorThreads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Worker {
    /// Returns once the worker has joined. It waits for meta for as long as that takes.
    pub async fn start(options: WorkerOptions) -> Result<Self> {
        let security = options.security.clone();
        let grpc = security.bind(&options.listen).await?;
        let http = bind(&security, options.http_listen.as_deref()).await?;
        let postgres = bind(&security, options.pg_listen.as_deref()).await?;
        let info = identity(&options, &grpc)?;

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(info.parallelism as usize)
            .thread_name("actors")
            // An actor may run for milliseconds at a time, so poll I/O and timers more often.
            .event_interval(4)
            .global_queue_interval(2)
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let actors = ActorThreads(Some(runtime));
        let parts = tokio::select! {
            parts = open(options, &info, handle) => parts?,
            Err(error) = probes::answer_while_starting(http.as_ref(), security) => return Err(error),
        };
        let role = Arc::new(WorkerState::new(parts));
        let mut worker = Self {
            role: role.clone(),
            address: info.address.clone(),
            http_address: http.as_ref().map(local_address).transpose()?,
            pg_address: postgres.as_ref().map(local_address).transpose()?,
            refusal: Arc::default(),
            stop: CancellationToken::new(),
            tasks: JoinSet::new(),
            _actors: actors,
        };
        worker.serve(&info.name, grpc, http, postgres)?;
        worker.spawn(memory::trim_near_limit(role.host.settings.memory_limit().bytes()));
        worker.spawn(role.objects.clone().maintain_claim());
        worker.spawn(membership::follow_view(role.clone()));
        let joined = membership::join(&role, &info).await?;
        let (membership, refusal) =
            (membership::stay_joined(role.clone(), info), worker.refusal.clone());
        worker.spawn(async move { _ = refusal.set(membership.await) });
        worker.spawn(driver::supervise(role.clone()));
        worker.spawn(crate::catalog::release_leftovers(role.clone()));
        worker.spawn(set_aside::remove_those_of_dropped_sinks(role.clone()));
        worker.spawn(subscribe::expire_abandoned(role.clone()));
        role.wait_for(|view| view.workers.iter().any(|worker| worker.id == joined)).await?;
        Ok(worker)
    }

    fn serve(
        &mut self,
        name: &str,
        grpc: TcpListener,
        http: Option<TcpListener>,
        postgres: Option<TcpListener>,
    ) -> Result<()> {
        let role = self.role.clone();
        let accounts = role.clone();
        let verifier =
            move |name: &str| accounts.committed().catalog.verifier(name).map(str::to_owned);
        let security = role.client.security().clone().with_roles(verifier);
        let service = Service(role.clone());
        let Host { settings, cluster_id, .. } = &role.host;
        let spill_folder = cache_folder(settings, name, cluster_id).join("queries");
        let sql = Server::new(Arc::new(service.clone()), role.clone(), settings, &spill_folder)?;
        let routes = Routes::new(
            WorkerServer::new(service.clone()).max_decoding_message_size(MAX_BATCH_BYTES),
        )
        .add_service(LinksServer::new(service.clone()))
        .add_service(PlaybooksServer::new(service.clone()))
        .add_service(
            WebhooksServer::new(service.clone()).max_decoding_message_size(MAX_BATCH_BYTES),
        )
        .add_service(ChangesServer::new(service))
        .add_service(sql.sql_service())
        .add_service(sql.forwarding_service())
        .add_service(role.results.grpc_service());
        self.listen(noetl_net::serve_grpc(grpc, routes, security.clone(), self.stop.clone()));
        if let Some(listener) = http {
            let guarded = sql.api_routes().merge(role.results.http_routes());
            let public = sql.console_routes().merge(crate::webhooks::routes(role.clone()));
            let ready = Arc::new(move || role.is_joined());
            self.listen(noetl_net::serve_http(
                listener,
                guarded,
                public,
                security,
                ready,
                self.stop.clone(),
            ));
        }
        self.spawn(sql.clone().drop_abandoned());
        if let Some(listener) = postgres {
            self.listen(sql.serve_postgres(listener, self.stop.clone()));
        }
        Ok(())
    }

    fn listen(&mut self, server: impl Future<Output = Result<()>> + Send + 'static) {
        self.spawn(async {
            if let Err(error) = server.await {
                tracing::error!(%error, "a listener stopped");
            }
        });
    }

    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.tasks.spawn(async move { _ = stop.run_until_cancelled(task).await });
    }

    /// Where its gRPC services are reached.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn http_address(&self) -> Option<&str> {
        self.http_address.as_deref()
    }

    pub fn pg_address(&self) -> Option<&str> {
        self.pg_address.as_deref()
    }

    /// Resolves if another copy of the catalog has taken the object store over, or meta refuses
    /// the worker.
    pub async fn failed(&self) -> Error {
        tokio::select! {
            error = self.role.objects.fence().fenced() => error,
            error = self.refusal.wait() => error.clone(),
        }
    }

    /// Finishes pending uploads and stops. With `hand_over`, its pipelines first take a checkpoint
    /// and move to the other workers, if there are any.
    pub async fn shutdown(mut self, hand_over: bool) -> Result<()> {
        let worker = self.role.start_leaving();
        if hand_over {
            let left = tokio::time::timeout(
                HAND_OVER_TIMEOUT,
                self.role.client.leave(LeaveRequest { worker }),
            );
            if let Err(error) =
                left.await.unwrap_or_else(|_| Err(Error::unavailable("meta did not answer")))
            {
                tracing::warn!(%error, "stopping with no hand-over; work resumes from the last checkpoint");
            }
        }
        self.role.deployments.retain(|_| false);
        let closed = self.role.results.flush().await;
        self.role.results.close().await;
        self.role.objects.close().await;
        self.stop.cancel();
        _ = tokio::time::timeout(STOP_TIMEOUT, self.tasks.shutdown()).await;
        closed
    }
}

async fn bind(security: &Security, address: Option<&str>) -> Result<Option<TcpListener>> {
    match address {
        Some(address) => security.bind(address).await.map(Some),
        None => Ok(None),
    }
}

fn local_address(listener: &TcpListener) -> Result<String> {
    Ok(listener.local_addr()?.to_string())
}

fn identity(options: &WorkerOptions, grpc: &TcpListener) -> Result<WorkerInfo> {
    let address = match &options.advertise {
        Some(address) => address.clone(),
        None if grpc.local_addr()?.ip().is_unspecified() => {
            let listen = &options.listen;
            return Err(Error::invalid(format!(
                "no other process can reach {listen}: set --advertise"
            )));
        }
        None => local_address(grpc)?,
    };
    let name = if options.name.is_empty() { address.clone() } else { options.name.clone() };
    Ok(WorkerInfo { id: 0, name, address, parallelism: options.settings.parallelism() })
}

async fn open(
    options: WorkerOptions,
    info: &WorkerInfo,
    actors: tokio::runtime::Handle,
) -> Result<Parts> {
    let WorkerOptions { settings, security, meta, any_file, waits_for_store, connectors, .. } =
        options;
    let (settings, client) = (Arc::new(settings), Client::new(&meta, security));
    let ClusterStatus { cluster_id, vnode_count, .. } =
        membership::until_reached("meta", || membership::usable_meta(&client)).await?;
    let objects = noetl_objects::cloud(&settings)?;
    let claim = || noetl_objects::claim_for_catalog(&*objects, &cluster_id, &client);
    match waits_for_store {
        true => membership::until_reached("the object store", claim).await?,
        false => claim().await?,
    }
    let fenced_store = FencedStore::open(objects, &client).await?;
    let objects = Arc::new(fenced_store.clone());

    let (folder, cache_settings) =
        (cache_folder(&settings, &info.name, &cluster_id), settings.clone());
    let cache =
        tokio::task::spawn_blocking(move || DiskCache::open(&folder, &cache_settings)).await??;
    let results = ResultStore::open(StoreOptions {
        settings: settings.clone(),
        cache: cache.clone(),
        objects: objects.clone(),
        client: client.clone(),
        worker_name: info.name.clone(),
    })
    .await?;

    let (limit, records) = (settings.memory_limit(), Arc::new(MetaRecords(client.clone())));
    Ok(Parts {
        name: info.name.clone(),
        objects: fenced_store,
        state: StateStore::within(objects, Some(cache.clone()), limit.run_cache(), limit),
        memory: MemoryBudget::within(limit, cache.dir()),
        host: Host { settings, any_file, cluster_id, connectors, records },
        vnode_count: vnode_count as u16,
        client,
        cache,
        results,
        actors,
    })
}

/// One folder for each worker, since the volume may be shared, and for each cluster, since object
/// names are unique only within one.
fn cache_folder(settings: &Settings, worker: &str, cluster_id: &str) -> PathBuf {
    let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    settings.cache_dir().join(plain(worker)).join(plain(cluster_id))
}
