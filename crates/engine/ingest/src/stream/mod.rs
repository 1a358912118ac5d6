//! Reads an endless source of messages. Each actor reads the partitions of its own vnodes.

mod partitions;
mod receivers;
mod repeats;

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use arrow::{array::AsArray, compute::max, datatypes::TimestampMicrosecondType};
use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use noetl_connect::{
    Chunk, ColumnSpec, DecodeOptions, Decoder, Fetched, Source, StreamConfig, Subscription,
};
use noetl_core::{Error, Result, now_micros};
use noetl_pb::{Barrier, Column};
use noetl_stream::{Frontier, Operator, OperatorContext, Output};
use noetl_types::Type;

pub use self::receivers::Receivers;
use self::{partitions::Partitions, repeats::Repeats};
use crate::{
    Health, Ingest, SourceConfig, chunks, fetch::Fetch, freshness::Freshness, may_pass,
    unless_candidate_gives_up,
};

const MAX_PARTITIONS: u32 = 10_000;
const DEFAULT_IDLE: Duration = Duration::from_secs(10);
/// The partitions are counted again after this many barrier intervals, and no sooner than this.
const RECOUNT_BARRIERS: u32 = 10;
const LEAST_RECOUNT: Duration = Duration::from_millis(500);

enum Event {
    Counted(u32),
    Fetched(Fetched),
}

pub(crate) struct ReadStream {
    context: OperatorContext,
    source: Arc<dyn Source>,
    config: StreamConfig,
    follows: bool,
    is_pushed: bool,
    recount: Duration,
    /// Parses only the watermark's column.
    times: Option<Box<dyn Decoder>>,
    partitions: Partitions,
    repeats: Repeats,
    is_loaded: bool,
    /// The offsets that the last barrier saved.
    unacknowledged: Vec<(u32, Bytes)>,
    read: Option<u64>,
    /// How many partitions the source has, once this read has asked.
    count: Option<u32>,
    counts: Option<Fetch<u32>>,
    messages: Option<Fetch<Fetched>>,
    next: Option<Result<Event>>,
    running: bool,
    has_worked: bool,
    has_failed: bool,
    /// Under `--follow`, no partition is idle until some time after this.
    opened_micros: i64,
    freshness: Freshness,
    health: Health,
}

impl ReadStream {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        config: SourceConfig,
    ) -> Result<Self> {
        let tool = config.tool(&ingest.host)?;
        let (source, is_pushed) =
            (ingest.fan_out(context, &config)?.source, tool.capabilities().pushed);
        if is_pushed {
            ingest.receivers.insert(context.node.id, &source);
        }
        let stream = config.stream.unwrap_or_default();
        let times = stream.watermark.as_ref().map(|watermark| {
            let declared = stream.columns.iter().find(|own| own.name == watermark.column);
            let column = || Column::new(&watermark.column, Type::TimestampTz);
            tool.decoder(
                &[declared.map_or_else(column, ColumnSpec::column)],
                DecodeOptions::default(),
            )
        });
        let freshness = if is_pushed { Some(Duration::ZERO) } else { config.freshness };
        Ok(Self {
            context: context.clone(),
            source,
            follows: config.follow,
            is_pushed,
            recount: LEAST_RECOUNT.max(RECOUNT_BARRIERS * ingest.host.settings.barrier_interval()),
            times: times.transpose()?,
            config: stream,
            partitions: Partitions::new(context),
            repeats: Repeats::new(context),
            is_loaded: false,
            unacknowledged: Vec::new(),
            read: None,
            count: None,
            counts: None,
            messages: None,
            next: None,
            running: false,
            has_worked: false,
            has_failed: false,
            opened_micros: 0,
            freshness: Freshness::new(freshness, &context.signals),
            health: ingest.health(context),
        })
    }

    fn is_complete(&self) -> bool {
        let mut own = self.partitions.own.values();
        self.count.is_some() && own.all(|own| Some(own.stored.finished_read) == self.read)
    }

    fn stop(&mut self) {
        (self.counts, self.messages, self.next) = (None, None, None);
    }

    /// Counts the partitions, which opens them.
    fn start(&mut self, pause: Duration) {
        self.stop();
        self.partitions.own.values_mut().for_each(|own| own.has_caught_up = false);
        let (source, follows, recount) = (self.source.clone(), self.follows, self.recount);
        let counts = try_stream! {
            loop {
                yield source.partitions().await?;
                if !follows {
                    std::future::pending::<()>().await;
                }
                tokio::time::sleep(recount).await;
            }
        };
        self.counts = Some(Fetch::start(counts.boxed(), pause));
    }

    fn take_count(&mut self, count: u32) -> Result<()> {
        if count > MAX_PARTITIONS {
            return Err(Error::exhausted(format!(
                "the source has over {MAX_PARTITIONS} partitions"
            )));
        }
        if let Some((lost, _)) = self.partitions.own.range(count..).next() {
            return Err(Error::failed(format!(
                "partition {lost} is gone, so the stream has been made again; run with --fresh to \
                 read it from its start"
            )));
        }
        self.count = Some(count);
        if self.partitions.extend_to(count) || self.messages.is_none() {
            self.open();
        }
        Ok(())
    }

    fn open(&mut self) {
        let mut wanted = Vec::new();
        for (number, own) in &mut self.partitions.own {
            own.has_caught_up = !self.follows && Some(own.stored.finished_read) == self.read;
            wanted.extend((!own.has_caught_up).then_some(*number));
        }
        // The source is well, as far as this actor can tell.
        if wanted.is_empty() {
            self.has_worked = true;
            if std::mem::take(&mut self.has_failed) {
                self.health.succeeded();
            }
            return;
        }
        let subscription = Subscription {
            partitions: wanted
                .into_iter()
                .map(|own| (own, self.partitions.start_of(own)))
                .collect(),
            columns: self.config.columns.iter().map(ColumnSpec::column).collect(),
            is_lenient: self.config.is_lenient,
        };
        let source = self.source.clone();
        let opened = stream::once(async move { source.subscribe(subscription).await });
        let messages = futures::TryStreamExt::try_flatten(opened).boxed();
        self.messages = Some(Fetch::start(messages, Duration::ZERO));
        self.opened_micros = now_micros();
    }

    /// Notes a partition's progress, and returns the chunk to emit.
    async fn take(&mut self, fetched: Fetched) -> Result<Option<Chunk>> {
        let Fetched { partition, mut chunk, offset, position, lag, caught_up, id } = fetched;
        let own = self.partitions.own.get_mut(&partition);
        let own = own.ok_or_else(|| Error::internal("a message is from another partition"))?;
        if own.has_caught_up && !self.follows {
            return Ok(None);
        }
        if let Some(id) = id
            && !self.repeats.insert(&id).await?
        {
            chunk = None;
        }
        if let Some(chunk) = &chunk {
            own.stored.active_micros = Some(now_micros());
            // A lone partition holds nothing back. A message that cannot be read is the Decode's to report.
            if let Some(decoder) = self.times.as_mut().filter(|_| self.count > Some(1)) {
                let times = decoder.decode(chunk)?.columns.swap_remove(0);
                let latest = times.as_primitive_opt::<TimestampMicrosecondType>().and_then(max);
                own.stored.event_time = own.stored.event_time.max(latest);
            }
        }
        if chunk.is_some() || self.is_pushed {
            self.freshness.note_rows();
        }
        // Where `latest` was must soon be durable, or a restart would skip what came since.
        if own.stored.offset.replace(offset).is_none() {
            self.context.signals.request_barrier();
        }
        if caught_up {
            (own.has_caught_up, own.stored.finished_read) = (true, self.read.unwrap_or(0));
        }
        (self.has_worked, self.has_failed) = (true, false);
        self.health.succeeded();
        self.health.set_partition(partition, Some((position, lag)));
        Ok(chunk)
    }

    /// An error that it returns restarts the pipeline if it is transient, and else ends the execution.
    fn retry(&mut self, error: Error) -> Result<()> {
        if !self.follows || !(self.has_worked || may_pass(&error)) {
            return Err(error);
        }
        let error = unless_candidate_gives_up(&self.context, &self.health, error)?;
        self.has_failed = true;
        self.start(self.health.failed(&error));
        Ok(())
    }

    fn slowest_time(&self) -> i64 {
        let Some(watermark) = &self.config.watermark else { return i64::MAX };
        let (idle, opened) = (watermark.idle.unwrap_or(DEFAULT_IDLE), self.opened_micros);
        match self.count {
            None => i64::MIN,
            Some(1) => i64::MAX,
            Some(_) => self.partitions.slowest_time(idle, self.follows.then_some(opened)),
        }
    }
}

