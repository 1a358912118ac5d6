//! One read for each parent row.
//!
//! Reads run on tasks of their own, so none delays a barrier. A parent's chunks are emitted, and
//! stored, in the epoch in which its read ends; a crash loses only reads that no checkpoint has.
//! Which parents are due follows from their stored state, so the queue itself is never saved.

mod failure;
mod fetch;
mod incremental;
mod parent;
mod store;

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    task::{Context, Poll},
};

use arrow::array::{ArrayRef, BinaryArray};
use async_trait::async_trait;
use bytes::Bytes;
use noetl_codec::{KeyCodec, RowCodec, Rows, VNODE_BYTES};
use noetl_connect::{Chunk, Replay, Variables, row_to_json};
use noetl_core::{Error, Result, Vnode};
use noetl_pb::Barrier;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};
use noetl_types::types;
use tokio::task::JoinSet;

pub use self::store::{FailedParents, failed_parents};
use self::{failure::Failures, fetch::Fetcher, parent::Counted, store::Store};
use crate::{
    Ingest, SourceConfig, chunks,
    cursor::Cursor,
    recording::{Recorder, Recordings},
};

/// Parents past this many wait in state, for a scan to find them.
const QUEUE_PARENTS: usize = 65_536;

struct Fetched {
    key: Bytes,
    row: Bytes,
    read: u64,
    /// `None` if it failed, and is to be tried again.
    chunks: Option<Result<Vec<Chunk>>>,
}

pub(crate) struct ForEach {
    context: OperatorContext,
    key: Vec<u32>,
    draining: bool,
    retries_failed: bool,
    key_codec: KeyCodec,
    row_codec: RowCodec,
    shown_columns: Vec<bool>,
    fetcher: Fetcher,
    failures: Failures,
    concurrency: usize,
    cursor: Option<Cursor>,
    recorder: Option<Recorder>,
    store: Store,
    /// The current read, or 0.
    read: u64,
    running: bool,
    queue: VecDeque<Bytes>,
    /// The parents that are queued or being read.
    waiting: HashSet<Bytes>,
    tasks: JoinSet<Fetched>,
    finished: Vec<Result<Fetched>>,
    /// Where the scan for due parents goes on, while one is needed.
    scan_from: Option<Vec<u8>>,
}

fn recording_key(recordings: &Recordings, parent: &[u8]) -> Vec<u8> {
    recordings.key(Vnode::from_be_bytes([parent[0], parent[1]]), &parent[VNODE_BYTES..])
}

