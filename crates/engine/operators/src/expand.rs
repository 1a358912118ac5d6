//! Operators that turn one row into several.

use arrow::{
    array::{Array, AsArray, Int64Array, UInt32Array},
    compute::take,
};
use async_trait::async_trait;
use noetl_core::{Error, Result};
use noetl_stream::{Change, Operator, OperatorContext, Output};
use noetl_types::Type;

use crate::{
    batching::{rows_per_batch, widest_row},
    expression::OnError,
    ordinal::{from_ordinals, is_timestamp, ordinals},
};

/// `HOP`: repeats a row for each time window that holds it. Windows start at multiples of the slide
/// since 1970. A row whose time is NULL is in none.
pub(crate) struct Hop {
    plan: noetl_pb::Hop,
    time_type: Type,
    on_error: OnError,
}

impl Hop {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Hop) -> Result<Self> {
        let time_type = crate::input_types(context, 0)?.swap_remove(plan.time_column as usize);
        if !is_timestamp(&time_type) || plan.slide_micros <= 0 || plan.size_micros <= 0 {
            return Err(Error::invalid("HOP needs a timestamp, and a positive slide and size"));
        }
        Ok(Self { plan: *plan, time_type, on_error: OnError::new(context) })
    }

    fn windows(&self, change: &Change, rows: Vec<u32>, starts: Vec<i64>) -> Result<Change> {
        let unchanged = rows.iter().copied().eq(0..change.rows as u32);
        let mut windows = if unchanged { change.clone() } else { change.take(&rows.into())? };
        let ends = starts.iter().map(|start| start + self.plan.size_micros).collect::<Vec<_>>();
        for bound in [starts, ends] {
            windows.columns.push(from_ordinals(Int64Array::from(bound), &self.time_type)?);
        }
        Ok(windows)
    }
}

#[async_trait]
impl Operator for Hop {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let noetl_pb::Hop { time_column, slide_micros: slide, size_micros: size } = self.plan;
        let column = &change.columns[time_column as usize];
        let nulls = column.nulls();
        let margin = size.saturating_add(slide);
        let batch_rows = rows_per_batch(widest_row(&change.columns));
        let (mut rows, mut starts) =
            (Vec::with_capacity(change.rows), Vec::with_capacity(change.rows));
        for (row, time) in ordinals(column).iter().copied().enumerate() {
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                continue;
            }
            if time.checked_sub(margin).is_none() || time.checked_add(margin).is_none() {
                let error = Error::failed("timestamp out of range").with_sqlstate("22008");
                self.on_error.rows_failed(vec![(row, error)], &change, out.origin())?;
                continue;
            }
            let mut start = time - time.rem_euclid(slide);
            while start > time - size {
                rows.push(row as u32);
                starts.push(start);
                start -= slide;
                if rows.len() == batch_rows {
                    let rows = std::mem::replace(&mut rows, Vec::with_capacity(batch_rows));
                    let starts = std::mem::replace(&mut starts, Vec::with_capacity(batch_rows));
                    out.emit(self.windows(&change, rows, starts)?).await?;
                }
            }
        }
        out.emit(self.windows(&change, rows, starts)?).await
    }
}

pub(crate) struct Unnest {
    columns: Vec<u32>,
}

impl Unnest {
    pub(crate) fn new(plan: &noetl_pb::Unnest) -> Self {
        Self { columns: plan.columns.clone() }
    }

    /// The output for these pairs of an input row and a position in its arrays.
    fn elements(&self, change: &Change, pairs: &[(u32, usize)]) -> Result<Change> {
        let rows = UInt32Array::from_iter_values(pairs.iter().map(|pair| pair.0));
        let mut output = change.with_columns(Vec::new()).take(&rows)?;
        for (index, column) in change.columns.iter().enumerate() {
            if !self.columns.contains(&(index as u32)) {
                output.columns.push(take(column, &rows, None)?);
                continue;
            }
            let lists = column.as_list::<i32>();
            let element = |&(row, position): &(u32, usize)| {
                let first = lists.value_offsets()[row as usize] as usize;
                (position < length(column, row as usize)).then_some((first + position) as u32)
            };
            let elements: UInt32Array = pairs.iter().map(element).collect();
            output.columns.push(take(lists.values(), &elements, None)?);
        }
        Ok(output)
    }
}

fn length(lists: &dyn Array, row: usize) -> usize {
    if lists.is_null(row) { 0 } else { lists.as_list::<i32>().value_length(row) as usize }
}

#[async_trait]
impl Operator for Unnest {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let lists = change.pick(&self.columns);
        let repeated =
            (0..).zip(&change.columns).filter(|(index, _)| !self.columns.contains(index));
        let batch_rows = rows_per_batch(widest_row(repeated.map(|(_, column)| column)));
        let mut pairs = Vec::new();
        for row in 0..change.rows {
            let longest = lists.iter().map(|lists| length(lists, row)).max().unwrap_or(0);
            for position in 0..longest {
                pairs.push((row as u32, position));
                if pairs.len() == batch_rows {
                    out.emit(self.elements(&change, &pairs)?).await?;
                    pairs.clear();
                }
            }
        }
        out.emit(self.elements(&change, &pairs)?).await
    }
}
