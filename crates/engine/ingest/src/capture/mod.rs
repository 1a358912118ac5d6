//! The Read of a database's changes, which all the tables that are captured from it share.
//!
//! Each chunk goes to every table's Decode, which takes its own. The live tables are read while an
//! execution has a read of this node, and candidates for as long as they are in the plan.

pub(crate) mod tables;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use noetl_connect::{CapturedTable, Changes, Chunk, Source};
use noetl_core::{Error, ErrorKind, Result, table_id};
use noetl_pb::{Barrier, CANDIDATE_SUFFIX, Node};
use noetl_state::WriteBatch;
use noetl_stream::{Frontier, Operator, OperatorContext, Output};
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

use self::tables::Served;
use crate::{
    CANDIDATE_PATIENCE, FIRST_READ_PATIENCE, Health, Ingest, SourceConfig,
    checkpoint::{CHECKPOINT_KEY, CHECKPOINT_SLOT, Checkpoint},
    chunks,
    fetch::{self, Fetch},
    freshness::Freshness,
    may_pass,
};

/// Says, just before a barrier, that a table's first copy is not whole. No real chunk is empty.
pub(crate) fn is_unfinished_mark(chunk: &Chunk) -> bool {
    chunk.context.is_empty()
}

/// A Read that has been retired only keeps its state.
pub(crate) struct Retired;

impl Operator for Retired {}

pub(crate) struct Capture {
    context: OperatorContext,
    config: SourceConfig,
    source: Arc<dyn Source>,
    tables: Vec<Served>,
    checkpoint: Checkpoint,
    /// As of the last barrier; absent before the first.
    saved: Option<Checkpoint>,
    is_acknowledged: bool,
    fetch: Option<Fetch<Changes>>,
    next: Option<Result<Option<Changes>>>,
    /// Whether the fetch reads the live tables.
    reads_live: bool,
    running: bool,
    in_transaction: bool,
    outdated: Vec<u64>,
    /// When it last went on from one execution into another whose read has yet to start.
    joined: Option<Instant>,
    freshness: Freshness,
    health: Health,
    _backlog: AbortOnDropHandle<()>,
}

