//! Point reads in batches. Each run is searched once, newest first, for the keys that are still
//! *undecided*: no value or tombstone has been found for them. Each block is read at most once.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_codec::Rows;
use noetl_core::{Result, TableId};

use crate::{
    Entry, Snapshot,
    run::{Block, RunIndex, RunReader, key_hash},
    table::TableView,
};

const CONCURRENT_INDEXES: usize = 16;
/// How many sections are read at once. Each holds up to about a megabyte of blocks.
const CONCURRENT_SECTIONS: usize = 4;
/// A batch of more keys caches its blocks in memory only while that cache is under half full, so
/// that they do not evict the filters.
const FEW_KEYS: usize = 64;

/// Values copied end to end, so that they keep no block in memory.
pub(crate) struct LookupResults {
    pub(crate) values: Vec<u8>,
    pub(crate) ranges: Vec<Option<Range<usize>>>,
    decided: Vec<bool>,
    undecided: usize,
}

impl LookupResults {
    fn decide(&mut self, key: usize, (_, value): Entry<'_>) {
        if std::mem::replace(&mut self.decided[key], true) {
            return;
        }
        self.undecided -= 1;
        self.ranges[key] = value.map(|value| {
            self.values.extend_from_slice(value);
            self.values.len() - value.len()..self.values.len()
        });
    }
}

pub(crate) async fn find(view: &TableView, keys: &Rows) -> Result<LookupResults> {
    let count = keys.len();
    let mut found = LookupResults {
        values: Vec::new(),
        ranges: vec![None; count],
        decided: vec![false; count],
        undecided: count,
    };
    let mut pending: Vec<usize> = (0..count).collect();
    for segment in &view.segments {
        pending.retain(|key| segment.find(keys.get(*key)).map(|e| found.decide(*key, e)).is_none());
    }
    let runs = view.snapshot.runs_of(view.table);
    if pending.is_empty() || runs.is_empty() {
        return Ok(found);
    }
    view.snapshot.counters().lookups.fetch_add(pending.len() as u64, Relaxed);
    // Sorting puts the keys of one section, and of one block, next to each other.
    pending.sort_unstable_by_key(|key| keys.get(*key));
    let hashes: Vec<u64> = keys.iter().map(key_hash).collect();
    let memory = &view.snapshot.store().0.memory;
    let keep_blocks = pending.len() <= FEW_KEYS || memory.weight() < memory.capacity() / 2;
    for (run, index) in runs.iter().zip(indexes(&view.snapshot, &runs).await?) {
        let probe = RunProbe {
            reader: view.snapshot.reader(*run),
            index: &index,
            keys,
            hashes: &hashes,
            keep_blocks,
        };
        probe.search(view.table, &pending, &mut found).await?;
        // One run of a large table decides few keys, so prune the list only once a sixteenth is
        // decided.
        if (pending.len() - found.undecided) * 16 > pending.len() {
            pending.retain(|key| !found.decided[*key]);
        }
        if pending.is_empty() {
            break;
        }
    }
    Ok(found)
}

pub(crate) async fn indexes(snapshot: &Snapshot, runs: &[usize]) -> Result<Vec<Arc<RunIndex>>> {
    // Every read comes here, and a large table has many runs, so the usual case makes no futures.
    let in_memory = runs.iter().map(|run| snapshot.reader(*run).index_in_memory());
    if let Some(indexes) = in_memory.collect() {
        return Ok(indexes);
    }
    let reads: Vec<_> = runs.iter().map(|run| snapshot.reader(*run).index()).collect();
    stream::iter(reads).buffered(CONCURRENT_INDEXES).try_collect().await
}

/// A search of one run for a batch of keys.
#[derive(Clone, Copy)]
struct RunProbe<'a> {
    reader: RunReader<'a>,
    index: &'a RunIndex,
    keys: &'a Rows,
    hashes: &'a [u64],
    keep_blocks: bool,
}

/// The blocks read from a section, and a (key index, block index) pair for each key that passed the
/// section's Bloom filter.
type Candidates = (Vec<Arc<Block>>, Vec<(usize, usize)>);

impl RunProbe<'_> {
    async fn search(
        self,
        table: TableId,
        mut pending: &[usize],
        found: &mut LookupResults,
    ) -> Result<()> {
        let mut reads = Vec::new();
        let below = pending.last().map(|key| [self.keys.get(*key), &[0]].concat());
        let from = pending.first().map_or(&[][..], |key| self.keys.get(*key));
        for section in self.index.overlapping(table, from, below.as_deref()) {
            let start = &self.index.sections[section].start[..];
            pending = &pending[pending.partition_point(|key| self.keys.get(*key) < start)..];
            let inside =
                |key: &usize| self.index.section_of(table, self.keys.get(*key)) == Some(section);
            let wanted = &pending[..pending.partition_point(inside)];
            if !wanted.is_empty() {
                self.reader.counters.runs_probed.fetch_add(wanted.len() as u64, Relaxed);
                reads.push(self.section(section, wanted));
            }
        }
        let mut reads = stream::iter(reads).buffer_unordered(CONCURRENT_SECTIONS);
        while let Some((blocks, candidates)) = reads.try_next().await? {
            for (key, block) in candidates {
                if let Some(entry) = blocks[block].find(self.keys.get(key)) {
                    found.decide(key, entry);
                }
            }
        }
        Ok(())
    }

    async fn section(self, section: usize, wanted: &[usize]) -> Result<Candidates> {
        let section = &self.index.sections[section];
        let directory = self.reader.directory(section).await?;
        let (mut blocks, mut candidates) = (Vec::new(), Vec::new());
        for &key in wanted {
            if directory.may_contain(self.hashes[key]) {
                let block = directory.block_of(self.keys.get(key));
                if blocks.last() != Some(&block) {
                    blocks.push(block);
                }
                candidates.push((key, blocks.len() - 1));
            }
        }
        Ok((self.reader.blocks(section, &directory, &blocks, self.keep_blocks).await?, candidates))
    }
}
