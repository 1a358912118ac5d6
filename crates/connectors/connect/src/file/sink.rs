//! The file sink. A whole file is drafted beside its target, synced and renamed, so that a reader
//! sees the old file or the new one.
//!
//! A worker that has been replaced cannot swap in older rows. It confirms its lease once its draft
//! exists, and a successor removes every draft before it writes, so a late rename finds nothing.
//!
//! Only a file that is empty, or that a sink wrote, is swapped. A hidden marker beside it says so,
//! because the file outlives the pipeline's state.

use std::{
    fs::{self, File, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use futures::{TryStreamExt, future::BoxFuture, stream::BoxStream};
use noetl_core::{Context, Error, Result};
use noetl_playbook::{FileSink, Format};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::append;
use crate::{
    Environment, Mode, Sink, SinkBatch, SinkSetup,
    changes::{Encoding, labelled},
    guard, resume,
};

const MARKER: &str = "noetl-written";

#[derive(Clone)]
pub(crate) struct FileTarget {
    pub(super) path: PathBuf,
    pub(super) encoding: Encoding,
    pub(super) incarnation: String,
    mode: Mode,
    schema: SchemaRef,
}

impl FileTarget {
    pub(crate) fn new(
        tool: &FileSink,
        setup: SinkSetup,
        environment: &Environment,
    ) -> Result<Self> {
        let name = environment.workload_scope().text(&tool.path)?;
        let encoding = Encoding::of(&name, tool.format).ok_or_else(|| {
            Error::invalid(format!("the name `{name}` does not tell its format; add `format`"))
        })?;
        let path = std::path::absolute(guard::file_path(environment, &name)?)?;
        let path = path.canonicalize().unwrap_or(path);
        if name.ends_with('/') || path.exists() && !path.is_file() {
            return Err(Error::invalid(format!("{} is not a regular file", path.display())));
        }
        let schema = noetl_types::schema(&setup.columns)?;
        Ok(Self { path, encoding, incarnation: setup.incarnation, mode: setup.mode, schema })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// A hidden file beside the target.
    pub(super) fn companion(&self, suffix: &str) -> PathBuf {
        self.folder().join(format!(".{}.{suffix}", self.file_name()))
    }

    fn draft_prefix(&self) -> String {
        format!(".{}.noetl-draft-", self.file_name())
    }

    fn draft(&self) -> Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        let prefix = self.draft_prefix();
        let draft = builder.prefix(&prefix).permissions(Permissions::from_mode(0o666));
        let draft = draft.tempfile_in(self.folder())?;
        if let Ok(existing) = self.path.metadata() {
            draft.as_file().set_permissions(existing.permissions())?;
        }
        Ok(draft)
    }

    fn publish(&self, mut draft: NamedTempFile, last_part: &[u8], path: &Path) -> Result<()> {
        draft.write_all(last_part)?;
        draft.as_file().sync_all()?;
        draft.persist(path).map_err(|failed| match failed.error.kind() {
            ErrorKind::NotFound => Error::unavailable("another writer removed the draft"),
            _ => failed.error.into(),
        })?;
        Ok(File::open(self.folder())?.sync_all()?)
    }

    pub(super) fn put(&self, path: &Path, contents: &[u8]) -> Result<()> {
        self.publish(self.draft()?, contents, path)
    }

    /// Whether the marker is there. With none, a file that holds anything is refused.
    fn check_owned(&self) -> Result<bool> {
        let marker = self.companion(MARKER);
        match fs::read(&marker) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            read => return resume::decode::<()>(&read?).context(marker.display()).map(|()| true),
        }
        if self.path.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(Error::failed(
                "it exists, and NoETL has no record of writing it, so it was left as it is; move \
                 or delete it, or give the sink another `path`",
            ));
        }
        Ok(false)
    }

    /// The marker goes first, so that a crash cannot leave the file without it.
    fn swap(&self, draft: NamedTempFile, last_part: &[u8]) -> Result<()> {
        if !self.check_owned()? {
            self.put(&self.companion(MARKER), &resume::encode(&())?)?;
        }
        self.publish(draft, last_part, &self.path)
    }

    /// Makes the folder, and removes earlier writers' drafts.
    fn tidy(&self) -> Result<()> {
        fs::create_dir_all(self.folder())?;
        let prefix = self.draft_prefix();
        for entry in fs::read_dir(self.folder())? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(&prefix)
                && let Err(error) = fs::remove_file(entry.path())
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error.into());
            }
        }
        self.draft().map(drop)
    }

    fn add(&self, batch: &SinkBatch) -> Result<()> {
        match self.encoding {
            // These cannot grow, so each batch is a file, named after it.
            Encoding { format: Format::Parquet, .. }
            | Encoding { format: Format::Json, zipped: true, .. } => {
                let rows = labelled(batch, Mode::Append)?;
                let name = self.file_name();
                let (stem, extension) = name.split_at(name.find('.').unwrap_or(name.len()));
                let path = self
                    .folder()
                    .join(format!("{stem}-{}{extension}", batch.name.replace('/', "-")));
                self.put(&path, &self.encoding.start(&rows.schema())?.finish_with(&rows)?)
            }
            _ => append::append(self, batch),
        }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let target = self.clone();
        let done = spawn_blocking(move || work(&target)).await?;
        done.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[async_trait]
impl Sink for FileTarget {
    async fn prepare(&mut self) -> Result<()> {
        if self.mode == Mode::Upsert {
            self.blocking(Self::check_owned).await?;
        }
        self.blocking(Self::tidy).await
    }

    async fn write(&mut self, batch: &SinkBatch) -> Result<()> {
        if batch.weights.is_empty() {
            return Ok(());
        }
        let batch = batch.clone();
        self.blocking(move |target| target.add(&batch)).await
    }

    async fn replace(
        &mut self,
        mut rows: BoxStream<'static, Result<RecordBatch>>,
        confirm: BoxFuture<'_, Result<()>>,
    ) -> Result<u64> {
        let mut parts = (self.blocking(Self::draft).await?, self.encoding.start(&self.schema)?);
        let mut written = 0;
        while let Some(batch) = rows.try_next().await? {
            written += batch.num_rows() as u64;
            let write = move |_: &Self| {
                parts.0.write_all(&parts.1.write(&batch)?)?;
                Ok(parts)
            };
            parts = self.blocking(write).await?;
        }
        confirm.await?;
        self.blocking(|target| target.swap(parts.0, &parts.1.finish()?)).await?;
        Ok(written)
    }
}