impl Capture {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        config: SourceConfig,
    ) -> Result<Self> {
        let source = config.source(&ingest.host, context.node.id)?;
        let (health, interval) = (ingest.health(context), ingest.host.settings.barrier_interval());
        Ok(Self {
            _backlog: fetch::watch_backlog(source.clone(), health.clone(), interval),
            tables: ingest.captured.get(&context.node.id).cloned().unwrap_or(Ok(Vec::new()))?,
            freshness: Freshness::new(config.freshness, &context.signals),
            context: context.clone(),
            config,
            source,
            checkpoint: Checkpoint::default(),
            saved: None,
            is_acknowledged: true,
            fetch: None,
            next: None,
            reads_live: false,
            running: false,
            in_transaction: false,
            outdated: Vec::new(),
            joined: None,
            health,
        })
    }

    async fn stored_checkpoint(&self, node: u64) -> Result<Checkpoint> {
        let stored = self.context.state.table(table_id(node, CHECKPOINT_SLOT));
        chunks::stored(stored.get(CHECKPOINT_KEY).await?.unwrap_or_default())
    }

    async fn load(&mut self) -> Result<()> {
        self.checkpoint = self.stored_checkpoint(self.context.node.id).await?;
        self.saved = Some(self.checkpoint.clone());
        for index in 0..self.tables.len() {
            let Some(node) = self.tables[index].former_read else { continue };
            let offset = self.stored_checkpoint(node).await?.default_offset;
            let former = self.tables[index].table.former_reader.as_mut();
            former.into_iter().for_each(|former| former.offset = offset.clone());
        }
        Ok(())
    }

    /// A table from release 0.1.0 has shown its rows all along.
    fn unfinished(&self) -> impl Iterator<Item = &CapturedTable> {
        let tables = self.tables.iter().map(|served| &served.table);
        tables.filter(|table| {
            table.former_reader.is_none() && !self.checkpoint.whole.contains(&table.id)
        })
    }

    fn is_candidate(&self) -> bool {
        self.context.signals.step_name(&self.context.node).ends_with(CANDIDATE_SUFFIX)
    }

    fn has_candidates(&self) -> bool {
        self.tables.iter().any(|served| served.table.is_candidate)
    }

    /// Under `--follow`, it reads on after it has caught up.
    fn wants_changes(&self) -> bool {
        self.in_transaction
            || self.reads_live && (self.config.follow || !self.checkpoint.fetched)
            || self.unfinished().any(|table| table.is_candidate)
    }

    fn follow_read(&mut self, read: Option<u64>) {
        let awaits_read = self.joined.is_some_and(|at| at.elapsed() < FIRST_READ_PATIENCE);
        let reads_live = read.is_some() || awaits_read && self.reads_live;
        if let Some(read) = read.filter(|read| *read != self.checkpoint.read) {
            (self.checkpoint.read, self.joined) = (read, None);
            // Under `--follow`, a new read is just more of the last.
            if !(self.config.follow && self.reads_live && self.fetch.is_some()) {
                (self.checkpoint.fetched, self.fetch, self.next) = (false, None, None);
            }
        }
        if std::mem::replace(&mut self.reads_live, reads_live) != reads_live {
            (self.fetch, self.next) = (None, None);
        }
    }

    fn start_fetch(&mut self, pause: Duration) {
        let table = |Served { table, .. }: &Served| CapturedTable {
            is_read: table.is_candidate || self.reads_live,
            ..table.clone()
        };
        let tables = self.tables.iter().map(table).collect();
        let (source, offset) = (self.source.clone(), self.checkpoint.default_offset.clone());
        let changes = futures::stream::once(async move { source.capture(tables, offset) });
        self.fetch =
            Some(Fetch::start(Box::pin(futures::TryStreamExt::try_flatten(changes)), pause));
    }

    /// An error that it returns restarts the pipeline if it is transient. Any other ends the
    /// execution, or withdraws the edit if it is a candidate's.
    fn retry(&mut self, error: Error) -> Result<()> {
        let blames_candidate = error.step().is_some_and(|step| step.ends_with(CANDIDATE_SUFFIX));
        let has_worked = self.checkpoint.fetched && !blames_candidate;
        let goes_on =
            self.config.follow && self.reads_live || self.has_candidates() && may_pass(&error);
        if !goes_on || !(has_worked || may_pass(&error)) {
            return Err(self.blame(error));
        }
        if self.in_transaction {
            // Only a restart from the checkpoint can take back the start of a transaction.
            return Err(error.with_kind(ErrorKind::Unavailable));
        }
        // Someone waits for that edit, and the live version runs on without it.
        if self.has_candidates() && self.health.failing_for() > CANDIDATE_PATIENCE {
            let candidates = self.tables.iter().filter(|served| served.table.is_candidate);
            let step =
                candidates.map(|served| served.table.step.as_str()).next().unwrap_or_default();
            return Err(Error::failed(error.message()).in_step(step));
        }
        let pause = self.health.failed(&error);
        self.start_fetch(pause);
        Ok(())
    }

    /// While only candidates are read, a failure is theirs.
    fn blame(&self, error: Error) -> Error {
        let mut tables = self.tables.iter().map(|served| &served.table);
        match tables.find(|table| table.is_candidate && !self.reads_live) {
            Some(candidate) => error.in_step(&candidate.step),
            None => error,
        }
    }

    async fn emit(&self, chunk: Chunk, out: &mut dyn Output) -> Result<()> {
        out.emit(chunks::of_read(chunk, self.checkpoint.read)).await
    }
}

