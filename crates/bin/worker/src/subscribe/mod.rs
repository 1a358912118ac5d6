//! Subscriptions to a relation's committed changes.
//!
//! Each has a tap in the relation's pipeline. The tap outlives a broken connection, so that the
//! client can resume, but is dropped before its log could hold the pipeline back.

mod expiry;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use async_stream::try_stream;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_catalog::Name;
use noetl_core::{Epoch, Error, MB, Result};
use noetl_net::Caller;
use noetl_pb::{
    ChangeBatch, Column, Delivery, DriveRequest, Literal, LogProgress, SinkFeed, SubscribeRequest,
    TextRow, changes_server::Changes,
};
use noetl_pipeline::tap;
use noetl_serve::Committed;
use noetl_stream::Change;
use noetl_types::ColumnWriter;
use tonic::{Request, Response, Status};

pub(crate) use self::expiry::expire_abandoned;
use self::expiry::{mark_seen, to_evict};
use crate::{
    catalog,
    changelog::ChangeLog,
    driver::{net_changes::NetChanges, netting},
    service::Service,
    state::WorkerState,
};

const BATCH_ROWS: usize = 1024;
/// Well within the 4 MB that gRPC clients accept by default. Only a single row may be larger.
const BATCH_BYTES: usize = MB as usize;
/// How far back from what it was sent a client can resume, in time and in bytes.
const RESUME_TIME: Duration = Duration::from_secs(60);
const RESUME_BYTES: u64 = 32 * MB;
const RENEWAL: Duration = Duration::from_secs(10);

#[tonic::async_trait]
impl Changes for Service {
    type SubscribeStream = BoxStream<'static, Result<ChangeBatch, Status>>;

    async fn subscribe(
        &self,
        request: Request<SubscribeRequest>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let Caller(reader) = Caller::of(&request);
        let SubscribeRequest { relation, after_epoch, subscription } = request.into_inner();
        let role = self.0.clone();
        role.currency.note_read();
        let id =
            if subscription == 0 { create(&role, &relation, &reader).await? } else { subscription };
        let mut position = after_epoch.filter(|_| subscription != 0).unwrap_or(0);
        let tap = find(&*role.latest().await?, id)?;
        tap.check_reader(&role.committed(), &reader)?;
        tap.check_resumable(&relation, position)?;
        let mut lease = Lease { role: role.clone(), id, renewed: None, sent: VecDeque::new() };
        lease.keep(&tap).await?;
        Ok(Response::new(Box::pin(try_stream! {
            loop {
                role.currency.note_read();
                let has_changes = |view: &Committed| find(view, id).map_or(true, |tap| {
                    tap.log.written_epoch > position || position == 0 && tap.is_empty
                });
                _ = tokio::time::timeout(RENEWAL, role.until(has_changes)).await;
                let (tap, next) = read(&role, id, position).await?;
                tap.check_reader(&role.committed(), &reader)?;
                lease.keep(&tap).await?;
                let Some((epoch, changes)) = next else { continue };
                let mut changes = changes.map_or_else(|| stream::empty().boxed(), |net| net.changes());
                let batch = |part: &Change, ends_epoch| -> Result<ChangeBatch> {
                    Ok(ChangeBatch { subscription: id, epoch, ends_epoch, ..as_text(part, &tap.feed.columns)? })
                };
                // The first epoch is sent even with no rows, for its columns and its number.
                let nothing = netting::joined(Vec::new(), &tap.feed.columns)?;
                let mut held = Some(nothing).filter(|_| position == 0);
                while let Some(change) = changes.try_next().await? {
                    let mut sent = 0;
                    while sent < change.rows {
                        let part = next_part(&change, sent);
                        sent += part.rows;
                        if let Some(earlier) = held.replace(part).filter(|earlier| earlier.rows > 0) {
                            yield batch(&earlier, false)?;
                        }
                    }
                }
                if let Some(last) = held {
                    yield batch(&last, true)?;
                }
                position = epoch;
                lease.sent.push_back((Instant::now(), epoch));
            }
        })))
    }
}

struct Tap {
    pipeline: u64,
    feed: SinkFeed,
    log: LogProgress,
    /// The object that it reads, with its schema and name.
    object: u64,
    relation: (String, String),
    /// The pipeline's last committed epoch.
    epoch: Epoch,
    /// Its backfill has ended, and its log has never had a change.
    is_empty: bool,
}

impl Tap {
    fn check_reader(&self, view: &Committed, reader: &str) -> Result<()> {
        let object = view
            .catalog
            .get(self.object)
            .ok_or_else(|| Error::not_found("the relation has been dropped"))?;
        view.catalog.check_privilege(reader, object, "SELECT")
    }

    fn check_resumable(&self, relation: &str, after: Epoch) -> Result<()> {
        let ((schema, name), (pipeline, step)) = (split_name(relation), &self.relation);
        if !relation.is_empty() && (name != step || schema.is_some_and(|schema| schema != pipeline))
        {
            return Err(Error::invalid(format!(
                "the subscription is to `{pipeline}.{step}`, not to `{relation}`"
            )));
        }
        if after > self.epoch {
            return Err(Error::invalid(format!(
                "epoch {after} is in the future: the last one committed is {}",
                self.epoch
            )));
        }
        self.check_kept(after)
    }

    fn check_kept(&self, after: Epoch) -> Result<()> {
        if after < self.log.read_epoch {
            return Err(Error::not_found(format!(
                "the changes after epoch {after} are no longer kept"
            )));
        }
        Ok(())
    }
}

