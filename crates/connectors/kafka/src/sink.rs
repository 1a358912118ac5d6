//! The Kafka sink. Its producer is idempotent, so the library's own retries neither repeat nor
//! reorder a message. After a crash, the last range is sent again.

use std::{collections::VecDeque, sync::Arc};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, DefaultMode, Environment, EpochRange, Mode, NoRefusals, Refusals, Sink, SinkBatch,
    SinkBatches, SinkCapabilities, SinkConnector, SinkSetup,
};
use noetl_core::{Error, Result};
use noetl_format::JsonRows;
use noetl_messages::SinkFormat;
use noetl_options::{Options, Report, choices};
use noetl_types::{ColumnWriter, row_text};
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer},
};
use serde::{Deserialize, Serialize};

use crate::brokers::{Brokers, Closing, Reasons, blocking, count_partitions, no_topic};

const MESSAGE_TOO_LARGE: &str = "54000";

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct KafkaSink {
    #[serde(flatten)]
    brokers: Brokers,
    /// The topic.
    #[option(shape = Template)]
    topic: String,
    /// The columns of a message's key; else the sink's own key.
    #[option(shape = Names)]
    key: Option<Vec<String>>,
    /// How a message is encoded.
    #[serde(default)]
    format: SinkFormat,
}

impl SinkConnector for KafkaSink {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            default_mode: DefaultMode::UpsertByKey,
            why_at_least_once: "it does not use Kafka's transactions, so a crash may send a message again",
            ..Default::default()
        }
    }

    fn check(&self, report: &mut Report<'_>) {
        self.brokers.check(report);
    }

    fn target_template(&self) -> Option<&str> {
        Some(&self.topic)
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["topic", "brokers", "key"]
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        self.brokers.name(environment).map(Some)
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        let names: Vec<&str> = setup.columns.iter().map(|column| column.name.as_str()).collect();
        let position = |name: &String| {
            let missing = || {
                Error::invalid(format!("`key` names no column `{name}`; {}", choices(name, &names)))
            };
            names.iter().position(|own| own == name).ok_or_else(missing)
        };
        let own: Vec<usize> = setup.key.iter().flatten().map(|column| *column as usize).collect();
        let key =
            self.key.as_ref().map_or(Ok(own.clone()), |key| key.iter().map(position).collect())?;
        if setup.mode == Mode::Upsert
            && (key.len() != own.len() || own.iter().any(|at| !key.contains(at)))
        {
            return Err(Error::invalid(
                "`key` is not the key of the rows, so one row's tombstone could delete another; give \
                 the sink the same `primary_key`, or `mode: append`",
            ));
        }
        let (options, environment, mode) = (self.clone(), environment.clone(), setup.mode);
        let topic = environment.workload_scope().text(&self.topic)?;
        Ok(Box::new(Publisher { options, environment, topic, mode, key, connection: None }))
    }
}

struct Publisher {
    options: KafkaSink,
    environment: Environment,
    topic: String,
    mode: Mode,
    key: Vec<usize>,
    /// It is dropped after a failure, with the messages that it has not sent.
    connection: Option<Connection>,
}

struct Connection {
    producer: Arc<Closing<FutureProducer<Reasons>>>,
    reasons: Reasons,
}

impl Publisher {
    async fn connect(&self) -> Result<Connection> {
        let mut config = self.options.brokers.config(&self.environment).await?;
        for (property, value) in [
            ("enable.idempotence", "true"),
            // As Java's clients do, so that a key goes where they put it.
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("message.timeout.ms", "30000"),
            ("queue.buffering.max.kbytes", "16384"),
        ] {
            config.set(property, value);
        }
        let reasons = Reasons::default();
        let producer =
            config.create_with_context(reasons.clone()).map_err(|error| reasons.explain(error))?;
        let producer: Arc<Closing<FutureProducer<Reasons>>> = Arc::new(Closing::new(producer));
        let (asker, topic, causes) = (producer.clone(), self.topic.clone(), reasons.clone());
        let count =
            move || count_partitions(asker.client(), &topic).map_err(|error| causes.explain(error));
        blocking(count).await?.ok_or_else(|| no_topic(&self.topic))?;
        Ok(Connection { producer, reasons })
    }

