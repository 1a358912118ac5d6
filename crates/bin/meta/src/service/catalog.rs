//! The Catalog and Registry services.

use noetl_core::{Error, KB, MB};
use noetl_proto::{catalog_server::Catalog, registry_server::Registry, *};
use prost::Message;
use tonic::Request;

use super::{Reply, Service, reply, within};
use crate::state::Op;

const MAX_IDS: u32 = 1 << 20;
const MAX_APPLY_BYTES: u64 = 16 * MB;
const MAX_KEY_BYTES: u64 = 4 * KB;
const MAX_VALUE_BYTES: u64 = 256 * KB;
const MAX_TRANSACTION_BYTES: u64 = 8 * MB;

pub(super) fn check_plans(pipelines: &[Pipeline], request_bytes: usize) -> Result<(), Error> {
    if pipelines.iter().any(|pipeline| pipeline.name.is_empty()) {
        return Err(Error::invalid("a pipeline needs a name"));
    }
    within("the plan", request_bytes, MAX_APPLY_BYTES)
}

#[tonic::async_trait]
impl Catalog for Service {
    async fn list_pipelines(
        &self,
        _: Request<ListPipelinesRequest>,
    ) -> Reply<ListPipelinesResponse> {
        self.read(|state| Ok(state.catalog())).await
    }

    async fn allocate_ids(
        &self,
        request: Request<AllocateIdsRequest>,
    ) -> Reply<AllocateIdsResponse> {
        if !(1..=MAX_IDS).contains(&request.get_ref().count) {
            return reply(Err(Error::invalid(format!("`count` must be from 1 to {MAX_IDS}"))));
        }
        let outcome = self.propose(request, |request| Op::Allocate(request.count.into())).await?;
        reply(Ok(AllocateIdsResponse { first: outcome.id }))
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<ApplyResponse> {
        check_plans(&request.get_ref().put, request.get_ref().encoded_len())?;
        reply(Ok(ApplyResponse { revision: self.propose(request, Op::Apply).await?.revision }))
    }
}

#[tonic::async_trait]
impl Registry for Service {
    async fn lookup(&self, request: Request<LookupRequest>) -> Reply<LookupResponse> {
        self.read(|state| Ok(state.lookup(request.get_ref()))).await
    }

    async fn transact(&self, request: Request<TransactRequest>) -> Reply<TransactResponse> {
        within("the transaction", request.get_ref().encoded_len(), MAX_TRANSACTION_BYTES)?;
        for (key, value) in &request.get_ref().put {
            within("a key", key.len(), MAX_KEY_BYTES)?;
            within("a value", value.len(), MAX_VALUE_BYTES)?;
        }
        let outcome = self.propose(request, Op::Transact).await?;
        reply(Ok(TransactResponse { applied: !outcome.declined, revision: outcome.revision }))
    }
}
