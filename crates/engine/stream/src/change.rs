//! The unit of data on an edge: a batch of rows, each with a weight.

use arrow::{
    array::{
        Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions,
        UInt32Array,
    },
    buffer::ScalarBuffer,
    compute::{FilterBuilder, concat, take},
    datatypes::{Int64Type, SchemaRef},
};
use noetl_core::Result;

/// The size that operators aim for when they choose how many rows to emit at once.
pub const BATCH_ROWS: usize = 8192;

/// Rows to insert and retract, in order. Columns go by position; their names mean nothing.
#[derive(Clone, Debug)]
pub struct Change {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
    /// Absent when every weight is +1. No weight is 0.
    pub weights: Option<ScalarBuffer<i64>>,
}

impl Change {
    pub fn inserts(columns: Vec<ArrayRef>, rows: usize) -> Self {
        debug_assert!(columns.iter().all(|column| column.len() == rows));
        Self { columns, rows, weights: None }
    }

    pub fn weighted(columns: Vec<ArrayRef>, weights: Vec<i64>) -> Self {
        let inserts = Self::inserts(columns, weights.len());
        if weights.iter().all(|weight| *weight == 1) {
            return inserts;
        }
        Self { weights: Some(weights.into()), ..inserts }
    }

    pub fn from_batch(batch: RecordBatch) -> Self {
        let (_, columns, rows) = batch.into_parts();
        Self::inserts(columns, rows)
    }

    /// The rows without their weights.
    pub fn to_batch(&self, schema: &SchemaRef) -> Result<RecordBatch> {
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        Ok(RecordBatch::try_new_with_options(schema.clone(), self.columns.clone(), &options)?)
    }

    #[inline]
    pub fn weight(&self, row: usize) -> i64 {
        self.weights.as_ref().map_or(1, |weights| weights[row])
    }

    /// The same rows and weights under other columns.
    pub fn with_columns(&self, columns: Vec<ArrayRef>) -> Self {
        Self { columns, rows: self.rows, weights: self.weights.clone() }
    }

    pub fn pick(&self, indices: &[u32]) -> Vec<ArrayRef> {
        indices.iter().map(|index| self.columns[*index as usize].clone()).collect()
    }

    pub fn negated(&self) -> Self {
        Self::weighted(self.columns.clone(), (0..self.rows).map(|row| -self.weight(row)).collect())
    }

    pub fn slice(&self, offset: usize, rows: usize) -> Self {
        Self {
            columns: self.columns.iter().map(|column| column.slice(offset, rows)).collect(),
            rows,
            weights: self.weights.as_ref().map(|weights| weights.slice(offset, rows)),
        }
    }

    /// The rows of several changes, in order. There must be one at least, and all of the same types.
    pub fn concat(mut parts: Vec<Self>) -> Result<Self> {
        if parts.len() == 1 {
            return Ok(parts.swap_remove(0));
        }
        let columns = (0..parts[0].columns.len()).map(|column| {
            concat(&parts.iter().map(|part| part.columns[column].as_ref()).collect::<Vec<_>>())
        });
        let weights = parts.iter().flat_map(|part| (0..part.rows).map(|row| part.weight(row)));
        Ok(Self::weighted(columns.collect::<Result<_, _>>()?, weights.collect()))
    }

    /// Keeps the rows where `keep` is true, and not NULL.
    pub fn filter(&self, keep: &BooleanArray) -> Result<Self> {
        let mut builder = FilterBuilder::new(keep);
        if self.columns.len() > 1 {
            builder = builder.optimize();
        }
        let predicate = builder.build();
        self.select(predicate.count(), |column| Ok(predicate.filter(column)?))
    }

    pub fn take(&self, rows: &UInt32Array) -> Result<Self> {
        self.select(rows.len(), |column| Ok(take(column, rows, None)?))
    }

    /// The bytes that these rows take, not counting the rest of a buffer that they are a slice of.
    pub fn memory_bytes(&self) -> usize {
        let bytes = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(0);
        self.columns.iter().map(bytes).sum::<usize>()
            + self.weights.as_ref().map_or(0, |w| w.len() * 8)
    }

    fn select(&self, rows: usize, of: impl Fn(&dyn Array) -> Result<ArrayRef>) -> Result<Self> {
        let columns = self.columns.iter().map(|column| of(column)).collect::<Result<_>>()?;
        let weights = match &self.weights {
            Some(weights) => {
                let selected = of(&Int64Array::new(weights.clone(), None))?;
                Some(selected.as_primitive::<Int64Type>().values().clone())
            }
            None => None,
        };
        Ok(Self { columns, rows, weights })
    }
}