impl ForEach {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        spec: &noetl_pb::ForEach,
    ) -> Result<Self> {
        let config = SourceConfig::parse(&spec.source_json)?;
        let row_types = types(&context.inputs[0])?;
        let key_types: Vec<_> =
            spec.key.iter().map(|column| row_types[*column as usize].clone()).collect();
        let fetcher = match &spec.replay {
            Some(recording) => Fetcher::Replay(Arc::new(Recordings::committed(ingest, recording)?)),
            None => Fetcher::Live(ingest.fan_out(context, &config)?),
        };
        let tool = config.tool(&ingest.host)?;
        let records = spec.replay.is_none() && tool.capabilities().replay == Replay::Recorded;
        Ok(Self {
            context: context.clone(),
            key: spec.key.clone(),
            draining: spec.draining,
            retries_failed: spec.draining && spec.retries_failed,
            key_codec: KeyCodec::new(&key_types),
            row_codec: RowCodec::new(&row_types),
            shown_columns: incremental::shown_columns(
                ingest.pipeline_of(context.node.id),
                context.node.id,
                &context.inputs[0],
            ),
            fetcher,
            failures: Failures::new(ingest, context, config.follow, tool.capabilities()),
            concurrency: config.step.concurrency as usize,
            cursor: Cursor::of(&config, &*tool)?,
            recorder: records.then(|| Recorder::new(ingest, context, config.execution)),
            store: Store::new(context),
            read: 0,
            running: false,
            queue: VecDeque::new(),
            waiting: HashSet::new(),
            tasks: JoinSet::new(),
            finished: Vec::new(),
            scan_from: Some(Vec::new()),
        })
    }

    fn enqueue(&mut self, key: &[u8]) {
        if self.queue.len() >= QUEUE_PARENTS {
            self.scan_from = Some(Vec::new());
        } else if !self.waiting.contains(key) {
            let key = Bytes::copy_from_slice(key);
            self.waiting.insert(key.clone());
            self.queue.push_back(key);
        }
    }

    /// Twice the concurrency is kept under way, so that a freed permit is taken at once.
    fn room_for_reads(&self) -> usize {
        let room = (2 * self.concurrency).saturating_sub(self.tasks.len());
        if self.running { room.min(self.queue.len()) } else { 0 }
    }

    async fn start_reads(&mut self) -> Result<()> {
        let keys: Vec<Bytes> = self.queue.drain(..self.room_for_reads()).collect();
        self.store.load(keys.iter().map(|key| &key[..])).await?;
        for key in keys {
            let parent = self.store.parent(&key);
            let Some(current) =
                parent.current().filter(|_| parent.is_due(self.read, self.draining))
            else {
                self.waiting.remove(&key);
                continue;
            };
            let row = current.row.clone();
            let arrays = self.row_codec.decode(&mut [&row[..]])?;
            let cursor = self.cursor.as_ref().map(|cursor| cursor.value(parent.cursor.as_deref()));
            let variables = Variables {
                row: Some(row_to_json(&self.context.inputs[0], &arrays, 0)?),
                cursor: cursor.transpose()?,
            };
            let (fetcher, failures, read) =
                (self.fetcher.clone(), self.failures.clone(), self.read);
            self.tasks.spawn(async move {
                let chunks = failures.judge(fetcher.fetch(&key, &variables).await).await;
                Fetched { key, row, read, chunks }
            });
        }
        Ok(())
    }

    async fn finish(&mut self, fetched: Fetched, out: &mut dyn Output) -> Result<()> {
        let Fetched { key, row, read, chunks } = fetched;
        self.waiting.remove(&key);
        self.store.load([&key[..]].into_iter()).await?;
        let parent = self.store.parent(&key);
        let current = parent.current().filter(|now| now.row == row && read == self.read).cloned();
        let Some((current, chunks)) = current.zip(chunks) else {
            // It is to be tried again, the parent changed, or another read began.
            self.enqueue(&key);
            return Ok(());
        };
        let is_retry = parent.awaits_retry && !parent.is_in_pass(read);
        parent.mark_tried(read);
        parent.awaits_retry = self.retries_failed && chunks.is_err();
        let chunks = match chunks {
            Ok(chunks) => chunks,
            Err(error) => return self.fail(&key, &row, is_retry, error),
        };
        self.clear_failed(&key).await?;
        if let Some(recorder) = &mut self.recorder {
            recorder.record(recording_key(&recorder.recordings, &key), &chunks);
        }

        if self.cursor.is_some() {
            return self.append(&key, current, chunks, out).await;
        }
        let emitted = self.store.parent(&key).emitted.replace(current.clone());
        let old = if emitted.is_some() { self.store.chunks(&key, 0).await? } else { Vec::new() };
        // The same rows are passed on again in a drain, for a `for_each` further down to see.
        let same_parent = emitted.as_ref() == Some(&current) && !self.draining;
        let (gone, added) = if same_parent { difference(&old, &chunks) } else { (&*old, &*chunks) };
        if let Some(emitted) = emitted.filter(|_| !gone.is_empty()) {
            out.emit(self.change_of(&key, &emitted, gone)?.negated()).await?;
        }
        if !added.is_empty() {
            out.emit(self.change_of(&key, &current, added)?).await?;
        }
        if old != chunks {
            self.store.set_chunks(&key, 0, chunks);
        }
        Ok(())
    }

    fn change_of(&self, key: &[u8], parent: &Counted, chunks: &[Chunk]) -> Result<Change> {
        let mut columns = chunks::to_arrays(chunks);
        let keys = BinaryArray::from_iter_values(vec![&key[VNODE_BYTES..]; chunks.len()]);
        columns.push(Arc::new(keys) as ArrayRef);
        columns.extend(self.row_codec.decode(&mut vec![&parent.row[..]; chunks.len()])?);
        Ok(Change::weighted(columns, vec![parent.count; chunks.len()]))
    }

    async fn retract_deleted(&mut self, out: &mut dyn Output) -> Result<()> {
        for key in self.store.deleted() {
            self.clear_failed(&key).await?;
            if let Some(emitted) = self.store.parent(&key).emitted.take() {
                if let Some(recorder) = &mut self.recorder {
                    recorder.remove(&recording_key(&recorder.recordings, &key));
                }
                for segment in 0..=self.store.parent(&key).segments {
                    let chunks = self.store.chunks(&key, segment).await?;
                    out.emit(self.change_of(&key, &emitted, &chunks)?.negated()).await?;
                    self.store.set_chunks(&key, segment, Vec::new());
                }
            }
        }
        Ok(())
    }

    async fn scan(&mut self) -> Result<()> {
        let Some(from) = self.scan_from.take_if(|_| self.queue.len() < QUEUE_PARENTS / 2) else {
            return Ok(());
        };
        let (read, draining) = (self.read, self.draining);
        let due = move |parent: &parent::Parent| parent.is_due(read, draining);
        let (keys, rest) =
            self.store.find_due(&self.context.vnodes, &from, QUEUE_PARENTS / 2, due).await?;
        self.scan_from = rest;
        keys.iter().for_each(|key| self.enqueue(key));
        Ok(())
    }
}

