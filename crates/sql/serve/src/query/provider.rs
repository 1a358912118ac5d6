//! A stored relation as a DataFusion table. It reads only the columns that a query uses, and only
//! the rows that its filters leave in question.

use std::{fmt, ops::RangeInclusive, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch, RecordBatchOptions},
    datatypes::SchemaRef,
};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{Constraint, Constraints, DataFusionError},
    datasource::TableType,
    execution::{SendableRecordBatchStream, TaskContext, memory_pool::MemoryReservation},
    logical_expr::{Expr, TableProviderFilterPushDown},
    physical_plan::{
        ExecutionPlan,
        metrics::SplitMetrics,
        stream::{BatchSplitStream, RecordBatchStreamAdapter},
        streaming::{PartitionStream, StreamingTableExec},
    },
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_core::{Error, MB, Result};
use noetl_tables::{KeyRanges, RangeUse, RelationReader};

use super::{Batch, access::Access, estimates::Estimated, memory::reserve_scan, spilling::spills};
use crate::{
    catalog::{Stored, Unique},
    write::Uncommitted,
};

/// A scan gets one more thread for each of these.
const BYTES_PER_PART: u64 = 4 * MB;
/// A smaller table is scanned even when memory is full.
const UNCOUNTED_BYTES: u64 = MB / 4;

#[derive(Clone)]
pub(crate) struct StoredTable {
    stored: Arc<Stored>,
    /// `None` until its pipeline has committed something.
    reader: Option<RelationReader>,
    pub(super) indexes: Vec<(Arc<Stored>, RelationReader)>,
    /// The writes that are laid over the committed rows.
    uncommitted: Option<Arc<Uncommitted>>,
    /// The stored columns that it shows.
    shown: Vec<usize>,
    schema: SchemaRef,
    /// A table's primary key, which lets a query that groups by it select the other columns.
    constraints: Option<Constraints>,
}

impl fmt::Debug for StoredTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.stored.schema, self.stored.name)
    }
}

impl StoredTable {
    pub(crate) fn new(
        stored: Arc<Stored>,
        reader: Option<RelationReader>,
        shown: Vec<usize>,
    ) -> Result<Self> {
        let schema = Arc::new(stored.arrow.project(&shown)?);
        let key = stored.primary_key().filter(|_| !stored.is_view());
        let key =
            key.and_then(|key| key.iter().map(|k| shown.iter().position(|s| s == k)).collect());
        let constraints =
            key.map(|key| Constraints::new_unverified(vec![Constraint::PrimaryKey(key)]));
        Ok(Self {
            stored,
            reader,
            indexes: Vec::new(),
            uncommitted: None,
            shown,
            schema,
            constraints,
        })
    }

    pub(super) fn under(self, uncommitted: Option<Arc<Uncommitted>>) -> Self {
        Self { uncommitted, ..self }
    }

    pub(super) fn origin(&self, column: usize) -> super::Origin {
        super::Origin::stored(&self.stored, self.shown[column])
    }

    /// These stored columns of one part of the rows. Uncommitted rows all come with the first
    /// part, unless that is a list of keys.
    pub(crate) fn read(&self, columns: &[usize], part: Part) -> BoxStream<'static, Result<Batch>> {
        let (older, columns) = (self.read_older(columns, part.clone()), columns.to_vec());
        let newer = match (&self.uncommitted, part) {
            (None, _) | (_, Part::Share { index: 1.., .. }) => return older,
            (Some(uncommitted), Part::Keys(keys)) => {
                stream::iter(uncommitted.with_keys(keys)).boxed()
            }
            (Some(uncommitted), _) => stream::iter(uncommitted.clone().rows()).boxed(),
        };
        older.chain(newer.map_ok(move |rows| rows.pick(&columns))).boxed()
    }

    /// Whole rows that include all those with these values, of which no two are equal or NULL, in
    /// the columns of a unique index.
    pub(crate) fn with_values(
        &self,
        unique: &Unique,
        values: Batch,
    ) -> BoxStream<'static, Result<Batch>> {
        let part = match self.indexes.iter().position(|index| index.0.id == unique.index) {
            Some(number) => Part::Index(
                number,
                KeyRanges { prefixes: values.columns.clone(), least: None, greatest: None },
            ),
            None => Part::Share { index: 0, of: 1, ranges: Vec::new() },
        };
        let newer = self.uncommitted.iter().flat_map(|writes| writes.with_values(unique, &values));
        let all = Vec::from_iter(0..self.stored.columns.len());
        self.read_older(&all, part).chain(stream::iter(Vec::from_iter(newer))).boxed()
    }

    /// The committed rows that no uncommitted write has replaced.
    fn read_older(&self, columns: &[usize], part: Part) -> BoxStream<'static, Result<Batch>> {
        let width = columns.len();
        let mut wanted = columns.to_vec();
        if self.uncommitted.is_some() {
            wanted.extend(&self.stored.key);
        }
        let stored = match (self.reader.clone(), part) {
            (None, _) => stream::empty().boxed(),
            (Some(reader), Part::Share { index, of, ranges }) => {
                reader.share(&wanted, ranges, (index, of))
            }
            (Some(reader), Part::Ranges(ranges)) => reader.ranges(&ranges, &wanted),
            (Some(reader), Part::Index(number, ranges)) => {
                let (index, entries) = &self.indexes[number];
                let place = |key: &usize| {
                    index.columns.iter().position(|c| *c == self.stored.columns[*key])
                };
                let key: Vec<_> = self.stored.key.iter().filter_map(place).collect();
                let rows = move |keys: RecordBatch| {
                    let (reader, wanted) = (reader.clone(), wanted.clone());
                    async move { reader.get(keys.columns(), &wanted).await }
                };
                entries.ranges(&ranges, &key).and_then(rows).boxed()
            }
            (Some(reader), Part::Keys(keys)) => {
                stream::once(async move { reader.get(&keys, &wanted).await }).boxed()
            }
        };
        let stored = stored.map_ok(Batch::from);
        let Some(uncommitted) = self.uncommitted.clone() else { return stored.boxed() };
        stored.map(move |batch| uncommitted.without_replaced(batch?, width)).boxed()
    }

    /// The parts that hold the rows which can pass the filters, and about how many rows they have.
    async fn parts(&self, filters: &[Expr], cores: usize) -> Result<(Vec<Part>, u64)> {
        let access = Access { stored: &self.stored, filters };
        if let Some(keys) = access.keys() {
            let rows = keys[0].len() as u64;
            return Ok((vec![Part::Keys(keys)], rows));
        }
        if let Some((reader, ranges)) = self.reader.as_ref().zip(access.key_ranges())
            && let Some(rows) = reader.estimate_ranges(&ranges, RangeUse::Rows).await?
        {
            return Ok((vec![Part::Ranges(ranges)], rows));
        }
        let mut through_indexes = Vec::new();
        for (number, (index, reader)) in self.indexes.iter().enumerate() {
            if let Some(ranges) = (Access { stored: index, filters }).key_ranges()
                && let Some(rows) = reader.estimate_ranges(&ranges, RangeUse::Lookups).await?
            {
                through_indexes.push((vec![Part::Index(number, ranges)], rows));
            }
        }
        if let Some(narrowest) = through_indexes.into_iter().min_by_key(|(_, rows)| *rows) {
            return Ok(narrowest);
        }
        let bytes = self.reader.as_ref().map_or(0, RelationReader::estimated_bytes);
        let (of, ranges) =
            (cores.min((bytes / BYTES_PER_PART + 1) as usize), access.column_ranges());
        let shares = (0..of).map(|index| Part::Share { index, of, ranges: ranges.clone() });
        Ok((shares.collect(), self.reader.as_ref().map_or(0, RelationReader::estimated_rows)))
    }
}

