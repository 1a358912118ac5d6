//! The Monitor service.

use noetl_core::{Error, retry_request_key};
use noetl_pb::{monitor_server::Monitor, *};
use tonic::Request;

use super::{Reply, Service, reply};
use crate::state::Op;

/// All that a request for a retry holds.
const RETRY_VERSION: &[u8] = &[1];

#[tonic::async_trait]
impl Monitor for Service {
    async fn list_steps(&self, _: Request<ListStepsRequest>) -> Reply<StepList> {
        reply(Ok(StepList { steps: self.leader()?.describe_steps() }))
    }

    async fn list_versions(&self, _: Request<ListVersionsRequest>) -> Reply<VersionList> {
        reply(Ok(self.leader()?.versions()))
    }

    async fn request_retry(&self, request: Request<RetryRequest>) -> Reply<RetryResponse> {
        let RetryRequest { pipeline, step } = request.get_ref();
        let exists = (self.leader()?.state().pipeline_named(pipeline))
            .is_some_and(|record| record.definition.step(step).is_some());
        if !exists {
            return reply(Err(Error::not_found(format!("there is no step `{pipeline}.{step}`"))));
        }
        // One that is there already stays, since its revision names a retry that may be half done.
        let key = retry_request_key(pipeline, step);
        let change = request.map(|_| TransactRequest {
            expect: [(key.clone(), 0)].into(),
            put: [(key.clone(), RETRY_VERSION.into())].into(),
            delete: Vec::new(),
        });
        self.propose(change, Op::Transact).await?;
        reply(Ok(RetryResponse { key }))
    }
}
