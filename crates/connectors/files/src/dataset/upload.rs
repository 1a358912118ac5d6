//! The objects in a dataset's folder. Each shows whole, or not at all.

use std::sync::Arc;

use noetl_core::{Context, Error, MB, Result};
use object_store::{
    Error as Store, ObjectStore, ObjectStoreExt, PutMode, buffered::BufWriter, path::Path,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Destination, files::Encoded};
use crate::bucket::upload_error;

/// A larger object is uploaded in parts, which cannot be done on the condition that it is new.
const ONE_REQUEST_BYTES: u64 = 16 * MB;

pub(super) struct Folder {
    destination: Arc<dyn Destination>,
    pub store: Arc<dyn ObjectStore>,
    prefix: String,
}

impl Folder {
    pub(super) fn open(destination: Arc<dyn Destination>, prefix: &str) -> Result<Self> {
        let folder = Self { store: destination.open()?, destination, prefix: prefix.to_owned() };
        folder.path("").map(|_| folder)
    }

    pub(super) fn describe(&self, name: &str) -> String {
        self.destination.describe(&format!("{}{name}", self.prefix))
    }

    pub(super) fn path(&self, name: &str) -> Result<Path> {
        let key = format!("{}{name}", self.prefix);
        self.destination.check(&key)?;
        Path::parse(key).map_err(|error| Error::invalid(error).context(self.describe(name)))
    }

    pub(super) async fn size_of(&self, name: &str) -> Result<Option<u64>> {
        match self.store.head(&self.path(name)?).await {
            Err(Store::NotFound { .. }) => Ok(None),
            found => Ok(Some(found.context(self.describe(name))?.size)),
        }
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        self.store.delete(&self.path(name)?).await.context(self.describe(name))
    }

    pub(super) async fn put(&self, name: &str, encoded: Encoded) -> Result<()> {
        if encoded.bytes <= ONE_REQUEST_BYTES {
            return self.put_bytes(name, contents(encoded).await?).await;
        }
        let mut upload = BufWriter::new(self.store.clone(), self.path(name)?);
        if let Err(error) =
            tokio::io::copy(&mut tokio::fs::File::from_std(encoded.file), &mut upload).await
        {
            _ = upload.abort().await;
            return Err(upload_error(error).context(self.describe(name)));
        }
        upload.shutdown().await.map_err(upload_error).context(self.describe(name))
    }

    pub(super) async fn put_bytes(&self, name: &str, bytes: bytes::Bytes) -> Result<()> {
        let put = self.store.put(&self.path(name)?, bytes.into()).await;
        put.map(drop).map_err(|error| upload_error(error.into())).context(self.describe(name))
    }

    /// Leaves the object alone if it has this size, and says whether there may have been one.
    pub(super) async fn put_once(&self, name: &str, encoded: Encoded) -> Result<bool> {
        let size = Some(encoded.bytes);
        // A credential may be for writing only.
        let stored = async || self.size_of(name).await.unwrap_or(None);
        if encoded.bytes > ONE_REQUEST_BYTES {
            let stored = stored().await;
            if stored != size {
                self.put(name, encoded).await?;
            }
            return Ok(stored.is_some());
        }
        let bytes = contents(encoded).await?;
        match self
            .store
            .put_opts(&self.path(name)?, bytes.clone().into(), PutMode::Create.into())
            .await
        {
            // The library says so of any 409, by which S3 means that the write did not happen.
            Err(Store::AlreadyExists { .. }) if stored().await == size => Ok(true),
            Err(Store::AlreadyExists { .. }) => self.put_bytes(name, bytes).await.map(|()| true),
            other => other.map(|_| false).context(self.describe(name)),
        }
    }
}

async fn contents(encoded: Encoded) -> Result<bytes::Bytes> {
    let mut bytes = Vec::with_capacity(encoded.bytes as usize);
    tokio::fs::File::from_std(encoded.file).read_to_end(&mut bytes).await?;
    Ok(bytes.into())
}
