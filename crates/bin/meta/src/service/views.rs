//! The Views service.

use async_stream::stream;
use noetl_pb::{
    CatchUpRequest, FlushResponse, ViewDelta, WatchViewDeltasRequest, views_server::Views,
};
use tonic::{Request, Response};

use super::{Replies, Reply, Service, settle};
use crate::leader::Demand;

#[tonic::async_trait]
impl Views for Service {
    type WatchViewDeltasStream = Replies<ViewDelta>;

    async fn watch_view_deltas(
        &self,
        request: Request<WatchViewDeltasRequest>,
    ) -> Reply<Replies<ViewDelta>> {
        let leader = self.leader()?;
        settle(leader.confirm().await)?;
        let (mut sent, mut demands) = leader.views.open(request.into_inner().worker);
        let mut changes = leader.node.replica.subscribe();
        Ok(Response::new(Box::pin(stream! {
            loop {
                let next = leader.during(async {
                    loop {
                        let demand = Demand::take(&mut demands);
                        let delta = sent.advance(&leader.views, &leader.state(), demand)?;
                        if let Some(delta) = delta {
                            return Ok(delta);
                        }
                        tokio::select! {
                            Ok(()) = demands.changed() => demands.mark_changed(),
                            _ = changes.changed() => {}
                        }
                    }
                });
                let next = next.await;
                let has_failed = next.is_err();
                yield settle(next);
                if has_failed {
                    break;
                }
            }
        })))
    }

    async fn catch_up(&self, request: Request<CatchUpRequest>) -> Reply<FlushResponse> {
        let (leader, CatchUpRequest { worker, everything }) = (self.leader()?, request.get_ref());
        let revision = self.read(|state| Ok(FlushResponse { revision: state.revision })).await?;
        leader.views.catch_up(worker, *everything);
        Ok(revision)
    }
}
