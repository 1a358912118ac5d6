//! A directory as an object store. An object appears whole or not at all, and survives a power
//! cut once its write has returned. Reading, listing and deleting are the library's.

use std::{
    fmt,
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path as FilePath, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use noetl_core::Context;
use object_store::{
    CopyMode, CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
    UploadPart, local::LocalFileSystem, path::Path,
};
use tokio::sync::Semaphore;

/// The library leaves names that end in `#` and digits out of listings.
const TEMP_PREFIX: &str = ".draft#";
/// A temporary file that nobody has written to for this long was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// Each read has a thread, and each thread keeps memory of its own.
const CONCURRENT_READS: usize = 4;
const NO_TAGS: PutResult = PutResult { e_tag: None, version: None };

#[derive(Debug)]
pub struct Directory {
    root: PathBuf,
    files: LocalFileSystem,
    readers: Semaphore,
}

impl Directory {
    /// Creates the folder if it is missing.
    pub fn open(root: &FilePath) -> noetl_core::Result<Self> {
        let place = || format!("object folder {}", root.display());
        create_folder(&std::path::absolute(root).with_context(place)?).with_context(place)?;
        for entry in fs::read_dir(root).with_context(place)?.flatten() {
            let idle = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().starts_with(TEMP_PREFIX)
                && idle().is_some_and(|idle| idle > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let files = LocalFileSystem::new_with_prefix(root).with_context(place)?;
        Ok(Self {
            root: root.canonicalize().with_context(place)?,
            files,
            readers: Semaphore::new(CONCURRENT_READS),
        })
    }

    /// Fills a temporary file and publishes it, in one trip to a blocking thread.
    async fn write(
        &self,
        location: &Path,
        overwrite: bool,
        fill: impl FnOnce(&TempFile) -> io::Result<()> + Send + 'static,
    ) -> Result<PutResult> {
        let (root, target) = (self.root.clone(), self.files.path_to_filesystem(location)?);
        blocking(location, move || {
            let temp = TempFile::create(&root)?;
            fill(&temp)?;
            temp.publish(&target, overwrite)
        })
        .await
    }
}

impl fmt::Display for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Directory {
    async fn put_opts(&self, to: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        if matches!(opts.mode, PutMode::Update(_)) {
            let operation = "a conditional update".to_owned();
            return Err(Error::NotImplemented { operation, implementer: self.to_string() });
        }
        self.write(to, opts.mode == PutMode::Overwrite, move |temp| temp.write(0, &data)).await
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let (root, target) = (self.root.clone(), self.files.path_to_filesystem(to)?);
        let temp = Arc::new(blocking(to, move || TempFile::create(&root)).await?);
        Ok(Box::new(Upload { temp, location: to.clone(), target, offset: 0 }))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.files.get_opts(location, options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let _permit = self.readers.acquire().await;
        self.files.get_ranges(location, ranges).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let source = self.files.path_to_filesystem(from)?;
        let mut source = blocking(from, move || File::open(source)).await?;
        let fill = move |temp: &TempFile| io::copy(&mut source, &mut &temp.file).map(drop);
        self.write(to, options.mode == CopyMode::Overwrite, fill).await.map(drop)
    }
}

/// A file that is not yet an object. Dropping it removes it.
#[derive(Debug)]
struct TempFile {
    file: File,
    path: PathBuf,
}

impl TempFile {
    fn create(root: &FilePath) -> io::Result<Self> {
        let path = root.join(format!("{TEMP_PREFIX}{}", rand::random::<u128>()));
        Ok(Self { file: File::create_new(&path)?, path })
    }

    fn write(&self, mut offset: u64, data: &PutPayload) -> io::Result<()> {
        for bytes in data {
            self.file.write_all_at(bytes, offset)?;
            offset += bytes.len() as u64;
        }
        Ok(())
    }

    fn publish(&self, target: &FilePath, overwrite: bool) -> io::Result<PutResult> {
        let folder = target.parent().unwrap_or(target);
        self.file.sync_data()?;
        create_folder(folder)?;
        if overwrite {
            fs::rename(&self.path, target)?;
        } else {
            fs::hard_link(&self.path, target)?;
        }
        File::open(folder)?.sync_all()?;
        Ok(NO_TAGS)
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[derive(Debug)]
struct Upload {
    temp: Arc<TempFile>,
    location: Path,
    target: PathBuf,
    offset: u64,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (temp, location, offset) = (self.temp.clone(), self.location.clone(), self.offset);
        self.offset += data.content_length() as u64;
        Box::pin(async move { blocking(&location, move || temp.write(offset, &data)).await })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let (temp, target) = (self.temp.clone(), self.target.clone());
        blocking(&self.location, move || temp.publish(&target, true)).await
    }

    async fn abort(&mut self) -> Result<()> {
        let path = self.temp.path.clone();
        blocking(&self.location, move || fs::remove_file(path)).await
    }
}

/// Like `create_dir_all` on an absolute path, but each new folder survives a power cut.
fn create_folder(folder: &FilePath) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if !folder.is_dir() => Err(io::Error::other(error)),
        _ => File::open(parent)?.sync_all(),
    }
}

async fn blocking<T: Send + 'static>(
    location: &Path,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(|error| {
        let (kind, path) = (error.kind(), location.to_string());
        match kind {
            io::ErrorKind::AlreadyExists => Error::AlreadyExists { path, source: error.into() },
            io::ErrorKind::NotFound => Error::NotFound { path, source: error.into() },
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                Error::PermissionDenied { path, source: error.into() }
            }
            _ => Error::Generic { store: "directory", source: format!("{path}: {error}").into() },
        }
    })
}
