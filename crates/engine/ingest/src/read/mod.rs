//! One sequential read of a source, started whenever a barrier names a new read for the node.
//!
//! The checkpoint says how far the chunks emitted before a barrier go, so after a crash the read
//! continues exactly there. A source that cannot be reopened half way is spooled into its
//! recording first, and emitted from there.

mod replay;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use arrow::array::Int64Array;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{Chunk, Piece, Source, Variables};
use noetl_core::{Epoch, Error, Result};
use noetl_proto::Barrier;
use noetl_state::WriteBatch;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};
use prost::Message;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{Ingest, SourceConfig, chunks, cursor::Cursor, recording::Recorder};

const CHECKPOINT_SLOT: u8 = 0;
const CHECKPOINT_KEY: &[u8] = &[0, 0];
const READ_AHEAD_PIECES: usize = 2;

#[derive(Clone, PartialEq, Message)]
struct Checkpoint {
    #[prost(uint64, tag = "1")]
    read: u64,
    #[prost(uint64, tag = "2")]
    execution: u64,
    /// Counts the execution's reads from 0.
    #[prost(uint32, tag = "3")]
    pass: u32,
    #[prost(bytes = "bytes", optional, tag = "4")]
    resume: Option<Bytes>,
    #[prost(uint64, tag = "5")]
    recorded: u64,
    /// How many of the recorded chunks a spooled read has emitted.
    #[prost(uint64, tag = "6")]
    emitted: u64,
    /// The source has given all that this read will bring.
    #[prost(bool, tag = "7")]
    fetched: bool,
    /// The highest `incremental` value of the reads that have been emitted whole.
    #[prost(string, optional, tag = "8")]
    cursor: Option<String>,
    /// The same, with this read so far.
    #[prost(string, optional, tag = "9")]
    highest: Option<String>,
    /// This read, or the unfinished `incremental` one whose cursor it starts from.
    #[prost(uint64, tag = "10")]
    first_try: u64,
}

/// The source, read ahead on a task of its own so that it never delays a barrier.
struct Fetch {
    pieces: mpsc::Receiver<Result<Option<Piece>>>,
    _task: AbortOnDropHandle<()>,
}

pub(crate) struct Read {
    context: OperatorContext,
    config: SourceConfig,
    source: Arc<dyn Source>,
    recorder: Option<Recorder>,
    cursor: Option<Cursor>,
    checkpoint: Checkpoint,
    /// As of the last barrier; absent before the first.
    saved: Option<Checkpoint>,
    unacknowledged: Option<Bytes>,
    unused_packs: Vec<String>,
    fetch: Option<Fetch>,
    next: Option<Result<Option<Piece>>>,
    running: bool,
    in_transaction: bool,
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
        let records = spec.replay.is_none()
            && (config.step.tool.is_recorded()
                || !(source.resumable() || config.step.tool.is_cdc()));
        Ok(Self {
            context: context.clone(),
            recorder: records.then(|| Recorder::new(ingest, context, config.execution)),
            cursor: Cursor::of(&config)?,
            config,
            source,
            checkpoint: Checkpoint::default(),
            saved: None,
            unacknowledged: None,
            unused_packs: Vec::new(),
            fetch: None,
            next: None,
            running: false,
            in_transaction: false,
        })
    }

    fn spools(&self) -> bool {
        self.recorder.is_some() && !self.source.resumable()
    }

    fn has_spooled_chunks(&self) -> bool {
        self.spools()
            && self.checkpoint.fetched
            && self.checkpoint.emitted < self.checkpoint.recorded
    }

    fn is_complete(&self) -> bool {
        self.checkpoint.fetched && !self.has_spooled_chunks()
    }

    /// Captured changes never end, so under `--follow` they are taken even once caught up.
    fn wants_pieces(&self) -> bool {
        !self.checkpoint.fetched || (self.config.follow && self.config.step.tool.is_cdc())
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
            resume: last.resume.filter(|_| self.config.step.tool.is_cdc()),
            highest: last.cursor.clone(),
            cursor: last.cursor,
            ..Checkpoint::default()
        };
        (self.fetch, self.next) = (None, None);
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
        let cursor =
            self.cursor.as_ref().map(|cursor| cursor.value(self.checkpoint.cursor.as_deref()));
        let variables = Variables { row: None, cursor: cursor.transpose()? };
        let (source, resume) = (self.source.clone(), self.checkpoint.resume.clone());
        let (sender, pieces) = mpsc::channel(READ_AHEAD_PIECES);
        let task = tokio::spawn(async move {
            let read = async {
                let mut pieces = source.open(&variables, resume).await?;
                while let Some(piece) = pieces.next().await {
                    // The receiver goes only together with this task.
                    let _ = sender.send(Ok(Some(piece?))).await;
                }
                Ok(None)
            };
            let _ = sender.send(read.await).await;
        });
        self.fetch = Some(Fetch { pieces, _task: AbortOnDropHandle::new(task) });
        Ok(())
    }

    /// A pipeline has one barrier in flight, so by this one the last is committed.
    async fn act_on_commit(&mut self) {
        if let Some(resume) = self.unacknowledged.take()
            && let Err(error) = self.source.acknowledge(resume).await
        {
            tracing::warn!(step = self.config.name, %error, "the source was not told of a checkpoint");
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
        self.unacknowledged = self.checkpoint.resume.clone();
        self.saved = Some(self.checkpoint.clone());
    }

    /// Notes a piece, and returns its chunk if that is to be emitted now.
    fn accept(&mut self, piece: Option<Piece>) -> Result<Option<Chunk>> {
        let Some(Piece::Data { chunk, resume, boundary }) = piece else {
            if let Some(Piece::CaughtUp { resume }) = piece {
                self.checkpoint.resume = Some(resume);
            }
            self.checkpoint.fetched = true;
            self.in_transaction = false;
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
        if self.spools() {
            return Ok(None);
        }
        self.checkpoint.resume = Some(resume);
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
            None => (self.fetch, self.next) = (None, None),
        }
        self.running = read.is_some() && !barrier.paused && !barrier.last;
        if self.running && self.fetch.is_none() && self.wants_pieces() {
            self.open(barrier.epoch).await?;
        }
        self.save(barrier.epoch);
        frontier.complete = read.is_some() && self.is_complete();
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
            let next = ready!(fetch.pieces.poll_recv(context));
            self.next =
                Some(next.unwrap_or_else(|| Err(Error::internal("the source's reader stopped"))));
        }
        Poll::Ready(())
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        let was_complete = self.is_complete();
        let chunk = match self.next.take() {
            Some(piece) => self.accept(piece?)?,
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
}
