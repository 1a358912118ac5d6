//! One read of a bounded source, started whenever a barrier names a new read for the node.
//!
//! The checkpoint says how far the chunks emitted before a barrier go, so after a crash the read
//! continues exactly there. A source that cannot be reopened half way is spooled into its
//! recording first, and emitted from there. So is one whose plan asks for [`Spooling`].

mod poll;
mod replay;
mod retry;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use async_trait::async_trait;
use noetl_connect::{Chunk, Piece, Replay, Source, SourceCapabilities, Spooling, Variables};
use noetl_core::{Epoch, Error, Result};
use noetl_pb::Barrier;
use noetl_state::WriteBatch;
use noetl_stream::{Frontier, Operator, OperatorContext, Output};
use prost::Message;

use self::poll::Growth;
use crate::{
    Health, Ingest, SourceConfig,
    checkpoint::{CHECKPOINT_KEY, CHECKPOINT_SLOT, Checkpoint},
    chunks,
    cursor::Cursor,
    fetch::Fetch,
    freshness::Freshness,
    recording::Recorder,
    splits::{self, SplitPiece},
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
    unused_packs: Vec<String>,
    fetch: Option<Fetch<SplitPiece>>,
    next: Option<Result<Option<SplitPiece>>>,
    /// While the next read waits to begin.
    growth: Option<Growth>,
    /// The plan has not changed since the last read began, so each of its readers has had all of it.
    has_same_readers: bool,
    running: bool,
    freshness: Freshness,
    health: Health,
    /// How long the next fetch waits before it starts.
    pause: Duration,
    /// The read cannot be finished, so it waits for the next poll.
    abandoned: bool,
}

impl Read {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        spec: &noetl_pb::Read,
        config: SourceConfig,
    ) -> Result<Self> {
        let source = match &spec.replay {
            Some(recording) => replay::source(ingest, recording)?,
            None => config.source(&ingest.host, context.node.id)?,
        };
        let tool = config.tool(&ingest.host)?;
        let capabilities = tool.capabilities();
        let records = spec.replay.is_none()
            && (capabilities.replay == Replay::Recorded
                || !capabilities.resumable
                || config.spooling.is_some());
        Ok(Self {
            health: ingest.health(context),
            freshness: Freshness::new(config.freshness, &context.signals),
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
            unused_packs: Vec::new(),
            fetch: None,
            next: None,
            growth: None,
            has_same_readers: false,
            running: false,
        })
    }

    fn spools(&self) -> bool {
        self.restarts() || self.recorder.is_some() && self.config.spooling.is_some()
    }

    /// Whether a spool that is cut short has to start again.
    fn restarts(&self) -> bool {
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

    fn wants_pieces(&self) -> bool {
        !self.abandoned && !self.checkpoint.fetched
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
        (self.fetch, self.next, self.has_same_readers) = (None, None, true);
        (self.abandoned, self.pause) = (false, Duration::ZERO);
        let is_replayed = accumulates(&self.config) && self.capabilities.replay == Replay::Recorded;
        match &self.recorder {
            Some(recorder) if !same_execution => recorder.forget_earlier(&[0], epoch).await,
            Some(_) if !is_replayed || !last.fetched => self.forget(last.pass, epoch).await,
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
        if self.restarts() && self.checkpoint.recorded > 0 {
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
        let fetched = match self.config.shares_inputs {
            true => splits::share_inputs(source, variables, offsets),
            false => splits::read_in_turn(source, variables, offsets),
        };
        self.fetch = Some(Fetch::start(fetched, std::mem::take(&mut self.pause)));
        Ok(())
    }

    /// A pipeline has one barrier in flight, so by this one the last is committed.
    async fn act_on_commit(&mut self) {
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
        self.saved = Some(self.checkpoint.clone());
    }

    /// Notes a piece, and returns its chunk if that is to be emitted now.
    fn accept(&mut self, piece: Option<SplitPiece>) -> Result<Option<Chunk>> {
        let Some(SplitPiece { split, piece: Piece { chunk, offset } }) = piece else {
            self.checkpoint.fetched = true;
            return Ok(None);
        };
        if let Some(cursor) = &mut self.cursor {
            cursor.observe(&chunk, &mut self.checkpoint.highest)?;
        }
        if let Some(recorder) = &mut self.recorder {
            let key = chunk_key(recorder, self.checkpoint.pass, self.checkpoint.recorded);
            recorder.record(key, std::slice::from_ref(&chunk));
            self.checkpoint.recorded += 1;
        }
        if !self.restarts() {
            self.checkpoint.set_offset(split, offset);
        }
        Ok((!self.spools()).then_some(chunk))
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
        self.freshness.note_barrier();
        self.act_on_commit().await;
        if let Some(recorder) = &mut self.recorder {
            recorder.seal(barrier.epoch).await?;
        }

        let read = barrier.reads.get(&self.context.node.id);
        match read {
            // The next plan may have readers that need all of it.
            Some(read) if *read != self.checkpoint.read && barrier.last => {
                self.growth = None;
                self.begin(*read, barrier.epoch).await?
            }
            Some(read) if *read != self.checkpoint.read => {
                self.begin_when_known(*read, barrier.epoch).await?
            }
            Some(_) => {}
            None => (self.fetch, self.next, self.growth) = (None, None, None),
        }
        self.has_same_readers &= !barrier.last;
        self.running = read.is_some() && !barrier.paused && !barrier.last;
        if self.running && self.fetch.is_none() && self.wants_pieces() {
            self.open(barrier.epoch).await?;
        }
        self.save(barrier.epoch);
        frontier.complete = read == Some(&self.checkpoint.read) && self.is_complete();
        frontier.continued_read = self.read_of_rows();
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
        if let Some(Growth::Asking(answer)) = &mut self.growth {
            self.growth =
                Some(Growth::Known(ready!(answer.poll_next(context)).ok().flatten().flatten()));
            self.context.signals.request_barrier();
        }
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
        let mut next = match self.next.take() {
            Some(Err(error)) => return self.retry(error),
            Some(Ok(piece)) => {
                // A spool that is cut short starts again, so only its end is progress.
                if piece.is_none() || !self.restarts() {
                    self.health.succeeded();
                }
                self.accept(piece)?
            }
            None => self.unspool().await?,
        };
        while let Some(chunk) = next.take() {
            self.freshness.note_rows();
            out.emit(chunks::of_read(chunk, self.checkpoint.first_try)).await?;
            if self.config.spooling == Some(Spooling::InOneEpoch) && self.has_spooled_chunks() {
                next = self.unspool().await?;
            }
        }
        if self.is_complete() && !was_complete {
            self.checkpoint.cursor = self.checkpoint.highest.clone();
            self.context.signals.request_barrier();
        }
        Ok(())
    }
}
