//! Lays stretches of partitions out as one sheet of rows, and finds each row's frame in it.

use std::{cmp::Ordering, ops::Range};

use arrow::{
    array::{Array, ArrayRef, AsArray},
    datatypes::{Decimal128Type, Decimal256Type, i256},
};
use noetl_proto::SortKey;
use noetl_types::{Type, numeric};

use crate::{
    ordinal::{floats, ordinals},
    state::order_of,
};

const ROWS_PER_CHECKPOINT: usize = if cfg!(test) { 3 } else { 128 };
const DAY_MICROS: i128 = 86_400_000_000;

/// All that the calls need to know of the entries below a key.
#[derive(Clone, Default)]
pub(super) struct Checkpoint {
    pub(super) below: Vec<u8>,
    pub(super) rows: i64,
    pub(super) peer_groups: i64,
    /// One for each call. Empty if it carries nothing.
    pub(super) carried: Vec<Vec<u8>>,
}

/// A checkpoint in the making, before a row of the sheet.
pub(super) struct Mark {
    pub(super) stretch: usize,
    pub(super) row: usize,
    pub(super) checkpoint: Checkpoint,
}

#[derive(Default)]
pub(super) struct Sheet<'a> {
    /// One for each copy of a row.
    pub(super) entries: Vec<&'a [u8]>,
    pub(super) stretches: Vec<(Range<usize>, Option<&'a Checkpoint>)>,
    /// Each row's group of peers, and each group's rows.
    pub(super) peers_of: Vec<usize>,
    pub(super) peers: Vec<Range<usize>>,
}

impl<'a> Sheet<'a> {
    pub(super) fn push(&mut self, entry: &'a [u8], copies: i64) {
        self.entries.extend(std::iter::repeat_n(entry, copies.max(0) as usize));
    }

    pub(super) fn end_stretch(&mut self, from: Option<&'a Checkpoint>) {
        let rows = self.peers_of.len()..self.entries.len();
        for peers in self.entries[rows.clone()].chunk_by(|a, b| order_of(a) == order_of(b)) {
            let start = self.peers_of.len();
            self.peers_of.resize(start + peers.len(), self.peers.len());
            self.peers.push(start..start + peers.len());
        }
        self.stretches.push((rows, from));
    }

    /// Where to leave checkpoints: between different entries, or `between_peer_groups`.
    pub(super) fn marks(&self, between_peer_groups: bool) -> Vec<Mark> {
        let key = |row: usize| {
            if between_peer_groups { order_of(self.entries[row]) } else { self.entries[row] }
        };
        let mut marks = Vec::new();
        for (stretch, (rows, from)) in self.stretches.iter().enumerate() {
            let (rows_before, groups_before) =
                from.map_or((0, 0), |from| (from.rows, from.peer_groups));
            let mut last = rows.start;
            for row in rows.clone() {
                if row >= last + ROWS_PER_CHECKPOINT && key(row) != key(row - 1) {
                    last = row;
                    let checkpoint = Checkpoint {
                        below: key(row).to_vec(),
                        rows: rows_before + (row - rows.start) as i64,
                        peer_groups: groups_before
                            + (self.peers_of[row] - self.peers_of[rows.start]) as i64,
                        carried: Vec::new(),
                    };
                    marks.push(Mark { stretch, row, checkpoint });
                }
            }
        }
        marks
    }
}

/// The order column of a RANGE frame with an offset.
#[derive(Clone)]
pub(super) struct Axis {
    pub(super) key: SortKey,
    pub(super) of: Type,
}

enum Points {
    /// With the size of one unit of an offset.
    Exact(Vec<i256>, i256),
    Floats(Vec<f64>),
}

