//! The JetStream sink. Each change is a message, whose `Nats-Msg-Id` is the same on every repeat.
//!
//! A stream drops a repeat only within its duplicate window, and a restart can take longer. So under
//! `exactly_once`, a sink that is new or has failed first looks in the stream for what it has sent.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use async_nats::{
    HeaderMap,
    header::NATS_MESSAGE_ID,
    jetstream::{
        self,
        consumer::DeliverPolicy,
        context::{PublishAckFuture, PublishError, PublishErrorKind},
        stream::Stream,
    },
};
use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, Delivery, Environment, EpochRange, Mode, NoRefusals, Refusals, Sink, SinkBatch,
    SinkBatches, SinkCapabilities, SinkConnector, SinkSetup, Variables, row_to_json,
};
use noetl_core::{Error, Result};
use noetl_format::JsonRows;
use noetl_messages::SinkFormat;
use noetl_options::{Options, Report, template};
use noetl_pb::Column;
use noetl_types::row_text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    consumer::Consumer,
    server::{Server, find_stream, unavailable},
};

const UNACKNOWLEDGED: usize = 1000;
/// It must cover a worker that has been replaced, and goes on sending for a while.
const LEAST_DUPLICATE_WINDOW: Duration = Duration::from_secs(60);
/// The search goes back from the stream's end, and each step is this many times the last.
const FIRST_STEP: u64 = 256;
const STEP_GROWTH: u64 = 4;
const MESSAGE_TOO_LARGE: &str = "54000";
const INVALID_VALUE: &str = "22023";

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct NatsSink {
    #[serde(flatten)]
    server: Server,
    /// The subject of each message, such as alerts.{{ row.region }}.
    #[option(shape = RowTemplate)]
    subject: String,
    /// How a message is encoded.
    #[serde(default)]
    format: SinkFormat,
}

impl SinkConnector for NatsSink {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities { exactly_once: Mode::ALL, ..Default::default() }
    }

    fn check(&self, report: &mut Report<'_>) {
        self.server.check(report);
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["subject", "url"]
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        self.server.name(environment).map(Some)
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        let names = template::names(&self.subject)?;
        let mut named: Vec<_> =
            names.iter().filter_map(|name| name.strip_prefix("row.")?.split('.').next()).collect();
        named.retain(|name| setup.columns.iter().all(|column| column.name != *name));
        if let Some(name) = named.first() {
            return Err(Error::invalid(format!(
                "`subject` names `row.{name}`, but there is no such column"
            )));
        }
        // Only the columns that the subject needs are given to it.
        let is_needed = |column: &Column| {
            names
                .iter()
                .any(|name| name == "row" || name.split('.').take(2).eq(["row", &column.name]))
        };
        let columns = setup
            .columns
            .iter()
            .map(|own| Column { hidden: !is_needed(own), ..own.clone() })
            .collect();
        Ok(Box::new(Publisher {
            options: self.clone(),
            environment: environment.clone(),
            columns,
            setup,
            connection: None,
        }))
    }
}

struct Publisher {
    options: NatsSink,
    environment: Environment,
    setup: SinkSetup,
    columns: Vec<Column>,
    /// With the name of the last range. It is dropped after a failure, so that range was sent whole.
    connection: Option<(jetstream::Context, String)>,
}

/// What the streams have of a range.
#[derive(Default)]
struct Sent {
    /// By their numbers in it.
    messages: HashSet<u64>,
    has_later_range: bool,
}

fn is_subject(text: &str) -> bool {
    text.split('.')
        .all(|token| !matches!(token, "" | "*" | ">") && !token.contains(char::is_whitespace))
}

impl Publisher {
    /// The subject, if it is the same for all rows.
    fn fixed_subject(&self) -> Result<Option<String>> {
        if self.columns.iter().any(|column| !column.hidden) {
            return Ok(None);
        }
        let subject = self.environment.workload_scope().subject(&self.options.subject)?;
        match is_subject(&subject) {
            true => Ok(Some(subject)),
            false => Err(Error::invalid(format!(
                "`{subject}` is not a subject that can be published to"
            ))),
        }
    }

