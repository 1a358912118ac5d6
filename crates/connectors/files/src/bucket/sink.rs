//! The bucket sink: one object for each range of epochs in append mode, and one in all in upsert mode.

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_connect::{
    Committable, Delivery, Environment, EpochRange, Mode, Sink, SinkBatches, SinkSetup,
};
use noetl_core::{CloudTier, Context, Error, ErrorKind, MB, Result};
use noetl_format::Format;
use object_store::{ObjectStoreExt, PutMode, buffered::BufWriter, path::Path};
use tokio::io::AsyncWriteExt;

use super::{Bucket, BucketSink, Buckets};
use crate::encoding::Encoding;

/// A larger object is uploaded in parts.
const ONE_REQUEST_BYTES: usize = 16 * MB as usize;

pub(super) struct BucketTarget {
    buckets: Buckets,
    bucket_name: String,
    /// As it was opened for the last write.
    bucket: Bucket,
    prefix: String,
    encoding: Encoding,
    mode: Mode,
    delivery: Delivery,
    schema: SchemaRef,
    /// The upload that `write` began and `commit` completes.
    upload: Option<(Path, BufWriter)>,
}

impl BucketTarget {
    pub(super) fn new(
        cloud: CloudTier,
        tool: &BucketSink,
        setup: &SinkSetup,
        environment: &Environment,
    ) -> Result<Self> {
        let scope = environment.workload_scope();
        let prefix = scope.text(&tool.location.prefix)?.trim_matches('/').to_owned();
        let encoding = Encoding::of(&prefix, tool.format);
        let buckets = Buckets::new(cloud, &tool.location, environment);
        let bucket_name = scope.text(&tool.location.bucket)?;
        Ok(Self {
            bucket: buckets.open(&bucket_name)?,
            buckets,
            bucket_name,
            encoding: encoding.unwrap_or(Encoding {
                format: Format::Ndjson,
                zipped: false,
                delimiter: b',',
            }),
            prefix,
            mode: setup.mode,
            delivery: setup.delivery,
            upload: None,
            schema: noetl_types::schema(&setup.columns)?,
        })
    }

    fn path(&self, key: &str) -> Result<Path> {
        Path::parse(key).map_err(|error| Error::invalid(format!("{}: {error}", self.bucket.url)))
    }

    fn under_prefix(&self, stem: &str) -> Result<Path> {
        let zip = if self.encoding.zipped { ".gz" } else { "" };
        self.path(&format!("{}/{stem}.{}{zip}", self.prefix, self.encoding.format.extension()))
    }

    /// The one object of upsert mode.
    fn current_object(&self) -> Result<Path> {
        let names_a_file = Format::of_name(&self.prefix).is_some();
        if names_a_file { self.path(&self.prefix) } else { self.under_prefix("data") }
    }

    /// Uploads an object, which shows only at `commit`.
    async fn stage(
        &mut self,
        path: Path,
        mut parts: BoxStream<'_, Result<Vec<u8>>>,
    ) -> Result<Committable> {
        let mut upload = BufWriter::new(self.bucket.store.clone(), path.clone());
        let sent = async {
            while let Some(part) = parts.try_next().await? {
                upload.put(part.into()).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = sent.await {
            _ = upload.abort().await;
            return Err(error.context(self.url_of(&path)));
        }
        self.upload = Some((path, upload));
        Ok(Committable::default())
    }

    fn url_of(&self, path: &Path) -> String {
        format!("{}/{path}", self.bucket.url)
    }
}

#[async_trait]
impl Sink for BucketTarget {
    async fn prepare(&mut self) -> Result<()> {
        self.under_prefix("data").map(drop)
    }

    async fn keep_copy(&mut self, label: &str) -> Result<Option<String>> {
        self.bucket = self.buckets.open(&self.bucket_name)?;
        let (store, current) = (&self.bucket.store, self.current_object()?);
        let (outside, inside) =
            current.as_ref().split_at(self.prefix.rfind('/').map_or(0, |at| at + 1));
        let copy = self.path(&format!("{outside}_{label}/{inside}"))?;
        let kept = match store.head(&copy).await {
            Err(object_store::Error::NotFound { .. }) => store.copy(&current, &copy).await,
            found => found.map(drop),
        };
        match kept {
            Ok(()) => Ok(Some(self.url_of(&copy))),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(Error::from(error).context(self.url_of(&copy))),
        }
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        self.bucket = self.buckets.open(&self.bucket_name)?;
        let mut parts = self.encoding.parts(self.mode, &self.schema, range, batches)?;
        if self.mode == Mode::Upsert {
            return self.stage(self.current_object()?, parts).await;
        }
        let (path, mut first, mut bytes) = (self.under_prefix(&range.name)?, Vec::new(), 0);
        while bytes <= ONE_REQUEST_BYTES
            && let Some(part) = parts.try_next().await?
        {
            bytes += part.len();
            first.push(part);
        }
        if first.is_empty() {
            return Ok(Committable::default());
        }
        // Only an upload in one request can be made on the condition that the object is new.
        if bytes > ONE_REQUEST_BYTES {
            return match self.bucket.store.head(&path).await {
                Ok(_) if self.delivery == Delivery::ExactlyOnce => Ok(Committable::default()),
                _ => self.stage(path, stream::iter(first).map(Ok).chain(parts).boxed()).await,
            };
        }
        let mode = match self.delivery {
            Delivery::AtLeastOnce => PutMode::Overwrite,
            Delivery::ExactlyOnce => PutMode::Create,
        };
        let payload = first.into_iter().filter(|part| !part.is_empty()).map(Bytes::from).collect();
        match self.bucket.store.put_opts(&path, payload, mode.into()).await {
            // A range of this name has these same rows.
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(Committable::default()),
            Err(error) => Err(Error::from(error).context(self.url_of(&path))),
        }
    }

    async fn commit(
        &mut self,
        _: &EpochRange,
        _: Vec<Committable>,
        _: Option<&RecordBatch>,
    ) -> Result<()> {
        let Some((path, mut upload)) = self.upload.take() else { return Ok(()) };
        let url = self.url_of(&path);
        let cause = |error: std::io::Error| match error.downcast::<object_store::Error>() {
            Ok(error) => Error::from(error),
            Err(error) => Error::new(ErrorKind::Unavailable, error),
        };
        upload.shutdown().await.map_err(cause).context(url)
    }

    async fn abort(&mut self, _: Vec<Committable>) -> Result<()> {
        let Some((_, mut upload)) = self.upload.take() else { return Ok(()) };
        Ok(upload.abort().await?)
    }
}
