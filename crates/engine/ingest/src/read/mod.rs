//! One read of a source, started whenever a barrier names a new read for the node.
//!
//! The checkpoint says how far the chunks emitted before a barrier go, so after a crash the read
//! continues exactly there. A source that cannot be reopened half way is spooled into its
//! recording first, and emitted from there.

mod checkpoint;
mod fetch;
mod replay;
mod retry;
mod takeover;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use arrow::array::Int64Array;
use async_trait::async_trait;
use noetl_connect::{Chunk, Envelope, Piece, Replay, Source, SourceCapabilities, Split, Variables};
use noetl_core::{Epoch, Error, Result};
use noetl_proto::{Barrier, Node};
use noetl_state::WriteBatch;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

use self::{
    checkpoint::{CHECKPOINT_KEY, CHECKPOINT_SLOT, Checkpoint},
    fetch::Fetch,
};
use crate::{
    Health, Ingest, SourceConfig, chunks,
    cursor::Cursor,
    recording::Recorder,
    splits::{self, Offsets, SplitPiece},
};

pub(crate) struct Read {
    context: OperatorContext,
    config: SourceConfig,
    source: Arc<dyn Source>,
    capabilities: SourceCapabilities,
    recorder: Option<Recorder>,
    cursor: Option<Cursor>,
    checkpoint: Checkpoint,
    /// As of the last barrier; absent before the first.
    saved: Option<Checkpoint>,
    /// The offsets that the last barrier saved.
    unacknowledged: Offsets,
    unused_packs: Vec<String>,
    fetch: Option<Fetch>,
    next: Option<Result<Option<SplitPiece>>>,
    running: bool,
    in_transaction: bool,
    /// When it last went on from one execution into another.
    joined: Option<std::time::Instant>,
    health: Health,
    /// How long the next fetch waits before it starts.
    pause: Duration,
    /// The read cannot be finished, so it waits for the next poll.
    abandoned: bool,
    _backlog: Option<AbortOnDropHandle<()>>,
}

