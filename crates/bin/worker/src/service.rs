//! The `Worker` and `Links` gRPC services.

use std::sync::Arc;

use futures::{future::join_all, stream::BoxStream};
use noetl_core::Error;
use noetl_pb::{
    BarrierReport, CompactCacheRequest, CompactCacheResponse, DeployRequest, DeployResponse,
    ExchangeCredit, ExchangeMessage, InjectBarrierRequest, ProbeRequest, ProbeResponse,
    RefillRequest, RefillResponse, UndeployRequest, UndeployResponse, links_server, worker_server,
};
use tonic::{Request, Response, Status, Streaming};

use crate::{deployment, exchange, state::WorkerState};

type Reply<T> = Result<Response<T>, Status>;

/// The worker, as its callers see it.
#[derive(Clone)]
pub(crate) struct Service(pub(crate) Arc<WorkerState>);

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type ExchangeStream = BoxStream<'static, Result<ExchangeCredit, Status>>;

    async fn deploy(&self, request: Request<DeployRequest>) -> Reply<DeployResponse> {
        deployment::deploy(&self.0, request.into_inner()).await?;
        Ok(Response::new(DeployResponse {}))
    }

    async fn undeploy(&self, request: Request<UndeployRequest>) -> Reply<UndeployResponse> {
        let UndeployRequest { pipeline, generation } = request.into_inner();
        deployment::undeploy(&self.0, pipeline, generation).await;
        Ok(Response::new(UndeployResponse {}))
    }

    async fn inject_barrier(&self, request: Request<InjectBarrierRequest>) -> Reply<BarrierReport> {
        let InjectBarrierRequest { pipeline, generation, barrier } = request.into_inner();
        let barrier = barrier.ok_or_else(|| Error::invalid("the request has no barrier"))?;
        let deployment = self.0.deployments.get(pipeline, generation)?;
        Ok(Response::new(deployment.checkpoint(&self.0, barrier).await))
    }

    async fn exchange(
        &self,
        request: Request<Streaming<ExchangeMessage>>,
    ) -> Reply<Self::ExchangeStream> {
        Ok(Response::new(exchange::receive_edges(self.0.clone(), request.into_inner())))
    }

    async fn compact_cache(
        &self,
        request: Request<CompactCacheRequest>,
    ) -> Reply<CompactCacheResponse> {
        self.0.cache.compact(request.into_inner().pool.parse()?).await;
        Ok(Response::new(CompactCacheResponse {}))
    }

    async fn refill(&self, request: Request<RefillRequest>) -> Reply<RefillResponse> {
        let RefillRequest { pipeline, runs } = request.into_inner();
        self.0.state.refill(pipeline, &runs).await?;
        Ok(Response::new(RefillResponse {}))
    }
}

#[tonic::async_trait]
impl links_server::Links for Service {
    async fn probe(&self, request: Request<ProbeRequest>) -> Reply<ProbeResponse> {
        let probes = request.into_inner().addresses.into_iter().map(async |address| {
            let answer = async { noetl_net::probe(self.0.peers.channel(&address)?).await };
            answer.await.is_err().then_some(address)
        });
        let unreachable = join_all(probes).await.into_iter().flatten().collect();
        Ok(Response::new(ProbeResponse { unreachable }))
    }
}