    fn subject_of(&self, batch: &SinkBatch, row: usize) -> Result<String> {
        let variables = Variables {
            row: Some(row_to_json(&self.columns, batch.rows.columns(), row)?),
            cursor: None,
        };
        let subject = self.environment.scope(&variables).subject(&self.options.subject)?;
        is_subject(&subject)
            .then_some(subject.clone())
            .ok_or_else(|| Error::failed(format!("`{subject}` is not a subject")))
    }

    /// The streams that may take its messages.
    async fn streams(&self, jetstream: &jetstream::Context) -> Result<Vec<Stream>> {
        let pattern = self.fixed_subject()?.unwrap_or_else(|| {
            let fixed = self.options.subject.split('{').next().unwrap_or_default();
            format!("{}>", &fixed[..fixed.rfind('.').map_or(0, |dot| dot + 1)])
        });
        let answer: Value = jetstream
            .request("STREAM.NAMES", &json!({"subject": pattern}))
            .await
            .map_err(unavailable)?;
        if let Some(problem) = answer["error"]["description"].as_str() {
            return Err(Error::unavailable(format!("NATS: {problem}")));
        }
        let mut streams = Vec::new();
        for name in answer["streams"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            let stream = find_stream(jetstream, name).await?;
            let window = stream.cached_info().config.duplicate_window;
            if self.setup.delivery == Delivery::ExactlyOnce && window < LEAST_DUPLICATE_WINDOW {
                return Err(Error::failed(format!(
                    "`exactly_once` needs a duplicate window of at least {LEAST_DUPLICATE_WINDOW:?}, but that \
                     of stream `{name}` is {window:?}; raise it with `nats stream edit {name} --dupe-window 2m`"
                )));
            }
            streams.push(stream);
        }
        if streams.is_empty() {
            return Err(Error::not_found(format!(
                "no JetStream stream takes the subject `{pattern}`"
            )));
        }
        Ok(streams)
    }

    /// Reads a stream's headers backwards, as far as a message of an earlier range.
    async fn search(
        &self,
        stream: &Stream,
        range: &EpochRange,
        max_payload: usize,
        sent: &mut Sent,
    ) -> Result<()> {
        let (state, prefix) = (&stream.cached_info().state, format!("{}-", self.setup.incarnation));
        let (mut end, mut step, mut is_done) =
            (state.last_sequence + 1, FIRST_STEP, state.messages == 0);
        while !is_done && end > state.first_sequence {
            let start_sequence = end.saturating_sub(step).max(state.first_sequence);
            let consumer = Consumer::create(
                stream,
                DeliverPolicy::ByStartSequence { start_sequence },
                "",
                true,
            )
            .await?;
            let mut has_more = consumer.cached_info().num_pending > 0;
            let mut consumer = Consumer::start(consumer, max_payload).await?;
            while has_more {
                let delivered = consumer.next().await?;
                has_more = delivered.pending > 0 && delivered.sequence + 1 < end;
                let id = delivered
                    .message
                    .headers
                    .as_ref()
                    .and_then(|headers| headers.get(NATS_MESSAGE_ID));
                let own = id.map(|id| id.as_str()).filter(|id| id.starts_with(&prefix));
                let Some((name, number)) = own.and_then(|id| id.rsplit_once('-')) else { continue };
                is_done |= name != range.name;
                sent.has_later_range |= name > range.name.as_str();
                sent.messages.extend(number.parse::<u64>().ok().filter(|_| name == range.name));
            }
            (end, step) = (start_sequence, step.saturating_mul(STEP_GROWTH));
        }
        Ok(())
    }

    async fn connect(&self, range: &EpochRange) -> Result<(jetstream::Context, Sent)> {
        let (jetstream, mut sent) =
            (self.options.server.connect(&self.environment).await?, Sent::default());
        let streams = self.streams(&jetstream).await?;
        for stream in streams.iter().filter(|_| self.setup.delivery == Delivery::ExactlyOnce) {
            self.search(stream, range, jetstream.client().server_info().max_payload, &mut sent)
                .await?;
        }
        Ok((jetstream, sent))
    }

