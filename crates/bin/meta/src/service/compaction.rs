//! The Compaction service.

use noetl_pb::{compaction_server::Compaction, *};
use tonic::Request;

use super::{Reply, Service, call_id, reply, settle};

#[tonic::async_trait]
impl Compaction for Service {
    async fn lease_task(&self, request: Request<LeaseTaskRequest>) -> Reply<LeaseTaskResponse> {
        let (leader, version) = (self.leader()?, noetl_net::version_of(&request));
        leader.state().admit("this compactor", &version)?;
        let task = settle(leader.lease_task(request.into_inner().compactor, version).await)?;
        reply(Ok(LeaseTaskResponse { task, cluster_id: leader.state().cluster_id.clone() }))
    }

    async fn renew_task(&self, request: Request<RenewTaskRequest>) -> Reply<RenewTaskResponse> {
        reply(self.leader()?.renew_task(request.get_ref().lease).map(|()| RenewTaskResponse {}))
    }

    async fn finish_task(&self, request: Request<FinishTaskRequest>) -> Reply<FinishTaskResponse> {
        let finished = self.leader()?.finish_task(call_id(&request), request.into_inner()).await;
        reply(finished.map(|()| FinishTaskResponse {}))
    }

    async fn find_garbage(
        &self,
        request: Request<FindGarbageRequest>,
    ) -> Reply<FindGarbageResponse> {
        let found = self.leader()?.find_garbage(&request.get_ref().listed).await;
        reply(found.map(|garbage| FindGarbageResponse { garbage }))
    }
}
