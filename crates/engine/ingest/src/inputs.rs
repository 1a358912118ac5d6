//! Reads files and objects on every worker. A Read lists them and deals them out in *shares*, and each
//! actor reads its shares one after another.
//!
//! A share is stored, with its offset, from when it comes until it has been read. Its key is
//! `vnode | position`, under the first vnode of the actor that took it, and it moves with that vnode.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_connect::{Chunk, Piece, Source, SourceCapabilities, Variables};
use noetl_core::{Error, Result, Vnode};
use noetl_pb::Barrier;
use noetl_state::WriteBatch;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};
use prost::Message;

use crate::{
    Health, Ingest, SourceConfig, chunks, fetch::Fetch, final_unless_followed,
    freshness::Freshness, may_pass, unless_candidate_gives_up,
};

#[derive(Clone, Message)]
struct Stored {
    #[prost(uint64, tag = "1")]
    read: u64,
    #[prost(bytes = "bytes", tag = "2")]
    inputs: Bytes,
    #[prost(int64, tag = "3")]
    position: i64,
    #[prost(bytes = "bytes", optional, tag = "4")]
    offset: Option<Bytes>,
    /// The offset after all the read's shares.
    #[prost(bytes = "bytes", tag = "5")]
    end: Bytes,
}

struct Share {
    key: Vec<u8>,
    stored: Stored,
    is_saved: bool,
}

pub(crate) struct FetchInputs {
    context: OperatorContext,
    config: SourceConfig,
    source: Arc<dyn Source>,
    capabilities: SourceCapabilities,
    source_node: u64,
    is_loaded: bool,
    /// Its shares were stored, and the read's inputs may have changed since.
    is_resumed: bool,
    /// The first is being read.
    shares: VecDeque<Share>,
    finished_keys: Vec<Vec<u8>>,
    /// The read that the barrier names, and the one that rows belong to.
    poll: Option<u64>,
    read: u64,
    fetch: Option<Fetch<Piece>>,
    next: Option<Result<Option<Piece>>>,
    pause: Duration,
    running: bool,
    has_worked: bool,
    /// The first share cannot be read, so it waits for the next poll.
    abandoned: bool,
    freshness: Freshness,
    health: Health,
}

impl FetchInputs {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        spec: &noetl_pb::FetchInputs,
    ) -> Result<Self> {
        let config = SourceConfig::parse(&spec.source_json)?;
        Ok(Self {
            context: context.clone(),
            source: ingest.fan_out(context, &config)?.source,
            capabilities: config.tool(&ingest.host)?.capabilities(),
            source_node: spec.source_node,
            is_loaded: false,
            is_resumed: false,
            shares: VecDeque::new(),
            finished_keys: Vec::new(),
            poll: None,
            read: 0,
            fetch: None,
            next: None,
            pause: Duration::ZERO,
            running: false,
            has_worked: false,
            abandoned: false,
            freshness: Freshness::new(config.freshness, &context.signals),
            health: ingest.health_of(spec.source_node, context),
            config,
        })
    }

    async fn load(&mut self) -> Result<()> {
        let mut cursor = self.context.table(0).scan(&[], None);
        while let Some(entries) = cursor.next(64).await? {
            for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                if key
                    .first_chunk()
                    .is_some_and(|own| self.context.vnodes.contains(&Vnode::from_be_bytes(*own)))
                {
                    let stored = chunks::stored(Bytes::copy_from_slice(value))?;
                    self.shares.push_back(Share { key: key.to_vec(), stored, is_saved: true });
                    self.is_resumed = true;
                }
            }
        }
        Ok(())
    }

    fn save(&mut self, barrier: &Barrier) {
        let mut batch = WriteBatch::default();
        self.finished_keys.drain(..).for_each(|key| batch.delete(&key));
        for share in self.shares.iter_mut().filter(|share| !share.is_saved) {
            batch.put(&share.key, &share.stored.encode_to_vec());
            share.is_saved = true;
        }
        self.context.table(0).write(barrier.epoch, batch);
    }

    fn open(&mut self) -> Option<Fetch<Piece>> {
        let (Stored { inputs, position, offset, end, .. }, source) =
            (self.shares.front()?.stored.clone(), self.source.clone());
        let share = Chunk { data: inputs, position, ..Chunk::default() };
        let is_resumed = self.is_resumed;
        let opened = stream::once(async move {
            if is_resumed {
                // So that old and new inputs are not mixed.
                source.check_shares(&Variables::default(), end).await?;
            }
            source.open_share(&Variables::default(), share, offset).await
        });
        Some(Fetch::start(opened.try_flatten().boxed(), std::mem::take(&mut self.pause)))
    }

    /// As for a Read. An input that is gone or replaced needs a new listing, which the next poll makes.
    fn retry(&mut self, error: Error) -> Result<()> {
        if !self.config.follow || !(self.has_worked || may_pass(&error)) {
            return Err(final_unless_followed(error, self.config.follow, self.capabilities));
        }
        let error = unless_candidate_gives_up(&self.context, &self.health, error)?;
        self.abandoned = self.config.step.poll.is_some() && !may_pass(&error);
        (self.fetch, self.pause) = (None, self.health.failed(&error));
        Ok(())
    }
}