fn taps(view: &Committed) -> impl Iterator<Item = (u64, Tap)> {
    view.pipelines.iter().flat_map(move |pipeline| {
        pipeline.steps.iter().filter_map(move |step| {
            let (id, feed) = (tap::subscription(step)?, step.sink.clone()?);
            let progress = view.progress.get(&pipeline.id)?;
            let log = *progress.logs.get(&feed.node)?;
            let is_empty = log.written_epoch == 0
                && progress.pipeline_revision >= pipeline.revision
                && step.nodes.iter().all(|node| !progress.busy_nodes.contains(&node.id));
            let object = view.catalog.of_step(pipeline, pipeline.step(step.upstream.first()?)?)?;
            let (schema, name) = view.catalog.name_of(object);
            let (object, relation) = (object.id, (schema.to_owned(), name.to_owned()));
            Some((
                id,
                Tap {
                    pipeline: pipeline.id,
                    feed,
                    log,
                    object,
                    relation,
                    epoch: progress.epoch,
                    is_empty,
                },
            ))
        })
    })
}

fn find(view: &Committed, id: u64) -> Result<Tap> {
    taps(view).find(|(own, _)| *own == id).map(|(_, tap)| tap).ok_or_else(|| {
        Error::not_found("the subscription has ended: it was idle or too far behind, or its relation failed, was dropped or lost a column")
    })
}

fn split_name(relation: &str) -> (Option<&str>, &str) {
    relation.rsplit_once('.').map_or((None, relation), |(schema, name)| (Some(schema), name))
}

async fn create(role: &WorkerState, relation: &str, reader: &str) -> Result<u64> {
    let ((schema, relation), evicted) = (split_name(relation), to_evict(role).await?);
    catalog::edit(role, |edit| {
        edit.remove_taps(|step| evicted.is_some() && tap::subscription(step) == evicted);
        let object = edit.catalog().relation(Name { schema, relation }, &[])?;
        edit.catalog().check_privilege(reader, object, "SELECT")?;
        noetl_catalog::check_readable(object)?;
        let tap = tap::for_subscriber(edit.block(), edit.step_of(object)?)?;
        edit.add_tap(object.pipeline, tap).map(|()| edit.block())
    })
    .await
}

async fn read(
    role: &WorkerState,
    id: u64,
    after: Epoch,
) -> Result<(Tap, Option<(Epoch, Option<NetChanges>)>)> {
    let view = role.committed();
    let tap = find(&view, id)?;
    // Another connection to the same subscription may have trimmed the log.
    tap.check_kept(after)?;
    if after == 0 && tap.is_empty {
        let first = (tap.epoch, None);
        return Ok((tap, Some(first)));
    }
    let log = ChangeLog::open(&view, tap.pipeline, tap.feed.node)?;
    let Some(epoch) = log.next_epoch(after).await? else { return Ok((tap, None)) };
    let (changes, columns) = (log.changes(epoch..=epoch)?, &tap.feed.columns);
    let net = NetChanges::of(changes, columns, None, &role.host.settings.cache_dir()).await?;
    Ok((tap, Some((epoch, Some(net)))))
}

/// The rows from `offset` on that go in one message.
fn next_part(change: &Change, offset: usize) -> Change {
    let mut part = change.slice(offset, BATCH_ROWS.min(change.rows - offset));
    while part.rows > 1 && part.memory_bytes() > BATCH_BYTES {
        part = part.slice(0, part.rows / 2);
    }
    part
}

fn as_text(change: &Change, columns: &[Column]) -> Result<ChangeBatch> {
    let shown = || columns.iter().zip(&change.columns).filter(|(column, _)| !column.hidden);
    let writers =
        shown().map(|(_, array)| ColumnWriter::new(array.as_ref())).collect::<Result<Vec<_>>>()?;
    let value = |writer: &ColumnWriter<'_>, row| Literal { text: writer.string(row) };
    Ok(ChangeBatch {
        columns: shown().map(|(column, _)| column.clone()).collect(),
        rows: (0..change.rows)
            .map(|row| TextRow { values: writers.iter().map(|w| value(w, row)).collect() })
            .collect(),
        weights: (0..change.rows).map(|row| change.weight(row)).collect(),
        ..ChangeBatch::default()
    })
}

/// A connected client's hold on its subscription.
struct Lease {
    role: Arc<WorkerState>,
    id: u64,
    renewed: Option<Instant>,
    sent: VecDeque<(Instant, Epoch)>,
}

impl Lease {
    /// Says that the subscription is in use, and trims what it can no longer be resumed from.
    async fn keep(&mut self, tap: &Tap) -> Result<()> {
        let is_large = tap.log.backlog_bytes > RESUME_BYTES;
        if !is_large && self.renewed.is_some_and(|at| at.elapsed() < RENEWAL) {
            return Ok(());
        }
        self.renewed = Some(Instant::now());
        mark_seen(&self.role, self.id, false).await?;
        let old =
            self.sent.iter().take_while(|(at, _)| is_large || at.elapsed() > RESUME_TIME).count();
        let last = self.sent.drain(..old).next_back();
        if let Some((_, epoch)) = last {
            let delivered = vec![Delivery { node: tap.feed.node, epoch, rows: 0 }];
            self.role.client.drive(DriveRequest { delivered, ..DriveRequest::default() }).await?;
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (role, id) = (self.role.clone(), self.id);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                tokio::time::timeout(RENEWAL, mark_seen(&role, id, true)).await
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;

    use super::*;

    #[test]
    fn wide_rows_go_in_smaller_messages() {
        let rows_in_first = |bytes, rows| {
            let column = Arc::new(StringArray::from(vec!["x".repeat(bytes); rows]));
            next_part(&Change::inserts(vec![column], rows), 0).rows
        };
        let found = [rows_in_first(1, 2000), rows_in_first(100_000, 64), rows_in_first(2 << 20, 3)];
        assert_eq!(found, [BATCH_ROWS, 8, 1]);
    }
}
