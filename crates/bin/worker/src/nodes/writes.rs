//! Takes SQL statements' rows into a pipeline, and tells each writer what became of them.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use arrow::{array::RecordBatch, compute::concat_batches};
use async_trait::async_trait;
use futures::{FutureExt, future::BoxFuture};
use noetl_core::{Epoch, Error, ErrorKind, Result};
use noetl_pb::{Barrier, Node, Pipeline};
use noetl_serve::WrittenRows;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output, Signals};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout_at},
};

use crate::{deployment::Epochs, state::WorkerState};

const QUEUED_STATEMENTS: usize = 64;
const SMALL_BATCH_BYTES: usize = 64 << 10;
/// The longest that a barrier waits for writers that are expected back. See [`Writes::gather`].
const GATHER_TIME: Duration = Duration::from_millis(2);
/// After this, and a while for each row, a writer is told that the outcome is unknown.
const COMMIT_PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_PER_ROW: Duration = Duration::from_micros(20);

/// By Writes node.
pub(crate) type Writers = HashMap<u64, mpsc::Sender<Statement>>;

pub(crate) struct Statement {
    rows: WrittenRows,
    /// For one of several that must share an epoch: the barrier that comes just before them.
    after: Option<Epoch>,
    /// Answered when the rows enter the pipeline, with the way to learn their epoch, and a copy
    /// of [`Writes::unanswered`].
    taken: oneshot::Sender<(oneshot::Receiver<Epoch>, Arc<()>)>,
}

/// See `Engine::write`. Each table has an actor of its own, so the rows of several are all queued
/// between two barriers, and say which. Each actor then takes them between the same two.
pub(crate) async fn write(
    role: &Arc<WorkerState>,
    pipeline: u64,
    generation: u64,
    tables: Vec<WrittenRows>,
) -> Result<BoxFuture<'static, Result<Epoch>>> {
    let deployment = || role.deployments.get(pipeline, generation).map_err(|_| redeployed());
    let mut places = Vec::new();
    let nodes: Vec<_> = tables.iter().map(|rows| rows.writes_node).collect();
    for node in nodes {
        let writer = deployment()?.writers.get(&node).ok_or_else(redeployed)?.clone();
        places.push(writer.reserve_owned().await.map_err(|_| redeployed())?);
    }
    let rows: usize = tables.iter().map(|rows| rows.count).sum();
    let patience = COMMIT_PATIENCE + PATIENCE_PER_ROW.mul_f64(rows as f64);
    let (deployment, mut answer) = (deployment()?, None);
    let (epochs, failure_signal) =
        (deployment.epochs.subscribe(), deployment.failure_signal().clone());
    let (revision, last_barrier) = (deployment.pipeline_revision, deployment.last_barrier.lock());
    let after = (tables.len() > 1).then_some(*last_barrier);
    for (rows, place) in tables.into_iter().zip(places) {
        let (taken, own) = oneshot::channel();
        place.send(Statement { rows, after, taken });
        answer = Some(own);
    }
    let (role, answer) =
        (role.clone(), answer.ok_or_else(|| Error::internal("a write of no table"))?);
    let outcome = async move {
        let (epoch, _unanswered) = answer.await.map_err(|_| redeployed())?;
        if let Some(epoch) = committed_epoch(epoch, epochs).await? {
            return Ok(epoch);
        }
        // A view that failed or was dropped took the epoch with it, and is gone from the new plan.
        let has_new_plan = |now: &Pipeline| now.id == pipeline && now.revision != revision;
        if role.committed().pipelines.iter().any(has_new_plan) {
            return Err(redeployed());
        }
        let cause = failure_signal.failure().await.context("the write was not applied");
        Err(match cause.kind() {
            ErrorKind::Conflict => cause.with_kind(ErrorKind::Unavailable),
            _ => cause,
        })
    };
    let overdue =
        move |_| Err(unknown(&format!("no checkpoint has committed for {} s", patience.as_secs())));
    Ok(tokio::time::timeout(patience, outcome)
        .map(move |outcome| outcome.unwrap_or_else(overdue))
        .boxed())
}

/// The epoch in which a write committed, or `None` if it is certain that it did not.
async fn committed_epoch(
    epoch: oneshot::Receiver<Epoch>,
    mut epochs: watch::Receiver<Epochs>,
) -> Result<Option<Epoch>> {
    let Ok(epoch) = epoch.await else { return Ok(None) };
    if epochs.wait_for(|epochs| epochs.committed >= epoch).await.is_ok() {
        return Ok(Some(epoch));
    }
    match *epochs.borrow() {
        Epochs { reported, is_final, .. } if is_final || reported < epoch => Ok(None),
        _ => Err(unknown("the pipeline restarted during its checkpoint")),
    }
}

