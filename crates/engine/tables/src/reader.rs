//! Reads a relation's committed rows.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch, UInt32Array},
    compute::concat_batches,
    datatypes::SchemaRef,
};
use futures::stream::BoxStream;
use noetl_codec::Rows;
use noetl_core::{Result, table_id};
use noetl_proto::Relation;
use noetl_state::{Snapshot, StateTable};
use noetl_stream::{BATCH_ROWS, Change};

use crate::layout::{RelationCodec, StoredRows};

#[derive(Clone)]
pub struct RelationReader {
    table: StateTable,
    codec: Arc<RelationCodec>,
    /// Every column of the layout, hidden ones too.
    schema: SchemaRef,
    stored_bytes: u64,
}

impl RelationReader {
    pub fn new(snapshot: Snapshot, relation: &Relation, vnode_count: u16) -> Result<Self> {
        let codec = RelationCodec::new(relation.layout.as_ref(), vnode_count)?;
        let table = table_id(relation.node, 0);
        Ok(Self {
            table: snapshot.table(table),
            schema: noetl_types::schema(&codec.columns)?,
            codec: Arc::new(codec),
            stored_bytes: snapshot.stored_bytes(table),
        })
    }

    /// What the relation takes in the object store.
    pub fn estimated_bytes(&self) -> u64 {
        self.stored_bytes
    }

    /// One of `parts` shares of the rows, by vnode and then by key.
    pub fn scan(
        &self,
        projection: &[usize],
        part: usize,
        parts: usize,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let vnodes = usize::from(self.codec.used_vnodes());
        let bound = |part: usize| ((vnodes * part).div_ceil(parts.max(1)) as u16).to_be_bytes();
        let mut cursor = self.table.scan(&bound(part), Some(&bound(part + 1)));
        let (this, projection) = (self.clone(), projection.to_vec());
        Box::pin(async_stream::try_stream! {
            let schema = Arc::new(this.schema.project(&projection)?);
            while let Some(entries) = cursor.next(BATCH_ROWS).await? {
                let rows = StoredRows::of(&this.codec, entries.keys.iter().zip(entries.values.iter()))?;
                for copies in RepeatedRows::new(this.codec.project(rows, &projection)?) {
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
