//! Delivers one sink's committed change log, an epoch at a time.
//!
//! Each range that the sink is given has one epoch with changes, so it is fixed before it is sent and
//! the same whichever worker sends it. Progress is recorded in meta after the target has committed
//! the range, and that trims the log.

mod open;
mod retry;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, future, stream};
use noetl_connect::{EpochRange, Mode, Sink, SinkBatch, SinkSetup};
use noetl_core::{Epoch, Result};
use noetl_proto::{self as proto, DriveRequest, LogProgress, Relation, SinkFeed};
use noetl_serve::Committed;
use noetl_stream::Change;
use noetl_tables::RelationReader;
use noetl_types::schema;
use tokio::sync::watch;

use super::{Link, netting};
use crate::{changelog, state::snapshot_of};

pub(super) struct SinkRunner {
    link: Link,
    pipeline: u64,
    name: String,
    feed: SinkFeed,
    setup: SinkSetup,
    sink: Box<dyn Sink>,
    pops: bool,
    retry_limit: Duration,
    prepared: bool,
    delivered: Epoch,
}

enum Work<'a> {
    Prepare,
    /// Net changes through an epoch, with the source rows to pop.
    Changes(Epoch, &'a SinkBatch, Option<&'a RecordBatch>),
    /// All the rows as of an epoch or later, for a sink that rewrites its target.
    Rewrite(Epoch, &'a Relation),
}

impl SinkRunner {
    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn pops(&self) -> bool {
        self.pops
    }

    pub(super) fn committed_epoch(&self, view: &Committed) -> Epoch {
        view.progress.get(&self.pipeline).map_or(0, |progress| progress.epoch)
    }

    fn log(&self, view: &Committed) -> LogProgress {
        let progress = view.progress.get(&self.pipeline);
        progress
            .and_then(|progress| progress.logs.get(&self.feed.node))
            .copied()
            .unwrap_or_default()
    }

    /// Keeps up with the pipeline, and ends only by failing.
    pub(super) async fn run(mut self, through: watch::Sender<Epoch>) -> Result<()> {
        let mut views = self.link.role.view.subscribe();
        self.attempt(Work::Prepare).await?;
        loop {
            let view = views.borrow_and_update().clone();
            let (epoch, written) = (self.committed_epoch(&view), self.log(&view).written_epoch);
            let is_settled = view
                .progress
                .get(&self.pipeline)
                .is_some_and(|progress| progress.settled_epoch != 0);
            drop(view);
            match self.feed.snapshot.clone() {
                None => self.deliver_through(epoch).await?,
                // A rewrite costs the whole relation, so it waits for the reads to end. Each
                // execution makes one, in case the target was moved or removed.
                Some(relation)
                    if is_settled && (written > self.delivered || *through.borrow() == 0) =>
                {
                    let rows = self.attempt(Work::Rewrite(epoch, &relation)).await?;
                    self.record(epoch, rows).await?;
                }
                Some(_) => {}
            }
            if is_settled {
                through.send_replace(epoch);
            }
            _ = views.changed().await;
        }
    }

    pub(super) async fn deliver_through(&mut self, last: Epoch) -> Result<()> {
        while let Some((epoch, changes)) = self.next_epoch(last).await? {
            let batch = self.batch(changes)?;
            let rows = if batch.weights.is_empty() {
                0
            } else {
                self.attempt(Work::Changes(epoch, &batch, None)).await?
            };
            self.record(epoch, rows).await?;
        }
        Ok(())
    }

    /// Delivers a pass's last epoch with its `pop`, and leaves recording that to the caller.
    pub(super) async fn deliver_last(
        &mut self,
        settled: Epoch,
        pop: Option<RecordBatch>,
    ) -> Result<Option<proto::Delivery>> {
        let changes = self.next_epoch(settled).await?.map(|(_, changes)| changes);
        if changes.is_none() && pop.is_none() {
            return self.attempt(Work::Prepare).await.map(|_| None);
        }
        let batch = self.batch(changes.unwrap_or_default())?;
        let rows = self.attempt(Work::Changes(settled, &batch, pop.as_ref())).await?;
        self.delivered = settled;
        Ok(Some(proto::Delivery { node: self.feed.node, epoch: settled, rows }))
    }

    /// The view is released before the batch is sent, so a target that is down pins no old state.
    async fn next_epoch(&mut self, last: Epoch) -> Result<Option<(Epoch, Vec<Change>)>> {
        let view = self.link.role.committed();
        if self.log(&view).written_epoch.min(last) <= self.delivered {
            return Ok(None);
        }
        let next = changelog::next_epoch(
            &snapshot_of(&view, self.pipeline)?,
            self.feed.node,
            self.delivered,
        )
        .await?;
        Ok(next.filter(|(epoch, _)| *epoch <= last))
    }

    fn batch(&self, changes: Vec<Change>) -> Result<SinkBatch> {
        let SinkSetup { columns, key, mode, .. } = &self.setup;
        let netted = netting::netted(changes, columns)?;
        let change = match (mode, key) {
            (Mode::Upsert, Some(key)) => netting::upserts(&netted, columns, key)?,
            _ => netting::single_copies(&netted)?,
        };
        Ok(SinkBatch {
            rows: change.to_batch(&schema(columns)?)?,
            weights: (0..change.rows).map(|row| change.weight(row)).collect(),
        })
    }

    async fn record(&mut self, epoch: Epoch, rows: u64) -> Result<()> {
        let delivered = vec![proto::Delivery { node: self.feed.node, epoch, rows }];
        self.link.send(DriveRequest { delivered, ..DriveRequest::default() }).await?;
        self.delivered = epoch;
        Ok(())
    }

    async fn try_once(&mut self, work: &Work<'_>) -> Result<u64> {
        if !self.prepared {
            self.sink.prepare().await?;
            self.prepared = true;
        }
        match *work {
            Work::Prepare => Ok(0),
            Work::Changes(epoch, batch, pop) => {
                let range = self.range_through(epoch);
                let batches = Some(batch.clone()).filter(|batch| !batch.weights.is_empty());
                let written =
                    self.sink.write(&range, stream::iter(batches).map(Ok).boxed()).await?;
                self.sink.commit(&range, vec![written], pop).await?;
                Ok(batch.weights.len() as u64)
            }
            Work::Rewrite(epoch, relation) => self.rewrite(epoch, relation).await,
        }
    }

    fn range_through(&self, last: Epoch) -> EpochRange {
        EpochRange::new(&self.setup.incarnation, last.min(self.delivered + 1)..=last)
    }

    async fn rewrite(&mut self, epoch: Epoch, relation: &Relation) -> Result<u64> {
        let view = self.link.role.committed();
        let reader =
            RelationReader::new(snapshot_of(&view, self.pipeline)?, relation, view.vnode_count)?;
        let count = Arc::new(AtomicU64::new(0));
        let counter = count.clone();
        let batches = super::ordered::rows(reader, relation)
            .try_filter(|rows| future::ready(rows.num_rows() > 0))
            .map_ok(move |rows| {
                counter.fetch_add(rows.num_rows() as u64, Ordering::Relaxed);
                SinkBatch { weights: vec![1; rows.num_rows()], rows }
            });
        let range = self.range_through(epoch);
        let written = vec![self.sink.write(&range, batches.boxed()).await?];
        // A worker that has been replaced must not put older rows over its successor's.
        if let Err(error) = self.link.confirm().await {
            _ = self.sink.abort(written).await;
            return Err(error);
        }
        self.sink.commit(&range, written, None).await?;
        Ok(count.load(Ordering::Relaxed))
    }
}
