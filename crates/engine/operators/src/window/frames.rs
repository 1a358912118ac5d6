//! Concatenates ranges of partitions into one batch of rows, and finds each row's frame in it.
//! *Peers* are rows with equal ORDER BY values.

use std::{cmp::Ordering, ops::Range};

use arrow::{
    array::{Array, ArrayRef, AsArray},
    datatypes::{Decimal128Type, Decimal256Type, i256},
};
use noetl_pb::SortKey;
use noetl_types::{Type, numeric};

use crate::{
    ordinal::{floats, ordinals},
    state::order_of,
};

const ROWS_PER_SUMMARY: usize = if cfg!(test) { 3 } else { 128 };
const DAY_MICROS: i128 = 86_400_000_000;

/// Summarises a partition's entries below the key `below`, so that functions that run from the
/// partition's start can resume there.
#[derive(Clone, Default)]
pub(super) struct PrefixSummary {
    pub(super) below: Vec<u8>,
    pub(super) rows: i64,
    /// The groups of peers that end below the key, and how many of the rows are in none of them.
    pub(super) peer_groups: i64,
    pub(super) open_peers: i64,
    /// Each function's running state, or empty if it needs none.
    pub(super) carried: Vec<Vec<u8>>,
}

/// A summary being built, of everything before one row of a [`RangeBatch`].
pub(super) struct SummaryPoint {
    pub(super) range: usize,
    pub(super) row: usize,
    pub(super) summary: PrefixSummary,
}

/// The rows of several partition ranges, end to end, so that a function is computed over all at
/// once.
#[derive(Default)]
pub(super) struct RangeBatch<'a> {
    /// One for each copy of a row.
    pub(super) entries: Vec<&'a [u8]>,
    /// Each range's rows in `entries`, with the summary of the rows before it, if it resumes from
    /// one.
    pub(super) ranges: Vec<(Range<usize>, Option<&'a PrefixSummary>)>,
    /// Each row's group of peers, and each group's rows.
    pub(super) peers_of: Vec<usize>,
    pub(super) peers: Vec<Range<usize>>,
    /// For a lone range that ends before its partition: what each function needs to know of the rest.
    pub(super) after: &'a [Vec<u8>],
    /// For a lone range that ends among peers: each function's state at the last of them.
    pub(super) through_peers: &'a [Vec<u8>],
}

impl<'a> RangeBatch<'a> {
    pub(super) fn push(&mut self, entry: &'a [u8], copies: i64) {
        self.entries.extend(std::iter::repeat_n(entry, copies.max(0) as usize));
    }

    pub(super) fn end_range(&mut self, from: Option<&'a PrefixSummary>) {
        let rows = self.peers_of.len()..self.entries.len();
        for peers in self.entries[rows.clone()].chunk_by(|a, b| order_of(a) == order_of(b)) {
            let start = self.peers_of.len();
            self.peers_of.resize(start + peers.len(), self.peers.len());
            self.peers.push(start..start + peers.len());
        }
        self.ranges.push((rows, from));
    }

    /// Picks where to leave summaries: about every `ROWS_PER_SUMMARY` rows, but never between
    /// copies of a row, nor between peers if `between_peer_groups`.
    pub(super) fn summary_points(&self, between_peer_groups: bool) -> Vec<SummaryPoint> {
        let key = |row: usize| {
            if between_peer_groups { order_of(self.entries[row]) } else { self.entries[row] }
        };
        let mut summary_points = Vec::new();
        for (range, (rows, from)) in self.ranges.iter().enumerate() {
            let (rows_before, groups_before) =
                from.map_or((0, 0), |from| (from.rows, from.peer_groups));
            let mut last = rows.start;
            for row in rows.clone() {
                if row >= last + ROWS_PER_SUMMARY && key(row) != key(row - 1) {
                    last = row;
                    let first_peer = self.peers[self.peers_of[row]].start;
                    let earlier_peers = from.filter(|_| first_peer == rows.start);
                    let summary = PrefixSummary {
                        open_peers: (row - first_peer) as i64
                            + earlier_peers.map_or(0, |from| from.open_peers),
                        below: key(row).to_vec(),
                        rows: rows_before + (row - rows.start) as i64,
                        peer_groups: groups_before
                            + (self.peers_of[row] - self.peers_of[rows.start]) as i64,
                        carried: Vec::new(),
                    };
                    summary_points.push(SummaryPoint { range, row, summary });
                }
            }
        }
        summary_points
    }
}

/// The order column of a RANGE frame with an offset.
#[derive(Clone)]
pub(super) struct RangeColumn {
    pub(super) key: SortKey,
    pub(super) of: Type,
}

enum RangeValues {
    /// Scaled integers, with the value that an offset of 1 has at that scale.
    Exact(Vec<i256>, i256),
    Floats(Vec<f64>),
}

