//! Window functions over a partition that is too large to load.
//!
//! The partition is read from storage in blocks, as it was and as it is, and the results are
//! compared. Each block leaves a [`Checkpoint`], from which a later change can start.

use std::{cmp::Ordering, collections::VecDeque};

use arrow::array::ArrayRef;
use noetl_codec::Rows;
use noetl_core::Result;
use noetl_state::{Cursor, Entries, StateTable, prefix_end};
use noetl_stream::Output;

use super::{
    Window,
    call::WindowFunction,
    frames::{PrefixSummary, RangeBatch},
};
use crate::{
    accumulator::Failures,
    state::{Bag, DeltaSlice, OutputBuffer, Position, ValueReader, order_of, row_of},
};

const BLOCK_ENTRIES: usize = if cfg!(test) { 2 } else { 2048 };

/// A place between two entries. The default is the partition's start.
#[derive(Clone, Default)]
pub(super) struct Checkpoint {
    /// The entry after it.
    first: Vec<u8>,
    /// Later results need no entry below this key, but for the `summary` of those.
    resume: Vec<u8>,
    summary: Option<PrefixSummary>,
    /// Earlier results depend on no entry from this key on, if there is such a key.
    reach: Option<Vec<u8>>,
}

impl Checkpoint {
    fn is_unaffected_by(&self, entry: &[u8]) -> bool {
        self.reach.as_deref().is_some_and(|reach| reach <= entry)
    }
}

/// The results of one version of a partition, a block at a time.
struct Results<'a> {
    window: &'a Window,
    table: &'a StateTable,
    prefix: &'a [u8],
    /// Absent once it has ended.
    cursor: Option<Cursor>,
    /// The entries from `at.resume` up to the cursor.
    loaded: Bag,
    /// For frames with no end: what is after each block that is still to be read.
    later: VecDeque<Vec<Vec<u8>>>,
    /// The order values of the last peers that a block ended among, and [`RangeBatch::through_peers`].
    open_peers: Option<(Vec<u8>, Vec<Vec<u8>>)>,
    /// The end of `block`.
    at: Checkpoint,
    block: Block,
}

/// Rows with their results. Only those in `rows` have had their whole frames.
#[derive(Default)]
struct Block {
    rows: std::ops::Range<usize>,
    entries: Rows,
    results: Rows,
    columns: Vec<ArrayRef>,
    failures: Failures,
}

fn counted(entries: &Entries, prefix_bytes: usize) -> Result<Vec<(&[u8], i64)>> {
    let pairs = entries.keys.iter().zip(entries.values.iter());
    pairs.map(|(key, count)| Ok((&key[prefix_bytes..], ValueReader::new(count).int()?))).collect()
}

impl<'a> Results<'a> {
    async fn open(
        window: &'a Window,
        table: &'a StateTable,
        prefix: &'a [u8],
        at: Checkpoint,
    ) -> Result<Self> {
        let scan = || table.scan(&[prefix, &at.resume].concat(), prefix_end(prefix).as_deref());
        let later = match window.extent.whole {
            true => summarize_blocks(window, scan(), prefix.len()).await?,
            false => VecDeque::new(),
        };
        let (cursor, loaded, block) = (Some(scan()), Bag::default(), Block::default());
        Ok(Self { window, table, prefix, cursor, loaded, later, open_peers: None, at, block })
    }

    /// Loads entries until some have their whole frames, and returns where those end.
    async fn load(&mut self) -> Result<Position> {
        // Doubling keeps the cost linear where very many rows are peers.
        let mut next_look = 0;
        while let Some(cursor) = &mut self.cursor {
            // Up to half may be there only because of the doubling.
            if next_look > 0 && self.loaded.memory_bytes() / 2 > self.window.largest_frame() {
                return Err(self.window.frame_too_large());
            }
            let Some(entries) = cursor.next(BLOCK_ENTRIES).await? else { break };
            for (entry, count) in counted(&entries, self.prefix.len())? {
                self.loaded.push(entry, count);
            }
            self.later.pop_front();
            if let Some(last) = self.loaded.last().filter(|_| self.loaded.total() >= next_look) {
                let end = self.window.block_extent.widen(&self.loaded, last, false);
                if end > self.loaded.seek(&self.at.first) {
                    return Ok(end);
                }
                next_look = self.loaded.total().saturating_mul(2);
            }
        }
        self.cursor = None;
        Ok(self.loaded.end())
    }

