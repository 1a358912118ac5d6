//! The Catalog and Registry services.

use noetl_core::{
    Error, KB, MB,
    version::{OLDEST_FEATURE_LEVEL, PARALLELISM_LEVEL, Version},
};
use noetl_net::version_of;
use noetl_pb::{catalog_server::Catalog, registry_server::Registry, *};
use prost::Message;
use tonic::{Request, Status};

use super::{Reply, Service, reply, settle, within};
use crate::state::Op;

const MAX_IDS: u32 = 1 << 20;
const MAX_APPLY_BYTES: u64 = 16 * MB;
const MAX_KEY_BYTES: u64 = 4 * KB;
const MAX_VALUE_BYTES: u64 = 256 * KB;
const MAX_TRANSACTION_BYTES: u64 = 8 * MB;

impl Service {
    /// `caller` is the version of the process that wrote the plans.
    pub(super) async fn check_plans(
        &self,
        caller: &Version,
        pipelines: &[Pipeline],
        request_bytes: usize,
    ) -> Result<(), Status> {
        let leader = self.leader()?;
        within("the plan", request_bytes, MAX_APPLY_BYTES)?;
        for pipeline in pipelines {
            if pipeline.name.is_empty() {
                return Err(Error::invalid("a pipeline needs a name").into());
            }
            // The caller has read the stored plan, and dropped whatever in it was too new.
            let stored =
                leader.state().pipelines.get(&pipeline.id).map(|r| level_of(&r.definition));
            if stored.is_some_and(|level| level > caller.feature_level) {
                let message = format!("NoETL {caller} is too old to change `{}`", pipeline.name);
                return Err(Error::failed(message).into());
            }
            if level_of(pipeline) == PARALLELISM_LEVEL {
                settle(leader.require_level(PARALLELISM_LEVEL, "`parallelism`").await)?;
            }
        }
        Ok(())
    }
}

/// The feature level of a process that understands all of a plan.
fn level_of(pipeline: &Pipeline) -> u32 {
    let prepared = pipeline.preparation.as_ref().map_or(0, |next| next.parallelism);
    match pipeline.parallelism.max(prepared) {
        0 => pipeline.format_version.min(OLDEST_FEATURE_LEVEL),
        _ => PARALLELISM_LEVEL,
    }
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
        let (caller, plans) = (version_of(&request), request.get_ref());
        self.check_plans(&caller, &plans.put, plans.encoded_len()).await?;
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