impl Read {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        spec: &noetl_proto::Read,
    ) -> Result<Self> {
        let config = SourceConfig::parse(&spec.source_json)?;
        let source = match &spec.replay {
            Some(recording) => replay::source(ingest, recording)?,
            None => config.source(&ingest.host, context.node.id)?,
        };
        let tool = config.tool(&ingest.host)?;
        let capabilities = tool.capabilities();
        let records = spec.replay.is_none()
            && (capabilities.replay == Replay::Recorded || !capabilities.resumable);
        let (health, interval) = (ingest.health(context), ingest.host.settings.barrier_interval());
        let watch = || fetch::watch_backlog(source.clone(), health.clone(), interval);
        Ok(Self {
            _backlog: capabilities.endless.then(watch),
            health,
            pause: Duration::ZERO,
            abandoned: false,
            context: context.clone(),
            recorder: records.then(|| Recorder::new(ingest, context, config.execution)),
            cursor: Cursor::of(&config, &*tool)?,
            config,
            source,
            capabilities,
            checkpoint: Checkpoint::default(),
            saved: None,
            unacknowledged: Offsets::new(),
            unused_packs: Vec::new(),
            fetch: None,
            next: None,
            running: false,
            in_transaction: false,
            joined: None,
        })
    }

    fn spools(&self) -> bool {
        self.recorder.is_some() && !self.capabilities.resumable
    }

    fn has_spooled_chunks(&self) -> bool {
        self.spools()
            && self.checkpoint.fetched
            && self.checkpoint.emitted < self.checkpoint.recorded
    }

    fn is_complete(&self) -> bool {
        self.checkpoint.fetched && !self.has_spooled_chunks()
    }

    /// Under `--follow`, an endless source is read on after it has caught up.
    fn wants_pieces(&self) -> bool {
        let follows = self.config.follow && self.capabilities.endless;
        !self.abandoned && (!self.checkpoint.fetched || follows)
    }

    async fn begin(&mut self, read: u64, epoch: Epoch) -> Result<()> {
        let tries_again = self.cursor.is_some() && self.checkpoint.read != 0 && !self.is_complete();
        let last = std::mem::take(&mut self.checkpoint);
        let same_execution = last.execution == self.config.execution;
        self.checkpoint = Checkpoint {
            read,
            first_try: if tries_again { last.first_try } else { read },
            execution: self.config.execution,
            pass: if same_execution { last.pass + 1 } else { 0 },
            highest: last.cursor.clone(),
            cursor: last.cursor,
            ..Checkpoint::default()
        };
        if self.capabilities.endless {
            self.checkpoint.default_offset = last.default_offset;
            self.checkpoint.named_offsets = last.named_offsets;
        }
        if self.follows_for_ever() && self.fetch.is_some() {
            self.checkpoint.fetched = last.fetched;
            return Ok(());
        }
        (self.fetch, self.next) = (None, None);
        (self.abandoned, self.pause) = (false, Duration::ZERO);
        match &self.recorder {
            Some(recorder) if !same_execution => recorder.forget_earlier(&[0], epoch).await,
            Some(_) if !accumulates(&self.config) || !last.fetched => {
                self.forget(last.pass, epoch).await
            }
            _ => Ok(()),
        }
    }

    async fn forget(&mut self, pass: u32, epoch: Epoch) -> Result<()> {
        if let Some(recorder) = &self.recorder {
            let [from, below] = [pass, pass + 1].map(|pass| chunk_key(recorder, pass, 0));
            self.unused_packs.extend(recorder.forget(&from, &below, epoch).await?);
        }
        Ok(())
    }

    async fn open(&mut self, epoch: Epoch) -> Result<()> {
        if self.spools() && self.checkpoint.recorded > 0 {
            // Nothing of a spool that was cut short has been emitted, so it can start again.
            self.forget(self.checkpoint.pass, epoch).await?;
            self.checkpoint.recorded = 0;
            self.checkpoint.highest = self.checkpoint.cursor.clone();
        }
        self.start_fetch()
    }

    /// Reads on from the pieces that it has taken.
    fn start_fetch(&mut self) -> Result<()> {
        let cursor =
            self.cursor.as_ref().map(|cursor| cursor.value(self.checkpoint.cursor.as_deref()));
        let variables = Variables { row: None, cursor: cursor.transpose()? };
        let (source, offsets) = (self.source.clone(), self.checkpoint.offsets());
        let resumes_changes =
            self.capabilities.envelope == Envelope::Changes && !offsets.is_empty();
        let mut fetched = match self.capabilities.endless {
            true => splits::read_side_by_side(source, variables, offsets),
            false => splits::read_in_turn(source, variables, offsets),
        };
        if resumes_changes {
            fetched = fetch::as_one_transaction(fetched);
        }
        self.fetch = Some(Fetch::start(fetched, std::mem::take(&mut self.pause)));
        Ok(())
    }

    /// A pipeline has one barrier in flight, so by this one the last is committed.
    async fn act_on_commit(&mut self) {
        for (id, offset) in std::mem::take(&mut self.unacknowledged) {
            if let Err(error) = self.source.acknowledge(&Split { id }, offset).await {
                tracing::warn!(step = self.config.name, %error, "the source was not told of a checkpoint");
            }
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.delete_packs(std::mem::take(&mut self.unused_packs)).await;
        }
    }

    fn save(&mut self, epoch: Epoch) {
        if self.saved.as_ref() == Some(&self.checkpoint) {
            return;
        }
        let mut batch = WriteBatch::default();
        batch.put(CHECKPOINT_KEY, &self.checkpoint.encode_to_vec());
        self.context.table(CHECKPOINT_SLOT).write(epoch, batch);
        self.unacknowledged = self.checkpoint.offsets();
        self.saved = Some(self.checkpoint.clone());
    }

    /// Notes a piece, and returns its chunk if that is to be emitted now.
    fn accept(&mut self, piece: Option<SplitPiece>) -> Result<Option<Chunk>> {
        let Some(SplitPiece { split, piece, all_caught_up }) = piece else {
            self.checkpoint.fetched = true;
            self.in_transaction = false;
            return Ok(None);
        };
        let (chunk, offset, boundary) = match piece {
            Piece::Data { chunk, offset, boundary } => (chunk, offset, boundary),
            Piece::CaughtUp { offset } => {
                self.checkpoint.set_offset(split, offset);
                self.checkpoint.fetched |= all_caught_up;
                self.in_transaction = false;
                return Ok(None);
            }
        };
        if let Some(cursor) = &mut self.cursor {
            cursor.observe(&chunk, &mut self.checkpoint.highest)?;
        }
        if let Some(recorder) = &mut self.recorder {
            let key = chunk_key(recorder, self.checkpoint.pass, self.checkpoint.recorded);
            recorder.record(key, std::slice::from_ref(&chunk));
            self.checkpoint.recorded += 1;
        }
        if self.spools() {
            return Ok(None);
        }
        self.checkpoint.set_offset(split, offset);
        self.in_transaction = !boundary;
        Ok(Some(chunk))
    }

    async fn unspool(&mut self) -> Result<Option<Chunk>> {
        let Some(recorder) = &self.recorder else { return Ok(None) };
        let key = chunk_key(recorder, self.checkpoint.pass, self.checkpoint.emitted);
        self.checkpoint.emitted += 1;
        let chunk = recorder.get(&key).await?.and_then(|mut chunks| chunks.pop());
        chunk.map(Some).ok_or_else(|| Error::corrupt("a chunk of a spooled read is missing"))
    }
}

