//! A worker with no actors: it notes what meta asks, and reports what the test tells it to.

use std::{sync::Arc, time::Duration};

use futures::stream::BoxStream;
use noetl_meta_client::Client;
use noetl_pb::{
    worker_server::{Worker, WorkerServer},
    *,
};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status, Streaming, service::Routes};

type Reply<T> = Result<Response<T>, Status>;
/// With no report, the barrier never finishes.
type Script = Box<dyn FnMut(&InjectBarrierRequest, &Barrier) -> Option<BarrierReport> + Send>;

#[derive(Default)]
pub(super) struct CallLog {
    pub deploys: Vec<DeployRequest>,
    pub barriers: Vec<Barrier>,
    pub refills: usize,
    pub pinned_revision: u64,
    script: Option<Script>,
}

/// Dropping it is its death.
pub(super) struct FakeWorker {
    pub id: u64,
    pub calls: Arc<Mutex<CallLog>>,
    pub address: String,
    /// Cancelling it closes the port, while the heartbeats go on.
    pub listening: CancellationToken,
    _life: DropGuard,
}

impl FakeWorker {
    pub(super) async fn join(client: &Client, name: &str) -> Self {
        let (calls, life) = (Arc::<Mutex<CallLog>>::default(), CancellationToken::new());
        let listener = client.security().bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let routes = Routes::new(WorkerServer::new(Served(calls.clone())));
        let listening = life.child_token();
        tokio::spawn(noetl_net::serve_grpc(
            listener,
            routes,
            client.security().clone(),
            listening.clone(),
        ));
        let worker =
            Some(WorkerInfo { id: 0, name: name.into(), address: address.clone(), parallelism: 2 });
        let id = client.register(RegisterRequest { worker }).await.unwrap().worker;

        let (client, pins) = (client.clone(), calls.clone());
        tokio::spawn(life.clone().run_until_cancelled_owned(async move {
            loop {
                let pinned_revision = pins.lock().pinned_revision;
                let beat = HeartbeatRequest { worker: id, pinned_revision, ..Default::default() };
                let _ = client.heartbeat(beat).await;
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }));
        Self { id, calls, address, listening, _life: life.drop_guard() }
    }

    pub(super) fn script(
        &self,
        script: impl FnMut(&InjectBarrierRequest, &Barrier) -> Option<BarrierReport> + Send + 'static,
    ) {
        self.calls.lock().script = Some(Box::new(script));
    }

    pub(super) fn last_barrier(&self) -> Barrier {
        self.calls.lock().barriers.last().cloned().unwrap_or_default()
    }
}

pub(super) fn complete() -> BarrierReport {
    BarrierReport { complete: true, ..Default::default() }
}

struct Served(Arc<Mutex<CallLog>>);

#[tonic::async_trait]
impl Worker for Served {
    async fn deploy(&self, request: Request<DeployRequest>) -> Reply<DeployResponse> {
        self.0.lock().deploys.push(request.into_inner());
        Ok(Response::new(DeployResponse {}))
    }

    async fn undeploy(&self, _: Request<UndeployRequest>) -> Reply<UndeployResponse> {
        Ok(Response::new(UndeployResponse {}))
    }

    async fn inject_barrier(&self, request: Request<InjectBarrierRequest>) -> Reply<BarrierReport> {
        let barrier = request.get_ref().barrier.clone().unwrap();
        let report = {
            let mut calls = self.0.lock();
            calls.barriers.push(barrier.clone());
            calls
                .script
                .as_mut()
                .map_or(Some(complete()), |script| script(request.get_ref(), &barrier))
        };
        match report {
            Some(report) => Ok(Response::new(report)),
            None => std::future::pending().await,
        }
    }

    type ExchangeStream = BoxStream<'static, Result<ExchangeCredit, Status>>;

    async fn exchange(
        &self,
        _: Request<Streaming<ExchangeMessage>>,
    ) -> Reply<Self::ExchangeStream> {
        Err(Status::internal("meta exchanges no rows"))
    }

    async fn compact_cache(&self, _: Request<CompactCacheRequest>) -> Reply<CompactCacheResponse> {
        Err(Status::internal("that is a compactor's call"))
    }

    async fn refill(&self, _: Request<RefillRequest>) -> Reply<RefillResponse> {
        self.0.lock().refills += 1;
        Ok(Response::new(RefillResponse {}))
    }
}
