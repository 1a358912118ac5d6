//! A JetStream stream as a source. It is one partition, and a message's offset is its sequence number.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_nats::jetstream::{
    consumer::DeliverPolicy,
    stream::{Info, RetentionPolicy, Stream},
};
use async_stream::try_stream;
use async_trait::async_trait;
use futures::FutureExt;
use noetl_connect::{
    DecodeOptions, Decoder, Discovered, Environment, Fetched, Fetches, Source, SourceCapabilities,
    SourceConnector, Start, Subscription, Variables, resume,
};
use noetl_core::{Error, Result, now_micros};
use noetl_messages::{Batch, Message, Position, Reading, Schemas, StartOption};
use noetl_options::{Options, Report};
use noetl_pb::Column;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    consumer::{Consumer, Delivered},
    server::{Server, find_stream, unavailable},
};

/// How long a batch waits for more messages.
const LINGER: Duration = Duration::from_millis(2);
/// With no message for this long, the server is asked where the stream ends: before the read has
/// caught up, and after.
const QUIET: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct NatsSource {
    #[serde(flatten)]
    server: Server,
    /// The JetStream stream.
    #[option(shape = Template)]
    stream: String,
    /// Reads only these subjects, such as orders.*.
    #[option(shape = Template)]
    subject: Option<String>,
    #[serde(flatten)]
    start: StartOption,
    #[serde(flatten)]
    reading: Reading,
}

impl SourceConnector for NatsSource {
    fn capabilities(&self) -> SourceCapabilities {
        noetl_messages::capabilities(&self.reading)
    }

    fn check(&self, report: &mut Report<'_>) {
        self.server.check(report);
        self.start.check(report);
        self.reading.check(report);
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        self.server.name(environment).map(Some)
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(JetStream { options: self.clone(), environment: environment.clone() }))
    }

    fn decoder(&self, columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
        noetl_messages::decoder(&self.reading, columns, options)
    }
}

struct JetStream {
    options: NatsSource,
    environment: Environment,
}

#[derive(Clone, Serialize, Deserialize)]
struct Offset {
    /// The sequence number of the next message.
    next: u64,
    stream: String,
    /// When the stream was made, in microseconds.
    created: i64,
}

fn micros(time: async_nats::datetime::DateTime) -> i64 {
    (time.unix_timestamp_nanos() / 1000) as i64
}

impl Offset {
    /// Fails if the messages from here on are not those that would have followed.
    fn check(&self, Info { config, state, created, .. }: &Info) -> Result<()> {
        // A server may forget when a stream was made, which shows in a message that is older.
        let is_dated = state.messages == 0 || state.first_timestamp >= *created;
        let is_other = config.name != self.stream || micros(*created) != self.created && is_dated;
        // With only this limit, a message goes when a later one replaces it.
        let only_replaces = config.max_messages_per_subject > 0
            && config.max_age.is_zero()
            && config.max_messages <= 0
            && config.max_bytes <= 0;
        let (name, next, first) = (&config.name, self.next, state.first_sequence);
        let problem = if is_other || state.last_sequence + 1 < next {
            format!("stream `{name}` is not the one that was read so far: it has been made again")
        } else if first > next && !only_replaces {
            format!(
                "stream `{name}` has dropped messages {next} to {} before they were read",
                first - 1
            )
        } else {
            return Ok(());
        };
        Err(Error::failed(format!("{problem}; run with --fresh to read what it has")))
    }
}

impl JetStream {
    async fn first_sequence(&self, stream: &Stream, start: &Start) -> Result<u64> {
        let state = &stream.cached_info().state;
        let position = match start {
            Start::Configured => self.options.start.position(&self.environment)?,
            _ => Position::Earliest,
        };
        Ok(match position {
            Position::Earliest if state.messages > 0 => state.first_sequence,
            Position::Time(time) if state.messages > 0 && time <= micros(state.last_timestamp) => {
                let start_time =
                    async_nats::datetime::DateTime::UNIX_EPOCH + Duration::from_micros(time as u64);
                let probe =
                    Consumer::create(stream, DeliverPolicy::ByStartTime { start_time }, "", true)
                        .await?;
                state.first_sequence.max(probe.cached_info().delivered.stream_sequence + 1)
            }
            _ => state.last_sequence + 1,
        })
    }
}