#[async_trait]
impl TableProvider for StoredTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.constraints.as_ref()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>, DataFusionError> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
        let columns: Vec<_> = match projection {
            Some(projection) => projection.iter().map(|&i| self.shown[i]).collect(),
            None => self.shown.clone(),
        };
        let schema = Arc::new(self.stored.arrow.project(&columns)?);
        let cores = state.config().target_partitions();
        let (mut parts, rows) = self.parts(filters, cores).await.map_err(external)?;
        let mut memory = None;
        if let Part::Share { ranges, .. } = parts[0].clone()
            && self.reader.as_ref().is_some_and(|reader| reader.estimated_bytes() > UNCOUNTED_BYTES)
        {
            let (of, reserved) =
                reserve_scan(&state.runtime_env().memory_pool, parts.len()).await?;
            parts =
                (0..of).map(|index| Part::Share { index, of, ranges: ranges.clone() }).collect();
            memory = Some(Arc::new(reserved));
        }
        let label = match parts[0] {
            Part::Share { .. } => format!("Scan on {self:?}"),
            Part::Ranges(_) => format!("Key range on {self:?}"),
            Part::Keys(_) => format!("Key lookup on {self:?}"),
            Part::Index(number, _) => format!("Index {} on {self:?}", self.indexes[number].0.name),
        };
        let distinct = match &self.reader {
            Some(reader) => reader.distinct_counts().await.map_err(external)?,
            None => Vec::new(),
        };
        let distinct = columns.iter().map(|column| distinct.get(*column).copied().unwrap_or(0));
        let partition = |part| -> Arc<dyn PartitionStream> {
            let (table, columns, schema) = (self.clone(), columns.clone(), schema.clone());
            Arc::new(Partition { table, columns, schema, part, memory: memory.clone() })
        };
        let partitions = parts.into_iter().map(partition).collect();
        let scan = StreamingTableExec::try_new(schema, partitions, None, [], false, limit)?;
        Ok(Arc::new(Estimated::new(scan, label, rows, distinct)))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Share {
        index: usize,
        of: usize,
        ranges: Vec<(usize, RangeInclusive<i64>)>,
    },
    Ranges(KeyRanges),
    /// Ranges of one of the table's indexes.
    Index(usize, KeyRanges),
    Keys(Vec<ArrayRef>),
}

#[derive(Debug)]
struct Partition {
    table: StoredTable,
    columns: Vec<usize>,
    schema: SchemaRef,
    part: Part,
    memory: Option<Arc<MemoryReservation>>,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (schema, memory) = (self.schema.clone(), self.memory.clone());
        let batches = self.table.read(&self.columns, self.part.clone()).map(move |batch| {
            // The stream outlives its plan.
            let _held = &memory;
            let batch = batch.map_err(external)?;
            let options = RecordBatchOptions::new().with_row_count(Some(batch.rows));
            Ok(RecordBatch::try_new_with_options(schema.clone(), batch.columns, &options)?)
        });
        let batches = Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches));
        let config = context.session_config();
        if !spills(config.options()) {
            return batches;
        }
        // A stored chunk of narrow rows is long, and an expression may make each row wide.
        let metrics = SplitMetrics::new(&Default::default(), 0);
        Box::pin(BatchSplitStream::new(batches, config.batch_size(), metrics))
    }
}

fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