impl RangeColumn {
    fn range_values(&self, column: &dyn Array) -> RangeValues {
        let unit = || numeric::wide_pow10(numeric::shape(&self.of).1);
        if self.of.is_float() {
            RangeValues::Floats(floats(column).to_vec())
        } else if let Some(values) = column.as_primitive_opt::<Decimal128Type>() {
            RangeValues::Exact(
                values.values().iter().copied().map(i256::from_i128).collect(),
                unit(),
            )
        } else if let Some(values) = column.as_primitive_opt::<Decimal256Type>() {
            RangeValues::Exact(values.values().to_vec(), unit())
        } else {
            let scale = if self.of == Type::Date { DAY_MICROS } else { 1 };
            let range_values =
                ordinals(column).iter().map(|v| i256::from_i128(i128::from(*v) * scale)).collect();
            RangeValues::Exact(range_values, i256::ONE)
        }
    }

    /// Each row's *position*: its value in whole units of a frame's offset, clamped to an `i64`.
    pub(super) fn whole_positions(&self, columns: &[ArrayRef]) -> Vec<i64> {
        let column = &columns[self.key.column as usize];
        let whole: Vec<i64> = match self.range_values(column) {
            RangeValues::Floats(range_values) => {
                range_values.iter().map(|value| value.floor() as i64).collect()
            }
            RangeValues::Exact(range_values, unit) => {
                let [least, most] = [i64::MIN, i64::MAX].map(|limit| i256::from_i128(limit.into()));
                range_values
                    .iter()
                    .map(|value| (*value / unit).clamp(least, most).as_i128() as i64)
                    .collect()
            }
        };
        whole
            .into_iter()
            .enumerate()
            .map(|(row, at)| if column.is_null(row) { i64::MAX } else { at })
            .collect()
    }

    /// Whether row `other` sorts before, at or after the value that is `offset` past that of `row`.
    fn compare(
        &self,
        column: &dyn Array,
        range_values: &RangeValues,
        row: usize,
        offset: i64,
        other: usize,
    ) -> Ordering {
        let (null, other_null) = (column.is_null(row), column.is_null(other));
        if null || other_null {
            return if self.key.nulls_first {
                null.cmp(&other_null)
            } else {
                other_null.cmp(&null)
            };
        }
        let offset = if self.key.descending { -i128::from(offset) } else { offset.into() };
        let order = match range_values {
            RangeValues::Exact(range_values, unit) => {
                range_values[other].cmp(&(range_values[row] + i256::from_i128(offset) * *unit))
            }
            RangeValues::Floats(range_values) => {
                let (other, bound) = (range_values[other], range_values[row] + offset as f64);
                other.partial_cmp(&bound).unwrap_or_else(|| other.is_nan().cmp(&bound.is_nan()))
            }
        };
        if self.key.descending { order.reverse() } else { order }
    }
}

pub(super) enum Units {
    Rows,
    Groups,
    Range(RangeColumn),
}

/// A window frame. A negative bound is PRECEDING, a positive one FOLLOWING, and `None` UNBOUNDED.
pub(super) struct Frame {
    pub(super) units: Units,
    pub(super) start: Option<i64>,
    pub(super) end: Option<i64>,
}

impl Frame {
    /// Each row's frame, clamped to its range. Starts and ends never decrease, but a start may be
    /// past its end, for an empty frame.
    pub(super) fn of_rows(
        &self,
        batch: &RangeBatch<'_>,
        columns: &[ArrayRef],
    ) -> Vec<Range<usize>> {
        let [starts, ends] = [(self.start, false), (self.end, true)]
            .map(|(offset, is_end)| self.edges(batch, columns, offset, is_end));
        starts.into_iter().zip(ends).map(|(start, end)| start..end).collect()
    }

    fn edges(
        &self,
        batch: &RangeBatch<'_>,
        columns: &[ArrayRef],
        offset: Option<i64>,
        is_end: bool,
    ) -> Vec<usize> {
        let range_values = match &self.units {
            Units::Range(range_column) if offset.is_some() => {
                Some(range_column.range_values(&columns[range_column.key.column as usize]))
            }
            _ => None,
        };
        let mut edges = Vec::with_capacity(batch.entries.len());
        for (rows, _) in &batch.ranges {
            let Some(offset) = offset else {
                edges.resize(rows.end, if is_end { rows.end } else { rows.start });
                continue;
            };
            let moved =
                |from: usize| (from + usize::from(is_end)).saturating_add_signed(offset as isize);
            let mut edge = rows.start;
            for row in rows.clone() {
                if let (Units::Range(range_column), Some(range_values)) =
                    (&self.units, &range_values)
                {
                    let column = &columns[range_column.key.column as usize];
                    let last_passed = if is_end { Ordering::Equal } else { Ordering::Less };
                    while edge < rows.end
                        && range_column.compare(column, range_values, row, offset, edge)
                            <= last_passed
                    {
                        edge += 1;
                    }
                } else if matches!(self.units, Units::Rows) {
                    edge = moved(row);
                } else {
                    edge = batch
                        .peers
                        .get(moved(batch.peers_of[row]))
                        .map_or(rows.end, |peers| peers.start);
                }
                edges.push(edge.clamp(rows.start, rows.end));
            }
        }
        edges
    }
}
