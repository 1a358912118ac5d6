//! A sink that replaces its whole target with the current rows.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use futures::{StreamExt, TryStreamExt, future};
use noetl_connect::{Sink, SinkBatch};
use noetl_core::{Epoch, Result};
use noetl_pb::{Delivery, DriveRequest, Relation};
use noetl_tables::RelationReader;
use tokio::{sync::watch, time::sleep_until};

use super::SinkRunner;
use crate::{
    driver::{ordered, polls::has_all_rows},
    state::snapshot_of,
};

impl SinkRunner {
    /// Keeps up with the pipeline, and ends only by failing.
    pub(super) async fn rewrite_as_needed(mut self, through: watch::Sender<Epoch>) -> Result<()> {
        let (mut views, relation) =
            (self.link.role.view.subscribe(), self.feed.snapshot.clone().unwrap_or_default());
        while let Err(error) = self.prepare().await {
            sleep_until(self.failed(error).await?).await;
        }
        self.succeeded();
        let mut has_rewritten = false;
        loop {
            let view = views.borrow_and_update().clone();
            let (epoch, written) = (self.committed_epoch(&view), self.log(&view).written_epoch);
            let is_settled = self.is_settled(&view);
            // Under `--follow`, a source that this sink does not read may be down for long.
            let is_whole =
                is_settled || self.follows && has_all_rows(&view, self.pipeline, self.feed.node);
            drop(view);
            // A rewrite costs the whole relation, so it waits for the reads to end. Each execution
            // makes one, in case the target was moved or removed.
            if is_whole && (written > self.delivered || !has_rewritten) {
                let rows = loop {
                    match self.rewrite(epoch, &relation).await {
                        Ok(rows) => break rows,
                        Err(error) => sleep_until(self.failed(error).await?).await,
                    }
                };
                self.succeeded();
                let delivered = vec![Delivery { node: self.feed.node, epoch, rows }];
                self.link.send(DriveRequest { delivered, ..DriveRequest::default() }).await?;
                (self.delivered, has_rewritten) = (epoch, true);
            }
            if is_settled {
                through.send_replace(epoch);
            }
            _ = views.changed().await;
        }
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
        self.keep_history().await?;
        let view = self.link.role.committed();
        let reader =
            RelationReader::new(snapshot_of(&view, self.pipeline)?, relation, view.vnode_count)?;
        let count = Arc::new(AtomicU64::new(0));
        let counter = count.clone();
        let batches = ordered::rows(reader, relation)
            .try_filter(|rows| future::ready(rows.num_rows() > 0))
            .map_ok(move |rows| {
                counter.fetch_add(rows.num_rows() as u64, Ordering::Relaxed);
                let weights = vec![1; rows.num_rows()];
                SinkBatch::new(rows, weights)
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
