//! Two-phase aggregation. [`Partial`] combines rows by group before the exchange, and the final
//! phase merges what it emits with [`RawRows::finish`].
//!
//! An emitted row is the group columns and one `bytea`. That holds a group's saved state. Or, while
//! combining is bypassed, it holds the arguments of one input row, whose weight the row keeps.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, BinaryArray},
    buffer::OffsetBuffer,
};
use async_trait::async_trait;
use noetl_codec::RowCodec;
use noetl_core::{Error, Result};
use noetl_pb::{AggregateCall, Barrier};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};
use noetl_types::Type;

use super::calls::Calls;
use crate::{
    accumulator::argument_types,
    input_types, pick,
    state::{Groups, ValueReader},
};

const STATE: u8 = 0;
const RAW_ROW: u8 = 1;

/// Enough for the groups of most reports, and few enough to stay in the CPU's cache.
const MAX_GROUPS: usize = if cfg!(test) { 6 } else { 120_000 };
/// Sending a state costs about as much as sending this many rows.
const WORTHWHILE_REDUCTION: usize = 2;
/// After combining has failed to reduce the rows enough, this many bypass it before it is tried
/// again.
const BYPASSED_ROWS: usize = 16 * MAX_GROUPS;

/// The encoding of a bypassed row: the input columns that the calls read, each once.
pub(super) struct RawRows {
    columns: Vec<u32>,
    pub(super) types: Vec<Type>,
    /// The calls, with their columns renumbered to index `columns`.
    pub(super) calls: Vec<AggregateCall>,
    codec: RowCodec,
}

impl RawRows {
    pub(super) fn new(plan: &noetl_pb::Aggregate) -> Result<Self> {
        let (mut columns, mut types, mut calls) = (Vec::new(), Vec::new(), plan.calls.clone());
        for call in &mut calls {
            let argument_types = argument_types(call)?;
            let filter = call.filter.iter_mut().map(|column| (column, Type::Bool));
            for (column, of) in call.arguments.iter_mut().zip(argument_types).chain(filter) {
                let index =
                    columns.iter().position(|known| *known == *column).unwrap_or_else(|| {
                        columns.push(*column);
                        types.push(of);
                        columns.len() - 1
                    });
                *column = index as u32;
            }
        }
        Ok(Self { columns, codec: RowCodec::new(&types), types, calls })
    }

    /// Adds what the partial phase emitted to the groups of its rows.
    pub(super) fn finish(&self, change: &Change, groups: &[u32], calls: &mut Calls) -> Result<()> {
        let payloads = change.columns[change.columns.len() - 1].as_binary::<i32>();
        let (mut rows, mut row_groups, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for (row, group) in groups.iter().enumerate() {
            match payloads.value(row) {
                [STATE, state @ ..] => calls.merge(*group, &mut ValueReader::new(state))?,
                [RAW_ROW, arguments @ ..] => {
                    rows.push(arguments);
                    row_groups.push(*group);
                    weights.push(change.weight(row));
                }
                _ => return Err(Error::internal("the input is not a partial aggregate")),
            }
        }
        calls.update(&Change::weighted(self.codec.decode(&mut rows)?, weights), &row_groups)
    }
}

pub(crate) struct Partial {
    group_columns: Vec<u32>,
    raw_rows: RawRows,
    groups: Groups,
    calls: Calls,
    combined_rows: usize,
    rows_to_bypass: usize,
    ids: Vec<u32>,
}

impl Partial {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Aggregate) -> Result<Self> {
        let input = input_types(context, 0)?;
        Ok(Self {
            group_columns: plan.group.clone(),
            raw_rows: RawRows::new(plan)?,
            groups: Groups::new(context, &pick(&input, &plan.group), &[], None, &context.table(0)),
            calls: Calls::new(context, &plan.calls, &input, plan.append_only)?,
            combined_rows: 0,
            rows_to_bypass: 0,
            ids: Vec::new(),
        })
    }

    fn bypass(&self, change: &Change) -> Result<Change> {
        let arguments = change.pick(&self.raw_rows.columns);
        let encoder = self.raw_rows.codec.encoder(&arguments)?;
        let mut columns = change.pick(&self.group_columns);
        columns.push(payloads(change.rows, RAW_ROW, |row, out| encoder.write(row, out))?);
        Ok(change.with_columns(columns))
    }

    async fn flush(&mut self, out: &mut dyn Output) -> Result<()> {
        let groups: Vec<u32> = (0..self.groups.len() as u32).collect();
        if groups.len() > MAX_GROUPS / 2 && self.combined_rows < groups.len() * WORTHWHILE_REDUCTION
        {
            self.rows_to_bypass = BYPASSED_ROWS;
        }
        for groups in groups.chunks(BATCH_ROWS) {
            let mut columns = self.groups.columns(groups)?;
            columns
                .push(payloads(groups.len(), STATE, |row, out| self.calls.save(groups[row], out))?);
            out.emit(Change::inserts(columns, groups.len())).await?;
        }
        self.groups.clear();
        self.calls.resize(0);
        self.combined_rows = 0;
        Ok(())
    }
}

fn payloads(rows: usize, kind: u8, write: impl Fn(usize, &mut Vec<u8>)) -> Result<ArrayRef> {
    let (mut bytes, mut offsets) = (Vec::with_capacity(rows * 16), Vec::with_capacity(rows + 1));
    offsets.push(0);
    for row in 0..rows {
        bytes.push(kind);
        write(row, &mut bytes);
        offsets.push(bytes.len() as i32);
    }
    if bytes.len() > i32::MAX as usize {
        return Err(Error::exhausted("one batch of an aggregate's values takes more than 2 GB"));
    }
    Ok(Arc::new(BinaryArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), None)?))
}

#[async_trait]
impl Operator for Partial {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        if self.rows_to_bypass > 0 {
            self.rows_to_bypass = self.rows_to_bypass.saturating_sub(change.rows);
            return out.emit(self.bypass(&change)?).await;
        }
        self.groups.assign(&change.pick(&self.group_columns), change.rows, &mut self.ids)?;
        self.calls.resize(self.groups.len());
        self.calls.update(&change, &self.ids)?;
        self.combined_rows += change.rows;
        if self.groups.len() >= MAX_GROUPS {
            self.flush(out).await?;
        }
        Ok(())
    }

    async fn barrier(&mut self, _: &Barrier, _: &mut Frontier, out: &mut dyn Output) -> Result<()> {
        self.flush(out).await
    }

    fn memory_bytes(&self) -> usize {
        self.groups.memory_bytes() + self.calls.memory_bytes()
    }

    fn evict(&mut self) {
        self.groups.evict();
        self.calls.retain(&[]);
    }

    async fn spill(&mut self, out: &mut dyn Output) -> Result<()> {
        self.flush(out).await?;
        self.evict();
        Ok(())
    }
}