    async fn publish(
        &self,
        jetstream: &jetstream::Context,
        (range, sent): (&EpochRange, &Sent),
        mut batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<()> {
        let (fixed, mut numbers) = (self.fixed_subject()?, 0..);
        while let Some(batch) = batches.try_next().await? {
            let labelled = batch.labelled(self.setup.mode, range.last())?;
            let mut waiting: VecDeque<(usize, Result<PublishAckFuture, PublishError>)> =
                VecDeque::new();
            for (row, (payload, number)) in
                payloads(&labelled)?.into_iter().zip(&mut numbers).enumerate()
            {
                if sent.messages.contains(&number) {
                    continue;
                }
                let subject = match fixed.clone().map_or_else(|| self.subject_of(&batch, row), Ok) {
                    Ok(subject) => subject,
                    Err(error) => {
                        refuse(refusals, &batch, row, error.with_sqlstate(INVALID_VALUE))?;
                        continue;
                    }
                };
                let mut headers = HeaderMap::new();
                headers.insert(NATS_MESSAGE_ID, format!("{}-{number}", range.name));
                waiting.push_back((
                    row,
                    jetstream.publish_with_headers(subject, headers, payload.into()).await,
                ));
                if waiting.len() > UNACKNOWLEDGED
                    && let Some((row, ack)) = waiting.pop_front()
                {
                    confirm(ack, refusals, &batch, row).await?;
                }
            }
            for (row, ack) in waiting {
                confirm(ack, refusals, &batch, row).await?;
            }
        }
        Ok(())
    }
}

fn payloads(rows: &arrow::array::RecordBatch) -> Result<Vec<Vec<u8>>> {
    let json = JsonRows::new(rows)?;
    Ok((0..rows.num_rows()).map(|row| json.object(row)).collect())
}

fn refuse(refusals: &mut dyn Refusals, batch: &SinkBatch, row: usize, error: Error) -> Result<()> {
    refusals.refuse(
        batch,
        row,
        error.context(format!("row {}", row_text(batch.rows.columns(), row))),
    )
}

async fn confirm(
    ack: Result<PublishAckFuture, PublishError>,
    refusals: &mut dyn Refusals,
    batch: &SinkBatch,
    row: usize,
) -> Result<()> {
    let Err(error) = (async { ack?.await }).await else { return Ok(()) };
    let cause =
        std::error::Error::source(&error).and_then(|own| own.downcast_ref::<jetstream::Error>());
    let is_too_large = error.kind() == PublishErrorKind::MaxPayloadExceeded
        || cause.is_some_and(|own| {
            own.error_code() == jetstream::ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM
        });
    match is_too_large {
        true => refuse(
            refusals,
            batch,
            row,
            Error::failed("its message is larger than NATS allows")
                .with_sqlstate(MESSAGE_TOO_LARGE),
        ),
        false => Err(unavailable(error)),
    }
}

#[async_trait]
impl Sink for Publisher {
    async fn prepare(&mut self) -> Result<()> {
        self.check(None).await
    }

    async fn check(&mut self, _: Option<&SinkSetup>) -> Result<()> {
        self.streams(&self.options.server.connect(&self.environment).await?).await.map(drop)
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        self.write_accepted(range, batches, &mut NoRefusals).await
    }

    async fn write_accepted(
        &mut self,
        range: &EpochRange,
        batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<Committable> {
        let (jetstream, sent) = match self.connection.take() {
            Some((jetstream, last)) if last < range.name => (jetstream, Sent::default()),
            _ => self.connect(range).await?,
        };
        if sent.has_later_range {
            refusals.delivered_before();
        } else {
            self.publish(&jetstream, (range, &sent), batches, refusals).await?;
            self.connection = Some((jetstream, range.name.clone()));
        }
        Ok(Committable::default())
    }
}
