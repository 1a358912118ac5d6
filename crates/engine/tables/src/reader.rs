//! Reads a relation's committed rows.

use std::{ops::RangeInclusive, sync::Arc};

use arrow::{
    array::{ArrayRef, Int64Array, RecordBatch, UInt32Array},
    compute::concat_batches,
    datatypes::SchemaRef,
};
use futures::{Stream, TryStreamExt, stream::BoxStream};
use noetl_codec::Rows;
use noetl_core::{Result, TableId, table_id};
use noetl_pb::{Layout, Relation};
use noetl_state::{ColumnRequest, ColumnScan, RowDecoder, Scanned, Snapshot, StateTable};
use noetl_stream::{BATCH_ROWS, Change};

use crate::{
    KeyRanges, RangeUse,
    layout::{RelationCodec, StoredRows},
};

/// Gives the columns that a merge copies: the layout's, and after those a multiset's counts.
pub fn row_decoder(layout: &Layout) -> Result<RowDecoder> {
    // Decoding hashes nothing, so any number of vnodes will do.
    let codec = RelationCodec::new(Some(layout), 1)?;
    let all: Vec<_> = (0..codec.columns.len()).collect();
    Ok(Arc::new(move |entries| {
        let change = codec.project_entries(entries, &all)?;
        let counts = codec.multiset.then(|| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values((0..change.rows).map(|row| change.weight(row))))
        });
        Ok(change.columns.into_iter().chain(counts).collect())
    }))
}

#[derive(Clone)]
pub struct RelationReader {
    snapshot: Snapshot,
    id: TableId,
    table: StateTable,
    codec: Arc<RelationCodec>,
    /// Every column of the layout, hidden ones too.
    schema: SchemaRef,
}

impl RelationReader {
    pub fn new(snapshot: Snapshot, relation: &Relation, vnode_count: u16) -> Result<Self> {
        let codec = RelationCodec::new(relation.layout.as_ref(), vnode_count)?;
        let id = table_id(relation.node, 0);
        Ok(Self {
            table: snapshot.table(id),
            schema: noetl_types::schema(&codec.columns)?,
            codec: Arc::new(codec),
            snapshot,
            id,
        })
    }

    /// What the relation's rows take in the object store.
    pub fn estimated_bytes(&self) -> u64 {
        self.snapshot.stored_bytes(self.id)
    }

    pub fn estimated_rows(&self) -> u64 {
        self.snapshot.estimated_rows(self.id)
    }

    /// About how many different values each column has. Those that are not known are 0 or missing.
    pub async fn distinct_counts(&self) -> Result<Vec<u64>> {
        ColumnScan::new(&self.snapshot, self.id).distinct_counts().await
    }

