//! Brings another pipeline's committed changes into this one, whole epochs at a barrier.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_core::{Epoch, Result};
use noetl_proto::Barrier;
use noetl_serve::Committed;
use noetl_state::WriteBatch;
use noetl_stream::{Frontier, Operator, OperatorContext, Output};
use tokio::sync::Mutex;

use super::upgrade;
use crate::{changelog::ChangeLog, state::WorkerState};

const POSITION_KEY: &[u8] = &[0, 0];

/// Gives every Follow of a deployment the same view at a barrier, so that a join of two followed
/// relations never sees half of an upstream epoch.
pub(super) struct UpstreamView {
    role: Weak<WorkerState>,
    at_barrier: Mutex<Option<(Epoch, Arc<Committed>)>>,
}

impl UpstreamView {
    pub(super) fn new(role: Weak<WorkerState>) -> Self {
        Self { role, at_barrier: Mutex::default() }
    }

    async fn at(&self, epoch: Epoch) -> Result<Arc<Committed>> {
        let mut held = self.at_barrier.lock().await;
        if let Some((_, view)) = held.as_ref().filter(|(taken_at, _)| *taken_at == epoch) {
            return Ok(view.clone());
        }
        let view = upgrade(&self.role)?.latest().await?;
        *held = Some((epoch, view.clone()));
        Ok(view)
    }
}

pub(super) struct Follow {
    context: OperatorContext,
    spec: noetl_proto::Follow,
    upstream: Arc<UpstreamView>,
    /// The last upstream epoch emitted; absent before the first barrier.
    position: Option<Epoch>,
}

impl Follow {
    pub(super) fn new(
        context: &OperatorContext,
        spec: noetl_proto::Follow,
        upstream: Arc<UpstreamView>,
    ) -> Self {
        Self { context: context.clone(), spec, upstream, position: None }
    }
}

#[async_trait]
impl Operator for Follow {
    async fn barrier(
        &mut self,
        barrier: &Barrier,
        _frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let table = self.context.table(0);
        let start = match self.position {
            Some(position) => position,
            None => {
                let stored = table.get(POSITION_KEY).await?.unwrap_or_default();
                *self
                    .position
                    .insert(stored.first_chunk().map_or(0, |at| Epoch::from_be_bytes(*at)))
            }
        };
        let view = self.upstream.at(barrier.epoch).await?;
        let noetl_proto::Follow { pipeline, log_node } = self.spec;
        let log = view.progress.get(&pipeline).and_then(|progress| progress.logs.get(&log_node));
        if log.is_none_or(|log| log.written_epoch <= start) {
            return Ok(());
        }
        let log = ChangeLog::open(&view, pipeline, log_node)?;
        let mut position = start;
        while let Some(epoch) = log.next_epoch(position).await? {
            let mut changes = log.changes(epoch..=epoch)?;
            while let Some(change) = changes.try_next().await? {
                out.emit(change).await?;
            }
            position = epoch;
        }
        let mut batch = WriteBatch::default();
        batch.put(POSITION_KEY, &position.to_be_bytes());
        table.write(barrier.epoch, batch);
        self.position = Some(position);
        self.context.signals.report(|report| _ = report.followed.insert(log_node, position));
        Ok(())
    }
}
