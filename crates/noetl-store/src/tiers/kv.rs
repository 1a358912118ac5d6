//! The KV tier on NATS JetStream, in the bucket that the Python NoETL uses.
//!
//! A plain put carries no header, so a value just under 1 MB fits a stock server's `max_payload`.

use std::{sync::Arc, time::Duration};

use async_nats::{
    ConnectOptions, ServerAddr,
    jetstream::{self, kv},
};
use bytes::Bytes;
use noetl_core::{Error, ErrorKind, Result, Settings};
use percent_encoding::percent_decode_str;
use tokio::sync::OnceCell;

const BUCKET: &str = "noetl_result_store";

/// Connects to `NATS_URL`, which may list several servers. Its errors quote no password.
pub async fn connect_nats(settings: &Settings) -> Result<async_nats::Client> {
    let urls = settings.nats_url.as_ref().ok_or_else(|| Error::failed("NATS_URL is not set"))?;
    let servers = (urls.expose().split(',').map(|url| url.trim().parse()))
        .collect::<Result<Vec<ServerAddr>, _>>()
        .map_err(|_| Error::invalid("NATS_URL is not a URL such as nats://host:4222"))?;
    let in_url = |part: fn(&ServerAddr) -> Option<&str>| {
        Some(percent_decode_str(part(servers.first()?)?).decode_utf8_lossy().into_owned())
    };
    let user = settings.nats_user.clone().or_else(|| in_url(ServerAddr::username));
    let password = settings.nats_password.as_ref().map(|password| password.expose().to_owned());
    let options = match (user, password.or_else(|| in_url(ServerAddr::password))) {
        (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
        (Some(token), None) => ConnectOptions::with_token(token),
        (None, _) => ConnectOptions::new(),
    };
    options.name("noetl").connect(servers.as_slice()).await.map_err(|error| failure(&error))
}

pub(crate) fn failure(error: &dyn std::error::Error) -> Error {
    Error::with_causes(ErrorKind::Unavailable, error).context("NATS")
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
            let config = kv::Config { bucket: BUCKET.to_owned(), history: 1, ..Default::default() };
            let bucket = match jetstream.get_key_value(BUCKET).await {
                Ok(bucket) => bucket,
                Err(_) => jetstream.create_key_value(config).await.map_err(|e| failure(&e))?,
            };
            Ok((client, bucket))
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
