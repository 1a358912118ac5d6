//! Reads some partitions of a topic, on a thread of its own.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use noetl_connect::{Fetched, Start, resume};
use noetl_core::{Error, Result, now_micros};
use noetl_messages::{Batch, Message, Position};
use rdkafka::{
    Message as _, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{BorrowedMessage, Headers},
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Sender;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::brokers::{Reasons, TIMEOUT};

/// How long a batch waits for more messages.
const LINGER: Duration = Duration::from_millis(5);
/// How often it looks whether it is still wanted.
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub next: i64,
    /// The offset and a hash of the last message. That is read again on opening: a topic that has
    /// been made again has another one there.
    last: Option<(i64, u64)>,
    topic: String,
}

struct Partition {
    progress: Progress,
    /// Its end when it was opened, until that is reached.
    end: Option<i64>,
    batch: Batch,
    /// Of its last message, unless that is the last that the broker has.
    time_micros: Option<i64>,
    has_news: bool,
}

pub(crate) struct Reader<'a> {
    consumer: &'a BaseConsumer<Reasons>,
    topic: &'a str,
    partitions: BTreeMap<i32, Partition>,
    out: Sender<(Batch, Fetched)>,
}

fn new_batch(topic: &str, partition: i32) -> Batch {
    Batch::new(format!("topic `{topic}`, partition {partition}"), partition as u32)
}

fn stopped(topic: &str, partition: i32, problem: &str) -> Error {
    Error::failed(format!(
        "topic `{topic}`, partition {partition} {problem}; run with --fresh to read what it has"
    ))
}

const MADE_AGAIN: &str = "is not the one that was read so far: it has been made again";

impl<'a> Reader<'a> {
    pub(crate) fn open(
        consumer: &'a BaseConsumer<Reasons>,
        topic: &'a str,
        starts: Vec<(u32, Start)>,
        position: Position,
        out: Sender<(Batch, Fetched)>,
    ) -> Result<Self> {
        let explain = |error| consumer.context().explain(error);
        let (mut partitions, mut assigned) = (BTreeMap::new(), TopicPartitionList::new());
        for (number, start) in starts {
            let number = number as i32;
            let (first, end) =
                consumer.fetch_watermarks(topic, number, TIMEOUT).map_err(explain)?;
            let at = |next| Progress { next, last: None, topic: topic.to_owned() };
            let progress = match (start, position) {
                (Start::After(stored), _) => resume::decode(&stored)?,
                (Start::Beginning, _) | (_, Position::Earliest) => at(first),
                (_, Position::Latest) => at(end),
                (_, Position::Time(micros)) => {
                    at(offset_at(consumer, topic, number, micros).map_err(explain)?.unwrap_or(end))
                }
            };
            if progress.next > end || progress.topic != topic {
                return Err(stopped(topic, number, MADE_AGAIN));
            }
            if progress.next < first {
                let (next, last) = (progress.next, first - 1);
                return Err(stopped(
                    topic,
                    number,
                    &format!("has dropped offsets {next} to {last} before they were read"),
                ));
            }
            let from = progress
                .last
                .map(|(offset, _)| offset)
                .filter(|own| *own >= first)
                .unwrap_or(progress.next);
            assigned.add_partition_offset(topic, number, Offset::Offset(from)).map_err(explain)?;
            let (batch, end) = (new_batch(topic, number), Some(end).filter(|end| from < *end));
            partitions.insert(
                number,
                Partition { progress, end, batch, time_micros: None, has_news: true },
            );
        }
        consumer.assign(&assigned).map_err(explain)?;
        Ok(Self { consumer, topic, partitions, out })
    }