    /// One column is its text, and several are a JSON object.
    fn keys(&self, rows: &RecordBatch) -> Result<Vec<Option<Vec<u8>>>> {
        let (all, keys) = (0..rows.num_rows(), rows.project(&self.key)?);
        Ok(match keys.columns() {
            [] => vec![None; all.len()],
            [column] => {
                let writer = ColumnWriter::new(column.as_ref())?;
                all.map(|row| writer.string(row).map(String::into_bytes)).collect()
            }
            _ => {
                let json = JsonRows::new(&keys)?;
                all.map(|row| Some(json.object(row))).collect()
            }
        })
    }

    /// `None` is a tombstone.
    fn values(&self, batch: &SinkBatch, range: &EpochRange) -> Result<Vec<Option<Vec<u8>>>> {
        let appends = self.mode == Mode::Append;
        let rows =
            if appends { batch.labelled(self.mode, range.last())? } else { batch.rows.clone() };
        let json = JsonRows::new(&rows)?;
        let value =
            |(row, weight): (usize, &i64)| (appends || *weight > 0).then(|| json.object(row));
        Ok(batch.weights.iter().enumerate().map(value).collect())
    }

    async fn send(
        &self,
        connection: &Connection,
        range: &EpochRange,
        batch: &SinkBatch,
        refusals: &mut dyn Refusals,
    ) -> Result<()> {
        let mut settle = |row: usize, outcome: Result<(), KafkaError>| match outcome {
            Err(error) if error.rdkafka_error_code() == Some(Code::MessageSizeTooLarge) => {
                let text = row_text(batch.rows.columns(), row);
                let error =
                    Error::failed(format!("row {text}: its message is larger than Kafka allows"));
                refusals.refuse(batch, row, error.with_sqlstate(MESSAGE_TOO_LARGE))
            }
            outcome => outcome.map_err(|error| connection.reasons.explain(error)),
        };
        let mut waiting = VecDeque::new();
        for (row, (key, value)) in
            self.keys(&batch.rows)?.iter().zip(&self.values(batch, range)?).enumerate()
        {
            loop {
                let record = FutureRecord {
                    key: key.as_ref(),
                    payload: value.as_ref(),
                    ..FutureRecord::to(&self.topic)
                };
                match connection.producer.send_result(record) {
                    Ok(delivery) => waiting.push_back((row, delivery)),
                    Err((error, _)) => {
                        let is_full = error.rdkafka_error_code() == Some(Code::QueueFull);
                        if let Some((earlier, delivery)) = waiting.pop_front_if(|_| is_full) {
                            settle(earlier, delivered(delivery).await)?;
                            continue;
                        }
                        settle(row, Err(error))?;
                    }
                }
                break;
            }
        }
        for (row, delivery) in waiting {
            settle(row, delivered(delivery).await)?;
        }
        Ok(())
    }
}

async fn delivered(delivery: DeliveryFuture) -> Result<(), KafkaError> {
    delivery.await.map_err(|_| KafkaError::Canceled)?.map(drop).map_err(|(error, _)| error)
}

#[async_trait]
impl Sink for Publisher {
    async fn prepare(&mut self) -> Result<()> {
        self.connection = Some(self.connect().await?);
        Ok(())
    }

    async fn check(&mut self, _: Option<&SinkSetup>) -> Result<()> {
        self.connect().await.map(drop)
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        self.write_accepted(range, batches, &mut NoRefusals).await
    }

    async fn write_accepted(
        &mut self,
        range: &EpochRange,
        mut batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<Committable> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        while let Some(batch) = batches.try_next().await? {
            self.send(&connection, range, &batch, refusals).await?;
        }
        self.connection = Some(connection);
        Ok(Committable::default())
    }
}
