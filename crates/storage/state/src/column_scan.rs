//! Scans of a table, which read its oldest layer by column where they can.
//!
//! That layer is the *base*. Each of its sections is read by itself, less the rows that a newer
//! layer replaces or deletes. The newer layers are read by row.

use std::{
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, BooleanArray, BooleanBufferBuilder},
    compute::FilterBuilder,
    datatypes::DataType,
};
use futures::{Stream, StreamExt, stream};
use noetl_core::{Error, MB, Result, TableId};

use crate::{
    Cursor, Entries, Snapshot, StateTable, lookup, prefix_end,
    run::{Directory, RunIndex, Section, Sketch, key_hash},
    table::TableView,
};

const ENTRIES_PER_BATCH: usize = 8192;

/// What a scan reads.
#[derive(Clone, Default)]
pub struct ColumnRequest {
    /// Each column's position among those that the table's `RowDecoder` gives, and its type.
    pub columns: Vec<(usize, DataType)>,
    /// Ranges that hold every wanted row's value in a column, as `as_integers` gives it. They only
    /// spare the scan some sections: other rows may still come.
    pub ranges: Vec<(usize, RangeInclusive<i64>)>,
}

pub enum Scanned {
    /// The requested columns, and the number of rows.
    Columns(Vec<ArrayRef>, usize),
    Rows(Entries),
}

/// One table of a snapshot, divided into its base and the rest.
#[derive(Clone)]
pub struct ColumnScan {
    table: TableId,
    snapshot: Snapshot,
    /// The base's runs, by position in the snapshot.
    base: Vec<usize>,
    newer: Snapshot,
    keep_in_memory: bool,
}

impl ColumnScan {
    pub fn new(snapshot: &Snapshot, table: TableId) -> Self {
        let mut runs = snapshot.runs_of(table);
        let run = |number: &usize| snapshot.reader(*number).run;
        let stored = |number: &usize| run(number).tables.iter().find(|t| t.table == table);
        // Only a merge that reaches the oldest run copies by column, so these are one merge's.
        let base: Vec<_> =
            runs.extract_if(.., |number| stored(number).is_some_and(|t| t.by_column)).collect();
        let column_bytes: u64 = base.iter().filter_map(stored).map(|t| t.column_bytes).sum();
        Self {
            table,
            newer: snapshot.with_runs(runs.iter().map(run).cloned().collect()),
            // A larger table would push out what lookups use, and not stay in memory itself.
            keep_in_memory: column_bytes < snapshot.store().0.memory.capacity() / 2,
            snapshot: snapshot.clone(),
            base,
        }
    }

    /// An estimate of the different values in each column of the base. It is 0 where unknown.
    pub async fn distinct_counts(&self) -> Result<Vec<u64>> {
        let mut merged = Vec::new();
        for index in lookup::indexes(&self.snapshot, &self.base).await? {
            for table in index.sketches.iter().filter(|sketches| sketches.table == self.table) {
                merged.resize_with(table.columns.len().max(merged.len()), Sketch::default);
                merged.iter_mut().zip(&table.columns).for_each(|(all, one)| all.add(&one.smallest));
            }
        }
        Ok(merged.iter().map(Sketch::estimate).collect())
    }