    /// Reads ahead to the end of the peers that the loaded entries end among, unless it has already.
    async fn summarize_open_peers(&mut self) -> Result<()> {
        let (window, last) = (self.window, self.loaded.last().unwrap_or_default());
        if !window.block_extent.splits_peers || self.cursor.is_none() {
            self.open_peers = None;
            return Ok(());
        }
        if self.open_peers.as_ref().is_some_and(|(order, _)| order == order_of(last)) {
            return Ok(());
        }
        let from = self.at.summary.as_ref();
        let mut states: Vec<_> = window.calls.iter().map(|call| call.summary_of(from)).collect();
        let mut include = |entries: Vec<(&[u8], i64)>| {
            let later = summarize(window, entries, WindowFunction::ends_with_peers)?;
            let mut calls = window.calls.iter().zip(&mut states).zip(&later);
            calls.try_for_each(|((call, state), later)| call.include_later(state, later))
        };
        include(self.loaded.iter().collect())?;
        let end = prefix_end(&[self.prefix, order_of(last)].concat());
        let mut rest = self.table.scan(&[self.prefix, last, &[0]].concat(), end.as_deref());
        while let Some(entries) = rest.next(BLOCK_ENTRIES).await? {
            include(counted(&entries, self.prefix.len())?)?;
        }
        self.open_peers = Some((order_of(last).to_vec(), states));
        Ok(())
    }

    /// Computes the next block. It is the last if the cursor is gone afterwards.
    async fn advance(&mut self) -> Result<()> {
        let end = self.load().await?;
        self.summarize_open_peers().await?;
        let (window, loaded) = (self.window, std::mem::take(&mut self.loaded));
        let before = std::mem::take(&mut self.at);
        let after = self.later.front().map_or(&[][..], |later| later);
        let through_peers = self.open_peers.as_ref().map_or(&[][..], |(_, states)| states);
        let mut batch = RangeBatch { after, through_peers, ..RangeBatch::default() };
        loaded.iter().for_each(|(entry, count)| batch.push(entry, count));
        batch.end_range(before.summary.as_ref());
        let mut failures = Vec::new();
        let (columns, results) = window.compute(&batch, &mut failures)?;
        let row = |key: &[u8]| batch.entries.partition_point(|entry| *entry < key);
        let next = loaded.get(end).map(|(entry, _)| entry);
        let rows = row(&before.first)..next.map_or(batch.entries.len(), row);

        if let Some(first) = next {
            // One more entry shows that nothing before it is in a frame.
            let context = loaded.before(window.block_extent.widen(&loaded, first, false));
            let context = context.and_then(|at| loaded.get(at)).map(|(entry, _)| entry);
            let (mut resume, mut summary) = (before.resume.clone(), before.summary.clone());
            if let Some(context) = context.filter(|_| window.extent.running) {
                let mut points = batch.summary_points(window.block_extent.has_peers());
                points.retain(|point| &point.summary.below[..] <= context);
                points.drain(..points.len().saturating_sub(1));
                window
                    .calls
                    .iter()
                    .try_for_each(|call| call.carry(&batch, &columns, &mut points))?;
                if let Some(point) = points.pop() {
                    (resume, summary) = (point.summary.below.clone(), Some(point.summary));
                }
            } else if let Some(context) = context {
                resume = context.to_vec();
            }
            for (entry, count) in loaded.range(loaded.seek(&resume)..loaded.end()) {
                self.loaded.push(entry, count);
            }
            let reach = match &self.open_peers {
                Some((order, _)) => prefix_end(order),
                None => Some([loaded.last().unwrap_or_default(), &[0]].concat()),
            };
            self.at = Checkpoint { first: first.to_vec(), resume, summary, reach };
        }
        let entries = batch.entries.iter().collect();
        self.block = Block { rows, entries, results, columns, failures };
        Ok(())
    }
}

impl Block {
    /// The next row's entry and results.
    fn peek(&self) -> Option<(&[u8], &[u8])> {
        self.rows.clone().next().map(|row| (self.entries.get(row), self.results.get(row)))
    }
}

/// What each function that is `wanted` needs to know of one or more entries.
fn summarize(
    window: &Window,
    entries: Vec<(&[u8], i64)>,
    wanted: fn(&WindowFunction) -> bool,
) -> Result<Vec<Vec<u8>>> {
    let (mut rows, counts): (Vec<_>, Vec<_>) =
        entries.into_iter().map(|(entry, count)| (row_of(entry), count)).unzip();
    let last = rows[rows.len() - 1];
    let columns = window.codec.row_codec.decode(&mut rows)?;
    let summary =
        |call| if wanted(call) { call.summarize(last, &columns, &counts) } else { Ok(vec![]) };
    window.calls.iter().map(summary).collect()
}

