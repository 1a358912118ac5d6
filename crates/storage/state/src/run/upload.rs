//! A finished run, on its way to the object store and the caches.

use bytes::Bytes;
use noetl_cache::Pool;
use noetl_core::{Error, Result};
use noetl_pb::Run;
use object_store::{ObjectStoreExt, PutPayload};

use super::{
    path_of,
    reader::{CachedPart, SMALL_RUN_BYTES, WHOLE, disk_key, part_id},
};
use crate::store::StoreInner;

pub(crate) struct BuiltRun {
    pub(crate) run: Run,
    /// The object's bytes, in pieces.
    pub(crate) pieces: Vec<Bytes>,
    /// The frames that the disk cache may keep, each with its pool and its offset.
    pub(crate) frames: Vec<(Pool, u64, Bytes)>,
}

impl BuiltRun {
    /// Keeps for the disk cache only the data blocks that fit in `budget_bytes`, and subtracts
    /// their size from it.
    pub(crate) fn limit_cached_blocks(&mut self, budget_bytes: &mut u64) {
        self.frames.retain(|(pool, _, frame)| {
            let cost = if *pool == Pool::Data { frame.len() as u64 } else { 0 };
            budget_bytes.checked_sub(cost).map(|left| *budget_bytes = left).is_some()
        });
    }

    /// The run with its bytes in it, to become durable with meta's commit.
    pub(crate) fn into_inline(self) -> Run {
        Run { inline: self.pieces.concat().into(), ..self.run }
    }

    /// Makes the run durable, and offers its parts to the caches.
    pub(crate) async fn upload(self, store: &StoreInner) -> Result<Run> {
        let Self { run, pieces, frames } = self;
        let path = path_of(&run);
        let whole = (run.bytes <= SMALL_RUN_BYTES).then(|| Bytes::from(pieces.concat()));
        let put = store.objects.put(&path, PutPayload::from_iter(pieces)).await;
        put.map_err(|error| Error::from(error).context(format!("cannot write {path}")))?;
        if let Some(whole) = whole {
            store.memory.insert(part_id(&run, WHOLE), CachedPart::Whole(whole));
        }
        if let Some(disk) = &store.disk {
            for (pool, offset, bytes) in frames {
                if disk.refills(pool, run.level) {
                    disk.offer(pool, &disk_key(&run, offset), bytes);
                }
            }
        }
        Ok(run)
    }
}
