//! The operators through which rows enter a pipeline from a source.
//!
//! `read` and `for_each` fetch raw chunks from a source's `splits`, and checkpoint how far they have
//! got. `capture` does so for a database's changes, and `stream` for messages. `decode` parses those
//! chunks in parallel. `recording` keeps what cannot be read twice, for a resume or a replay. `health`
//! paces the retries of sources and sinks, and reports on them.

mod capture;
mod checkpoint;
mod chunks;
mod cursor;
mod decode;
mod fetch;
mod for_each;
mod freshness;
mod health;
mod inputs;
mod read;
mod recording;
mod rejects;
mod splits;
mod stream;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use noetl_connect::{Envelope, Source, SourceCapabilities};
use noetl_core::{Error, ErrorKind, Result};
use noetl_pb::{CANDIDATE_SUFFIX, Pipeline, StepKind, node::Op};
use noetl_state::Snapshot;
use noetl_store::ResultStore;
use noetl_stream::{Operator, OperatorContext};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use for_each::{FailedParents, failed_parents};
pub use health::{Health, Monitor, may_pass};
pub use noetl_connect::{Host, SourceConfig};
pub use stream::Receivers;

const CANDIDATE_PATIENCE: Duration = Duration::from_secs(10);
/// An execution stores its plan and then starts its reads, unless it is cancelled in between.
const FIRST_READ_PATIENCE: Duration = Duration::from_secs(60);

/// Finds a pipeline's committed state.
pub type Snapshots = Arc<dyn Fn(u64) -> Result<Snapshot> + Send + Sync>;

/// What all of a worker's deployments share.
pub struct Services {
    pub host: Host,
    pub results: ResultStore,
    pub snapshots: Snapshots,
    pub monitor: Monitor,
    pub receivers: Receivers,
}

/// Builds the source operators of one deployment on one worker.
pub struct Ingest {
    host: Host,
    results: ResultStore,
    snapshots: Snapshots,
    monitor: Monitor,
    receivers: Receivers,
    /// As of the deployment or later. One of them is the deployed one.
    pipelines: Arc<Vec<Pipeline>>,
    /// This worker's place among those of the deployment, and their number.
    worker_share: (u32, u32),
    fan_outs: Mutex<HashMap<u64, FanOut>>,
    /// By Read, the tables that it captures in the deployed plan.
    captured: BTreeMap<u64, Result<Vec<capture::tables::Served>>>,
}

/// What a worker's actors of one node share, so that its limits hold across them.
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
        Services { host, results, snapshots, monitor, receivers }: Services,
        worker_share: (u32, u32),
        pipelines: Arc<Vec<Pipeline>>,
        deployed: &Pipeline,
    ) -> Self {
        let (fan_outs, captured) = (Mutex::default(), capture::tables::of(deployed, &host));
        Self {
            host,
            results,
            snapshots,
            monitor,
            receivers,
            pipelines,
            worker_share,
            fan_outs,
            captured,
        }
    }

    /// The Reads that capture other tables than they did in the last deployment.
    pub fn changed_captures<'a>(&'a self, last: &'a Self) -> impl Iterator<Item = u64> + 'a {
        let reads = self.captured.keys().chain(last.captured.keys()).copied();
        reads.filter(|read| self.captured.get(read) != last.captured.get(read))
    }

    /// `None` for a node of another kind.
    pub fn build(&self, context: &OperatorContext) -> Result<Option<Box<dyn Operator>>> {
        Ok(Some(match &context.node.op {
            Some(Op::Read(spec)) if spec.retired => Box::new(capture::Retired),
            Some(Op::Read(spec)) => {
                let config = SourceConfig::parse(&spec.source_json)?;
                let SourceCapabilities { envelope, endless, .. } =
                    config.tool(&self.host)?.capabilities();
                match envelope {
                    Envelope::Changes => Box::new(capture::Capture::new(self, context, config)?),
                    _ if endless => Box::new(stream::ReadStream::new(self, context, config)?),
                    _ => Box::new(read::Read::new(self, context, spec, config)?),
                }
            }
            Some(Op::FetchInputs(spec)) => Box::new(inputs::FetchInputs::new(self, context, spec)?),
            Some(Op::ForEach(spec)) => Box::new(for_each::ForEach::new(self, context, spec)?),
            Some(Op::Decode(spec)) => Box::new(decode::Decode::new(self, context, spec)?),
            _ => return Ok(None),
        }))
    }

    fn pipeline_of(&self, node: u64) -> Option<&Pipeline> {
        self.pipelines.iter().find(|pipeline| pipeline.nodes().any(|own| own.id == node))
    }

    /// That of a Read or ForEach in the same pipeline as `node`.
    fn source_config(&self, node: u64, source_node: u64) -> Result<Option<SourceConfig>> {
        let source =
            self.pipeline_of(node).and_then(|own| own.nodes().find(|own| own.id == source_node));
        Ok(source.map(SourceConfig::of).transpose()?.flatten())
    }

    fn health(&self, context: &OperatorContext) -> Health {
        self.health_of(context.node.id, context)
    }

    /// That of a Read in the same step.
    fn health_of(&self, source_node: u64, context: &OperatorContext) -> Health {
        let node = &context.node;
        let pipeline = self.pipeline_of(node.id).map_or("", |pipeline| &pipeline.name);
        self.monitor.step(
            source_node,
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
