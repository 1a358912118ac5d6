//! The operators through which rows enter a pipeline from a source.
//!
//! `read` and `for_each` fetch raw chunks from a source's `splits`, and checkpoint how far they have
//! got. `decode` parses those chunks in parallel. `recording` keeps what cannot be read twice, for a
//! resume or a replay.

mod chunks;
mod cursor;
mod decode;
mod for_each;
mod read;
mod recording;
mod splits;

use std::{collections::HashMap, sync::Arc};

use noetl_connect::Source;
use noetl_core::Result;
use noetl_proto::node::Op;
use noetl_state::Snapshot;
use noetl_store::ResultStore;
use noetl_stream::{Operator, OperatorContext};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use for_each::{FailedParents, failed_parents};
pub use noetl_connect::{Host, SourceConfig};

/// Finds a pipeline's committed state.
pub type Snapshots = Arc<dyn Fn(u64) -> Result<Snapshot> + Send + Sync>;

/// Builds the source operators of one deployment on one worker.
pub struct Ingest {
    host: Host,
    results: ResultStore,
    snapshots: Snapshots,
    /// This worker's place among those of the deployment, and their number.
    worker_share: (u32, u32),
    fan_outs: Mutex<HashMap<u64, FanOut>>,
}

/// What a worker's actors of one ForEach share, so that its limits hold across them.
#[derive(Clone)]
struct FanOut {
    source: Arc<dyn Source>,
    permits: Arc<Semaphore>,
}

impl Ingest {
    pub fn new(
        host: Host,
        results: ResultStore,
        snapshots: Snapshots,
        worker_share: (u32, u32),
    ) -> Self {
        Self { host, results, snapshots, worker_share, fan_outs: Mutex::default() }
    }

    /// `None` for a node of another kind.
    pub fn build(&self, context: &OperatorContext) -> Result<Option<Box<dyn Operator>>> {
        Ok(Some(match &context.node.op {
            Some(Op::Read(spec)) => Box::new(read::Read::new(self, context, spec)?),
            Some(Op::ForEach(spec)) => Box::new(for_each::ForEach::new(self, context, spec)?),
            Some(Op::Decode(spec)) => Box::new(decode::Decode::new(&self.host, context, spec)?),
            _ => return Ok(None),
        }))
    }

    fn fan_out(&self, context: &OperatorContext, config: &SourceConfig) -> Result<FanOut> {
        let mut fan_outs = self.fan_outs.lock();
        if let Some(fan_out) = fan_outs.get(&context.node.id) {
            return Ok(fan_out.clone());
        }
        let (place, workers) = if context.node.single { (0, 1) } else { self.worker_share };
        let concurrency = config.step.concurrency;
        let permits = concurrency / workers + u32::from(place < concurrency % workers);
        let fan_out = FanOut {
            source: config.source(&self.host, context.node.id)?,
            permits: Arc::new(Semaphore::new(permits.max(1) as usize)),
        };
        fan_outs.insert(context.node.id, fan_out.clone());
        Ok(fan_out)
    }
}
