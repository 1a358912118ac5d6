//! Which columns a join stores, and which rows and columns each kind of join emits.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, new_null_array},
    buffer::BooleanBuffer,
};
use noetl_core::Result;
use noetl_pb::{Expr, expr, join::Kind};
use noetl_stream::{Change, OperatorContext, Output};
use noetl_types::Type;

use super::{LEFT, RIGHT};
use crate::{expression::Expression, pick, stateless::multiply};

#[derive(Clone, Copy)]
enum OutputColumn {
    /// A side, and an index into its stored columns.
    Column(usize, usize),
    /// A mark join's extra column: whether the left row has a match.
    Mark,
}

pub(super) struct JoinLayout {
    kind: Kind,
    /// For each side, the input columns that the output, the condition or expiry need.
    pub(super) stored: [Vec<u32>; 2],
    pub(super) stored_types: [Vec<Type>; 2],
    output: Vec<OutputColumn>,
    /// The join condition beyond equal keys. It reads the stored columns of the left, then of the
    /// right.
    condition: Option<Expression>,
}

impl JoinLayout {
    pub(super) fn new(
        context: &OperatorContext,
        plan: &noetl_pb::Join,
        types: &[Vec<Type>; 2],
    ) -> Result<Self> {
        let kind = plan.kind();
        let left_width = types[LEFT].len() as u32;
        let is_mark = |column: u32| kind == Kind::Mark && column == left_width;
        let mut condition = plan.condition.clone();
        let mut used: Vec<u32> =
            plan.output.iter().copied().filter(|column| !is_mark(*column)).collect();
        used.extend(plan.left_expire.as_ref().map(|bound| bound.column));
        used.extend(plan.right_expire.as_ref().map(|bound| left_width + bound.column));
        if let Some(condition) = &mut condition {
            visit_columns(condition, &mut |column| used.push(*column));
        }
        used.sort_unstable();
        used.dedup();

        let position = |column: u32| used.partition_point(|used| *used < column);
        if let Some(condition) = &mut condition {
            visit_columns(condition, &mut |column| *column = position(*column) as u32);
        }
        let (left, right) = used.split_at(position(left_width));
        let source = |column: &u32| match *column {
            column if is_mark(column) => OutputColumn::Mark,
            column if column < left_width => OutputColumn::Column(LEFT, position(column)),
            column => OutputColumn::Column(RIGHT, position(column) - left.len()),
        };
        let stored = [left.to_vec(), right.iter().map(|column| column - left_width).collect()];
        Ok(Self {
            kind,
            stored_types: [LEFT, RIGHT].map(|side| pick(&types[side], &stored[side])),
            stored,
            output: plan.output.iter().map(source).collect(),
            condition: condition
                .map(|condition| Expression::new(context, &condition))
                .transpose()?,
        })
    }

    pub(super) fn has_condition(&self) -> bool {
        self.condition.is_some()
    }

    pub(super) fn emits_pairs(&self) -> bool {
        matches!(self.kind, Kind::Inner | Kind::Left | Kind::Right | Kind::Full)
    }

    pub(super) fn counts_matches(&self) -> bool {
        self.kind != Kind::Inner
    }

    /// Whether a row of this side is emitted without a partner's columns, given whether it has a
    /// match.
    #[inline]
    pub(super) fn emits_unpaired(&self, side: usize, matched: bool) -> bool {
        match self.kind {
            Kind::Inner => false,
            Kind::Left | Kind::Anti => side == LEFT && !matched,
            Kind::Right => side == RIGHT && !matched,
            Kind::Full => !matched,
            Kind::Semi => side == LEFT && matched,
            Kind::Mark => side == LEFT,
        }
    }

    pub(super) fn is_outer(&self, side: usize) -> bool {
        self.emits_unpaired(side, false) || self.emits_unpaired(side, true)
    }

