//! The KV tier on NATS JetStream, in the bucket that the Python NoETL uses.
//!
//! A plain put carries no header, so a value just under 1 MB fits a stock server's `max_payload`.

use std::{sync::Arc, time::Duration};

use async_nats::jetstream::{self, kv, stream};
use bytes::Bytes;
use noetl_core::{Error, ErrorKind, Result, Settings};
use noetl_net::connect_nats;
use tokio::sync::OnceCell;

const BUCKET: &str = "noetl_result_store";

pub(crate) fn failure(error: &dyn std::error::Error) -> Error {
    Error::with_causes(ErrorKind::Unavailable, error).context("NATS")
}

/// The stream behind a KV bucket. The client's own call to make one fails on NATS 2.9.
fn bucket_stream() -> stream::Config {
    stream::Config {
        name: format!("KV_{BUCKET}"),
        subjects: vec![format!("$KV.{BUCKET}.>")],
        max_messages_per_subject: 1,
        discard: stream::DiscardPolicy::New,
        allow_rollup: true,
        allow_direct: true,
        deny_delete: true,
        ..Default::default()
    }
}

pub(crate) struct Kv {
    pub(crate) settings: Arc<Settings>,
    pub(crate) connected: OnceCell<(async_nats::Client, kv::Store)>,
}

impl Kv {
    /// If not, the disk tier's machinery stands in.
    pub(crate) fn is_set_up(&self) -> bool {
        self.settings.nats_url.as_ref().is_some_and(|url| !url.expose().is_empty())
    }

    async fn connect(&self) -> Result<&(async_nats::Client, kv::Store)> {
        let connect = || async {
            let client = connect_nats(&self.settings).await?;
            let jetstream = jetstream::new(client.clone());
            jetstream.get_or_create_stream(bucket_stream()).await.map_err(|e| failure(&e))?;
            Ok((client, jetstream.get_key_value(BUCKET).await.map_err(|e| failure(&e))?))
        };
        self.connected.get_or_try_init(connect).await
    }

    pub(crate) async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let (client, bucket) = self.connect().await?;
        if bytes.len() > client.max_payload() {
            return Err(Error::exhausted(format!(
                "the NATS server's max_payload is {} bytes: raise it to 1 MB, or use `disk`",
                client.max_payload()
            )));
        }
        bucket.put(key, bytes).await.map(drop).map_err(|error| failure(&error))
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.connect().await?.1.get(key).await.map_err(|error| failure(&error))
    }

    /// For a key that is known to have been put: the replica that answers may lag.
    pub(crate) async fn get_known(&self, key: &str) -> Result<Option<Bytes>> {
        for pause_millis in [20, 100, 400] {
            if let Some(bytes) = self.get(key).await? {
                return Ok(Some(bytes));
            }
            tokio::time::sleep(Duration::from_millis(pause_millis)).await;
        }
        self.get(key).await
    }

    /// Purges the key's subject, which unlike a KV delete leaves no marker behind.
    pub(crate) async fn delete(&self, key: &str) -> Result<()> {
        let (_, bucket) = self.connect().await?;
        let purged = bucket.stream.purge().filter(format!("{}{key}", bucket.prefix)).await;
        purged.map(drop).map_err(|error| failure(&error))
    }
}
