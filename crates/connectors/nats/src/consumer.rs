//! Reads a stream in order, through a consumer that the server forgets once it is left.
//!
//! No message is acknowledged: the position is in NoETL's checkpoint. A message that was lost on its
//! way shows in the consumer's own sequence, and the caller then starts again.

use std::time::Duration;

use async_nats::jetstream::{
    Message,
    consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull},
    stream::Stream,
};
use futures::StreamExt;
use noetl_core::{Error, Result};

use crate::server::unavailable;

const PULLED_MESSAGES: usize = 8192;
const PULLED_BYTES: usize = 8 << 20;
const HEARTBEAT: Duration = Duration::from_secs(2);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Consumer {
    consumer: PullConsumer,
    messages: pull::Stream,
    taken: u64,
}

pub(crate) struct Delivered {
    pub message: Message,
    pub sequence: u64,
    pub time_micros: i64,
    /// How many more were waiting when it was sent.
    pub pending: u64,
}

impl Consumer {
    pub(crate) async fn create(
        stream: &Stream,
        deliver_policy: DeliverPolicy,
        filter_subject: &str,
        headers_only: bool,
    ) -> Result<PullConsumer> {
        let config = pull::Config {
            description: Some("NoETL".to_owned()),
            deliver_policy,
            filter_subject: filter_subject.to_owned(),
            headers_only,
            ack_policy: AckPolicy::None,
            inactive_threshold: FORGOTTEN_AFTER,
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        stream.create_consumer(config).await.map_err(|error| match error.kind() {
            async_nats::jetstream::stream::ConsumerErrorKind::JetStream(own)
                if own.code() < 500 =>
            {
                Error::failed(own)
            }
            _ => unavailable(error),
        })
    }

    /// `max_payload` is the server's, since a pull that is smaller than a message never gets it.
    pub(crate) async fn start(consumer: PullConsumer, max_payload: usize) -> Result<Self> {
        let pulls = consumer.stream().max_messages_per_batch(PULLED_MESSAGES);
        let pulls =
            pulls.max_bytes_per_batch(PULLED_BYTES.max(2 * max_payload)).heartbeat(HEARTBEAT);
        let messages = pulls.messages().await.map_err(unavailable)?;
        Ok(Self { consumer, messages, taken: 0 })
    }

    /// It can be cancelled with no loss.
    pub(crate) async fn next(&mut self) -> Result<Delivered> {
        let ended = || Error::unavailable("NATS: the consumer has ended");
        let message = self.messages.next().await.ok_or_else(ended)?.map_err(unavailable)?;
        let info = message.info().map_err(Error::unavailable)?;
        self.taken += 1;
        if info.consumer_sequence != self.taken {
            return Err(Error::unavailable("NATS: a message was lost on its way"));
        }
        let time_micros = (info.published.unix_timestamp_nanos() / 1000) as i64;
        let (sequence, pending) = (info.stream_sequence, info.pending);
        Ok(Delivered { message, sequence, time_micros, pending })
    }

    /// Whether it has given every message that the server has for it now.
    pub(crate) async fn is_drained(&mut self) -> Result<bool> {
        let info = self.consumer.info().await.map_err(unavailable)?;
        Ok(info.num_pending == 0 && info.delivered.consumer_sequence == self.taken)
    }
}
