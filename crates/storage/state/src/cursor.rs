//! Ordered reads: a merge of segments and runs, in which the newest entry for a key wins.
//!
//! A run is not opened until the merge reaches its first key, and is read a few blocks at a time,
//! so memory follows the number of runs that overlap, not their size.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::future::try_join_all;
use noetl_codec::Rows;
use noetl_core::Result;

use crate::{
    Entry, Snapshot, lookup,
    run::{BLOCK_BYTES, Block, Directory, RunIndex},
    segment::Segment,
    table::TableView,
};

const READ_AHEAD_BYTES_PER_RUN: u64 = 1 << 20;
/// A read of more blocks than this is part of a long scan.
const SHORT_READ_BLOCKS: usize = 2;
/// [`Cursor::next`] stops at about this many bytes, however many entries were asked for.
pub const BATCH_BYTES: usize = 1 << 20;

/// A batch of keys in ascending order, with the value of each at the same index.
#[derive(Debug, Default)]
pub struct Entries {
    pub keys: Rows,
    pub values: Rows,
}

/// Reads a table in ascending order, as it was when the cursor was made.
pub struct Cursor {
    view: TableView,
    from: Vec<u8>,
    below: Option<Vec<u8>>,
    merger: Option<Merger>,
}

impl Cursor {
    pub(crate) fn new(view: TableView, from: &[u8], below: Option<&[u8]>) -> Self {
        Self { view, from: from.to_vec(), below: below.map(<[u8]>::to_vec), merger: None }
    }

    /// Reads the first blocks of several new cursors at once, so that their waits overlap.
    pub async fn start_all(cursors: &mut [Self]) -> Result<()> {
        let starts = cursors.iter_mut().map(|cursor| async move {
            let Self { view, from, below, merger } = cursor;
            let merger = merger.insert(Merger::open(view, from, below.as_deref()).await?);
            while merger.inputs.last().is_some_and(|next| next.unread.is_empty()) {
                merger.load(&view.snapshot, from, below.as_deref()).await?;
            }
            Ok(())
        });
        try_join_all(starts).await.map(drop)
    }

    /// At least one entry, or `None` at the end. It may return fewer than asked for before then.
    /// If it fails or is dropped half way, the cursor must not be used again.
    pub async fn next(&mut self, max_entries: usize) -> Result<Option<Entries>> {
        let mut entries = Entries::default();
        self.visit(|(key, value)| {
            let Some(value) = value else { return true };
            entries.keys.push(key);
            entries.values.push(value);
            let bytes = entries.keys.bytes().len() + entries.values.bytes().len();
            entries.keys.len() < max_entries && bytes < BATCH_BYTES
        })
        .await?;
        Ok((!entries.keys.is_empty()).then_some(entries))
    }

    /// Calls `take` on each entry, tombstones too, until it returns false. Returns false if the
    /// entries ran out first.
    pub(crate) async fn visit(&mut self, mut take: impl FnMut(Entry<'_>) -> bool) -> Result<bool> {
        let below = self.below.as_deref();
        let merger = match &mut self.merger {
            Some(merger) => merger,
            unopened => unopened.insert(Merger::open(&self.view, &self.from, below).await?),
        };
        loop {
            match merger.visit_loaded(&mut take) {
                MergeStop::Paused => return Ok(true),
                MergeStop::End => return Ok(false),
                MergeStop::NeedsBlock => {
                    merger.load(&self.view.snapshot, &self.from, below).await?
                }
            }
        }
    }
}

/// Why [`Merger::visit_loaded`] returned.
pub(crate) enum MergeStop {
    /// The callback returned false.
    Paused,
    End,
    /// The next entry may be in a block that is not loaded.
    NeedsBlock,
}

enum LoadedPage {
    Segment(Arc<Segment>),
    Block(Arc<Block>),
    /// No block is loaded. The bytes are a lower bound of the input's next key.
    Pending(Bytes),
}

/// One segment or run that takes part in a merge.
struct MergeInput {
    /// Lower is newer.
    age: usize,
    page: LoadedPage,
    unread: Range<usize>,
    run: Option<Box<RunScan>>,
}

/// The progress of a scan through one run.
struct RunScan {
    run_number: usize,
    index: Arc<RunIndex>,
    sections: Range<usize>,
    /// The section being read, with its blocks that are not loaded yet.
    section: Option<(usize, Arc<Directory>, Range<usize>)>,
    loaded: VecDeque<Arc<Block>>,
    read_ahead: usize,
}

impl MergeInput {
    #[inline]
    fn entry(&self) -> Entry<'_> {
        match &self.page {
            LoadedPage::Segment(segment) => segment.entry(self.unread.start),
            LoadedPage::Block(block) => block.entry(self.unread.start),
            LoadedPage::Pending(bound) => (bound, None),
        }
    }

    /// Among equal keys, an input with no block loaded comes first, so that it is loaded before any
    /// entry is chosen. Then the newest comes first.
    #[inline]
    fn sort_key(&self) -> (&[u8], bool, usize) {
        (self.entry().0, !self.unread.is_empty(), self.age)
    }
}

pub(crate) struct Merger {
    /// By descending `sort_key`, so the next entry is the last input's.
    inputs: Vec<MergeInput>,
}