#[async_trait]
impl Source for JetStream {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        noetl_messages::discover(self, &self.options.reading).await
    }

    async fn subscribe(&self, subscription: Subscription) -> Result<Fetches> {
        let (options, environment) = (&self.options, &self.environment);
        let (scope, credential) =
            (environment.workload_scope(), options.server.credential(environment)?);
        let schemas = Schemas::open(
            &options.reading,
            environment,
            credential.as_ref(),
            &subscription.columns,
        )
        .await?;
        let (name, jetstream) =
            (scope.text(&options.stream)?, options.server.connect(environment).await?);
        let stream = find_stream(&jetstream, &name).await?;
        let info = stream.cached_info();
        if info.config.retention != RetentionPolicy::Limits {
            return Err(Error::failed(format!(
                "stream `{name}` drops messages by who has read them, so a crash could lose some; \
                 read one whose retention is `limits`"
            )));
        }
        let offset =
            match subscription.partitions.first().map_or(&Start::Configured, |(_, start)| start) {
                Start::After(stored) => resume::decode(stored)?,
                start => Offset {
                    next: self.first_sequence(&stream, start).await?,
                    stream: name.clone(),
                    created: micros(info.created),
                },
            };
        offset.check(info)?;
        let filter = scope.text(options.subject.as_deref().unwrap_or_default())?;
        let policy = DeliverPolicy::ByStartSequence { start_sequence: offset.next };
        let consumer = Consumer::create(&stream, policy, &filter, false).await;
        let consumer = consumer.map_err(|error| error.context(format!("stream `{name}`")))?;
        let consumer =
            Consumer::start(consumer, jetstream.client().server_info().max_payload).await?;
        let (end, offset) =
            (info.state.last_sequence, Offset { created: micros(info.created), ..offset });
        let mut reader = Reader { stream, consumer, schemas, offset, end: Some(end), held: None };
        Ok(Box::pin(try_stream! {
            yield reader.fetched(None, Duration::ZERO)?;
            loop {
                yield reader.next().await?;
            }
        }))
    }
}

struct Reader {
    stream: Stream,
    consumer: Consumer,
    schemas: Schemas,
    offset: Offset,
    /// The last sequence number when the read began, until it has been passed.
    end: Option<u64>,
    /// The first message of the next batch.
    held: Option<Delivered>,
}

impl Reader {
    fn fetched(&mut self, chunk: Option<noetl_connect::Chunk>, lag: Duration) -> Result<Fetched> {
        let (offset, position) = (resume::encode(&self.offset)?, self.offset.next);
        self.end.take_if(|end| position > *end);
        Ok(Fetched {
            chunk,
            offset,
            position,
            lag,
            caught_up: self.end.is_none(),
            ..Fetched::default()
        })
    }

    async fn checked_info(&mut self) -> Result<u64> {
        let info = self.stream.info().await.map_err(unavailable)?;
        self.offset.check(info).map(|()| info.state.last_sequence)
    }

    async fn next(&mut self) -> Result<Fetched> {
        let mut delivered = match self.held.take() {
            Some(held) => held,
            None => {
                match timeout(QUIET[usize::from(self.end.is_none())], self.consumer.next()).await {
                    Ok(delivered) => delivered?,
                    Err(_) => return self.pass_other_subjects().await,
                }
            }
        };
        let mut batch = Batch::new(format!("stream `{}`", self.offset.stream), 0);
        let (deadline, mut next, mut has_gap) = (Instant::now() + LINGER, self.offset.next, false);
        let mut lag = Duration::ZERO;
        loop {
            has_gap |= delivered.sequence != next;
            if let Some(end) = self.end.filter(|end| delivered.sequence > *end) {
                (next, self.held) = (end + 1, Some(delivered));
                break;
            }
            next = delivered.sequence + 1;
            push(&mut batch, &delivered);
            let (time, is_behind) = (delivered.time_micros, delivered.pending > 0);
            let more = match self.consumer.next().now_or_never() {
                Some(ready) => Some(ready),
                None if self.end == Some(next - 1) || batch.is_full() => None,
                None => timeout_at(deadline, self.consumer.next()).await.ok(),
            };
            match more.transpose()? {
                Some(more) if !batch.is_full() => delivered = more,
                more => {
                    self.held = more;
                    if is_behind {
                        lag = Duration::from_micros((now_micros() - time).max(0) as u64);
                    }
                    break;
                }
            }
        }
        // The server skips what it has dropped, just as it skips other subjects.
        if has_gap {
            self.checked_info().await?;
        }
        self.offset.next = next;
        let chunk = self.schemas.seal(batch).await?;
        self.fetched(chunk, lag)
    }

    /// Moves the offset past the messages that are not for this source, before retention does.
    async fn pass_other_subjects(&mut self) -> Result<Fetched> {
        let last = self.checked_info().await?;
        if self.consumer.is_drained().await? {
            self.offset.next = self.offset.next.max(last + 1);
        }
        self.fetched(None, Duration::ZERO)
    }
}

fn push(batch: &mut Batch, Delivered { message, sequence, time_micros, .. }: &Delivered) {
    let headers = message.headers.as_ref().and_then(|headers| {
        let last = headers
            .iter()
            .filter_map(|(name, values)| Some((name.to_string(), values.last()?.as_str())));
        serde_json::to_vec(&last.collect::<BTreeMap<_, _>>()).ok()
    });
    batch.push(Message {
        offset: *sequence,
        time_micros: Some(*time_micros),
        key: message.subject.rsplit('.').next().map(str::as_bytes),
        value: Some(&message.payload[..]).filter(|payload| !payload.is_empty()),
        subject: Some(message.subject.as_bytes()),
        headers: headers.as_deref(),
    });
}
