//! Adds up the weights of equal rows, for any number of rows.
//!
//! Rows are bytes that start with a key. When told to spill, it sorts those in memory into a *run*
//! in a temporary file. The runs are merged in the end.

use std::{cmp::Reverse, collections::BinaryHeap, hash::BuildHasher, ops::Range, vec};

use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};
use noetl_codec::{Rows, integer};
use noetl_core::{Error, Result};
use noetl_state::BATCH_BYTES;

use crate::{MemoryBudget, SpillFile};

/// A merge holds one block of each run.
const BLOCK_BYTES: usize = 16 << 10;
/// This many runs are merged into one at once, which bounds the blocks that the last merge holds.
const MERGED_RUNS: usize = 128;

/// The extents of a run's blocks.
type Run = Vec<Range<u64>>;

pub struct NetRows {
    memory: MemoryBudget,
    hasher: RandomState,
    /// Each row's number and hash. With the hash here, growing the index reads no row.
    index: HashTable<(u32, u32)>,
    held: WeightedRows,
    file: Option<SpillFile>,
    runs: Vec<Run>,
    /// How many of the first runs are merged ones.
    merged_runs: usize,
}

/// Distinct rows, each with its net weight.
#[derive(Default)]
pub struct WeightedRows {
    rows: Rows,
    /// Each row's key length and weight.
    weights: Vec<(usize, i64)>,
}

impl WeightedRows {
    /// The key, the rest and the weight of the rows whose weight is not 0.
    pub fn changed(&self) -> impl Iterator<Item = (&[u8], &[u8], i64)> + Clone {
        let rows = self.rows.iter().zip(&self.weights).filter(|(_, (_, weight))| *weight != 0);
        rows.map(|(row, &(key_bytes, weight))| (&row[..key_bytes], &row[key_bytes..], weight))
    }

    #[inline]
    fn push(&mut self, row: &[u8], key_bytes: usize, weight: i64) {
        self.rows.push(row);
        self.weights.push((key_bytes, weight));
    }

    #[inline]
    fn add_weight(&mut self, number: usize, weight: i64) -> Result<()> {
        let sum = &mut self.weights[number].1;
        *sum = sum.checked_add(weight).ok_or_else(too_many_copies)?;
        Ok(())
    }
}

pub fn too_many_copies() -> Error {
    Error::exhausted("a row has more than 2^63 copies")
}

impl NetRows {
    pub fn new(memory: &MemoryBudget) -> Self {
        Self {
            memory: memory.clone(),
            hasher: RandomState::default(),
            index: HashTable::new(),
            held: WeightedRows::default(),
            file: None,
            runs: Vec::new(),
            merged_runs: 0,
        }
    }

    /// No key may be the start of a longer one.
    #[inline]
    pub fn add(&mut self, row: &[u8], key_bytes: usize, weight: i64) -> Result<()> {
        let widen = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let (hash, held) = (self.hasher.hash_one(row) as u32, &mut self.held);
        let same =
            |(number, other): &(u32, u32)| *other == hash && held.rows.get(*number as usize) == row;
        match self.index.entry(widen(hash), same, |(_, hash)| widen(*hash)) {
            Entry::Occupied(found) => held.add_weight(found.get().0 as usize, weight)?,
            Entry::Vacant(free) => {
                let number = u32::try_from(held.rows.len()).map_err(|_| {
                    Error::exhausted("one actor changed over 2^32 distinct rows in one epoch")
                })?;
                free.insert((number, hash));
                held.push(row, key_bytes, weight);
            }
        }
        Ok(())
    }

    pub fn memory_bytes(&self) -> usize {
        let WeightedRows { rows, weights } = &self.held;
        let weights = weights.capacity() * size_of::<(usize, i64)>();
        self.index.allocation_size() + rows.memory_bytes() + weights
    }

    /// Moves the rows that are in memory to the file.
    pub fn spill(&mut self) -> Result<()> {
        self.index = HashTable::new();
        let WeightedRows { rows, weights } = std::mem::take(&mut self.held);
        let mut order: Vec<u32> = (0..rows.len() as u32).collect();
        order.retain(|row| weights[*row as usize].1 != 0);
        if order.is_empty() {
            return Ok(());
        }
        order.sort_unstable_by_key(|row| rows.get(*row as usize));
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(SpillFile::new(self.memory.spill_folder())?),
        };
        let mut run = RunWriter::default();
        for row in order.into_iter().map(|row| row as usize) {
            let (key, rest) = rows.get(row).split_at(weights[row].0);
            run.push(file, (key, rest, weights[row].1))?;
        }
        self.runs.push(run.finish(file)?);

        if self.runs.len() - self.merged_runs == MERGED_RUNS {
            let mut merge = Merge::new(file, self.runs.split_off(self.merged_runs))?;
            let mut run = RunWriter::default();
            while let Some(part) = merge.next_part(file)? {
                part.changed().try_for_each(|row| run.push(file, row))?;
            }
            self.runs.push(run.finish(file)?);
            self.merged_runs += 1;
        }
        Ok(())
    }

    /// Takes all that was added, in parts. Rows with the same key are in the same part.
    pub fn take(&mut self) -> Result<NetParts> {
        if self.file.is_some() {
            self.spill()?;
        }
        self.index = HashTable::new();
        let (runs, held) = (std::mem::take(&mut self.runs), std::mem::take(&mut self.held));
        self.merged_runs = 0;
        let spilled = match self.file.take() {
            Some(file) => Some((Merge::new(&file, runs)?, file)),
            None => None,
        };
        Ok(NetParts { held: Some(held).filter(|held| !held.rows.is_empty()), spilled })
    }
}

