//! Gathers encoded rows, and emits them as batches of a bounded size.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use noetl_codec::Rows;
use noetl_core::Result;
use noetl_state::BATCH_BYTES;
use noetl_stream::{BATCH_ROWS, Change, Output};

type Decode<'a> = dyn Fn(&mut [&[u8]]) -> Result<Vec<ArrayRef>> + Sync + 'a;

#[derive(Default)]
pub(crate) struct OutputBuffer {
    rows: Rows,
    weights: Vec<i64>,
    /// Each row's rank, emitted as an extra last column. Empty if there are no ranks.
    ranks: Vec<i64>,
}

impl OutputBuffer {
    pub(crate) fn len(&self) -> usize {
        self.weights.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, row: &[u8], rank: Option<i64>, weight: i64) {
        if weight != 0 {
            self.rows.push(row);
            self.weights.push(weight);
            self.ranks.extend(rank);
        }
    }

    pub(crate) async fn flush(&mut self, decode: &Decode<'_>, out: &mut dyn Output) -> Result<()> {
        let mut start = 0;
        if self.len() == 0 {
            // It goes nowhere, but lets the actor yield or be stopped.
            return out.emit(Change::inserts(Vec::new(), 0)).await;
        }
        while start < self.len() {
            let (mut rows, mut bytes) = (Vec::with_capacity(BATCH_ROWS.min(self.len())), 0);
            while start + rows.len() < self.len() && rows.len() < BATCH_ROWS && bytes < BATCH_BYTES
            {
                rows.push(self.rows.get(start + rows.len()));
                bytes += rows[rows.len() - 1].len();
            }
            let range = start..start + rows.len();
            start = range.end;
            let mut columns = decode(&mut rows)?;
            if let Some(ranks) = self.ranks.get(range.clone()) {
                columns.push(Arc::new(Int64Array::from(ranks.to_vec())));
            }
            out.emit(Change::weighted(columns, self.weights[range].to_vec())).await?;
        }
        self.rows.clear();
        self.weights.clear();
        self.ranks.clear();
        Ok(())
    }
}
