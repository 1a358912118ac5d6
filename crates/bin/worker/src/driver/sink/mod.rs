//! Delivers one sink's committed changes. Progress is recorded in meta after the target has
//! committed them, and that trims the log.

mod log;
mod open;
mod range;
mod retry;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, future};
use noetl_connect::{EpochRange, Sink, SinkBatch, SinkSetup};
use noetl_core::{Epoch, Result};
use noetl_ingest::Health;
use noetl_proto::{self as proto, DriveRequest, LogProgress, Relation, SinkFeed};
use noetl_serve::Committed;
use noetl_tables::RelationReader;
use tokio::sync::watch;

pub(super) use self::open::check_target;
use self::range::Range;
use super::{Link, polls::has_all_rows};
use crate::{set_aside::SettingAside, state::snapshot_of};

pub(super) struct SinkRunner {
    link: Link,
    pipeline: u64,
    name: String,
    feed: SinkFeed,
    setup: SinkSetup,
    sink: SettingAside,
    /// Whether the target is known to have nothing past `delivered`.
    may_merge: bool,
    pops: bool,
    follows: bool,
    health: Health,
    prepared: bool,
    delivered: Epoch,
}

enum Work<'a> {
    Prepare,
    /// The rows that were set aside, once more.
    Retry,
    /// With the source rows to pop.
    Changes(&'a Range, Option<&'a RecordBatch>),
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
        let mut has_rewritten = false;
        loop {
            let view = views.borrow_and_update().clone();
            let (epoch, written) = (self.committed_epoch(&view), self.log(&view).written_epoch);
            let is_settled = view
                .progress
                .get(&self.pipeline)
                .is_some_and(|progress| progress.settled_epoch != 0);
            // Under `--follow`, a source that this sink does not read may be down for long.
            let is_whole =
                is_settled || self.follows && has_all_rows(&view, self.pipeline, self.feed.node);
            drop(view);
            match self.feed.snapshot.clone() {
                None => self.deliver_through(epoch).await?,
                // A rewrite costs the whole relation, so it waits for the reads to end. Each
                // execution makes one, in case the target was moved or removed.
                Some(relation) if is_whole && (written > self.delivered || !has_rewritten) => {
                    let rows = self.attempt(Work::Rewrite(epoch, &relation)).await?;
                    self.record(epoch, rows).await?;
                    has_rewritten = true;
                }
                Some(_) => {}
            }
            if is_settled {
                through.send_replace(epoch);
            }
            _ = views.changed().await;
        }
    }

    async fn record(&mut self, epoch: Epoch, rows: u64) -> Result<()> {
        let delivered = vec![proto::Delivery { node: self.feed.node, epoch, rows }];
        self.link.send(DriveRequest { delivered, ..DriveRequest::default() }).await?;
        self.delivered = epoch;
        Ok(())
    }

    async fn try_once(&mut self, work: &Work<'_>) -> Result<u64> {
        match *work {
            Work::Prepare if self.has_unread_switch() => Ok(0),
            Work::Prepare => self.prepare().await.map(|()| 0),
            Work::Retry => self.sink.retry(self.delivered).await.map(|()| 0),
            Work::Changes(range, pop) => self.send(range, pop).await,
            Work::Rewrite(epoch, relation) => {
                self.prepare().await?;
                self.keep_history().await?;
                self.rewrite(epoch, relation).await
            }
        }
    }

    async fn prepare(&mut self) -> Result<()> {
        if !self.prepared {
            self.sink.prepare().await?;
            self.prepared = true;
        }
        Ok(())
    }

    fn range_through(&self, last: Epoch) -> EpochRange {
        EpochRange::new(&self.setup.incarnation, last.min(self.delivered + 1)..=last)
    }

    /// Tells whoever runs the execution, and the log.
    async fn notify(&mut self, notice: String) -> Result<()> {
        tracing::info!("{notice}");
        self.link
            .send(DriveRequest { notices: vec![notice], ..DriveRequest::default() })
            .await
            .map(drop)
    }

    async fn keep_history(&mut self) -> Result<()> {
        if !self.feed.replaces_history || self.delivered > 0 {
            return Ok(());
        }
        let Some(copy) = self.sink.keep_copy(&format!("before-{}", self.feed.node)).await? else {
            return Ok(());
        };
        self.notify(format!(
            "sink `{}` left its old rows in {copy}, since no source returns them again",
            self.name
        ))
        .await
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