impl Merger {
    pub(crate) fn of_segments(
        segments: &[Arc<Segment>],
        from: &[u8],
        below: Option<&[u8]>,
    ) -> Self {
        let mut merger = Self { inputs: Vec::new() };
        for (age, segment) in segments.iter().enumerate() {
            let unread = segment.seek(from)..below.map_or(segment.len(), |key| segment.seek(key));
            merger.insert_unless_ended(MergeInput {
                age,
                page: LoadedPage::Segment(segment.clone()),
                unread,
                run: None,
            });
        }
        merger
    }

    async fn open(view: &TableView, from: &[u8], below: Option<&[u8]>) -> Result<Self> {
        let mut merger = Self::of_segments(&view.segments, from, below);
        let runs = view.snapshot.runs_of(view.table);
        for (&run_number, index) in runs.iter().zip(lookup::indexes(&view.snapshot, &runs).await?) {
            let sections = index.overlapping(view.table, from, below);
            let Some(first) = index.sections[sections.clone()].first() else { continue };
            let page = LoadedPage::Pending(first.start.clone());
            let loaded = VecDeque::new();
            let run = RunScan { run_number, index, sections, section: None, loaded, read_ahead: 1 };
            let age = view.segments.len() + run_number;
            merger.insert_sorted(MergeInput { age, page, unread: 0..0, run: Some(Box::new(run)) });
        }
        Ok(merger)
    }

    pub(crate) fn visit_loaded(&mut self, mut take: impl FnMut(Entry<'_>) -> bool) -> MergeStop {
        loop {
            let Some((first, rest)) = self.inputs.split_last_mut() else { return MergeStop::End };
            if first.unread.is_empty() {
                return MergeStop::NeedsBlock;
            }
            let limit = rest.last().map(|second| second.entry().0);
            if limit == Some(first.entry().0) {
                let mut older = self.inputs.remove(self.inputs.len() - 2);
                older.unread.start += 1;
                self.insert_unless_ended(older);
                continue;
            }
            let mut more = true;
            while more && !first.unread.is_empty() {
                if let LoadedPage::Segment(segment) = &first.page {
                    segment.prefetch_after(first.unread.start);
                }
                let entry = first.entry();
                if limit.is_some_and(|limit| entry.0 >= limit) {
                    break;
                }
                more = take(entry);
                first.unread.start += 1;
            }
            if let Some(moved) = self.inputs.pop() {
                self.insert_unless_ended(moved);
            }
            if !more {
                return MergeStop::Paused;
            }
        }
    }

    /// Puts an input in its sorted position. A finished segment is dropped, and a run at the end of
    /// a block is marked as needing the next.
    fn insert_unless_ended(&mut self, mut input: MergeInput) {
        if input.unread.is_empty() {
            if input.run.is_none() {
                return;
            }
            input.page = LoadedPage::Pending(Bytes::new());
        }
        self.insert_sorted(input);
    }

    fn insert_sorted(&mut self, input: MergeInput) {
        let sort_key = input.sort_key();
        let at = self.inputs.partition_point(|other| other.sort_key() > sort_key);
        self.inputs.insert(at, input);
    }

    /// Loads the next block of the input that stopped the merge with [`MergeStop::NeedsBlock`].
    async fn load(&mut self, snapshot: &Snapshot, from: &[u8], below: Option<&[u8]>) -> Result<()> {
        let open = self.inputs.iter().filter(|input| !input.unread.is_empty()).count();
        let Some(mut input) = self.inputs.pop() else { return Ok(()) };
        let Some(run) = &mut input.run else { return Ok(()) };
        // Read-ahead doubles with each read, up to a share of the cursor's for each open run.
        let blocks = snapshot.store().0.limit.read_ahead() as usize / BLOCK_BYTES;
        run.read_ahead = run.read_ahead.min(blocks / (open + 1)).max(1);
        if let Some(block) = run.next_block(snapshot, from, below).await? {
            input.unread = block.seek(from)..below.map_or(block.len(), |key| block.seek(key));
            input.page = LoadedPage::Block(block);
            self.insert_unless_ended(input);
        }
        Ok(())
    }
}

impl RunScan {
    async fn next_block(
        &mut self,
        snapshot: &Snapshot,
        from: &[u8],
        below: Option<&[u8]>,
    ) -> Result<Option<Arc<Block>>> {
        let reader = snapshot.reader(self.run_number);
        while self.loaded.is_empty() {
            match &mut self.section {
                Some((section, directory, blocks)) if blocks.start < blocks.end => {
                    let (mut wanted, mut bytes) = (Vec::new(), 0);
                    while wanted.len() < self.read_ahead && bytes < READ_AHEAD_BYTES_PER_RUN {
                        let Some(block) = blocks.next() else { break };
                        bytes += directory.blocks[block].bytes;
                        wanted.push(block);
                    }
                    let short = self.read_ahead <= SHORT_READ_BLOCKS;
                    let section = &self.index.sections[*section];
                    self.loaded = reader.blocks(section, directory, &wanted, short).await?.into();
                    self.read_ahead *= 2;
                }
                _ => {
                    let Some(section) = self.sections.next() else { return Ok(None) };
                    let directory = reader.directory(&self.index.sections[section]).await?;
                    let blocks = directory.overlapping(from, below);
                    self.section = Some((section, directory, blocks));
                }
            }
        }
        Ok(self.loaded.pop_front())
    }
}
