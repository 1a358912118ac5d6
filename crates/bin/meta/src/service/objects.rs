//! The Objects service.

use noetl_catalog::delta;
use noetl_pb::{objects_server::Objects, *};
use prost::Message;
use tonic::Request;

use super::{Reply, Service, reply};
use crate::state::Op;

#[tonic::async_trait]
impl Objects for Service {
    async fn list_objects(&self, _: Request<ListObjectsRequest>) -> Reply<ObjectList> {
        self.read(|state| Ok(state.object_list())).await
    }

    async fn reserve_block(
        &self,
        request: Request<ReserveBlockRequest>,
    ) -> Reply<ReserveBlockResponse> {
        reply(Ok(ReserveBlockResponse { block: self.propose(request, Op::ReserveBlock).await?.id }))
    }

    async fn change_catalog(&self, request: Request<CatalogChange>) -> Reply<ApplyResponse> {
        let (caller, change) = (noetl_net::version_of(&request), request.get_ref());
        let whole = change.plans.as_ref().map_or(&[][..], |plans| &plans.put);
        self.check_plans(&caller, whole, change.encoded_len()).await?;
        for delta in &change.plan_deltas {
            // A worker that starts is sent the whole plan, so that is what must stay within bounds.
            let kept: usize = delta::kept_steps(self.leader()?.state().steps_before(delta), delta)
                .map(Message::encoded_len)
                .sum();
            self.check_plans(&caller, delta.pipeline.as_slice(), delta.encoded_len() + kept)
                .await?;
        }
        reply(Ok(ApplyResponse { revision: self.propose(request, Op::Change).await?.revision }))
    }
}