#[async_trait]
impl Operator for FetchInputs {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        if !self.config.shares_inputs {
            return out.emit(change).await;
        }
        let vnode =
            self.context.vnodes.first().ok_or_else(|| Error::internal("an actor has no vnode"))?;
        for row in 0..change.rows {
            let Chunk { data, position, context: end } = chunks::from_arrays(&change.columns, row);
            let key = [&vnode.to_be_bytes()[..], &position.to_be_bytes()].concat();
            let stored = Stored { read: self.read, inputs: data, position, offset: None, end };
            self.shares.push_back(Share { key, stored, is_saved: false });
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _: &mut dyn Output,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.is_loaded, true) {
            self.load().await?;
        }
        let poll = barrier.reads.get(&self.source_node).copied();
        let last = std::mem::replace(&mut self.poll, poll);
        if last != poll {
            (self.fetch, self.next, self.abandoned) = (None, None, false);
            self.has_worked |= last.is_some();
        }
        if let Some(read) =
            frontier.read_of(self.source_node, barrier).filter(|read| *read != self.read)
        {
            let (current, stale): (VecDeque<_>, _) =
                self.shares.drain(..).partition(|own| own.stored.read == read);
            self.is_resumed &= !current.is_empty();
            self.finished_keys.extend(stale.into_iter().map(|share| share.key));
            (self.shares, self.read, self.fetch, self.next) = (current, read, None, None);
            (self.abandoned, self.pause) = (false, Duration::ZERO);
        }
        self.save(barrier);
        self.freshness.note_barrier();
        self.running = poll.is_some() && !barrier.paused && !barrier.last;
        frontier.complete &= self.shares.is_empty();
        if self.abandoned {
            self.context.signals.report(|report| report.abandoned_nodes.push(self.source_node));
        }
        Ok(())
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if !self.running || self.abandoned {
            return Poll::Pending;
        }
        if self.next.is_none() {
            self.fetch = self.fetch.take().or_else(|| self.open());
            let Some(fetch) = &mut self.fetch else { return Poll::Pending };
            self.next = Some(ready!(fetch.poll_next(context)));
        }
        Poll::Ready(())
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        let piece = match self.next.take() {
            Some(Ok(piece)) => piece,
            Some(Err(error)) => return self.retry(error),
            None => return Ok(()),
        };
        self.health.succeeded();
        self.is_resumed = false;
        if let Some((Piece { chunk, offset }, share)) = piece.zip(self.shares.front_mut()) {
            (share.stored.offset, share.is_saved) = (Some(offset), false);
            self.freshness.note_rows();
            return out.emit(chunks::of_read(chunk, self.read)).await;
        }
        self.fetch = None;
        self.finished_keys.extend(self.shares.pop_front().map(|share| share.key));
        if self.shares.is_empty() {
            self.context.signals.request_barrier();
        }
        Ok(())
    }
}
