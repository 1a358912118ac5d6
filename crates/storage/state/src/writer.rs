//! Turns segments into runs, and uploads them. Many segments are split by vnode over the cores.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use noetl_codec::VNODE_BYTES;
use noetl_core::{Epoch, MB, MemoryLimit, Result, TableId};
use noetl_proto::Run;
use tokio::sync::mpsc;

use crate::{
    StateStore,
    cursor::{MergeStop, Merger},
    run::{BuiltRun, RunBuilder},
    segment::Segment,
};

const CONCURRENT_UPLOADS: usize = 2;
/// An upload copies this many bytes of blocks to the disk cache, and more only in proportion to
/// what the pipeline has read back. Most of a bulk load is merged away before anything reads it.
const ALWAYS_CACHED_BYTES: u64 = 8 * MB;
const CACHED_PER_BYTE_LOADED: u64 = 2;
/// Segments get one more core for each of these.
const BYTES_PER_SHARE: usize = if cfg!(test) { 64 << 10 } else { 4 << 20 };

/// Segments by table, newest first.
pub(crate) type Segments = BTreeMap<TableId, Vec<Arc<Segment>>>;

/// The generation that writes the runs, and the tables that it keeps out of the disk cache.
pub(crate) struct Writer {
    pub(crate) generation: u64,
    pub(crate) uncached_tables: HashSet<TableId>,
}

impl Writer {
    /// `loaded_bytes` is what the pipeline has read back since the last call.
    pub(crate) async fn write(
        self: Arc<Self>,
        store: &StateStore,
        tables: Segments,
        epoch: Epoch,
        loaded_bytes: u64,
    ) -> Result<Vec<Run>> {
        let (shares, tables) = (share_count(&tables, store.0.limit), Arc::new(tables));
        let (sender, mut built) = mpsc::channel(1);
        let build = |share| {
            let (writer, tables, sender) = (self.clone(), tables.clone(), sender.clone());
            let builder = RunBuilder::new(writer.generation, 0, epoch, store.0.run_bytes);
            tokio::task::spawn_blocking(move || {
                writer.build(builder, &tables, (share, shares), &sender)
            })
        };
        let building: Vec<_> = (0..shares).map(build).collect();
        drop((sender, tables));
        let mut cached_bytes = ALWAYS_CACHED_BYTES + CACHED_PER_BYTE_LOADED * loaded_bytes;
        let uploads = stream::poll_fn(move |context| built.poll_recv(context)).map(
            move |mut run: BuiltRun| {
                run.limit_cached_blocks(&mut cached_bytes);
                let store = store.clone();
                async move { run.upload(&store.0).await }
            },
        );
        let runs = uploads.buffered(CONCURRENT_UPLOADS).try_collect().await?;
        try_join_all(building).await?;
        Ok(runs)
    }

    /// Builds one share's runs, and sends each to `uploads` as it is finished, so that few are in
    /// memory. Returns `None` if the receiver has gone.
    fn build(
        &self,
        mut builder: RunBuilder,
        tables: &Segments,
        (share, shares): (usize, usize),
        uploads: &mpsc::Sender<BuiltRun>,
    ) -> Option<()> {
        let send = |runs: Vec<BuiltRun>| {
            runs.into_iter().try_for_each(|run| uploads.blocking_send(run).ok())
        };
        for (table, segments) in tables {
            let Some(largest) = segments.iter().max_by_key(|segment| segment.len()) else {
                continue;
            };
            let bound = |share: usize| {
                let is_inner = 0 < share && share < shares;
                is_inner.then(|| &largest.entry(share * largest.len() / shares).0[..VNODE_BYTES])
            };
            builder.start_table(*table, self.uncached_tables.contains(table));
            let mut merger =
                Merger::of_segments(segments, bound(share).unwrap_or_default(), bound(share + 1));
            while let MergeStop::Paused = merger.visit_loaded(|entry| {
                builder.add(entry);
                !builder.has_finished()
            }) {
                send(builder.take_finished())?;
            }
        }
        send(builder.finish())
    }
}

fn share_count(tables: &Segments, limit: MemoryLimit) -> usize {
    let bytes: usize = tables.values().flatten().map(|segment| segment.memory_bytes()).sum();
    match (bytes / BYTES_PER_SHARE + 1).min(limit.merge_cores() as usize) {
        1 => 1,
        wanted => std::thread::available_parallelism().map_or(1, |cores| wanted.min(cores.get())),
    }
}