    /// Every row, by vnode and then by key.
    pub fn scan(&self, projection: &[usize]) -> BoxStream<'static, Result<RecordBatch>> {
        let cursor = self.table.scan(&[], None);
        let entries = futures::stream::try_unfold(cursor, |mut cursor| async {
            Ok(cursor.next(BATCH_ROWS).await?.map(|entries| (Scanned::Rows(entries), cursor)))
        });
        self.batches(entries, projection)
    }

    /// One of `parts` shares of the rows, in no order. Rows outside `ranges` may be left out; see
    /// [`ColumnRequest::ranges`].
    pub fn share(
        &self,
        projection: &[usize],
        ranges: Vec<(usize, RangeInclusive<i64>)>,
        (part, parts): (usize, usize),
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let vnodes = usize::from(self.codec.used_vnodes());
        let bound = |part: usize| ((vnodes * part).div_ceil(parts) as u16).to_be_bytes().to_vec();
        let columns = match self.codec.copied_columns(projection) {
            Ok(columns) => columns,
            Err(error) => return Box::pin(futures::stream::iter([Err(error)])),
        };
        let (request, keys) = (ColumnRequest { columns, ranges }, bound(part)..bound(part + 1));
        let scan = ColumnScan::new(&self.snapshot, self.id);
        self.batches(scan.share(request, (part, parts), keys), projection)
    }

    /// About how many rows have keys in these ranges, or `None` if a scan would find them sooner.
    pub async fn estimate_ranges(
        &self,
        ranges: &KeyRanges,
        used_for: RangeUse,
    ) -> Result<Option<u64>> {
        ranges.estimate(&self.codec, &self.table, self.estimated_rows(), used_for).await
    }

    /// The rows with keys in these ranges.
    pub fn ranges(
        &self,
        ranges: &KeyRanges,
        projection: &[usize],
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let entries = ranges.entries(&self.codec, self.table.clone());
        self.batches(entries.map_ok(Scanned::Rows), projection)
    }

    fn batches(
        &self,
        scanned: impl Stream<Item = Result<Scanned>> + Send + 'static,
        projection: &[usize],
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let (codec, schema) = (self.codec.clone(), self.schema.project(projection));
        let projection = projection.to_vec();
        Box::pin(async_stream::try_stream! {
            let schema = Arc::new(schema?);
            for await scanned in scanned {
                let change = match scanned? {
                    Scanned::Rows(entries) => codec.project_entries(&entries, &projection)?,
                    Scanned::Columns(columns, rows) => codec.change_of(columns, rows),
                };
                for copies in RepeatedRows::new(change) {
                    yield copies?.to_batch(&schema)?;
                }
            }
        })
    }

    /// Every row, with its count as its weight.
    pub fn changes(&self) -> BoxStream<'static, Result<Change>> {
        let (codec, mut cursor) = (self.codec.clone(), self.table.scan(&[], None));
        Box::pin(async_stream::try_stream! {
            while let Some(entries) = cursor.next(BATCH_ROWS).await? {
                yield codec.decode(StoredRows::of(&codec, entries.keys.iter().zip(entries.values.iter()))?)?;
            }
        })
    }

    /// The rows that have these keys, given as the layout's key columns. A repeated key counts once.
    pub async fn get(&self, keys: &[ArrayRef], projection: &[usize]) -> Result<RecordBatch> {
        let mut encoded = Rows::default();
        self.codec.key_prefixes(keys, keys.first().map_or(1, |key| key.len()), &mut encoded)?;
        let mut distinct: Vec<_> = encoded.iter().collect();
        distinct.sort_unstable();
        distinct.dedup();
        let (keys, values) = self.entries(distinct.into_iter().collect()).await?;
        let rows = StoredRows::of(&self.codec, keys.iter().zip(values.iter()))?;
        let schema = Arc::new(self.schema.project(projection)?);
        let copies = RepeatedRows::new(self.codec.project(rows, projection)?);
        let batches = copies.map(|copies| copies?.to_batch(&schema)).collect::<Result<Vec<_>>>()?;
        Ok(concat_batches(&schema, &batches)?)
    }

    async fn entries(&self, prefixes: Rows) -> Result<(Rows, Rows)> {
        let (mut keys, mut values) = (Rows::default(), Rows::default());
        if self.codec.multiset && !self.codec.rest.is_empty() {
            for prefix in prefixes.iter() {
                let mut cursor = self.table.scan_prefix(prefix);
                while let Some(entries) = cursor.next(BATCH_ROWS).await? {
                    entries.keys.iter().for_each(|key| keys.push(key));
                    entries.values.iter().for_each(|value| values.push(value));
                }
            }
            return Ok((keys, values));
        }
        for (key, value) in prefixes.iter().zip(self.table.get_many(&prefixes).await?) {
            if let Some(value) = value {
                keys.push(key);
                values.push(&value);
            }
        }
        Ok((keys, values))
    }
}

/// Repeats each row by its weight, a batch at a time.
struct RepeatedRows {
    change: Change,
    row: usize,
    /// How many copies of that row have been given.
    given: i64,
}

impl RepeatedRows {
    fn new(change: Change) -> Self {
        Self { change, row: 0, given: 0 }
    }
}

impl Iterator for RepeatedRows {
    type Item = Result<Change>;

    fn next(&mut self) -> Option<Result<Change>> {
        if self.row == self.change.rows {
            return None;
        }
        if self.change.weights.is_none() {
            self.row = self.change.rows;
            return Some(Ok(self.change.clone()));
        }
        let mut rows = Vec::new();
        while self.row < self.change.rows && rows.len() < BATCH_ROWS {
            rows.push(self.row as u32);
            self.given += 1;
            if self.given >= self.change.weight(self.row) {
                (self.row, self.given) = (self.row + 1, 0);
            }
        }
        Some(self.change.take(&UInt32Array::from(rows)))
    }
}