/// For each block, what the functions need to know of it and of all later ones.
async fn summarize_blocks(
    window: &Window,
    mut cursor: Cursor,
    prefix_bytes: usize,
) -> Result<VecDeque<Vec<Vec<u8>>>> {
    let mut blocks = Vec::new();
    while let Some(entries) = cursor.next(BLOCK_ENTRIES).await? {
        let has_no_end = |call: &WindowFunction| call.frame.end.is_none();
        blocks.push(summarize(window, counted(&entries, prefix_bytes)?, has_no_end)?);
    }
    for number in (1..blocks.len()).rev() {
        let (earlier, later) = blocks.split_at_mut(number);
        for ((call, own), later) in window.calls.iter().zip(&mut earlier[number - 1]).zip(&later[0])
        {
            call.include_later(own, later)?;
        }
    }
    Ok(blocks.into())
}

impl Window {
    /// Emits what the deltas, which are stored already, have changed in a partition. It takes the
    /// checkpoints of `before`, and returns those that hold now.
    pub(super) async fn change_large(
        &self,
        prefix: &[u8],
        before: &StateTable,
        mut deltas: DeltaSlice<'_>,
        checkpoints: Vec<Checkpoint>,
        out: &mut dyn Output,
    ) -> Result<Vec<Checkpoint>> {
        let mut ahead = VecDeque::from(if self.extent.whole { Vec::new() } else { checkpoints });
        let mut behind = Vec::new();
        while let Some((delta, _)) = deltas.first() {
            behind.extend(
                ahead.drain(..ahead.iter().take_while(|at| at.is_unaffected_by(delta)).count()),
            );
            let start = behind.last().cloned().unwrap_or_default();
            let mut old = Results::open(self, before, prefix, start.clone()).await?;
            let mut new = Results::open(self, self.rows.table(), prefix, start).await?;
            loop {
                new.advance().await?;
                self.emit_block(&mut old, &mut new, out).await?;
                if new.cursor.is_none() {
                    return Ok(behind);
                }
                ahead.drain(..ahead.iter().take_while(|at| at.first <= new.at.first).count());
                behind.push(new.at.clone());
                if self.extent.running || self.extent.whole {
                    continue;
                }
                deltas.take_while(|delta| *delta < *new.at.resume);
                let can_skip = |(delta, _): (&[u8], _)| {
                    ahead.front().is_some_and(|at| at.is_unaffected_by(delta))
                };
                if deltas.first().is_none_or(can_skip) {
                    break;
                }
            }
        }
        behind.extend(ahead);
        Ok(behind)
    }

    /// Emits the difference between the new block and the old rows up to its end.
    async fn emit_block(
        &self,
        old: &mut Results<'_>,
        new: &mut Results<'_>,
        out: &mut dyn Output,
    ) -> Result<()> {
        let (mut changes, mut row) = (OutputBuffer::default(), Vec::new());
        let mut inserted = vec![false; new.block.entries.len()];
        loop {
            if old.block.rows.is_empty() && old.cursor.is_some() {
                self.flush(&mut changes, out).await?;
                old.advance().await?;
                continue;
            }
            let is_due = |(entry, _): &(&[u8], _)| new.cursor.is_none() || **entry < *new.at.first;
            let (was, is) = (old.block.peek().filter(is_due), new.block.peek());
            let order = match (was, is) {
                (None, None) => break,
                (Some(was), Some(is)) => was.0.cmp(is.0),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let (was, is) = (was.filter(|_| order.is_le()), is.filter(|_| order.is_ge()));
            if was != is {
                if let Some((entry, results)) = was {
                    changes.push(self.output_row(entry, results, &mut row), None, -1);
                }
                if let Some((entry, results)) = is {
                    changes.push(self.output_row(entry, results, &mut row), None, 1);
                    inserted[new.block.rows.start] = true;
                }
            }
            old.block.rows.start += usize::from(order.is_le());
            new.block.rows.start += usize::from(order.is_ge());
        }
        for (row, error) in new.block.failures.drain(..).filter(|(row, _)| inserted[*row]) {
            self.on_error.result_failed(error, &new.block.columns, row)?;
        }
        self.flush(&mut changes, out).await
    }
}
