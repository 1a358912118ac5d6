//! The Objects service.

use noetl_catalog::delta;
use noetl_proto::{objects_server::Objects, *};
use prost::Message;
use tonic::Request;

use super::{Reply, Service, catalog::check_plans, reply};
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
        let change = request.get_ref();
        check_plans(change.plans.as_ref().map_or(&[], |plans| &plans.put), change.encoded_len())?;
        for delta in &change.plan_deltas {
            let leader = self.leader()?;
            let state = leader.state();
            // A worker that starts is sent the whole plan, so that is what must stay within bounds.
            let kept = delta::kept_steps(state.steps_before(delta), delta);
            check_plans(
                delta.pipeline.as_slice(),
                delta.encoded_len() + kept.map(Message::encoded_len).sum::<usize>(),
            )?;
        }
        reply(Ok(ApplyResponse { revision: self.propose(request, Op::Change).await?.revision }))
    }
}
