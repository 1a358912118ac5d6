//! A sink that writes a folder of files: any bucket sink that appends, and any sink with
//! `partition_by` or `roll`.
//!
//! In append mode, a file is named for its range, and the same range always gives the same files. So a
//! range that is repeated after a crash adds nothing. In upsert mode, each folder has one file.

mod files;
mod rewrite;
mod upload;

use std::{path::PathBuf, sync::Arc};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use noetl_connect::{
    Committable, Delivery, Environment, EpochRange, Mode, Roll, Sink, SinkBatches, SinkSetup,
};
use noetl_core::{Error, Result};
use noetl_options::Options;
use object_store::ObjectStore;
use serde::{Deserialize, Serialize};

use self::{files::Files, upload::Folder};
use crate::{
    encoding::{Encoding, rows_for},
    spool::Spool,
};

/// How a sink's rows are divided among files.
#[derive(Clone, Default, Options, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Splitting {
    /// Columns whose values name key=value folders, and are left out of the files.
    #[option(shape = Names)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partition_by: Vec<String>,
    /// Gathers changes into few large files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roll: Option<Roll>,
}

impl Splitting {
    pub(crate) fn is_set(&self) -> bool {
        !self.partition_by.is_empty() || self.roll.is_some()
    }
}

/// Where the files go.
pub(crate) trait Destination: Send + Sync {
    /// With the credential as it is now.
    fn open(&self) -> Result<Arc<dyn ObjectStore>>;

    /// An object's name, for messages.
    fn describe(&self, key: &str) -> String;

    /// Refuses a place that the playbook may not reach.
    fn check(&self, _key: &str) -> Result<()> {
        Ok(())
    }
}

/// A file is `<folder><key=value folders><stem><extension>`.
pub(crate) struct Naming {
    /// Empty, or with a slash at its end.
    pub folder: String,
    /// In append mode, the range's name follows it.
    pub stem: String,
    pub extension: String,
}

pub(crate) struct Dataset {
    destination: Arc<dyn Destination>,
    naming: Naming,
    encoding: Encoding,
    mode: Mode,
    delivery: Delivery,
    keys: Vec<usize>,
    file_bytes: u64,
    spool_directory: PathBuf,
    /// In upsert mode, the rows that `commit` is to write.
    staged: Option<Spool>,
    bytes_written: u64,
}

impl Dataset {
    pub(crate) fn new(
        destination: impl Destination + 'static,
        (naming, encoding): (Naming, Encoding),
        splitting: &Splitting,
        setup: &SinkSetup,
        environment: &Environment,
    ) -> Result<Self> {
        let position = |name: &String| {
            let found = setup.columns.iter().position(|column| column.name == *name);
            found.ok_or_else(|| {
                Error::invalid(format!("`partition_by` names `{name}`, which the upstream lacks"))
            })
        };
        let keys = splitting.partition_by.iter().map(position).collect::<Result<Vec<_>>>()?;
        if keys.len() == setup.columns.len() && setup.mode == Mode::Upsert {
            return Err(Error::invalid("`partition_by` leaves no column for the files"));
        }
        Ok(Self {
            destination: Arc::new(destination),
            naming,
            encoding,
            mode: setup.mode,
            delivery: setup.delivery,
            keys,
            file_bytes: splitting.roll.map_or(u64::MAX, |roll| roll.size),
            spool_directory: environment.settings.cache_dir(),
            staged: None,
            bytes_written: 0,
        })
    }

    fn open(&self) -> Result<Folder> {
        Folder::open(self.destination.clone(), &self.naming.folder)
    }

    fn files(&self, spool: &Arc<Spool>, folder: &str) -> Files {
        Files::new(
            spool.clone(),
            folder,
            self.encoding,
            self.file_bytes,
            self.spool_directory.clone(),
        )
    }

    async fn append(&mut self, range: &EpochRange, spool: Spool) -> Result<()> {
        let (target, spool, mut most) = (self.open()?, Arc::new(spool), 0);
        let Naming { stem, extension, .. } = &self.naming;
        for folder in spool.folders.keys() {
            let name = |number: usize| {
                let suffix = if number == 0 { String::new() } else { format!("_{number:05}") };
                format!("{folder}{stem}{}{suffix}{extension}", range.name.replace('/', "-"))
            };
            let (mut files, mut count, mut bytes, mut is_repeat) =
                (self.files(&spool, folder), 0, 0, false);
            while let Some(file) = files.next().await? {
                (count, bytes) = (count + 1, bytes + file.bytes);
                match self.delivery {
                    Delivery::ExactlyOnce => {
                        is_repeat |= target.put_once(&name(count - 1), file).await?
                    }
                    Delivery::AtLeastOnce => target.put(&name(count - 1), file).await?,
                }
            }
            // An earlier attempt, before an edit of `roll`, may have cut the range into more files.
            while is_repeat && target.size_of(&name(count)).await.is_ok_and(|size| size.is_some()) {
                target.delete(&name(count)).await?;
                count += 1;
            }
            most = bytes.max(most);
        }
        self.bytes_written = most;
        Ok(())
    }
}

#[async_trait]
impl Sink for Dataset {
    async fn prepare(&mut self) -> Result<()> {
        let target = self.open()?;
        if self.mode == Mode::Upsert {
            self.check_owned(&target).await?;
        }
        Ok(())
    }

    async fn keep_copy(&mut self, label: &str) -> Result<Option<String>> {
        self.copy_aside(&self.open()?, label).await
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        let rows = rows_for(self.mode, range, batches);
        let spool = Spool::fill(&self.spool_directory, rows, &self.keys).await?;
        match self.mode {
            Mode::Append => self.append(range, spool).await?,
            Mode::Upsert => self.staged = Some(spool),
        }
        Ok(Committable::default())
    }

    async fn commit(
        &mut self,
        _: &EpochRange,
        _: Vec<Committable>,
        _: Option<&RecordBatch>,
    ) -> Result<()> {
        let Some(spool) = self.staged.take() else { return Ok(()) };
        self.rewrite(&self.open()?, Arc::new(spool)).await
    }

    fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    async fn abort(&mut self, _: Vec<Committable>) -> Result<()> {
        self.staged = None;
        Ok(())
    }
}
