//! What a command talks to: a cluster, or the roles started in this process.

use std::{net::SocketAddr, time::Duration};

use noetl_compactor::{Compactor, CompactorOptions};
use noetl_core::{Error, Result, Settings};
use noetl_meta::{Meta, MetaOptions};
use noetl_meta_client::Client;
use noetl_net::{Channel, Security};
use noetl_pb::{GetRevisionRequest, StatusRequest};
use noetl_worker::{Worker, WorkerOptions};

/// The same for every command, so that each finds the last one's cache and vnodes.
const WORKER_NAME: &str = "local";
/// Long enough for an election, and short enough that a wrong address is soon reported.
const FIRST_CONTACT: Duration = Duration::from_secs(5);

pub(crate) struct Target {
    pub settings: Settings,
    /// Empty for the data directory.
    pub server: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Needs<'a> {
    Catalog,
    Worker,
    /// A worker that takes HTTP requests at this address.
    Webhooks(&'a str),
}

pub(crate) struct Engine {
    pub client: Client,
    roles: Option<Roles>,
}

/// Meta, and with it a worker and a compactor.
pub(crate) struct Roles {
    pub meta: Meta,
    pub worker: Option<Worker>,
    compactor: Option<Compactor>,
}

/// A worker that only this process can reach.
pub(crate) fn local_worker(settings: &Settings, security: &Security) -> WorkerOptions {
    WorkerOptions {
        settings: settings.clone(),
        security: security.clone(),
        meta: Vec::new(),
        name: WORKER_NAME.to_owned(),
        listen: "127.0.0.1:0".to_owned(),
        advertise: None,
        http_listen: None,
        pg_listen: None,
        any_file: true,
        waits_for_store: false,
        connectors: noetl_connectors::builtin().into(),
    }
}

/// Where this machine reaches a listener, which may be on every interface.
pub(crate) fn reachable(address: impl ToString) -> String {
    let address = address.to_string();
    match address.parse::<SocketAddr>() {
        Ok(socket) if socket.ip().is_unspecified() => format!("localhost:{}", socket.port()),
        _ => address,
    }
}

impl Roles {
    pub(crate) async fn start(meta: MetaOptions, worker: Option<WorkerOptions>) -> Result<Self> {
        let mut roles = Self { meta: Meta::start(meta).await?, worker: None, compactor: None };
        if let Some(worker) = worker
            && let Err(error) = roles.start_worker_and_compactor(worker).await
        {
            let _ = roles.stop(false).await;
            return Err(error);
        }
        Ok(roles)
    }

    async fn start_worker_and_compactor(&mut self, worker: WorkerOptions) -> Result<()> {
        let meta = vec![reachable(self.meta.address())];
        let compactor = CompactorOptions {
            settings: worker.settings.clone(),
            security: worker.security.clone(),
            meta: meta.clone(),
            http_listen: None,
        };
        self.worker = Some(Worker::start(WorkerOptions { meta, ..worker }).await?);
        self.compactor = Some(Compactor::start(compactor).await?);
        Ok(())
    }

    /// Resolves if a role cannot go on.
    pub(crate) async fn failed(&self) -> Error {
        let Some(worker) = &self.worker else { return self.meta.failed().await };
        tokio::select! {
            error = self.meta.failed() => error,
            error = worker.failed() => error,
        }
    }

    /// With `checkpoint`, what has been read so far is committed first.
    pub(crate) async fn stop(self, checkpoint: bool) -> Result<()> {
        if let Some(compactor) = self.compactor {
            compactor.shutdown().await;
        }
        if !checkpoint {
            self.meta.halt_pipelines();
        }
        let uploaded = match self.worker {
            Some(worker) => worker.shutdown(checkpoint).await,
            None => Ok(()),
        };
        self.meta.shutdown().await;
        uploaded
    }
}

impl Target {
    pub(crate) fn is_embedded(&self) -> bool {
        self.server.is_empty()
    }

    pub(crate) async fn open(&self, needs: Needs<'_>) -> Result<Engine> {
        if !self.is_embedded() {
            let client = Client::new(&self.server, Security::from_settings(&self.settings)?);
            client.with_patience(FIRST_CONTACT).get_revision(GetRevisionRequest {}).await?;
            return Ok(Engine { client, roles: None });
        }
        let security = Security::private();
        let meta = MetaOptions::local(self.settings.clone(), security.clone());
        let http_listen =
            if let Needs::Webhooks(address) = needs { Some(address.to_owned()) } else { None };
        let worker = || WorkerOptions { http_listen, ..local_worker(&self.settings, &security) };
        let worker = (needs != Needs::Catalog).then(worker);
        let roles = Roles::start(MetaOptions { standby: true, ..meta }, worker).await?;
        let client = Client::new(&[reachable(roles.meta.address())], security);
        Ok(Engine { client, roles: Some(roles) })
    }

    /// Opens it for one piece of work, and closes it whatever the outcome.
    pub(crate) async fn with<T>(
        &self,
        needs: Needs<'_>,
        work: impl AsyncFnOnce(&Engine) -> Result<T>,
    ) -> Result<T> {
        let engine = self.open(needs).await?;
        let outcome = engine.supervise(work(&engine)).await;
        let closed = engine.close(false).await;
        outcome.and_then(|value| closed.map(|()| value))
    }
}

impl Engine {
    pub(crate) fn is_embedded(&self) -> bool {
        self.roles.is_some()
    }

    /// Gives the work up if an embedded role fails, as meta does on a full disk.
    pub(crate) async fn supervise<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(roles) = &self.roles else { return work.await };
        tokio::select! {
            outcome = work => outcome,
            error = roles.failed() => Err(error),
        }
    }

    /// A worker's gRPC services: SQL, changes and results.
    pub(crate) async fn worker(&self) -> Result<Channel> {
        let security = self.client.security();
        if let Some(worker) = self.roles.as_ref().and_then(|roles| roles.worker.as_ref()) {
            return security.channel(worker.address());
        }
        let workers = self.client.status(StatusRequest {}).await?.workers;
        // Meta may not have noticed yet that one is gone, so the first to answer is taken.
        let mut addresses =
            workers.into_iter().filter_map(|status| Some(status.worker?.address)).peekable();
        if addresses.peek().is_none() {
            return Err(Error::unavailable("the cluster has no worker: start noetl-worker"));
        }
        let attempts = addresses.map(|address| {
            Box::pin(async move {
                let channel = security.channel(&address)?;
                let mut health =
                    tonic_health::pb::health_client::HealthClient::new(channel.clone());
                let answer = health.check(tonic_health::pb::HealthCheckRequest::default()).await;
                answer.map(|_| channel).map_err(|status| {
                    Error::from(status).context(format!("cannot reach the worker at {address}"))
                })
            })
        });
        futures::future::select_ok(attempts).await.map(|(channel, _)| channel)
    }

    /// An error means that results which are safe on this disk could not be uploaded.
    pub(crate) async fn close(self, checkpoint: bool) -> Result<()> {
        match self.roles {
            Some(roles) => roles.stop(checkpoint).await,
            None => Ok(()),
        }
    }
}