    /// One of `parts` shares of the rows. `keys` is that share's part of the newer layers.
    pub fn share(
        self,
        request: ColumnRequest,
        (part, parts): (usize, usize),
        keys: Range<Vec<u8>>,
    ) -> impl Stream<Item = Result<Scanned>> + Send + 'static {
        async_stream::try_stream! {
            let indexes = lookup::indexes(&self.snapshot, &self.base).await?;
            let mut sections: Vec<(usize, Arc<RunIndex>, usize)> = Vec::new();
            for (run, index) in self.base.iter().zip(indexes) {
                let of_table = index.overlapping(self.table, &[], None);
                sections.extend(of_table.map(|section| (*run, index.clone(), section)));
            }
            let (this, request) = (&self, &request);
            // A section is about a megabyte.
            let sections_at_once = (self.snapshot.store().0.limit.read_ahead() / MB) as usize;
            let reads = stream::iter(sections.into_iter().skip(part).step_by(parts));
            let mut reads = reads
                .map(async |(run, index, section): (usize, Arc<RunIndex>, usize)| {
                    this.read_section(run, &index.sections[section], request).await
                })
                .buffered(sections_at_once);
            while let Some(scanned) = reads.next().await {
                if let Some(scanned) = scanned? {
                    yield scanned;
                }
            }
            let mut cursor = self.newer.table(self.table).scan(&keys.start, Some(&keys.end));
            while let Some(entries) = cursor.next(ENTRIES_PER_BATCH).await? {
                yield Scanned::Rows(entries);
            }
        }
    }

    /// `None` if the section has no wanted row.
    async fn read_section(
        &self,
        run: usize,
        section: &Section,
        request: &ColumnRequest,
    ) -> Result<Option<Scanned>> {
        let reader = self.snapshot.reader(run);
        let directory = reader.directory(section).await?;
        let is_outside = |(column, wanted): &(usize, RangeInclusive<i64>)| {
            let held = directory.chunks.get(*column).and_then(|c| c.least.zip(c.greatest));
            held.is_some_and(|(least, greatest)| {
                greatest < *wanted.start() || least > *wanted.end()
            })
        };
        if request.ranges.iter().any(is_outside) {
            return Ok(None);
        }
        let newer_keys = self.newer_keys(section, &directory).await?;
        let rows = directory.rows_before(directory.blocks.len());
        let Some(columns) =
            self.read_columns(run, section, &directory, &request.columns, 0..rows).await?
        else {
            return self.read_rows(run, section, &directory, &newer_keys).await.map(Some);
        };
        if newer_keys.is_empty() {
            return Ok(Some(Scanned::Columns(columns, rows)));
        }
        let current = self.current_rows(run, section, &directory, &newer_keys).await?;
        let filter = FilterBuilder::new(&current).optimize().build();
        let columns = columns.iter().map(|column| filter.filter(column));
        Ok(Some(Scanned::Columns(columns.collect::<Result<_, _>>()?, filter.count())))
    }

    /// `None` if any of the columns has no copy.
    async fn read_columns(
        &self,
        run: usize,
        section: &Section,
        directory: &Directory,
        columns: &[(usize, DataType)],
        rows: Range<usize>,
    ) -> Result<Option<Vec<ArrayRef>>> {
        let extent = |(column, _): &(usize, DataType)| directory.chunks.get(*column)?.extent();
        let extents: Option<Vec<_>> = columns.iter().map(extent).collect();
        let Some(extents) = extents.filter(|_| !directory.row_ends.is_empty()) else {
            return Ok(None);
        };
        let chunks =
            self.snapshot.reader(run).chunks(section, &extents, self.keep_in_memory).await?;
        let values = chunks.iter().zip(columns).map(|(chunk, (column, of))| {
            let chunk = chunk.slice(rows.clone());
            let chunk = chunk.ok_or_else(|| Error::corrupt("a stored column has too few rows"))?;
            chunk.values(directory.chunks[*column].least.unwrap_or(0), of)
        });
        values.collect::<Result<_>>().map(Some)
    }

    /// In order, the keys that a newer layer has written or deleted, and that pass the section's
    /// Bloom filter.
    async fn newer_keys(&self, section: &Section, directory: &Directory) -> Result<Vec<Vec<u8>>> {
        let below = prefix_end(&section.last);
        let mut cursor = self.newer.table(self.table).scan(&section.start, below.as_deref());
        let mut keys = Vec::new();
        let collect = cursor.visit(|(key, _)| {
            keys.extend(directory.may_contain(key_hash(key)).then(|| key.to_vec()));
            true
        });
        collect.await?;
        Ok(keys)
    }

    /// Marks the rows of a section that have none of these keys.
    async fn current_rows(
        &self,
        run: usize,
        section: &Section,
        directory: &Directory,
        keys: &[Vec<u8>],
    ) -> Result<BooleanArray> {
        let rows = directory.rows_before(directory.blocks.len());
        let mut current = BooleanBufferBuilder::new(rows);
        current.append_n(rows, true);
        let mut numbers: Vec<_> = keys.iter().map(|key| directory.block_of(key)).collect();
        numbers.dedup();
        let reader = self.snapshot.reader(run);
        let blocks = reader.blocks(section, directory, &numbers, false).await?;
        let by_block = keys.chunk_by(|a, b| directory.block_of(a) == directory.block_of(b));
        for ((number, block), keys) in numbers.iter().zip(blocks).zip(by_block) {
            for row in keys.iter().filter_map(|key| block.position(key)) {
                current.set_bit(directory.rows_before(*number) + row, false);
            }
        }
        Ok(current.finish().into())
    }

    async fn read_rows(
        &self,
        run: usize,
        section: &Section,
        directory: &Directory,
        newer_keys: &[Vec<u8>],
    ) -> Result<Scanned> {
        let all: Vec<_> = (0..directory.blocks.len()).collect();
        let reader = self.snapshot.reader(run);
        let mut entries = Entries::default();
        for block in reader.blocks(section, directory, &all, all.len() <= 2).await? {
            for (key, value) in (0..block.len()).map(|row| block.entry(row)) {
                let is_current = newer_keys.binary_search_by(|newer| newer[..].cmp(key)).is_err();
                if let Some(value) = value.filter(|_| is_current) {
                    entries.keys.push(key);
                    entries.values.push(value);
                }
            }
        }
        Ok(Scanned::Rows(entries))
    }
}