/// Whether each read adds to the earlier ones, instead of replacing them.
fn accumulates(config: &SourceConfig) -> bool {
    config.step.drain || config.step.incremental.is_some()
}

fn chunk_key(recorder: &Recorder, pass: u32, sequence: u64) -> Vec<u8> {
    recorder.recordings.key(0, &[&pass.to_be_bytes()[..], &sequence.to_be_bytes()].concat())
}

#[async_trait]
impl Operator for Read {
    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        if self.saved.is_none() {
            let stored = self.context.table(CHECKPOINT_SLOT).get(CHECKPOINT_KEY).await?;
            self.checkpoint = chunks::stored(stored.unwrap_or_default())?;
            self.saved = Some(self.checkpoint.clone());
        }
        self.act_on_commit().await;
        if let Some(recorder) = &mut self.recorder {
            recorder.seal(barrier.epoch).await?;
        }

        let read = barrier.reads.get(&self.context.node.id);
        match read {
            Some(read) if *read != self.checkpoint.read => self.begin(*read, barrier.epoch).await?,
            Some(_) => {}
            None if self.expects_read() => {}
            None => (self.fetch, self.next) = (None, None),
        }
        self.running = read.is_some() && !barrier.paused && !barrier.last;
        if self.running && self.fetch.is_none() && self.wants_pieces() {
            self.open(barrier.epoch).await?;
        }
        self.save(barrier.epoch);
        frontier.complete = read.is_some() && self.is_complete();
        self.health.set_reading(read.is_some() && !frontier.complete);
        if self.abandoned && read.is_some() {
            let node = self.context.node.id;
            self.context.signals.report(|report| report.abandoned_nodes.push(node));
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.recorder.as_ref().map_or(0, Recorder::memory_bytes)
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if !self.running || self.recorder.as_ref().is_some_and(Recorder::is_full) {
            return Poll::Pending;
        }
        if self.next.is_none() && !self.has_spooled_chunks() {
            let wants_pieces = self.wants_pieces();
            let Some(fetch) = self.fetch.as_mut().filter(|_| wants_pieces) else {
                return Poll::Pending;
            };
            self.next = Some(ready!(fetch.poll_next(context)));
        }
        Poll::Ready(())
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        let was_complete = self.is_complete();
        let chunk = match self.next.take() {
            Some(Err(error)) => return self.retry(error),
            Some(Ok(piece)) => {
                // A spool that is cut short starts again, so only its end is progress.
                if piece.is_none() || !self.spools() {
                    self.health.succeeded();
                }
                self.accept(piece)?
            }
            None => self.unspool().await?,
        };
        if let Some(chunk) = chunk {
            let mut columns = chunks::to_arrays(&[chunk]);
            columns.push(Arc::new(Int64Array::from_value(self.checkpoint.first_try as i64, 1)));
            out.emit(Change::inserts(columns, 1)).await?;
        }
        if self.is_complete() && !was_complete {
            self.checkpoint.cursor = self.checkpoint.highest.clone();
            self.context.signals.request_barrier();
        }
        Ok(())
    }

    fn holds_barrier(&self) -> bool {
        self.in_transaction
    }

    fn takes_over(&mut self, before: &Node, node: &Node) -> bool {
        before.op == node.op || self.join_execution(node)
    }
}
