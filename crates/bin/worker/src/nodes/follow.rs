//! Brings another pipeline's committed changes into this one, whole epochs at a barrier.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_catalog::tap::feeds;
use noetl_core::{Epoch, Error, Result};
use noetl_pb::{Barrier, Progress};
use noetl_serve::Committed;
use noetl_state::WriteBatch;
use noetl_stream::{Frontier, Operator, OperatorContext, Output};
use tokio::sync::Mutex;

use super::upgrade;
use crate::{changelog::ChangeLog, state::WorkerState};

const POSITION_KEY: &[u8] = &[0, 0];
const HAS_STORED_ROWS_KEY: &[u8] = &[0, 0, 1];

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
    spec: noetl_pb::Follow,
    upstream: Arc<UpstreamView>,
    /// The last upstream epoch emitted; absent before the first barrier.
    position: Option<Epoch>,
    /// It has emitted all the rows that the relation had when the tap was made.
    has_stored_rows: bool,
    /// No later change has an earlier time.
    watermark: i64,
}

impl Follow {
    pub(super) fn new(
        context: &OperatorContext,
        spec: noetl_pb::Follow,
        upstream: Arc<UpstreamView>,
    ) -> Self {
        Self {
            context: context.clone(),
            spec,
            upstream,
            position: None,
            has_stored_rows: false,
            watermark: i64::MIN,
        }
    }

    async fn load(&mut self) -> Result<Epoch> {
        if let Some(position) = self.position {
            return Ok(position);
        }
        let table = self.context.table(0);
        self.has_stored_rows = table.get(HAS_STORED_ROWS_KEY).await?.is_some();
        let stored = table.get(POSITION_KEY).await?.unwrap_or_default();
        Ok(*self.position.insert(stored.first_chunk().map_or(0, |at| Epoch::from_be_bytes(*at))))
    }

    /// Emits all that the log has in this view.
    async fn emit(&mut self, view: &Committed, epoch: Epoch, out: &mut dyn Output) -> Result<()> {
        let mut position = self.load().await?;
        let noetl_pb::Follow { pipeline, log_node, .. } = self.spec;
        let log = view.progress.get(&pipeline).and_then(|progress| progress.logs.get(&log_node));
        if log.is_none_or(|log| log.written_epoch <= position) {
            return Ok(());
        }
        let log = ChangeLog::open(view, pipeline, log_node)?;
        while let Some(epoch) = log.next_epoch(position).await? {
            let mut changes = log.changes(epoch..=epoch)?;
            while let Some(change) = changes.try_next().await? {
                out.emit(change).await?;
            }
            position = epoch;
        }
        self.save(epoch, POSITION_KEY, &position.to_be_bytes());
        self.position = Some(position);
        self.context.signals.report(|report| _ = report.followed.insert(log_node, position));
        Ok(())
    }

    fn save(&self, epoch: Epoch, key: &[u8], value: &[u8]) {
        let mut batch = WriteBatch::default();
        batch.put(key, value);
        self.context.table(0).write(epoch, batch);
    }

    /// Whether the tap's backfill had ended at this view. It is an error if it never will.
    fn is_tap_filled(&self, view: &Committed) -> Result<bool> {
        let pipeline = view.pipelines.iter().find(|pipeline| pipeline.id == self.spec.pipeline);
        let Some((pipeline, progress)) = pipeline.zip(view.progress.get(&self.spec.pipeline))
        else {
            return Ok(false);
        };
        let tap = pipeline.steps.iter().find(|tap| feeds(tap, &self.spec));
        let is_filled = progress.pipeline_revision >= pipeline.revision
            && tap
                .is_some_and(|tap| tap.nodes.iter().all(|n| !progress.busy_nodes.contains(&n.id)));
        match progress.failure.as_ref().filter(|_| !is_filled) {
            Some(failure) => Err(Error::failed(format!(
                "the playbook `{}`, which it reads, has stopped: {}",
                pipeline.name, failure.message
            ))),
            None => Ok(is_filled),
        }
    }

    fn advance_watermark(&mut self, upstream: &Progress) {
        if let Some(&time) = upstream.enforced_watermarks.get(&self.spec.watermark_node) {
            self.watermark = time;
            let node = self.context.node.id;
            self.context.signals.report(|report| _ = report.watermarks.insert(node, time));
        }
    }
}

#[async_trait]
impl Operator for Follow {
    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let view = self.upstream.at(barrier.epoch).await?;
        self.emit(&view, barrier.epoch, out).await?;
        if !self.has_stored_rows && self.is_tap_filled(&view)? {
            self.has_stored_rows = true;
            self.save(barrier.epoch, HAS_STORED_ROWS_KEY, &[1]);
        }
        if !self.has_stored_rows {
            (frontier.complete, frontier.backfilling) = (false, true);
        }
        if self.spec.watermark_node != 0 {
            if let Some(upstream) =
                view.progress.get(&self.spec.pipeline).filter(|_| self.has_stored_rows)
            {
                self.advance_watermark(upstream);
            }
            frontier.watermark = self.watermark;
        }
        Ok(())
    }
}