/// The chunks to retract and those to emit. What both reads start with stays as it is.
fn difference<'a>(old: &'a [Chunk], new: &'a [Chunk]) -> (&'a [Chunk], &'a [Chunk]) {
    let shared = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    (&old[shared..], &new[shared..])
}

#[async_trait]
impl Operator for ForEach {
    async fn change(&mut self, _input: usize, change: Change, _out: &mut dyn Output) -> Result<()> {
        let key_columns = change.pick(&self.key);
        let hashed = if self.context.node.single { &[][..] } else { &key_columns };
        let (mut vnodes, mut keys, mut rows) = (Vec::new(), Rows::default(), Rows::default());
        noetl_codec::vnodes(hashed, change.rows, self.context.vnode_count, &mut vnodes)?;
        self.key_codec.encode_with_vnodes(&key_columns, &vnodes, &mut keys)?;
        self.row_codec.encode(&change.columns, change.rows, &mut rows)?;

        self.store.load(keys.iter()).await?;
        for (index, key) in keys.iter().enumerate() {
            let parent = self.store.parent(key);
            parent.add(rows.get(index), change.weight(index), self.read);
            // A replay waits for the final parents, since passing ones may have no recording.
            if parent.is_due(self.read, self.draining) {
                match self.fetcher {
                    Fetcher::Live(_) => self.enqueue(key),
                    Fetcher::Replay(_) => self.scan_from = Some(Vec::new()),
                }
            }
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.retract_deleted(out).await?;
        self.store.save(barrier.epoch);
        let read = barrier.reads.get(&self.context.node.id).copied().unwrap_or(0);
        if let Some(recorder) = &mut self.recorder {
            if self.read != 0 && read != self.read && read != 0 && !self.draining {
                recorder.delete_replaced_packs(&self.context.vnodes).await?;
            }
            recorder.seal(barrier.epoch).await?;
            if self.read == 0 && read != 0 {
                recorder.forget_earlier(&self.context.vnodes, barrier.epoch).await?;
            }
        }
        let has_retries = self.retries_failed && self.store.may_have_failed();
        if read != self.read && (self.read == 0 || !self.draining || has_retries) {
            self.scan_from = Some(Vec::new());
        }
        if read == 0 {
            (self.queue, self.waiting, self.finished) = Default::default();
            self.tasks = JoinSet::new();
        }
        self.read = read;
        self.running = read != 0 && !barrier.paused && !barrier.last;

        // Parents of earlier reads wait for the input, which may yet change or delete them.
        if frontier.complete && self.running {
            self.scan().await?;
        }
        frontier.complete &= read != 0 && self.scan_from.is_none() && self.waiting.is_empty();
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.store.memory_bytes() + self.recorder.as_ref().map_or(0, Recorder::memory_bytes)
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(Some(joined)) = self.tasks.poll_join_next(context) {
            self.finished.push(joined.map_err(Error::from));
        }
        let has_work = !self.finished.is_empty() || self.room_for_reads() > 0;
        if has_work { Poll::Ready(()) } else { Poll::Pending }
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        for fetched in std::mem::take(&mut self.finished) {
            self.finish(fetched?, out).await?;
        }
        self.start_reads().await?;
        if self.waiting.is_empty() {
            self.context.signals.request_barrier();
        }
        Ok(())
    }
}
