//! The file sink. A whole file is drafted beside its target, synced and renamed, so that a reader
//! sees the old file or the new one.
//!
//! A worker that has been replaced cannot swap in older rows. The engine confirms its lease between
//! `write` and `commit`, and a successor removes every draft before it writes, so a late rename finds nothing.
//!
//! Only a file that is empty, or that a sink wrote, is swapped. A hidden marker beside it says so,
//! because the file outlives the pipeline's state.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{ErrorKind, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, Environment, EpochRange, Mode, Sink, SinkBatches, SinkSetup, guard, resume,
};
use noetl_core::{Context, Epoch, Error, Result};
use noetl_format::Format;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::{
    FileSink,
    append::{self, Spool},
};
use crate::encoding::{Encoding, rows_for};

const MARKER: &str = "noetl-written";

#[derive(Clone)]
pub(super) struct FileTarget {
    pub(super) path: PathBuf,
    pub(super) encoding: Encoding,
    pub(super) incarnation: String,
    mode: Mode,
    pub(super) schema: SchemaRef,
}

impl FileTarget {
    pub(super) fn new(
        tool: &FileSink,
        setup: SinkSetup,
        environment: &Environment,
    ) -> Result<Self> {
        let (name, encoding) = tool.name_and_encoding(environment)?;
        let path = std::path::absolute(guard::file_path(environment, &name)?)?;
        let path = path.canonicalize().unwrap_or(path);
        if name.ends_with('/') || path.exists() && !path.is_file() {
            return Err(Error::invalid(format!("{} is not a regular file", path.display())));
        }
        let schema = noetl_types::schema(&setup.columns)?;
        Ok(Self { path, encoding, incarnation: setup.incarnation, mode: setup.mode, schema })
    }

    pub(super) fn folder(&self) -> &Path {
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

    fn publish(&self, draft: &Path, path: &Path) -> Result<()> {
        fs::rename(draft, path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::unavailable("another writer removed the draft"),
            _ => error.into(),
        })?;
        Ok(File::open(self.folder())?.sync_all()?)
    }

    pub(super) fn put(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let mut draft = self.draft()?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        self.publish(draft.path(), path)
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
    fn swap(&self, draft: &Path) -> Result<()> {
        if !self.check_owned()? {
            self.put(&self.companion(MARKER), &resume::encode(&())?)?;
        }
        self.publish(draft, &self.path)
    }

    /// Makes the folder, and removes earlier writers' drafts.
    fn remove_drafts(&self) -> Result<()> {
        fs::create_dir_all(self.folder())?;
        let prefix = self.draft_prefix();
        for entry in fs::read_dir(self.folder())? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                remove_if_present(&entry.path())?;
            }
        }
        self.draft().map(drop)
    }

    /// Whether changes are added to the file itself. Parquet and zipped JSON cannot grow.
    fn appends_in_place(&self) -> bool {
        let Encoding { format, zipped, .. } = self.encoding;
        self.mode == Mode::Append
            && format != Format::Parquet
            && !(format == Format::Json && zipped)
    }

    /// Where a range's changes go when they need a file of their own.
    fn path_of(&self, range: &EpochRange) -> PathBuf {
        let name = self.file_name();
        let (stem, extension) = name.split_at(name.find('.').unwrap_or(name.len()));
        self.folder().join(format!("{stem}-{}{extension}", range.name.replace('/', "-")))
    }

    async fn append(&self, epoch: Epoch, mut batches: SinkBatches) -> Result<()> {
        let mut spool = None;
        while let Some(batch) = batches.try_next().await? {
            let add = move |target: &Self| {
                let mut spool = spool.map_or_else(|| Spool::new(target, epoch), Ok)?;
                spool.add(&batch).map(|()| Some(spool))
            };
            spool = self.blocking(add).await?;
        }
        let Some(spool) = spool else { return Ok(()) };
        self.blocking(|target| spool.append_to(target)).await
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
        self.blocking(Self::remove_drafts).await
    }

    async fn check(&mut self, _: Option<&SinkSetup>) -> Result<()> {
        if self.mode == Mode::Upsert {
            return self.blocking(Self::check_owned).await.map(drop);
        }
        self.blocking(append::check_header).await
    }

    async fn keep_copy(&mut self, label: &str) -> Result<Option<String>> {
        let copy = self.folder().join(format!("{}.{label}", self.file_name()));
        self.blocking(move |target| {
            if target.path.exists() && !copy.exists() {
                let mut draft = target.draft()?;
                std::io::copy(&mut File::open(&target.path)?, &mut draft)?;
                draft.as_file().sync_all()?;
                target.publish(draft.path(), &copy)?;
            }
            Ok(copy.exists().then(|| copy.display().to_string()))
        })
        .await
    }

    /// The committable is the path of a synced draft, if there is one.
    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        if self.appends_in_place() {
            return self.append(range.last(), batches).await.map(|()| Committable::default());
        }
        let (rows, folder) = (rows_for(self.mode, range, batches), self.folder().to_owned());
        let mut parts = self.encoding.parts(self.mode, self.schema.clone(), rows, folder);
        let mut draft = None;
        while let Some(part) = parts.try_next().await? {
            let write = move |target: &Self| {
                let mut draft = draft.map_or_else(|| target.draft(), Ok)?;
                draft.write_all(&part)?;
                Ok(Some(draft))
            };
            draft = self.blocking(write).await?;
        }
        let Some(draft) = draft else { return Ok(Committable::default()) };
        self.blocking(|_| {
            draft.as_file().sync_all()?;
            let (_, path) = draft.keep().map_err(|failed| failed.error)?;
            Ok(Committable(path.into_os_string().into_encoded_bytes().into()))
        })
        .await
    }

    async fn commit(
        &mut self,
        range: &EpochRange,
        written: Vec<Committable>,
        _pop: Option<&RecordBatch>,
    ) -> Result<()> {
        for draft in drafts(&written) {
            let own_file = self.path_of(range);
            let publish = move |target: &Self| {
                let published = match target.mode {
                    Mode::Upsert => target.swap(&draft),
                    Mode::Append => target.publish(&draft, &own_file),
                };
                published.inspect_err(|_| _ = fs::remove_file(&draft))
            };
            self.blocking(publish).await?;
        }
        Ok(())
    }

    async fn abort(&mut self, written: Vec<Committable>) -> Result<()> {
        let drafts = drafts(&written);
        self.blocking(move |_| drafts.iter().try_for_each(|draft| remove_if_present(draft))).await
    }
}

fn drafts(written: &[Committable]) -> Vec<PathBuf> {
    let paths = written.iter().filter(|Committable(path)| !path.is_empty());
    paths.map(|Committable(path)| OsStr::from_bytes(path).into()).collect()
}

fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
