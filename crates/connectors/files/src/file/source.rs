//! The files that a path or a glob names.

use std::{
    fs::{File, Metadata},
    io::{Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use glob::{MatchOptions, Pattern};
use noetl_connect::{Environment, Variables, guard};
use noetl_core::{Context, Error, Result, now_micros};
use noetl_format::Input;
use serde_json::Value;

use crate::{
    inputs::{Listing, MAX_INPUTS, Versioned},
    leftovers::is_leftover,
};

pub(super) const WILDCARDS: [char; 3] = ['*', '?', '['];
/// A file system's clock moves in steps of less than this.
const CLOCK_STEP: Duration = Duration::from_millis(20);

pub(crate) struct Files {
    pub path: String,
    pub environment: Arc<Environment>,
}

#[async_trait]
impl Listing for Files {
    async fn list(&self, variables: &Variables) -> Result<Vec<Arc<dyn Versioned>>> {
        let scope = self.environment.scope(variables);
        let (literal, pattern) = (scope.text(&self.path)?, scope.glob(&self.path)?);
        let environment = self.environment.clone();
        tokio::task::spawn_blocking(move || {
            let exists =
                || guard::file_path(&environment, &literal).is_ok_and(|path| path.exists());
            if !pattern.contains(WILDCARDS) || exists() {
                return Ok(vec![LocalFile::find(&environment, literal.as_ref())?]);
            }
            expand(&environment, &pattern)
        })
        .await?
    }

    async fn find(&self, _: &Variables, addresses: Vec<Value>) -> Result<Vec<Arc<dyn Versioned>>> {
        let environment = self.environment.clone();
        let find = move |name: &Value| {
            LocalFile::find(&environment, name.as_str().unwrap_or_default().as_ref())
        };
        tokio::task::spawn_blocking(move || addresses.iter().map(find).collect()).await?
    }
}

fn expand(environment: &Environment, pattern: &str) -> Result<Vec<Arc<dyn Versioned>>> {
    let fixed = &pattern[..pattern.find(WILDCARDS).unwrap_or(0)];
    let (folder, rest) = pattern.split_at(fixed.rfind('/').map_or(0, |at| at + 1));
    if rest.split('/').any(|part| part == "..") {
        return Err(Error::invalid(format!("{pattern}: `..` cannot follow a wildcard")));
    }
    let real_folder = std::path::absolute(guard::file_path(environment, folder)?.join("."))?;
    let whole = Path::new(&Pattern::escape(&real_folder.to_string_lossy())).join(rest);
    // Names that start with a dot are drafts and editors' files.
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let matches = glob::glob_with(&whole.to_string_lossy(), options)
        .map_err(|error| Error::invalid(format!("{pattern} is not a glob: {}", error.msg)))?;
    let hidden = rest.split('/').filter(|part| part.starts_with(['_', '.']));
    let hidden: Vec<_> = hidden.filter_map(|part| Pattern::new(part).ok()).collect();
    let is_named = |part: &str| hidden.iter().any(|own| own.matches(part));
    let mut files = Vec::new();
    for (seen, found) in matches.enumerate() {
        if seen == MAX_INPUTS {
            return Err(Error::exhausted(format!("{pattern} matches over {MAX_INPUTS} files")));
        }
        let found =
            found.map_err(|error| Error::from(std::io::Error::from(error)).context(pattern))?;
        let inside = found.strip_prefix(&real_folder).unwrap_or(&found);
        if !found.is_dir() && !is_leftover(&inside.to_string_lossy(), is_named)? {
            files.push(LocalFile::find(environment, &Path::new(folder).join(inside))?);
        }
    }
    if files.is_empty() {
        let place = real_folder.display();
        return Err(Error::not_found(format!("no file matches {pattern} (looked in {place})")));
    }
    files.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(files)
}

struct LocalFile {
    /// As the playbook names it.
    name: String,
    path: PathBuf,
    listed: Metadata,
    /// It stays open, so that a file renamed over it does not disturb the read.
    opened: OnceLock<(File, Metadata)>,
}

impl LocalFile {
    fn find(environment: &Environment, name: &Path) -> Result<Arc<dyn Versioned>> {
        let path = guard::file_path(environment, name)?;
        let listed = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        if !listed.is_file() {
            let what = if listed.is_dir() {
                "a folder; add a glob, such as /*.csv"
            } else {
                "not a regular file"
            };
            return Err(Error::failed(format!("{} is {what}", path.display())));
        }
        Ok(Arc::new(Self {
            name: name.display().to_string(),
            path,
            listed,
            opened: OnceLock::new(),
        }))
    }

    fn file(&self) -> Result<&(File, Metadata)> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let file = File::open(&self.path)?;
        let metadata = file.metadata()?;
        Ok(self.opened.get_or_init(|| (file, metadata)))
    }
}

fn version(metadata: &Metadata) -> String {
    format!("{} {}.{}", metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

impl Versioned for LocalFile {
    fn version(&self) -> String {
        version(&self.listed)
    }

    /// Programs can keep a file's time of modification, but not its time of change.
    fn stamp(&self) -> String {
        let own = &self.listed;
        format!("{} {} {}.{}", version(own), own.ino(), own.ctime(), own.ctime_nsec())
    }

    fn until_settled(&self) -> Duration {
        let changed = self.listed.ctime() * 1_000_000 + self.listed.ctime_nsec() / 1000;
        CLOCK_STEP.saturating_sub(Duration::from_micros(now_micros().abs_diff(changed)))
    }

    fn address(&self) -> Value {
        self.name.as_str().into()
    }

    fn reopened(&self) -> Arc<dyn Versioned> {
        let (name, path, listed) = (self.name.clone(), self.path.clone(), self.listed.clone());
        Arc::new(Self { name, path, listed, opened: OnceLock::new() })
    }

    /// A file may grow while it is read, as a log does.
    fn verify(&self) -> Result<()> {
        let (file, before) = self.file()?;
        let after = file.metadata()?;
        if after.len() <= before.len() && version(&after) != version(before) {
            return Err(Error::failed(format!(
                "{} was rewritten while it was being read",
                self.name
            )));
        }
        Ok(())
    }
}

impl Input for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.opened.get().map_or(&self.listed, |opened| &opened.1).len()
    }

    fn read_from(&self, offset: u64) -> Result<Box<dyn Read + Send>> {
        let mut file = self.file()?.0.try_clone()?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(Box::new(file))
    }

    fn read_range(&self, offset: u64, length: usize) -> Result<Bytes> {
        let mut bytes = vec![0; length];
        self.file()?.0.read_exact_at(&mut bytes, offset)?;
        Ok(bytes.into())
    }
}