    /// The output for stored rows of one side, without partners.
    pub(super) fn unpaired(&self, side: usize, rows: &Change, matched: bool) -> Change {
        let column = |source: &OutputColumn| match *source {
            OutputColumn::Column(of, position) if of == side => rows.columns[position].clone(),
            OutputColumn::Column(of, position) => {
                new_null_array(&self.stored_types[of][position].arrow(), rows.rows)
            }
            OutputColumn::Mark => Arc::new(BooleanArray::from(vec![matched; rows.rows])),
        };
        rows.with_columns(self.output.iter().map(column).collect())
    }

    /// Pairs each of the change's `rows` with the row of `others` at the same index. Returns the
    /// output, and which pairs meet the condition, if there is one.
    pub(super) fn pairs(
        &self,
        side: usize,
        change: &Change,
        rows: &[u32],
        others: Change,
    ) -> Result<(Change, Option<BooleanBuffer>)> {
        let own = match rows.iter().copied().eq(rows[0]..rows[0] + rows.len() as u32) {
            true => change.slice(rows[0] as usize, rows.len()),
            false => change.take(&rows.to_vec().into())?,
        };
        let columns = match side {
            LEFT => [&own.columns[..], &others.columns].concat(),
            _ => [&others.columns[..], &own.columns].concat(),
        };
        let pairs = match &others.weights {
            None => own.with_columns(columns),
            Some(counts) => {
                let weights =
                    counts.iter().enumerate().map(|(row, count)| multiply(own.weight(row), *count));
                Change::weighted(columns, weights.collect::<Result<_>>()?)
            }
        };
        let passed = self
            .condition
            .as_ref()
            .map(|condition| condition.evaluate(&pairs, None))
            .transpose()?;
        let passed = passed.map(|passed| match passed.nulls() {
            Some(valid) => passed.as_boolean().values() & valid.inner(),
            None => passed.as_boolean().values().clone(),
        });
        if !self.emits_pairs() {
            return Ok((Change::inserts(Vec::new(), 0), passed));
        }
        let columns = self.output.iter().filter_map(|source| match *source {
            OutputColumn::Column(of, position) => {
                Some(pairs.columns[of * self.stored[LEFT].len() + position].clone())
            }
            OutputColumn::Mark => None,
        });
        let output = pairs.with_columns(columns.collect());
        Ok(match passed {
            Some(passed) => (output.filter(&passed.clone().into())?, Some(passed)),
            None => (output, None),
        })
    }
}

fn visit_columns(expr: &mut Expr, visit: &mut dyn FnMut(&mut u32)) {
    match &mut expr.kind {
        Some(expr::Kind::Column(column)) => visit(column),
        Some(expr::Kind::Call(call)) => {
            call.arguments.iter_mut().for_each(|e| visit_columns(e, visit))
        }
        _ => {}
    }
}

/// Collects the rows of one side that the kind of join emits without a partner.
pub(super) struct UnpairedRows<'a> {
    layout: &'a JoinLayout,
    side: usize,
    /// Rows and their weights: the unmatched, then the matched.
    lists: [(Vec<u32>, Vec<i64>); 2],
}

impl<'a> UnpairedRows<'a> {
    pub(super) fn new(layout: &'a JoinLayout, side: usize) -> Self {
        Self { layout, side, lists: Default::default() }
    }

    #[inline]
    pub(super) fn push(&mut self, row: u32, matched: bool, weight: i64) {
        if self.layout.emits_unpaired(self.side, matched) {
            let (rows, weights) = &mut self.lists[usize::from(matched)];
            rows.push(row);
            weights.push(weight);
        }
    }

    pub(super) async fn emit(
        self,
        columns: &(dyn Fn(&[u32]) -> Result<Vec<ArrayRef>> + Sync),
        batch_rows: usize,
        out: &mut dyn Output,
    ) -> Result<()> {
        for (matched, (rows, weights)) in [false, true].into_iter().zip(&self.lists) {
            for (rows, weights) in rows.chunks(batch_rows).zip(weights.chunks(batch_rows)) {
                let rows = Change::weighted(columns(rows)?, weights.to_vec());
                out.emit(self.layout.unpaired(self.side, &rows, matched)).await?;
            }
        }
        Ok(())
    }
}