impl Drop for ReadStream {
    fn drop(&mut self) {
        self.partitions.own.keys().for_each(|own| self.health.set_partition(*own, None));
    }
}

fn endless<T>(next: Result<Option<T>>) -> Result<T> {
    next?.ok_or_else(|| Error::unavailable("the source's stream ended"))
}

#[async_trait]
impl Operator for ReadStream {
    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.is_loaded, true) {
            self.partitions.load().await?;
        }
        // A pipeline has one barrier in flight, so by this one the last is committed.
        for (partition, offset) in std::mem::take(&mut self.unacknowledged) {
            if let Err(error) = self.source.acknowledge(partition, offset).await {
                let step = &self.context.node.step;
                tracing::warn!(step, %error, "the source was not told of a checkpoint");
            }
        }
        self.unacknowledged = self.partitions.save(barrier.epoch);
        self.repeats.save(barrier).await?;
        self.freshness.note_barrier();
        if self.is_pushed && !self.unacknowledged.is_empty() {
            self.context.signals.request_barrier();
        }

        let read = barrier.reads.get(&self.context.node.id).copied();
        if std::mem::replace(&mut self.read, read) != read {
            self.stop();
            self.count = None;
        }
        if !self.running {
            self.opened_micros = now_micros();
        }
        self.running = read.is_some() && !barrier.paused && !barrier.last;
        if self.running && self.counts.is_none() && !self.is_complete() {
            self.start(Duration::ZERO);
        }
        frontier.complete = self.is_complete();
        frontier.slowest_time = self.slowest_time();
        Ok(())
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.running && self.next.is_none() {
            if let Some(Poll::Ready(next)) = self.counts.as_mut().map(|own| own.poll_next(context))
            {
                self.next = Some(endless(next).map(Event::Counted));
            } else if let Some(Poll::Ready(next)) =
                self.messages.as_mut().map(|own| own.poll_next(context))
            {
                self.next = Some(endless(next).map(Event::Fetched));
            }
        }
        if self.running && self.next.is_some() { Poll::Ready(()) } else { Poll::Pending }
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        let was_complete = self.is_complete();
        match self.next.take() {
            Some(Ok(Event::Fetched(fetched))) => {
                if let Some(chunk) = self.take(fetched).await? {
                    out.emit(chunks::of_read(chunk, self.read.unwrap_or(0))).await?;
                }
            }
            Some(Ok(Event::Counted(count))) => {
                self.take_count(count).or_else(|error| self.retry(error))?
            }
            Some(Err(error)) => self.retry(error)?,
            None => {}
        }
        if self.is_complete() && !was_complete {
            self.context.signals.request_barrier();
            if !self.follows {
                self.stop();
            }
        }
        Ok(())
    }
}
