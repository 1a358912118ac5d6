//! A Kafka topic as a source. Its offsets are in NoETL's checkpoints, and it joins no consumer group.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use noetl_connect::{
    DecodeOptions, Decoder, Discovered, Environment, Fetched, Fetches, Source, SourceCapabilities,
    SourceConnector, Subscription, Variables, resume,
};
use noetl_core::{Error, Result};
use noetl_messages::{Reading, Schemas, StartOption};
use noetl_options::{Options, Report};
use noetl_pb::Column;
use parking_lot::Mutex;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::{
    brokers::{Brokers, Closing, Reasons, blocking, count_partitions, no_topic},
    reader::{Progress, Reader},
};

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct KafkaSource {
    #[serde(flatten)]
    brokers: Brokers,
    /// The topic.
    #[option(shape = Template)]
    topic: String,
    /// A consumer group to commit offsets to, only so that Kafka's tools show the lag.
    #[option(shape = Template, retune)]
    group: Option<String>,
    #[serde(flatten)]
    start: StartOption,
    #[serde(flatten)]
    reading: Reading,
}

impl SourceConnector for KafkaSource {
    fn capabilities(&self) -> SourceCapabilities {
        noetl_messages::capabilities(&self.reading)
    }

    fn check(&self, report: &mut Report<'_>) {
        self.brokers.check(report);
        self.start.check(report);
        self.reading.check(report);
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        self.brokers.name(environment).map(Some)
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let name = environment.workload_scope().text(&self.topic)?;
        Ok(Arc::new(Topic {
            options: self.clone(),
            environment: environment.clone(),
            name,
            control: Mutex::default(),
        }))
    }

    fn decoder(&self, columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
        noetl_messages::decoder(&self.reading, columns, options)
    }
}

struct Topic {
    options: KafkaSource,
    environment: Environment,
    name: String,
    /// For all but reading. It is dropped after a failure, so that the credential is read again.
    control: Mutex<Option<Arc<Closing<BaseConsumer<Reasons>>>>>,
}

impl Topic {
    async fn consumer(&self) -> Result<BaseConsumer<Reasons>> {
        let group = self.options.group.as_deref().unwrap_or("noetl");
        let mut config = self.options.brokers.config(&self.environment).await?;
        // The library wants a group even to read without one.
        config.set("group.id", self.environment.workload_scope().text(group)?);
        for (property, value) in [
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
            ("check.crcs", "true"),
            ("fetch.wait.max.ms", "100"),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.max.bytes", "4194304"),
            ("queued.max.messages.kbytes", "8192"),
        ] {
            config.set(property, value);
        }
        let reasons = Reasons::default();
        config.create_with_context(reasons.clone()).map_err(|error| reasons.explain(error))
    }

    async fn control(&self) -> Result<Arc<Closing<BaseConsumer<Reasons>>>> {
        if let Some(control) = self.control.lock().clone() {
            return Ok(control);
        }
        let made = Arc::new(Closing::new(self.consumer().await?));
        Ok(self.control.lock().get_or_insert(made).clone())
    }
}

#[async_trait]
impl Source for Topic {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        noetl_messages::discover(self, &self.options.reading).await
    }

    async fn partitions(&self) -> Result<u32> {
        let (control, topic) = (self.control().await?, self.name.clone());
        let count = blocking(move || {
            let count = count_partitions(control.client(), &topic);
            // This hears the reasons, and empties a queue that nothing else reads.
            while control.poll(Duration::from_millis(1)).is_some() {}
            count.map_err(|error| control.context().explain(error))?.ok_or_else(|| no_topic(&topic))
        });
        count.await.inspect_err(|_| *self.control.lock() = None)
    }

    async fn subscribe(&self, subscription: Subscription) -> Result<Fetches> {
        let (options, environment) = (&self.options, &self.environment);
        let credential = options.brokers.credential(environment)?;
        let mut schemas = Schemas::open(
            &options.reading,
            environment,
            credential.as_ref(),
            &subscription.columns,
        )
        .await?;
        let (consumer, topic, position) =
            (self.consumer().await?, self.name.clone(), options.start.position(environment)?);
        let (sender, mut batches) = mpsc::channel(1);
        let reading = blocking(move || {
            Reader::open(&consumer, &topic, subscription.partitions, position, sender)?.run()
        });
        let reading = tokio::spawn(reading);
        Ok(Box::pin(try_stream! {
            while let Some((batch, fetched)) = batches.recv().await {
                yield Fetched { chunk: schemas.seal(batch).await?, ..fetched };
            }
            reading.await??;
        }))
    }

    async fn acknowledge(&self, partition: u32, offset: Bytes) -> Result<()> {
        if self.options.group.is_none() {
            return Ok(());
        }
        let (next, mut offsets) =
            (resume::decode::<Progress>(&offset)?.next, TopicPartitionList::new());
        offsets
            .add_partition_offset(&self.name, partition as i32, Offset::Offset(next))
            .map_err(Error::internal)?;
        let control = self.control().await?;
        control
            .commit(&offsets, CommitMode::Async)
            .map_err(|error| control.context().explain(error))
    }
}
