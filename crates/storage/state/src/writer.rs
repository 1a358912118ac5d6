//! Turns segments into runs, and uploads them.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::{Epoch, KB, MB, Result, TableId};
use noetl_pb::Run;
use tokio::sync::mpsc;

use crate::{
    StateStore,
    cursor::{MergeStop, Merger},
    run::{BuiltRun, RunBuilder},
    segment::Segment,
};

const CONCURRENT_UPLOADS: usize = 2;
/// An upload of up to this many bytes is copied to the disk cache. A larger one is copied only in
/// proportion to what the pipeline has read back: most of a bulk load is merged away unread.
const ALWAYS_CACHED_BYTES: u64 = 8 * MB;
const CACHED_PER_BYTE_LOADED: u64 = 2;
/// Meta keeps inline runs in memory and in its log, so they must be small.
const INLINE_BYTES: usize = 16 * KB as usize;
/// About what a table adds to a run, beyond its entries.
const SECTION_OVERHEAD_BYTES: usize = 128;

/// Segments by table, newest first.
pub(crate) type Segments = BTreeMap<TableId, Vec<Arc<Segment>>>;

fn memory_bytes(tables: &Segments) -> usize {
    tables.values().flatten().map(|segment| segment.memory_bytes()).sum()
}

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
        let is_small = memory_bytes(&tables) as u64 <= ALWAYS_CACHED_BYTES;
        let mut cached_bytes =
            if is_small { u64::MAX } else { CACHED_PER_BYTE_LOADED * loaded_bytes };
        let (sender, mut built) = mpsc::channel(1);
        let builder = RunBuilder::new(self.generation, 0, epoch, store.0.run_bytes);
        let send = move |run| sender.blocking_send(run).ok();
        let building = tokio::task::spawn_blocking(move || self.build(builder, &tables, send));
        let uploads = stream::poll_fn(move |context| built.poll_recv(context)).map(
            move |mut run: BuiltRun| {
                run.limit_cached_blocks(&mut cached_bytes);
                let store = store.clone();
                async move { run.upload(&store.0).await }
            },
        );
        let runs = uploads.buffered(CONCURRENT_UPLOADS).try_collect().await?;
        building.await?;
        Ok(runs)
    }

    /// Builds an inline run, unless the segments are too large for one.
    pub(crate) fn inline(&self, tables: &Segments, epoch: Epoch) -> Option<Vec<Run>> {
        if memory_bytes(tables) + tables.len() * SECTION_OVERHEAD_BYTES > INLINE_BYTES {
            return None;
        }
        let mut runs = Vec::new();
        self.build(RunBuilder::new(self.generation, 0, epoch, u64::MAX), tables, |run| {
            runs.push(run.into_inline());
            Some(())
        })?;
        Some(runs)
    }

    /// Builds the runs, and hands each over as it is finished, so that few are in memory. It stops
    /// if `accept` returns `None`.
    fn build(
        &self,
        mut builder: RunBuilder,
        tables: &Segments,
        mut accept: impl FnMut(BuiltRun) -> Option<()>,
    ) -> Option<()> {
        let mut send = |runs: Vec<BuiltRun>| runs.into_iter().try_for_each(&mut accept);
        for (table, segments) in tables {
            builder.start_table(*table, self.uncached_tables.contains(table));
            let mut merger = Merger::of_segments(segments, &[], None);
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
