//! The bucket sink: one object for each batch in append mode, and one in all in upsert mode.

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use futures::{TryStreamExt, future::BoxFuture, stream::BoxStream};
use noetl_core::{CloudTier, Error, ErrorKind, Result};
use noetl_playbook::{BucketSink, Format};
use object_store::{PutMode, buffered::BufWriter, path::Path};
use tokio::{io::AsyncWriteExt, task::spawn_blocking};

use super::Bucket;
use crate::{
    Delivery, Environment, Mode, Sink, SinkBatch, SinkSetup,
    changes::{Encoding, labelled},
};

pub(crate) struct BucketTarget {
    bucket: Bucket,
    prefix: String,
    encoding: Encoding,
    delivery: Delivery,
    schema: SchemaRef,
}

impl BucketTarget {
    pub(crate) fn new(
        cloud: CloudTier,
        tool: &BucketSink,
        setup: &SinkSetup,
        environment: &Environment,
    ) -> Result<Self> {
        let scope = environment.workload_scope();
        let prefix = scope.text(&tool.prefix)?.trim_matches('/').to_owned();
        let encoding = Encoding::of(&prefix, tool.format);
        Ok(Self {
            bucket: Bucket::open(
                cloud,
                &scope.text(&tool.bucket)?,
                tool.auth.as_deref(),
                environment,
            )?,
            encoding: encoding.unwrap_or(Encoding {
                format: Format::Ndjson,
                zipped: false,
                delimiter: b',',
            }),
            prefix,
            delivery: setup.delivery,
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

    async fn upload(
        &self,
        upload: &mut BufWriter,
        mut rows: BoxStream<'static, Result<RecordBatch>>,
    ) -> Result<u64> {
        let mut encoder = self.encoding.start(&self.schema)?;
        let mut written = 0;
        while let Some(batch) = rows.try_next().await? {
            written += batch.num_rows() as u64;
            let part;
            (part, encoder) = spawn_blocking(move || (encoder.write(&batch), encoder)).await?;
            upload.put(part?.into()).await?;
        }
        upload.put(encoder.finish()?.into()).await?;
        Ok(written)
    }
}

#[async_trait]
impl Sink for BucketTarget {
    async fn prepare(&mut self) -> Result<()> {
        self.under_prefix("data").map(drop)
    }

    async fn write(&mut self, batch: &SinkBatch) -> Result<()> {
        if batch.weights.is_empty() {
            return Ok(());
        }
        let (path, encoding) = (self.under_prefix(&batch.name)?, self.encoding);
        let rows = labelled(batch, Mode::Append)?;
        let bytes =
            spawn_blocking(move || encoding.start(&rows.schema())?.finish_with(&rows)).await??;
        let mode = match self.delivery {
            Delivery::AtLeastOnce => PutMode::Overwrite,
            Delivery::ExactlyOnce => PutMode::Create,
        };
        match self.bucket.store.put_opts(&path, bytes.into(), mode.into()).await {
            // A batch of this name has these same rows.
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
            Err(error) => Err(Error::from(error).context(format!("{}/{path}", self.bucket.url))),
        }
    }

    async fn replace(
        &mut self,
        rows: BoxStream<'static, Result<RecordBatch>>,
        confirm: BoxFuture<'_, Result<()>>,
    ) -> Result<u64> {
        let names_a_file = Format::of_name(&self.prefix).is_some();
        let path = if names_a_file { self.path(&self.prefix)? } else { self.under_prefix("data")? };
        let place = format!("{}/{path}", self.bucket.url);
        let mut upload = BufWriter::new(self.bucket.store.clone(), path);
        // A worker may still freeze after this check, so playbooks refuse `exactly_once` here.
        let written = match self.upload(&mut upload, rows).await {
            Ok(written) => confirm.await.map(|()| written),
            failed => failed,
        };
        let finished = match written {
            Ok(_) => upload.shutdown().await.map_err(|error| {
                match error.downcast::<object_store::Error>() {
                    Ok(error) => Error::from(error),
                    Err(error) => Error::new(ErrorKind::Unavailable, error),
                }
            }),
            Err(_) => upload.abort().await.map_err(Error::from),
        };
        written.and_then(|written| finished.map(|()| written)).map_err(|error| error.context(place))
    }
}
