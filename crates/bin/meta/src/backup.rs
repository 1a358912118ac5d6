//! Backups in the object store: meta's state, and a copy of every run that it names.
//!
//! A backup is `backups/<name>/`. Its `meta.image` is written last, so one that has it is whole.

use std::{collections::HashSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::{Context, Error, ErrorKind, Result, Settings};
use noetl_meta_client::Client;
use object_store::{ObjectStore, ObjectStoreExt, path::Path};

use crate::{
    raft::{Disk, Machine},
    state::{State, block_after_restore},
};

const FOLDER: &str = "backups";
const IMAGE: &str = "meta.image";
const COPIES_AT_ONCE: usize = 8;
/// Compaction may delete a run before it is copied, and the backup then starts from a newer state.
const ATTEMPTS: usize = 10;
/// The lost cluster went on after its backup. Ids jump past any that it can have used since.
const COUNTER_GAP: u64 = 1 << 40;
const SMALL_ID_GAP: u64 = 1_000_000_000;

/// What a backup holds.
#[derive(Debug)]
pub struct Summary {
    pub name: String,
    pub pipelines: usize,
    pub objects: usize,
    pub bytes: u64,
}

struct Backup {
    objects: Arc<dyn ObjectStore>,
    name: String,
}

impl Backup {
    fn new(settings: &Settings, name: &str) -> Result<Self> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if name.is_empty() || !name.chars().all(plain) {
            return Err(Error::invalid("a backup's name is letters, digits, `-` and `_`"));
        }
        Ok(Self { objects: noetl_objects::cloud(settings)?, name: name.to_owned() })
    }

    fn path(&self, inside: impl std::fmt::Display) -> Path {
        Path::from(format!("{FOLDER}/{}/{inside}", self.name))
    }

    async fn exists(&self, path: &Path) -> Result<bool> {
        match self.objects.head(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    }

    /// Copies each run from the first path to the second, unless it is there.
    async fn copy(&self, state: &State, paths: impl Fn(Path) -> (Path, Path)) -> Result<()> {
        let copies: Vec<_> = objects_of(state).map(paths).collect();
        let copies = stream::iter(copies).map(|(from, to)| async move {
            if !self.exists(&to).await? {
                self.objects.copy(&from, &to).await.context(&from)?;
            }
            Ok(())
        });
        copies.buffer_unordered(COPIES_AT_ONCE).try_collect().await
    }

    /// Puts the runs back, and fences the cluster that was backed up, which may still be running.
    async fn take_over_store(&self, state: &mut State) -> Result<()> {
        noetl_objects::claim(&*self.objects, &state.cluster_id).await?;
        // Before fencing, so that a backup that lacks a run fences nothing. And after it, for the
        // runs that the other cluster has deleted meanwhile.
        self.copy(state, |run| (self.path(&run), run)).await?;
        let value = noetl_objects::take_over(&*self.objects).await?.into();
        self.copy(state, |run| (self.path(&run), run)).await?;
        let (key, revision) = (noetl_objects::CLAIM_KEY.to_owned(), state.revision);
        state.registry.insert(key.clone(), noetl_pb::Record { key, value, revision });
        Ok(())
    }

    /// Deletes the copies that earlier attempts made and this state does not name.
    async fn tidy(&self, state: &State) -> Result<()> {
        let named: HashSet<_> = objects_of(state).map(|run| self.path(run)).collect();
        let listed: Vec<_> = self.objects.list(Some(&self.path(""))).try_collect().await?;
        for stray in listed.iter().filter(|object| !named.contains(&object.location)) {
            self.objects.delete(&stray.location).await?;
        }
        Ok(())
    }

    fn summary(self, state: &State) -> Summary {
        let (objects, bytes) =
            (state.live_runs().count(), state.live_runs().map(|r| r.bytes).sum());
        Summary { name: self.name, pipelines: state.pipelines.len(), objects, bytes }
    }
}

fn objects_of(state: &State) -> impl Iterator<Item = Path> {
    state.live_runs().map(|run| noetl_state::run_path(run.lease, run.sequence))
}

/// Backs up a running cluster. With no name, the time names the backup.
pub async fn create(settings: &Settings, meta: &Client, name: Option<&str>) -> Result<Summary> {
    let now = chrono::Utc::now().format("%Y%m%dT%H%M%SZ").to_string();
    let backup = Backup::new(settings, name.unwrap_or(&now))?;
    if backup.exists(&backup.path(IMAGE)).await? {
        return Err(Error::conflict(format!("backup `{}` exists already", backup.name)));
    }
    let mut attempts = 0;
    loop {
        let image = meta.export().await?;
        let state = State::from_image(&image)?;
        noetl_objects::claim_for_catalog(&*backup.objects, &state.cluster_id, meta).await?;
        attempts += 1;
        match backup.copy(&state, |run| (run.clone(), backup.path(run))).await {
            Err(error) if error.kind() == ErrorKind::NotFound && attempts < ATTEMPTS => continue,
            copied => copied?,
        }
        backup.tidy(&state).await?;
        backup.objects.put(&backup.path(IMAGE), image.into()).await?;
        return Ok(backup.summary(&state));
    }
}

/// Fills one member's empty data directory from a backup, by default the newest. The other members
/// then start empty, and join it.
pub async fn restore(settings: &Settings, member: u16, name: Option<&str>) -> Result<Summary> {
    let backup = match name {
        Some(name) => Backup::new(settings, name)?,
        None => Backup::new(settings, &newest(settings).await?)?,
    };
    let place = format!("backup `{}`", backup.name);
    let image = backup.objects.get(&backup.path(IMAGE)).await.context(&place)?.bytes().await?;
    let mut state = State::from_image(&image).context(&place)?;
    let disk = Disk::open(&settings.data_dir, member)?;
    if !disk.is_empty() {
        let dir = settings.data_dir.display();
        return Err(Error::failed(format!(
            "{dir} holds a catalog already: restore into an empty one"
        )));
    }
    backup.take_over_store(&mut state).await?;

    // The same backup may be restored twice, so the ids also rise with the time of the restore.
    let now = noetl_core::now_micros();
    let seconds = now.unsigned_abs() / 1_000_000;
    let floor = (seconds << 20).max(state.counter + COUNTER_GAP);
    state.counter = floor;
    state.revision = floor.max(state.revision + COUNTER_GAP);
    state.last_block = block_after_restore(now).max(state.last_block + SMALL_ID_GAP);
    state.history.floor = floor;
    state.last_execution = seconds.max(state.last_execution + SMALL_ID_GAP);
    state.last_worker = seconds.max(state.last_worker + SMALL_ID_GAP);
    state.workers.clear();
    state.retired.clear();
    Machine::seed(disk, &state).await?;
    Ok(backup.summary(&state))
}

async fn newest(settings: &Settings) -> Result<String> {
    let objects = noetl_objects::cloud(settings)?;
    let listed: Vec<_> = objects.list(Some(&Path::from(FOLDER))).try_collect().await?;
    let images = listed.iter().filter(|object| object.location.filename() == Some(IMAGE));
    images
        .max_by_key(|image| image.last_modified)
        .and_then(|image| Some(image.location.parts().nth(1)?.as_ref().to_owned()))
        .ok_or_else(|| Error::not_found(format!("the object store {objects} holds no backup")))
}