/// Some columns of neighbouring rows.
pub struct ColumnSlice {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
    pub last_key: Vec<u8>,
}

impl StateTable {
    /// The first rows in a range of keys, at most `most_rows` and at least one. It is `None` unless
    /// they lie in the base, have these columns copied, and have not changed since.
    pub async fn first_columns(
        &self,
        keys: Range<&[u8]>,
        columns: &[(usize, DataType)],
        most_rows: usize,
    ) -> Result<Option<ColumnSlice>> {
        let view = self.view();
        let scan = ColumnScan::new(&view.snapshot, view.table);
        if scan.base.is_empty() {
            return Ok(None);
        }
        let first = Cursor::new(view.clone(), keys.start, Some(keys.end)).next(1).await?;
        let Some(first) = first.as_ref().map(|entries| entries.keys.get(0)) else {
            return Ok(None);
        };
        let after = |key: &[u8]| [key, &[0]].concat();
        for (&run, index) in
            scan.base.iter().zip(lookup::indexes(&scan.snapshot, &scan.base).await?)
        {
            for section in
                &index.sections[index.overlapping(scan.table, first, Some(&after(first)))]
            {
                let reader = scan.snapshot.reader(run);
                let directory = reader.directory(section).await?;
                let block = async |number| {
                    let mut blocks = reader.blocks(section, &directory, &[number], false).await?;
                    Ok::<_, Error>((directory.rows_before(number), blocks.swap_remove(0)))
                };
                let (before, at_start) = block(directory.block_of(first)).await?;
                let start = at_start.position(first).filter(|_| !directory.row_ends.is_empty());
                let Some(start) = start.map(|row| before + row) else { continue };
                let (before, at_end) = block(directory.block_of(keys.end)).await?;
                let end = (before + at_end.seek(keys.end)).min(start + most_rows.max(1));
                let (before, last) =
                    block(directory.row_ends.partition_point(|rows| (*rows as usize) < end))
                        .await?;
                let last_key = last.entry(end - 1 - before).0.to_vec();

                let newer = TableView { snapshot: scan.newer.clone(), ..view };
                if Cursor::new(newer, first, Some(&after(&last_key))).visit(|_| false).await? {
                    return Ok(None);
                }
                let columns =
                    scan.read_columns(run, section, &directory, columns, start..end).await?;
                return Ok(columns.map(|columns| ColumnSlice {
                    columns,
                    rows: end - start,
                    last_key,
                }));
            }
        }
        Ok(None)
    }
}