impl Axis {
    fn points(&self, column: &dyn Array) -> Points {
        let unit = || numeric::wide_pow10(numeric::shape(&self.of).1);
        if self.of.is_float() {
            Points::Floats(floats(column).to_vec())
        } else if let Some(values) = column.as_primitive_opt::<Decimal128Type>() {
            Points::Exact(values.values().iter().copied().map(i256::from_i128).collect(), unit())
        } else if let Some(values) = column.as_primitive_opt::<Decimal256Type>() {
            Points::Exact(values.values().to_vec(), unit())
        } else {
            let scale = if self.of == Type::Date { DAY_MICROS } else { 1 };
            let points =
                ordinals(column).iter().map(|v| i256::from_i128(i128::from(*v) * scale)).collect();
            Points::Exact(points, i256::ONE)
        }
    }

    /// Each row's value in whole units of an offset, as near as an `i64` gets.
    pub(super) fn whole_positions(&self, columns: &[ArrayRef]) -> Vec<i64> {
        let column = &columns[self.key.column as usize];
        let whole: Vec<i64> = match self.points(column) {
            Points::Floats(points) => points.iter().map(|point| point.floor() as i64).collect(),
            Points::Exact(points, unit) => {
                let [least, most] = [i64::MIN, i64::MAX].map(|limit| i256::from_i128(limit.into()));
                points
                    .iter()
                    .map(|point| (*point / unit).clamp(least, most).as_i128() as i64)
                    .collect()
            }
        };
        whole
            .into_iter()
            .enumerate()
            .map(|(row, at)| if column.is_null(row) { i64::MAX } else { at })
            .collect()
    }

    /// Whether `other` sorts before, at or after the place that is `offset` past `row`.
    fn compare(
        &self,
        column: &dyn Array,
        points: &Points,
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
        let order = match points {
            Points::Exact(points, unit) => {
                points[other].cmp(&(points[row] + i256::from_i128(offset) * *unit))
            }
            Points::Floats(points) => {
                let (other, place) = (points[other], points[row] + offset as f64);
                other.partial_cmp(&place).unwrap_or_else(|| other.is_nan().cmp(&place.is_nan()))
            }
        };
        if self.key.descending { order.reverse() } else { order }
    }
}

pub(super) enum Units {
    Rows,
    Groups,
    Range(Axis),
}

/// Negative precedes, and absent is unbounded.
pub(super) struct Frame {
    pub(super) units: Units,
    pub(super) start: Option<i64>,
    pub(super) end: Option<i64>,
}

impl Frame {
    /// Each row's frame, within its stretch. Starts and ends never fall, but may cross.
    pub(super) fn of_rows(&self, sheet: &Sheet<'_>, columns: &[ArrayRef]) -> Vec<Range<usize>> {
        let [starts, ends] = [(self.start, false), (self.end, true)]
            .map(|(offset, is_end)| self.edges(sheet, columns, offset, is_end));
        starts.into_iter().zip(ends).map(|(start, end)| start..end).collect()
    }

    fn edges(
        &self,
        sheet: &Sheet<'_>,
        columns: &[ArrayRef],
        offset: Option<i64>,
        is_end: bool,
    ) -> Vec<usize> {
        let points = match &self.units {
            Units::Range(axis) if offset.is_some() => {
                Some(axis.points(&columns[axis.key.column as usize]))
            }
            _ => None,
        };
        let mut edges = Vec::with_capacity(sheet.entries.len());
        for (rows, _) in &sheet.stretches {
            let Some(offset) = offset else {
                edges.resize(rows.end, if is_end { rows.end } else { rows.start });
                continue;
            };
            let moved =
                |from: usize| (from + usize::from(is_end)).saturating_add_signed(offset as isize);
            let mut edge = rows.start;
            for row in rows.clone() {
                if let (Units::Range(axis), Some(points)) = (&self.units, &points) {
                    let column = &columns[axis.key.column as usize];
                    let last_passed = if is_end { Ordering::Equal } else { Ordering::Less };
                    while edge < rows.end
                        && axis.compare(column, points, row, offset, edge) <= last_passed
                    {
                        edge += 1;
                    }
                } else if matches!(self.units, Units::Rows) {
                    edge = moved(row);
                } else {
                    edge = sheet
                        .peers
                        .get(moved(sheet.peers_of[row]))
                        .map_or(rows.end, |peers| peers.start);
                }
                edges.push(edge.clamp(rows.start, rows.end));
            }
        }
        edges
    }
}