pub struct NetParts {
    held: Option<WeightedRows>,
    spilled: Option<(Merge, SpillFile)>,
}

impl Iterator for NetParts {
    type Item = Result<WeightedRows>;

    fn next(&mut self) -> Option<Self::Item> {
        match &mut self.spilled {
            Some((merge, file)) => merge.next_part(file).transpose(),
            None => self.held.take().map(Ok),
        }
    }
}

/// Writes each row as its length, its key's length, its weight and its bytes.
#[derive(Default)]
struct RunWriter {
    blocks: Run,
    block: Vec<u8>,
}

impl RunWriter {
    fn push(
        &mut self,
        file: &mut SpillFile,
        (key, rest, weight): (&[u8], &[u8], i64),
    ) -> Result<()> {
        for number in [(key.len() + rest.len()) as i64, key.len() as i64, weight] {
            integer::put(number, &mut self.block);
        }
        self.block.extend_from_slice(key);
        self.block.extend_from_slice(rest);
        if self.block.len() >= BLOCK_BYTES {
            self.blocks.push(file.append(&self.block)?);
            self.block.clear();
        }
        Ok(())
    }

    fn finish(mut self, file: &mut SpillFile) -> Result<Run> {
        if !self.block.is_empty() {
            self.blocks.push(file.append(&self.block)?);
        }
        Ok(self.blocks)
    }
}

/// A run at one of its rows. Readers are ordered by that row.
struct RunReader {
    later_blocks: vec::IntoIter<Range<u64>>,
    block: Vec<u8>,
    row: Range<usize>,
    key_bytes: usize,
    weight: i64,
}

impl RunReader {
    fn row(&self) -> &[u8] {
        &self.block[self.row.clone()]
    }

    /// False at the end of the run.
    fn advance(&mut self, file: &SpillFile) -> Result<bool> {
        if self.row.end == self.block.len() {
            let Some(extent) = self.later_blocks.next() else { return Ok(false) };
            (self.block, self.row) = (file.read(extent)?, 0..0);
        }
        let mut rest = &self.block[self.row.end..];
        let mut number =
            || integer::take(&mut rest).ok_or_else(|| Error::corrupt("a spill file is damaged"));
        let length = number()? as usize;
        (self.key_bytes, self.weight) = (number()? as usize, number()?);
        let start = self.block.len() - rest.len();
        self.row = start..start + length;
        Ok(true)
    }
}

impl Ord for RunReader {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.row().cmp(other.row())
    }
}

impl PartialOrd for RunReader {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for RunReader {
    fn eq(&self, other: &Self) -> bool {
        self.row() == other.row()
    }
}

impl Eq for RunReader {}

struct Merge(BinaryHeap<Reverse<RunReader>>);

impl Merge {
    fn new(file: &SpillFile, runs: Vec<Run>) -> Result<Self> {
        let mut readers = BinaryHeap::new();
        for run in runs {
            let (later_blocks, block) = (run.into_iter(), Vec::new());
            let mut reader = RunReader { later_blocks, block, row: 0..0, key_bytes: 0, weight: 0 };
            if reader.advance(file)? {
                readers.push(Reverse(reader));
            }
        }
        Ok(Self(readers))
    }

    fn next_part(&mut self, file: &SpillFile) -> Result<Option<WeightedRows>> {
        let mut part = WeightedRows::default();
        while let Some(mut least) = self.0.peek_mut() {
            let (reader, last) = (&mut least.0, part.rows.len().checked_sub(1));
            let (row, key_bytes) = (reader.row(), reader.key_bytes);
            let is_full = part.rows.bytes().len() >= BATCH_BYTES;
            match last.map(|last| (last, part.rows.get(last))) {
                Some((last, before)) if before == row => part.add_weight(last, reader.weight)?,
                Some((_, before)) if is_full && !before.starts_with(&row[..key_bytes]) => break,
                _ => part.push(row, key_bytes, reader.weight),
            }
            if !reader.advance(file)? {
                std::collections::binary_heap::PeekMut::pop(least);
            }
        }
        Ok(Some(part).filter(|part| !part.rows.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashSet};

    use super::*;

    #[test]
    fn spilled_rows_net_as_held_ones_do_and_a_key_is_in_one_part() {
        let (mut net, mut model) = (NetRows::new(&MemoryBudget::default()), BTreeMap::new());
        for step in 0..30_000_u32 {
            let (key, version) = (step * 7919 % 3000, step % 7);
            let row = [&key.to_be_bytes()[..], &[version as u8; 200]].concat();
            let weight = if step >= 21_000 && step % 2 == 0 { -1 } else { 1 };
            net.add(&row, 4, weight).unwrap();
            *model.entry(row).or_insert(0) += weight;
            if step % 100 == 0 {
                net.spill().unwrap();
            }
        }
        assert_eq!(net.merged_runs, 2);
        model.retain(|_, weight| *weight != 0);
        let parts: Vec<_> = net.take().unwrap().map(Result::unwrap).collect();
        let rows = parts.iter().flat_map(WeightedRows::changed);
        let rows: Vec<_> = rows.map(|(key, rest, weight)| ([key, rest].concat(), weight)).collect();
        assert!(parts.len() > 2 && rows == Vec::from_iter(model));
        let keys =
            |part: &WeightedRows| part.changed().map(|row| row.0).collect::<HashSet<_>>().len();
        assert_eq!(parts.iter().map(keys).sum::<usize>(), 3000);
        assert_eq!(net.take().unwrap().count(), 0);
    }
}