fn redeployed() -> Error {
    Error::conflict("the pipeline was deployed again")
}

fn unknown(cause: &str) -> Error {
    Error::failed(format!("it is unknown whether the write was applied: {cause}"))
        .with_sqlstate("40003")
}

pub(super) struct Writes {
    signals: Signals,
    queue: mpsc::Receiver<Statement>,
    next: Vec<Statement>,
    last_barrier: Epoch,
    in_this_epoch: Vec<oneshot::Sender<Epoch>>,
    /// Each statement holds a copy until its writer has been answered, so the copies count those.
    unanswered: Arc<()>,
    /// The most that were unanswered at once in this epoch, and in the last.
    concurrency: usize,
    last_concurrency: usize,
}

impl Writes {
    pub(super) fn new(context: &OperatorContext, writers: &mut Writers) -> Self {
        let (writer, queue) = mpsc::channel(QUEUED_STATEMENTS);
        writers.insert(context.node.id, writer);
        Self {
            signals: context.signals.clone(),
            queue,
            next: Vec::new(),
            last_barrier: 0,
            in_this_epoch: Vec::new(),
            unanswered: Arc::default(),
            concurrency: 0,
            last_concurrency: 0,
        }
    }

    /// Waits a moment for the writers that the last commit answered, which are likely to write again.
    /// They would otherwise just miss this commit, and each would carry only half of the writers.
    async fn gather(&mut self, out: &mut dyn Output) -> Result<()> {
        let deadline = Instant::now() + GATHER_TIME;
        let expected = self.concurrency.max(self.last_concurrency);
        while expected > 1 && self.in_this_epoch.len() < expected && self.next.len() == self.due() {
            let more = self.queue.recv_many(&mut self.next, QUEUED_STATEMENTS);
            let Ok(1..) = timeout_at(deadline, more).await else { break };
            self.take_next(out).await?;
        }
        self.last_concurrency = std::mem::take(&mut self.concurrency);
        Ok(())
    }

    /// How many of `next` come before the first that must wait for a barrier.
    fn due(&self) -> usize {
        self.next
            .iter()
            .take_while(|own| own.after.is_none_or(|after| after <= self.last_barrier))
            .count()
    }

    async fn take_next(&mut self, out: &mut dyn Output) -> Result<()> {
        let (mut small, later) = (Vec::new(), self.next.split_off(self.due()));
        for Statement { rows, taken, .. } in std::mem::replace(&mut self.next, later) {
            let (writer, epoch) = oneshot::channel();
            // Later statements may rest on its rows, so they are taken even if nobody waits.
            _ = taken.send((epoch, self.unanswered.clone()));
            self.in_this_epoch.push(writer);
            for batch in rows.batches {
                let batch = batch?;
                // Each batch has a cost of its own in every operator, so small ones are joined.
                let is_large = batch.get_array_memory_size() > SMALL_BATCH_BYTES;
                if is_large || small.len() == QUEUED_STATEMENTS {
                    emit_joined(&mut small, out).await?;
                }
                match is_large {
                    true => out.emit(Change::from_batch(batch)).await?,
                    false => small.push(batch),
                }
            }
        }
        self.concurrency = self.concurrency.max(Arc::strong_count(&self.unanswered) - 1);
        emit_joined(&mut small, out).await
    }
}

async fn emit_joined(batches: &mut Vec<RecordBatch>, out: &mut dyn Output) -> Result<()> {
    let batch = match &std::mem::take(batches)[..] {
        [] => return Ok(()),
        [one] => one.clone(),
        several => concat_batches(several[0].schema_ref(), several)?,
    };
    out.emit(Change::from_batch(batch)).await
}

#[async_trait]
impl Operator for Writes {
    async fn barrier(
        &mut self,
        barrier: &Barrier,
        _frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        for _ in 0..self.queue.len() {
            self.next.extend(self.queue.try_recv().ok());
        }
        self.take_next(out).await?;
        self.gather(out).await?;
        self.last_barrier = barrier.epoch;
        for writer in self.in_this_epoch.drain(..) {
            _ = writer.send(barrier.epoch);
        }
        Ok(())
    }

    /// A writer waits on the generation that it sent its rows to. What is still queued at the end
    /// of that one must be refused, so that it is sent again.
    fn takes_over(&mut self, _: &Node, _: &Node) -> bool {
        false
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.next.is_empty() {
            _ = self.queue.poll_recv_many(context, &mut self.next, QUEUED_STATEMENTS);
        }
        if self.due() == 0 { Poll::Pending } else { Poll::Ready(()) }
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        self.take_next(out).await?;
        self.signals.request_barrier();
        Ok(())
    }
}
