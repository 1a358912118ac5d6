//! A stored relation as a DataFusion table. It reads only the columns that a query uses, and only
//! the rows whose keys a filter lists.

use std::{collections::HashSet, fmt, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch, RecordBatchOptions},
    datatypes::SchemaRef,
};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{Constraint, Constraints, DataFusionError, ScalarValue},
    datasource::TableType,
    execution::{SendableRecordBatchStream, TaskContext},
    logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown},
    physical_plan::{
        ExecutionPlan,
        stream::RecordBatchStreamAdapter,
        streaming::{PartitionStream, StreamingTableExec},
    },
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_core::{Error, MB, Result};
use noetl_tables::RelationReader;

use super::Batch;
use crate::{catalog::Stored, write::Uncommitted};

/// With more keys than this, a scan is as good.
const MAX_KEYS: usize = 100_000;
/// A scan gets one more thread for each of these.
const BYTES_PER_PART: u64 = 4 * MB;

#[derive(Clone)]
pub(crate) struct StoredTable {
    stored: Arc<Stored>,
    /// `None` until its pipeline has committed something.
    reader: Option<RelationReader>,
    /// Earlier writes that a statement which writes the table must see.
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
        uncommitted: Option<Arc<Uncommitted>>,
        shown: Vec<usize>,
    ) -> Result<Self> {
        let schema = Arc::new(stored.arrow.project(&shown)?);
        let key = stored.primary_key().filter(|_| !stored.is_view());
        let key =
            key.and_then(|key| key.iter().map(|k| shown.iter().position(|s| s == k)).collect());
        let constraints =
            key.map(|key| Constraints::new_unverified(vec![Constraint::PrimaryKey(key)]));
        Ok(Self { stored, reader, uncommitted, shown, schema, constraints })
    }

    /// These stored columns of one part of the rows, or of the rows with these keys. Uncommitted
    /// rows all come with part 0, whatever their keys.
    pub(crate) fn read(&self, columns: &[usize], part: Part) -> BoxStream<'static, Result<Batch>> {
        let width = columns.len();
        let mut wanted = columns.to_vec();
        if self.uncommitted.is_some() {
            wanted.extend(&self.stored.key);
        }
        let first = matches!(part, Part::Keys(_) | Part::Share { index: 0, .. });
        let stored = match (self.reader.clone(), part) {
            (None, _) => stream::empty().boxed(),
            (Some(reader), Part::Share { index, of }) => reader.scan(&wanted, index, of),
            (Some(reader), Part::Keys(keys)) => {
                stream::once(async move { reader.get(&keys, &wanted).await }).boxed()
            }
        };
        let stored = stored.map_ok(Batch::from);
        let Some(uncommitted) = self.uncommitted.clone() else { return stored.boxed() };
        let newer = if first { uncommitted.rows(columns) } else { Vec::new() };
        let older = stored.map(move |batch| uncommitted.without_replaced(batch?, width));
        older.chain(stream::iter(newer).map(Ok)).boxed()
    }

    /// Every key that can pass the filters, if they allow only a few.
    fn keys(&self, filters: &[Expr]) -> Option<Vec<ArrayRef>> {
        let mut lists = Vec::new();
        for &column in self.stored.primary_key()? {
            let field = self.stored.arrow.field(column);
            let values = filters.iter().find_map(|filter| {
                let mut values = HashSet::new();
                allowed_values(filter, field.name(), &mut values)?;
                values.iter().all(|value| value.data_type() == *field.data_type()).then_some(values)
            })?;
            lists.push(Vec::from_iter(values));
        }
        let count = lists.iter().try_fold(1, |count: usize, list| count.checked_mul(list.len()));
        let count = count.filter(|count| (1..=MAX_KEYS).contains(count))?;
        let mut stride = 1;
        let combinations = lists.iter().map(|list| {
            let values = (0..count).map(|row| list[row / stride % list.len()].clone());
            let column = ScalarValue::iter_to_array(values).ok();
            stride *= list.len();
            column
        });
        combinations.collect()
    }
}

/// Collects the values of a filter that says only that `name` is one of them.
fn allowed_values(filter: &Expr, name: &str, values: &mut HashSet<ScalarValue>) -> Option<()> {
    let is_column = |expr: &Expr| matches!(expr, Expr::Column(column) if column.name == name);
    // Floats are left out: two of them can be one key.
    let mut add = |expr: &Expr| {
        let value = expr.as_literal().filter(|value| !value.data_type().is_floating())?;
        values.insert(value.clone());
        Some(())
    };
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::Eq if is_column(left) => add(right),
            Operator::Eq if is_column(right) => add(left),
            Operator::Or => {
                allowed_values(left, name, values)?;
                allowed_values(right, name, values)
            }
            _ => None,
        },
        Expr::InList(list) if !list.negated && is_column(&list.expr) => {
            list.list.iter().try_for_each(add)
        }
        _ => None,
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
        let columns = match projection {
            Some(projection) => projection.iter().map(|&i| self.shown[i]).collect(),
            None => self.shown.clone(),
        };
        let schema = Arc::new(self.stored.arrow.project(&columns)?);
        let parts = match self.keys(filters) {
            Some(keys) => vec![Part::Keys(keys)],
            None => {
                let bytes = self.reader.as_ref().map_or(0, RelationReader::estimated_bytes);
                let of = (bytes / BYTES_PER_PART + 1) as usize;
                let of = of.min(state.config().target_partitions());
                (0..of).map(|index| Part::Share { index, of }).collect()
            }
        };
        let partition = |part| -> Arc<dyn PartitionStream> {
            let (table, columns, schema) = (self.clone(), columns.clone(), schema.clone());
            Arc::new(Partition { table, columns, schema, part })
        };
        let partitions = parts.into_iter().map(partition).collect();
        Ok(Arc::new(StreamingTableExec::try_new(schema, partitions, None, [], false, limit)?))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Share { index: usize, of: usize },
    Keys(Vec<ArrayRef>),
}

#[derive(Debug)]
struct Partition {
    table: StoredTable,
    columns: Vec<usize>,
    schema: SchemaRef,
    part: Part,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches = self.table.read(&self.columns, self.part.clone()).map(move |batch| {
            let batch = batch.map_err(external)?;
            let options = RecordBatchOptions::new().with_row_count(Some(batch.rows));
            Ok(RecordBatch::try_new_with_options(schema.clone(), batch.columns, &options)?)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
