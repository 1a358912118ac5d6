//! Finds which rows of a partition must be computed again after a change.

use arrow::array::ArrayRef;

use super::{
    PartitionRange,
    call::WindowFunction,
    frames::{PrefixSummary, RangeColumn, Units},
};
use crate::state::{Bag, DeltaSlice, Position, order_of, row_of};

const POSITION_BYTES: usize = 8;

/// How far any function's frame extends from the current row, in either direction.
#[derive(Clone, Default)]
pub(super) struct FrameExtent {
    rows: u64,
    /// Groups of peers beyond the row's own.
    peer_groups: Option<u64>,
    /// The largest RANGE offset. If there is one, each entry's row ends with its position in the
    /// order column; see [`RangeColumn::whole_positions`].
    distance: Option<(u64, RangeColumn)>,
    /// Some function sees every earlier row.
    pub(super) running: bool,
    /// Some function sees every later row, or sees every earlier row and cannot resume from a
    /// summary.
    pub(super) whole: bool,
    /// Some function's one result has every earlier row in it, or every later one.
    lists_all: bool,
    /// Some function needs all of a row's peers at hand.
    holds_peers: bool,
    pub(super) splits_peers: bool,
}

impl FrameExtent {
    pub(super) fn new(calls: &[WindowFunction]) -> Self {
        let mut extent = Self::default();
        for call in calls {
            let frame = &call.frame;
            let furthest =
                [frame.start, frame.end].into_iter().flatten().map(i64::unsigned_abs).max();
            let furthest = furthest.unwrap_or(0);
            match &frame.units {
                Units::Rows => extent.rows = extent.rows.max(furthest),
                Units::Groups => extent.peer_groups = extent.peer_groups.max(Some(furthest)),
                Units::Range(range_column) => {
                    let known = extent.distance.as_ref().map_or(0, |(distance, _)| *distance);
                    extent.distance = Some((known.max(furthest), range_column.clone()));
                    extent.peer_groups.get_or_insert(0);
                }
            }
            extent.rows = extent.rows.max(call.rows_ahead());
            extent.holds_peers |= match frame.units {
                Units::Rows => false,
                _ => frame.start.is_some() || frame.end.is_some_and(|end| end != 0),
            };
            extent.lists_all |= (frame.start.is_none() || frame.end.is_none()) && !call.resumes();
            extent.running |= frame.start.is_none();
            extent.whole |= frame.end.is_none() || (frame.start.is_none() && !call.resumes());
        }
        extent
    }

    pub(super) fn resumes(&self) -> bool {
        self.running && !self.whole
    }

    /// Whether the functions can be computed over a few of a partition's rows at a time.
    pub(super) fn streams(&self) -> bool {
        !self.lists_all
    }

    /// The extent for a partition that is read in blocks. Where every frame that takes in peers runs
    /// from the partition's start, a block may end among peers, since they all have one result.
    pub(super) fn in_blocks(&self) -> Self {
        let splits_peers = self.has_peers() && !self.holds_peers;
        Self {
            splits_peers,
            peer_groups: self.peer_groups.filter(|_| !splits_peers),
            ..self.clone()
        }
    }

    pub(super) fn has_peers(&self) -> bool {
        self.peer_groups.is_some()
    }

    /// The position to append to each row's entry. Empty if no frame has a RANGE offset.
    pub(super) fn positions(&self, columns: &[ArrayRef]) -> Vec<[u8; POSITION_BYTES]> {
        let Some((_, range_column)) = &self.distance else { return Vec::new() };
        range_column.whole_positions(columns).into_iter().map(i64::to_le_bytes).collect()
    }

    pub(super) fn without_position<'a>(&self, row: &'a [u8]) -> &'a [u8] {
        &row[..row.len() - if self.distance.is_some() { POSITION_BYTES } else { 0 }]
    }

    /// Adds the ranges to recompute for a partition's deltas, and drops the summaries that they
    /// make stale.
    pub(super) fn ranges<'a>(
        &self,
        group: u32,
        bag: &Bag,
        mut deltas: DeltaSlice<'a>,
        summaries: &mut Vec<PrefixSummary>,
        ranges: &mut Vec<PartitionRange<'a>>,
    ) {
        if self.whole {
            return ranges.push(PartitionRange {
                group,
                entries: Position::default()..bag.end(),
                deltas,
                from: None,
            });
        }
        while let Some((first, _)) = deltas.first() {
            let start = self.widen(bag, first, false);
            if self.running {
                let least = bag.get(start).map_or(first, |(entry, _)| entry.min(first));
                summaries
                    .truncate(summaries.partition_point(|summary| &summary.below[..] <= least));
                let from = summaries.last().cloned();
                let start = from.as_ref().map_or(Position::default(), |from| bag.seek(&from.below));
                return ranges.push(PartitionRange {
                    group,
                    entries: start..bag.end(),
                    deltas,
                    from,
                });
            }
            let (mut own, mut end) = (deltas.take_while(|entry| entry == first), start);
            let mut last = Some(first);
            while let Some(changed) = last {
                end = self.widen(bag, changed, true);
                let within = deltas
                    .take_while(|entry| bag.get(end).is_none_or(|(beyond, _)| entry < beyond));
                (own, last) =
                    (own.through(within), within.iter().next_back().map(|(entry, _)| entry));
            }
            match ranges.last_mut().filter(|last| last.group == group && last.entries.end >= start)
            {
                Some(last) => (last.entries.end, last.deltas) = (end, last.deltas.through(own)),
                None => ranges.push(PartitionRange {
                    group,
                    entries: start..end,
                    deltas: own,
                    from: None,
                }),
            }
        }
    }

    /// Finds one end of a range: steps from a changed entry over the rows that it affects, then
    /// over the rows in their frames.
    pub(super) fn widen(&self, bag: &Bag, changed: &[u8], forward: bool) -> Position {
        let mut at = bag.seek(changed);
        if forward && bag.get(at).is_some_and(|(entry, _)| entry == changed) {
            at = bag.after(at);
        }
        let mut edge = changed;
        for _ in 0..2 {
            let (origin, mut rows, mut peer_groups) = (edge, 0, 0);
            // A frame that is open on one side ends with the first row out of range.
            let mut in_range = self.distance.is_some();
            while let Some(next) = if forward { Some(at) } else { bag.before(at) }
                && let Some((entry, count)) = bag.get(next)
            {
                peer_groups += u64::from(order_of(entry) != order_of(edge));
                if rows >= self.rows
                    && self.peer_groups.is_none_or(|most| peer_groups > most)
                    && !in_range
                {
                    break;
                }
                in_range &= self.is_near(origin, entry);
                (edge, rows) = (entry, rows + count as u64);
                at = if forward { bag.after(next) } else { next };
            }
        }
        at
    }

    fn is_near(&self, one: &[u8], other: &[u8]) -> bool {
        let position =
            |entry| row_of(entry).last_chunk().map_or(0, |bytes| i64::from_le_bytes(*bytes));
        let (one, other) = (position(one), position(other));
        // Allow for error: positions are rounded to whole units, and adding an offset to a float
        // rounds.
        let slack = 1 + (one.unsigned_abs() >> 50);
        self.distance
            .as_ref()
            .is_some_and(|(distance, _)| one.abs_diff(other) <= distance.saturating_add(slack))
    }
}
