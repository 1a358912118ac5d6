//! The end of a draining pass: pop the rows that it finished, and decide whether to read again.

use std::collections::HashSet;

use arrow::array::{ArrayRef, BooleanArray};
use futures::TryStreamExt;
use noetl_codec::{RowCodec, Rows};
use noetl_core::{Epoch, Error, Result};
use noetl_ingest::{FailedParents, failed_parents};
use noetl_pb::{Column, Delivery, DriveRequest, Pipeline, SinkFeed, node::Op};
use noetl_serve::Committed;
use noetl_stream::Change;
use noetl_types::{ColumnWriter, schema, types};
use xxhash_rust::xxh3::xxh3_64;

use super::{Driver, netting, sink::Group};
use crate::{changelog::ChangeLog, state::snapshot_of};

/// What one draining source brought in a pass.
struct Pass {
    source: String,
    feed: SinkFeed,
    rows: Change,
    /// The rows whose fetches all succeeded.
    finished: Change,
}

impl Driver {
    /// Delivers the popping sinks' last batches. The request that it returns records all this, and
    /// starts the next pass if there is one; until it is sent, a crash repeats the same batches.
    pub(super) async fn end_drain_pass(
        &mut self,
        settled: Epoch,
        popping: &mut [Group],
    ) -> Result<DriveRequest> {
        let passes = self.passes(&self.link.role.committed()).await?;
        let mut request = DriveRequest::default();
        let mut again = Vec::new();
        for pass in &passes {
            if pass.rows.rows == 0 {
                self.state.last_pass.remove(&pass.source);
                continue;
            }
            let digest =
                digest(&pass.rows, &pass.feed.columns)?.wrapping_add(pass.finished.rows as u64);
            if self.state.last_pass.insert(pass.source.clone(), digest) == Some(digest) {
                return Err(stuck(pass).in_step(&pass.source));
            }
            let rows = pass.rows.rows as u64;
            request.delivered.push(Delivery { node: pass.feed.node, epoch: settled, rows });
            again.push(pass.source.clone());
        }
        for sink in popping {
            let sources = self.playbook.sources_of(sink.name());
            let own =
                passes.iter().find(|pass| sources.iter().any(|source| source.name == pass.source));
            let pop = own
                .filter(|pass| pass.finished.rows > 0)
                .map(|pass| pass.finished.to_batch(&schema(&pass.feed.columns)?));
            request.delivered.extend(sink.deliver_last(settled, pop.transpose()?).await?);
        }
        request.start_reads = self.reads_for(&again)?;
        Ok(request)
    }

    async fn passes(&self, view: &Committed) -> Result<Vec<Pass>> {
        let mut passes = Vec::new();
        let Some(pipeline) = self.pipeline(view) else { return Ok(passes) };
        for step in pipeline.steps.iter().filter(|step| step.kind() == noetl_pb::StepKind::Source) {
            let Some(feed) = step.sink.clone() else { continue };
            let log =
                view.progress.get(&pipeline.id).and_then(|progress| progress.logs.get(&feed.node));
            let unread = log.map_or(0, |log| log.read_epoch) + 1..=Epoch::MAX;
            let changes = ChangeLog::open(view, pipeline.id, feed.node)?.changes(unread)?;
            let changes = changes.try_collect().await?;
            let rows = netting::joined(changes, &feed.columns)?;
            let finished =
                self.without_failed(view, pipeline, &step.name, &rows, &feed.columns).await?;
            passes.push(Pass { source: step.name.clone(), feed, rows, finished });
        }
        Ok(passes)
    }

    /// A failed parent is traced to its source rows by the columns that they share. If it cannot
    /// be, the whole pass stays queued, unless it is left from an earlier pass.
    async fn without_failed(
        &self,
        view: &Committed,
        pipeline: &Pipeline,
        source: &str,
        rows: &Change,
        columns: &[Column],
    ) -> Result<Change> {
        let mut keep = vec![true; rows.rows];
        for step in &pipeline.steps {
            let Some(node) = step.nodes.iter().find(|node| matches!(node.op, Some(Op::ForEach(_))))
            else {
                continue;
            };
            let read =
                view.progress.get(&pipeline.id).and_then(|progress| progress.reads.get(&node.id));
            let is_below =
                self.playbook.sources_of(&step.name).iter().any(|above| above.name == source);
            let Some(read) = read.filter(|_| is_below && node.continue_on_error) else { continue };

            let FailedParents { columns: parent_columns, arrays: parents, retries } =
                failed_parents(&snapshot_of(view, pipeline.id)?, node, *read).await?;
            let (mut own, mut theirs) = (Vec::new(), Vec::new());
            for (column, array) in columns.iter().zip(&rows.columns) {
                if let Some(index) =
                    parent_columns.iter().position(|parent| parent.name == column.name)
                {
                    own.push(array.clone());
                    theirs.push(parents[index].clone());
                }
            }
            let (failed, own) = (texts(&theirs, retries.len())?, texts(&own, rows.rows)?);
            let brought: HashSet<_> = own.iter().collect();
            let all_traced =
                failed.iter().zip(retries).all(|(row, is_retry)| is_retry || brought.contains(row));
            let failed: HashSet<_> = failed.into_iter().collect();
            keep.iter_mut()
                .zip(&own)
                .for_each(|(keep, row)| *keep &= all_traced && !failed.contains(row));
        }
        rows.filter(&BooleanArray::from(keep))
    }
}

/// As text, since a table may give a source's column another type.
fn texts(columns: &[ArrayRef], rows: usize) -> Result<Vec<Vec<Option<String>>>> {
    let writers = columns
        .iter()
        .map(|column| ColumnWriter::new(column.as_ref()))
        .collect::<Result<Vec<_>>>()?;
    let text = |row| writers.iter().map(|writer| writer.string(row)).collect();
    Ok((0..rows).map(text).collect())
}

/// The same for the same rows in any order.
fn digest(change: &Change, columns: &[Column]) -> Result<u64> {
    let mut rows = Rows::default();
    RowCodec::new(&types(columns)?).encode(&change.columns, change.rows, &mut rows)?;
    Ok(rows.iter().map(xxh3_64).fold(0, u64::wrapping_add))
}

fn stuck(pass: &Pass) -> Error {
    match pass.rows.rows - pass.finished.rows {
        0 => Error::failed(format!(
            "a pass returned the same {} rows as the one before, so the drain would never end; does `pop` take them off the queue?",
            pass.rows.rows
        )),
        failed => Error::failed(format!(
            "{failed} rows failed twice and stay queued; `noetl.errors` has the causes"
        )),
    }
}
