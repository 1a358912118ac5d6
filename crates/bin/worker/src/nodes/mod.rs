//! Builds each node's operator. Those that need the worker itself are in this folder.

mod follow;
mod log;
mod relation_logs;
mod writes;

use std::sync::{Arc, Weak};

use noetl_core::{Error, Result};
use noetl_ingest::{Ingest, Services};
use noetl_pb::{Pipeline, Placement, node::Op};
use noetl_stream::{Handover, Operator, OperatorContext};
use noetl_tables::Watermarks;
use parking_lot::Mutex;

pub(crate) use self::writes::{Writers, write};
use crate::state::{WorkerState, snapshot_of};

/// Builds the operators of one deployment.
pub(crate) struct Factory {
    ingest: Ingest,
    upstream: Arc<follow::UpstreamView>,
    watermarks: Watermarks,
    pub(crate) relation_logs: relation_logs::RelationLogs,
    writers: Mutex<Writers>,
}

impl Factory {
    pub(crate) fn new(
        role: &Arc<WorkerState>,
        pipeline: &Pipeline,
        placement: &Placement,
        worker: u64,
    ) -> Self {
        let mut workers: Vec<u64> = placement.slots.iter().map(|slot| slot.worker).collect();
        workers.sort_unstable();
        workers.dedup();
        let place = workers.iter().position(|id| *id == worker).unwrap_or(0);
        let weak = Arc::downgrade(role);
        let snapshots =
            Arc::new(move |pipeline| snapshot_of(&upgrade(&weak)?.committed(), pipeline));
        let view = role.committed();
        let watermarks = view.progress.get(&pipeline.id).map(|now| now.watermarks.clone());
        Self {
            watermarks: Watermarks::new(pipeline.nodes(), &watermarks.unwrap_or_default()),
            relation_logs: relation_logs::RelationLogs::of(pipeline),
            ingest: Ingest::new(
                Services {
                    host: role.host.clone(),
                    results: role.results.clone(),
                    snapshots,
                    monitor: role.monitor.clone(),
                    receivers: role.receivers.clone(),
                },
                (place as u32, workers.len() as u32),
                view.pipelines.clone(),
                pipeline,
            ),
            upstream: Arc::new(follow::UpstreamView::new(Arc::downgrade(role))),
            writers: Mutex::default(),
        }
    }

    /// Prepares to build beside the `operators` that `previous` built, which go on.
    pub(crate) fn succeed(&mut self, previous: Self, operators: &mut Handover) {
        for node in self.watermarks.changed_enforcers(&previous.watermarks) {
            operators.discard(node);
        }
        self.ingest.changed_captures(&previous.ingest).for_each(|node| operators.discard(node));
        self.upstream = previous.upstream;
    }

    pub(crate) fn build(&self, context: &OperatorContext) -> Result<Box<dyn Operator>> {
        Ok(match &context.node.op {
            Some(Op::Log(_)) => Box::new(log::Log::new(context, &self.relation_logs)),
            Some(Op::Discard(_)) => Box::new(log::Discard::new(context)),
            Some(Op::Follow(spec)) => {
                Box::new(follow::Follow::new(context, *spec, self.upstream.clone()))
            }
            Some(Op::Writes(_)) => Box::new(writes::Writes::new(context, &mut self.writers.lock())),
            _ => {
                let built = (noetl_operators::build(context).transpose())
                    .or_else(|| noetl_tables::build(context, &self.watermarks).transpose())
                    .or_else(|| self.ingest.build(context).transpose());
                return built.unwrap_or_else(|| {
                    Err(Error::corrupt("the plan has an operator that this version lacks"))
                });
            }
        })
    }

    pub(crate) fn take_writers(&mut self) -> Writers {
        std::mem::take(self.writers.get_mut())
    }
}

/// Operators belong to the worker, so they hold it weakly.
fn upgrade(role: &Weak<WorkerState>) -> Result<Arc<WorkerState>> {
    role.upgrade().ok_or_else(|| Error::unavailable("the worker is stopping"))
}
