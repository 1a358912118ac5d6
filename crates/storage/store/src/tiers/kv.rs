//! The KV tier on NATS JetStream, in the bucket that the Python NoETL uses.
//!
//! A plain put carries no header, so a value just under 1 MB fits a stock server's `max_payload`.

use std::{sync::Arc, time::Duration};

use async_nats::{
    connection::State,
    jetstream::{self, kv, stream},
};
use bytes::Bytes;
use noetl_core::{Error, ErrorKind, Result, Settings};
use noetl_net::{connect_nats, ensure_stream};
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
    /// Whether `NATS_URL` is set. If not, `kv` results are kept by the disk tier.
    pub(crate) fn is_set_up(&self) -> bool {
        self.settings.nats_url.as_ref().is_some_and(|url| !url.expose().is_empty())
    }

    async fn connect(&self) -> Result<&(async_nats::Client, kv::Store)> {
        let connect = || async {
            let client = connect_nats(&self.settings).await?;
            let jetstream = jetstream::new(client.clone());
            ensure_stream(&jetstream, &self.settings, bucket_stream()).await?;
            Ok((client, jetstream.get_key_value(BUCKET).await.map_err(|e| failure(&e))?))
        };
        self.connected.get_or_try_init(connect).await
    }

    /// Makes a request. If it fails because the server has lost the bucket, as one that restarts
    /// with an empty store does, this creates the bucket and makes the request again.
    async fn request<'a, T, E: std::error::Error, F: Future<Output = Result<T, E>>>(
        &'a self,
        request: impl Fn(&'a kv::Store) -> F,
    ) -> Result<T> {
        let (client, bucket) = self.connect().await?;
        let error = match request(bucket).await {
            Ok(answer) => return Ok(answer),
            Err(error) => failure(&error),
        };
        // A server that is down has lost nothing, and asking it again would only double the wait.
        if client.connection_state() != State::Connected {
            return Err(error);
        }
        tracing::warn!(%error, "trying again, with the bucket {BUCKET} created if it is gone");
        ensure_stream(&jetstream::new(client.clone()), &self.settings, bucket_stream()).await?;
        request(bucket).await.map_err(|error| failure(&error))
    }

    pub(crate) async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let (client, _) = self.connect().await?;
        if bytes.len() > client.max_payload() {
            return Err(Error::exhausted(format!(
                "the NATS server's max_payload is {} bytes: raise it to 1 MB, or use `disk`",
                client.max_payload()
            )));
        }
        self.request(|bucket| bucket.put(key, bytes.clone())).await.map(drop)
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.request(|bucket| bucket.get(key)).await
    }

    /// Gets a key that is known to exist. It retries a miss, since the replica that answers may lag.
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
        let purged = self.request(|bucket| {
            bucket.stream.purge().filter(format!("{}{key}", bucket.prefix)).into_future()
        });
        purged.await.map(drop)
    }
}
