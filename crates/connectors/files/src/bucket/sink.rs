//! The bucket sink that keeps all the current rows in one object.

use std::path::PathBuf;

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{Committable, Environment, EpochRange, Mode, Sink, SinkBatches, SinkSetup};
use noetl_core::{Context, Error, Result};
use noetl_format::Format;
use object_store::{ObjectStoreExt, buffered::BufWriter, path::Path};
use tokio::io::AsyncWriteExt;

use super::{NamedBucket, upload_error};
use crate::{
    dataset::Destination,
    encoding::{Encoding, rows_for},
};

pub(super) struct BucketTarget {
    bucket: NamedBucket,
    prefix: String,
    object: Path,
    encoding: Encoding,
    schema: SchemaRef,
    spool_directory: PathBuf,
    /// The upload that `write` began and `commit` completes.
    upload: Option<BufWriter>,
}

fn path(bucket: &NamedBucket, key: &str) -> Result<Path> {
    Path::parse(key).map_err(|error| Error::invalid(error).context(bucket.describe("")))
}

impl BucketTarget {
    pub(super) fn new(
        bucket: NamedBucket,
        prefix: String,
        encoding: Encoding,
        setup: &SinkSetup,
        environment: &Environment,
    ) -> Result<Self> {
        let key = match Format::of_name(&prefix) {
            Some(_) => prefix.clone(),
            None => format!("{prefix}/data{}", encoding.extension()),
        };
        Ok(Self {
            object: path(&bucket, &key)?,
            bucket,
            prefix,
            encoding,
            schema: noetl_types::schema(&setup.columns)?,
            spool_directory: environment.settings.cache_dir(),
            upload: None,
        })
    }

    fn url(&self) -> String {
        self.bucket.describe(self.object.as_ref())
    }
}

#[async_trait]
impl Sink for BucketTarget {
    async fn prepare(&mut self) -> Result<()> {
        self.bucket.open().map(drop)
    }

    async fn keep_copy(&mut self, label: &str) -> Result<Option<String>> {
        let store = self.bucket.open()?;
        let (outside, inside) =
            self.object.as_ref().split_at(self.prefix.rfind('/').map_or(0, |at| at + 1));
        let copy = path(&self.bucket, &format!("{outside}_{label}/{inside}"))?;
        let kept = match store.head(&copy).await {
            Err(object_store::Error::NotFound { .. }) => store.copy(&self.object, &copy).await,
            found => found.map(drop),
        };
        let url = self.bucket.describe(copy.as_ref());
        match kept {
            Ok(()) => Ok(Some(url)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(Error::from(error).context(url)),
        }
    }

    /// The object shows only at `commit`.
    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        let rows = rows_for(Mode::Upsert, range, batches);
        let mut parts = self.encoding.parts(
            Mode::Upsert,
            self.schema.clone(),
            rows,
            self.spool_directory.clone(),
        );
        let mut upload = BufWriter::new(self.bucket.open()?, self.object.clone());
        let sent = async {
            while let Some(part) = parts.try_next().await? {
                upload.put(part.into()).await.map_err(|error| upload_error(error.into()))?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = sent.await {
            _ = upload.abort().await;
            return Err(error.context(self.url()));
        }
        self.upload = Some(upload);
        Ok(Committable::default())
    }

    async fn commit(
        &mut self,
        _: &EpochRange,
        _: Vec<Committable>,
        _: Option<&RecordBatch>,
    ) -> Result<()> {
        let Some(mut upload) = self.upload.take() else { return Ok(()) };
        upload.shutdown().await.map_err(upload_error).context(self.url())
    }

    async fn abort(&mut self, _: Vec<Committable>) -> Result<()> {
        let Some(mut upload) = self.upload.take() else { return Ok(()) };
        Ok(upload.abort().await?)
    }
}