    /// Returns once its batches are no longer wanted.
    pub(crate) fn run(mut self) -> Result<()> {
        let mut due = Some(Instant::now());
        while !self.out.is_closed() {
            if due.take_if(|due| *due <= Instant::now()).is_some() {
                let all: Vec<_> = self.partitions.keys().copied().collect();
                all.into_iter().try_for_each(|number| self.send(number))?;
            }
            let patience = due.map_or(POLL, |due| due.saturating_duration_since(Instant::now()));
            match self.consumer.poll(patience) {
                None => continue,
                Some(Ok(message)) => self.take(&message)?,
                Some(Err(KafkaError::PartitionEOF(number))) => self.reach_end(number)?,
                // The library turns to another broker by itself. The group is only for reporting.
                Some(Err(error))
                    if matches!(
                        error.rdkafka_error_code(),
                        Some(Code::BrokerTransportFailure | Code::GroupAuthorizationFailed)
                    ) => {}
                Some(Err(error)) => return Err(self.consumer.context().explain(error)),
            }
            due.get_or_insert_with(|| Instant::now() + LINGER);
        }
        Ok(())
    }

    fn take(&mut self, message: &BorrowedMessage<'_>) -> Result<()> {
        let (number, offset) = (message.partition(), message.offset());
        if self.partitions.get(&number).is_some_and(|own| own.end.is_some_and(|end| offset >= end))
        {
            self.reach_end(number)?;
        }
        let Some(own) = self.partitions.get_mut(&number) else { return Ok(()) };
        let millis = message.timestamp().to_millis();
        let mark = Some((
            offset,
            xxh3_64_with_seed(message.payload().unwrap_or_default(), millis.unwrap_or(0) as u64),
        ));
        if offset >= own.progress.next {
            let headers = message.headers().and_then(|headers| {
                let each = headers
                    .iter()
                    .map(|header| (header.key, header.value.map(String::from_utf8_lossy)));
                serde_json::to_vec(&each.collect::<BTreeMap<_, _>>()).ok()
            });
            own.time_micros = millis.map(|millis| millis.saturating_mul(1000));
            own.batch.push(Message {
                offset: offset as u64,
                time_micros: own.time_micros,
                key: message.key(),
                value: message.payload(),
                subject: None,
                headers: headers.as_deref(),
            });
            (own.progress.next, own.progress.last, own.has_news) = (offset + 1, mark, true);
        } else if own.progress.last != mark {
            return Err(stopped(self.topic, number, MADE_AGAIN));
        }
        match own.end {
            Some(end) if offset + 1 == end => self.reach_end(number),
            _ if own.batch.is_full() => self.send(number),
            _ => Ok(()),
        }
    }

    /// The offsets before the end may be those of aborted messages, or of transactions' markers.
    fn reach_end(&mut self, number: i32) -> Result<()> {
        let Some(own) = self.partitions.get_mut(&number) else { return Ok(()) };
        (own.time_micros, own.has_news) = (None, true);
        let Some(end) = own.end.take() else { return Ok(()) };
        own.progress.next = own.progress.next.max(end);
        self.send(number)
    }

    fn send(&mut self, number: i32) -> Result<()> {
        let Some(own) = self.partitions.get_mut(&number).filter(|own| own.has_news) else {
            return Ok(());
        };
        let lag = own.time_micros.map_or(0, |time| now_micros().saturating_sub(time).max(0));
        let fetched = Fetched {
            partition: number as u32,
            offset: resume::encode(&own.progress)?,
            position: own.progress.next as u64,
            lag: Duration::from_micros(lag as u64),
            caught_up: own.end.is_none(),
            ..Fetched::default()
        };
        own.has_news = false;
        // If it is no longer wanted, `run` ends next.
        _ = self.out.blocking_send((
            std::mem::replace(&mut own.batch, new_batch(self.topic, number)),
            fetched,
        ));
        Ok(())
    }
}

/// That of the first message at or after a time, if there is one.
fn offset_at(
    consumer: &BaseConsumer<Reasons>,
    topic: &str,
    partition: i32,
    micros: i64,
) -> Result<Option<i64>, KafkaError> {
    let mut times = TopicPartitionList::new();
    times.add_partition_offset(
        topic,
        partition,
        Offset::Offset((micros as u64).div_ceil(1000) as i64),
    )?;
    let found = consumer.offsets_for_times(times, TIMEOUT)?;
    let Some(found) = found.find_partition(topic, partition) else { return Ok(None) };
    found.error()?;
    Ok(found.offset().to_raw().filter(|offset| *offset >= 0))
}