#[async_trait]
impl Operator for Capture {
    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let Some(saved) = &self.saved else {
            self.load().await?;
            return self.barrier(barrier, frontier, out).await;
        };
        // A pipeline has one barrier in flight, so by this one the last is committed.
        if let Some(offset) = saved.default_offset.clone().filter(|_| !self.is_acknowledged)
            && let Err(error) = self.source.acknowledge(0, offset).await
        {
            tracing::warn!(step = self.config.name, %error, "the source was not told of a checkpoint");
        }
        let read = barrier.reads.get(&self.context.node.id).copied();
        self.freshness.note_barrier();
        self.follow_read(read);
        self.running =
            (read.is_some() || self.has_candidates()) && !barrier.paused && !barrier.last;
        if self.running && self.fetch.is_none() && self.wants_changes() {
            self.start_fetch(Duration::ZERO);
        }
        self.is_acknowledged = self.saved.as_ref() == Some(&self.checkpoint);
        if !self.is_acknowledged {
            let mut batch = WriteBatch::default();
            batch.put(CHECKPOINT_KEY, &self.checkpoint.encode_to_vec());
            self.context.table(CHECKPOINT_SLOT).write(barrier.epoch, batch);
            self.saved = Some(self.checkpoint.clone());
        }

        let unfinished: Vec<_> =
            self.unfinished().map(|table| (table.id, table.is_candidate)).collect();
        for (id, _) in &unfinished {
            self.emit(Chunk { position: *id as i64, ..Chunk::default() }, out).await?;
        }
        let is_apart = |(_, is_candidate): &(u64, bool)| *is_candidate && !self.is_candidate();
        frontier.complete =
            read.is_some() && self.checkpoint.fetched && unfinished.iter().all(is_apart);
        self.health.set_reading(read.is_some() && !frontier.complete);
        self.context.signals.report(|report| {
            report.abandoned_nodes.extend(&self.outdated);
            report.ahead_nodes.extend(&self.checkpoint.ahead);
        });
        Ok(())
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.next.is_none() {
            let is_wanted = self.running && self.wants_changes();
            let Some(fetch) = self.fetch.as_mut().filter(|_| is_wanted) else {
                return Poll::Pending;
            };
            self.next = Some(ready!(fetch.poll_next(context)));
        }
        if self.running { Poll::Ready(()) } else { Poll::Pending }
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        let Changes { chunks, progress } = match self.next.take() {
            Some(Ok(Some(changes))) => changes,
            Some(Err(error)) => return self.retry(error),
            _ => return self.retry(Error::unavailable("the source's stream ended")),
        };
        for chunk in chunks {
            self.freshness.note_rows();
            self.emit(chunk, out).await?;
        }
        self.in_transaction = progress.is_none();
        let Some(progress) = progress else { return Ok(()) };
        self.health.succeeded();
        let before = (self.checkpoint.fetched, &self.checkpoint.whole, &self.outdated);
        let fetched = self.checkpoint.fetched || progress.caught_up && self.reads_live;
        if before != (fetched, &progress.whole, &progress.outdated)
            || self.checkpoint.ahead != progress.ahead
        {
            self.context.signals.request_barrier();
        }
        (self.checkpoint.fetched, self.checkpoint.whole) = (fetched, progress.whole);
        self.checkpoint.ahead = progress.ahead;
        (self.checkpoint.default_offset, self.outdated) =
            (Some(progress.offset), progress.outdated);
        Ok(())
    }

    fn holds_barrier(&self) -> bool {
        self.in_transaction
    }

    /// Each execution writes its sources' settings afresh. One that follows goes on from the last
    /// with the same connection, if nothing but the execution has changed.
    fn takes_over(&mut self, before: &Node, node: &Node) -> bool {
        if before.op == node.op {
            return true;
        }
        let Ok(Some(config)) = SourceConfig::of(node) else { return false };
        let is_retired = matches!(&node.op, Some(noetl_pb::node::Op::Read(read)) if read.retired);
        let joins = config.follow && !is_retired && self.config.is_same_but_for_execution(&config);
        if joins {
            (self.config, self.joined) = (config, Some(Instant::now()));
        }
        joins
    }
}
