//! The operators through which rows enter a pipeline from a source.
//!
//! `read` and `for_each` fetch raw chunks from a source's `splits`, and checkpoint how far they have
//! got. `decode` parses those chunks in parallel. `recording` keeps what cannot be read twice, for a
//! resume or a replay. `health` paces the retries of sources and sinks, and reports on them.

mod chunks;
mod cursor;
mod decode;
mod for_each;
mod health;
mod read;
mod recording;
mod rejects;
mod splits;

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_connect::{Source, SourceCapabilities};
use noetl_core::{Error, ErrorKind, Result};
use noetl_proto::{CANDIDATE_SUFFIX, Pipeline, StepKind, node::Op};
use noetl_state::Snapshot;
use noetl_store::ResultStore;
use noetl_stream::{Operator, OperatorContext};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use for_each::{FailedParents, failed_parents};
pub use health::{Health, Monitor, may_pass};
pub use noetl_connect::{Host, SourceConfig};

const CANDIDATE_PATIENCE: Duration = Duration::from_secs(10);

/// Finds a pipeline's committed state.
pub type Snapshots = Arc<dyn Fn(u64) -> Result<Snapshot> + Send + Sync>;

/// Builds the source operators of one deployment on one worker.
pub struct Ingest {
    host: Host,
    results: ResultStore,
    snapshots: Snapshots,
    monitor: Monitor,
    /// As of the deployment or later. One of them is the deployed one.
    pipelines: Arc<Vec<Pipeline>>,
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

/// A source that has used up its own retries is not worth a restart of the pipeline.
fn final_unless_followed(error: Error, follows: bool, source: SourceCapabilities) -> Error {
    let is_final = source.retries && !follows && error.is_transient();
    if is_final { error.with_kind(ErrorKind::Failed) } else { error }
}

/// Passes the error on as final, if it is a candidate's and has lasted. Someone waits for that
/// edit, and the live version runs on without it.
fn unless_candidate_gives_up(
    context: &OperatorContext,
    health: &Health,
    error: Error,
) -> Result<Error> {
    let is_candidate = context.signals.step_name(&context.node).ends_with(CANDIDATE_SUFFIX);
    match is_candidate && health.failing_for() > CANDIDATE_PATIENCE {
        true => Err(error.with_kind(ErrorKind::Failed)),
        false => Ok(error),
    }
}

impl Ingest {
    pub fn new(
        host: Host,
        results: ResultStore,
        snapshots: Snapshots,
        worker_share: (u32, u32),
        monitor: Monitor,
        pipelines: Arc<Vec<Pipeline>>,
    ) -> Self {
        let fan_outs = Mutex::default();
        Self { host, results, snapshots, monitor, pipelines, worker_share, fan_outs }
    }

    /// `None` for a node of another kind.
    pub fn build(&self, context: &OperatorContext) -> Result<Option<Box<dyn Operator>>> {
        Ok(Some(match &context.node.op {
            Some(Op::Read(spec)) => Box::new(read::Read::new(self, context, spec)?),
            Some(Op::ForEach(spec)) => Box::new(for_each::ForEach::new(self, context, spec)?),
            Some(Op::Decode(spec)) => Box::new(decode::Decode::new(self, context, spec)?),
            _ => return Ok(None),
        }))
    }

    fn pipeline_of(&self, node: u64) -> Option<&Pipeline> {
        self.pipelines.iter().find(|pipeline| pipeline.nodes().any(|own| own.id == node))
    }

    fn health(&self, context: &OperatorContext) -> Health {
        let node = &context.node;
        let pipeline = self.pipeline_of(node.id).map_or("", |pipeline| &pipeline.name);
        self.monitor.step(
            node.id,
            StepKind::Source,
            pipeline,
            node.step.trim_end_matches(CANDIDATE_SUFFIX),
        )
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
