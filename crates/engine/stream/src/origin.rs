//! Traces rows back through the projections and filters before an operator, so that a row which
//! fails there can be reported whole. It lives on the call stack, and copies nothing.

use arrow::array::BooleanArray;
use noetl_pb::Column;

use crate::Change;

/// What an operator made a change from, row for row.
#[derive(Clone, Copy)]
pub struct Derivation<'a> {
    pub input: &'a Change,
    pub columns: &'a [Column],
    /// The rows of `input` that went on, unless all did.
    pub kept: Option<&'a BooleanArray>,
}

/// An unbroken series of derivations in one actor, from the last back to the first.
pub struct Origin<'a> {
    pub(crate) last: Derivation<'a>,
    pub(crate) earlier: Option<&'a Origin<'a>>,
}

impl<'a> Origin<'a> {
    /// The first derivation. `rows` become the positions of the same rows in its input.
    pub fn trace(&self, rows: &mut [usize]) -> Derivation<'a> {
        if let Some(kept) = self.last.kept {
            let is_kept = |(row, kept)| (kept == Some(true)).then_some(row);
            let positions: Vec<usize> = kept.iter().enumerate().filter_map(is_kept).collect();
            rows.iter_mut().for_each(|row| *row = positions[*row]);
        }
        self.earlier.map_or(self.last, |earlier| earlier.trace(rows))
    }
}
