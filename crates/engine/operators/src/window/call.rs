//! Computes one window function over a [`RangeBatch`].

use std::{collections::VecDeque, ops::Range, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, Int64Array, UInt32Array, new_null_array},
    buffer::NullBuffer,
    compute::{concat, interleave, take},
};
use noetl_codec::Rows;
use noetl_core::{Error, Result};
use noetl_pb::{AggregateCall, SortKey, WindowCall, window_call};
use noetl_types::Type;

use super::frames::{Frame, PrefixSummary, RangeBatch, RangeColumn, SummaryPoint, Units};
use crate::{
    accumulator::{self, Accumulator, ExtremeCodec, Failures, Feed, collect_lists, filter_mask},
    ordinal::has_ordinals,
    pick,
    state::{SortedRows, ValueReader, row_of},
};

enum FunctionKind {
    RowNumber,
    Rank,
    DenseRank,
    /// The value in the frame's nth row, counting from 0, or else the default.
    Nth(usize),
    Last,
    /// An aggregate that has an accumulator.
    Folded,
    /// `min` or `max` over a frame that rows leave.
    SlidingExtreme(ExtremeCodec),
    List,
}

pub(super) struct WindowFunction {
    /// This function's index among the operator's calls, and so in [`PrefixSummary::carried`].
    index: usize,
    plan: AggregateCall,
    function: FunctionKind,
    pub(super) frame: Frame,
    pub(super) result: Type,
}

impl WindowFunction {
    pub(super) fn new(
        index: usize,
        plan: &WindowCall,
        order: &[SortKey],
        types: &[Type],
    ) -> Result<Self> {
        let call = plan.call.clone().unwrap_or_default();
        let result: Type = call.result_type.parse()?;
        let so_far = |units| Frame { units, start: None, end: Some(0) };
        let one_row = |offset| Frame { units: Units::Rows, start: Some(offset), end: Some(offset) };
        let frame = Frame { units: units(plan, order, types)?, start: plan.start, end: plan.end };
        if call.distinct || !call.order.is_empty() {
            return Err(Error::invalid(
                "a window function cannot have DISTINCT or its own ORDER BY",
            ));
        }
        let (function, frame) = match call.function.as_str() {
            "row_number" => (FunctionKind::RowNumber, so_far(Units::Rows)),
            "rank" => (FunctionKind::Rank, so_far(Units::Groups)),
            "dense_rank" => (FunctionKind::DenseRank, so_far(Units::Groups)),
            "lag" => (FunctionKind::Nth(0), one_row(plan.offset.saturating_neg())),
            "lead" => (FunctionKind::Nth(0), one_row(plan.offset)),
            "first_value" => (FunctionKind::Nth(0), frame),
            "nth_value" if plan.offset > 0 => (FunctionKind::Nth(plan.offset as usize - 1), frame),
            "nth_value" => {
                return Err(Error::invalid("argument of nth_value must be greater than zero"));
            }
            "last_value" => (FunctionKind::Last, frame),
            _ if accumulator::build(&call, plan.start.is_none())?.is_some() => {
                (FunctionKind::Folded, frame)
            }
            name @ ("min" | "max") => {
                (FunctionKind::SlidingExtreme(ExtremeCodec::new(&result, name == "max")), frame)
            }
            _ => (FunctionKind::List, frame),
        };
        Ok(Self { index, plan: call, function, frame, result })
    }

    /// Whether a [`PrefixSummary`] can stand in for the rows before it.
    pub(super) fn resumes(&self) -> bool {
        !matches!(self.function, FunctionKind::List)
    }

    /// About how many bytes the results take, if each is a list of its frame's values.
    pub(super) fn list_bytes(&self, batch: &RangeBatch<'_>, columns: &[ArrayRef]) -> usize {
        if self.resumes() || batch.entries.is_empty() {
            return 0;
        }
        let arguments = pick(columns, &self.plan.arguments);
        let size = |values: &ArrayRef| values.to_data().get_slice_memory_size().unwrap_or_default();
        let per_value = arguments.iter().map(size).sum::<usize>() / batch.entries.len();
        self.frame.of_rows(batch, columns).into_iter().map(|frame| frame.len() * per_value).sum()
    }

    /// Whether its frame runs from the partition's start through the row's last peer.
    pub(super) fn ends_with_peers(&self) -> bool {
        matches!(self.frame, Frame { units: Units::Groups, start: None, end: Some(0) })
    }

    /// For a frame that may end past a batch, how many rows ahead the function must see.
    pub(super) fn rows_ahead(&self) -> u64 {
        match self.function {
            FunctionKind::Nth(nth) if self.frame.end.is_none() || self.ends_with_peers() => {
                nth as u64 + 1
            }
            _ => 0,
        }
    }

    /// What the function needs to know of some rows of a frame that are not in a batch. It is empty
    /// if that is nothing.
    pub(super) fn summarize(
        &self,
        last_row: &[u8],
        columns: &[ArrayRef],
        counts: &[i64],
    ) -> Result<Vec<u8>> {
        let (mut summary, groups) = (Vec::new(), &vec![0; counts.len()]);
        match &self.function {
            FunctionKind::Last => summary.extend_from_slice(last_row),
            FunctionKind::Folded => {
                let mut states = self.states(1)?;
                self.feed(states.as_mut(), groups, Some(counts), columns)?;
                states.save(0, &mut summary);
            }
            FunctionKind::SlidingExtreme(codec) => {
                let arguments = &pick(columns, &self.plan.arguments);
                let feed = Feed { groups, arguments, weights: None, mask: self.mask(columns) };
                codec.encode(&feed.without_nulls(), |value, _, _| {
                    if least(value, &summary) == value {
                        value.clone_into(&mut summary);
                    }
                })?;
            }
            _ => {}
        }
        Ok(summary)
    }

    /// Makes what [`Self::summarize`] gave for some rows stand for all later ones too.
    pub(super) fn include_later(&self, summary: &mut Vec<u8>, later: &[u8]) -> Result<()> {
        match self.function {
            _ if later.is_empty() => {}
            FunctionKind::Folded => {
                let mut states = self.states(1)?;
                merge(states.as_mut(), 0, &std::mem::take(summary))?;
                merge(states.as_mut(), 0, later)?;
                states.save(0, summary);
            }
            FunctionKind::SlidingExtreme(_) => *summary = least(summary, later).to_vec(),
            _ => later.clone_into(summary),
        }
        Ok(())
    }

    fn after<'a>(&self, batch: &RangeBatch<'a>) -> &'a [u8] {
        batch.after.get(self.index).map_or(&[], |summary| summary)
    }

    /// The rows of a batch whose frames end past it with their peers, and the state there.
    fn through_peers<'a>(&self, batch: &RangeBatch<'a>) -> Option<(usize, &'a [u8])> {
        let state = batch.through_peers.get(self.index).filter(|_| self.ends_with_peers())?;
        Some((batch.peers.last()?.start, state))
    }

    /// What [`Self::summarize`] would give for the rows that a summary stands for, if it matters.
    pub(super) fn summary_of(&self, from: Option<&PrefixSummary>) -> Vec<u8> {
        if matches!(self.function, FunctionKind::Folded) {
            self.carried(from).to_vec()
        } else {
            vec![]
        }
    }

    pub(super) fn compute(
        &self,
        batch: &RangeBatch<'_>,
        columns: &[ArrayRef],
        codec: &SortedRows,
        failures: &mut Failures,
    ) -> Result<ArrayRef> {
        let frames = || self.frame.of_rows(batch, columns);
        let arguments = pick(columns, &self.plan.arguments);
        match &self.function {
            FunctionKind::RowNumber => Ok(numbers(batch, |from, _| from.rows, |row| row)),
            FunctionKind::Rank => Ok(numbers(
                batch,
                |from, distance| from.rows - if distance == 0 { from.open_peers } else { 0 },
                |row| batch.peers[batch.peers_of[row]].start,
            )),
            FunctionKind::DenseRank => {
                Ok(numbers(batch, |from, _| from.peer_groups, |row| batch.peers_of[row]))
            }
            FunctionKind::Nth(nth) => self.nth_values(*nth, batch, &frames(), &arguments, codec),
            FunctionKind::Last => {
                let lasts: UInt32Array =
                    frames().into_iter().map(|frame| Some(frame.last()? as u32)).collect();
                let within = take(&arguments[0], &lasts, None)?;
                let (first, row) = self.through_peers(batch).unwrap_or((0, self.after(batch)));
                if row.is_empty() {
                    return Ok(within);
                }
                let last = codec.row_codec.decode(&mut [row])?;
                let copies = UInt32Array::from_value(0, batch.entries.len() - first);
                let past = take(&last[self.plan.arguments[0] as usize], &copies, None)?;
                Ok(concat(&[&within.slice(0, first), &past])?)
            }
            FunctionKind::Folded => self.fold(batch, &frames(), columns, failures),
            FunctionKind::SlidingExtreme(codec) => {
                self.sliding_extremes(codec, &frames(), columns, self.after(batch))
            }
            FunctionKind::List => {
                let mask = self.mask(columns);
                let counts = |row: &usize| mask.as_ref().is_none_or(|mask| mask.is_valid(*row));
                collect_lists(&arguments, frames().into_iter().map(|frame| frame.filter(counts)))
            }
        }
    }

    /// Adds to each new summary what this function needs to know of the rows before it.
    pub(super) fn carry(
        &self,
        batch: &RangeBatch<'_>,
        columns: &[ArrayRef],
        summary_points: &mut [SummaryPoint],
    ) -> Result<()> {
        let mut carried = vec![Vec::new(); summary_points.len()];
        match self.function {
            _ if self.frame.start.is_some() || summary_points.is_empty() => {}
            FunctionKind::Nth(nth) => {
                for (point, carried) in summary_points.iter().zip(&mut carried) {
                    let (rows, from) = &batch.ranges[point.range];
                    match nth.checked_sub(from.map_or(0, |from| from.rows as usize)) {
                        None => carried.extend_from_slice(self.carried(*from)),
                        Some(ahead) if ahead < point.row - rows.start => {
                            carried.extend_from_slice(row_of(batch.entries[rows.start + ahead]));
                        }
                        Some(_) => {}
                    }
                }
            }
            FunctionKind::Folded => {
                // Feed each row to the next point of its range, then merge each point's predecessor
                // into it.
                let mut next_points = vec![summary_points.len() as u32; batch.entries.len()];
                let mut filled = 0;
                for (number, point) in summary_points.iter().enumerate() {
                    next_points[filled.max(batch.ranges[point.range].0.start)..point.row]
                        .fill(number as u32);
                    filled = point.row;
                }
                let mut states = self.states(summary_points.len())?;
                self.feed(states.as_mut(), &next_points, None, columns)?;
                for (number, point) in summary_points.iter().enumerate() {
                    let before = match number
                        .checked_sub(1)
                        .filter(|last| summary_points[*last].range == point.range)
                    {
                        Some(last) => &carried[last],
                        None => self.carried(batch.ranges[point.range].1),
                    };
                    merge(states.as_mut(), number, before)?;
                    states.save(number as u32, &mut carried[number]);
                }
            }
            _ => {}
        }
        summary_points
            .iter_mut()
            .zip(carried)
            .for_each(|(point, carried)| point.summary.carried.push(carried));
        Ok(())
    }

    fn carried<'a>(&self, from: Option<&'a PrefixSummary>) -> &'a [u8] {
        from.map_or(&[], |from| &from.carried[self.index])
    }

    fn mask(&self, columns: &[ArrayRef]) -> Option<NullBuffer> {
        filter_mask(&columns[self.plan.filter? as usize])
    }

    /// An accumulator with `groups` states, and an extra one for the rows that belong to none.
    fn states(&self, groups: usize) -> Result<Box<dyn Accumulator>> {
        let states = accumulator::build(&self.plan, self.frame.start.is_none())?;
        let mut states = states.ok_or_else(|| Error::internal("the call has no accumulator"))?;
        states.resize(groups + 1);
        Ok(states)
    }

    fn feed(
        &self,
        states: &mut dyn Accumulator,
        groups: &[u32],
        weights: Option<&[i64]>,
        columns: &[ArrayRef],
    ) -> Result<()> {
        let arguments = &pick(columns, &self.plan.arguments);
        states.update(Feed { groups, arguments, weights, mask: self.mask(columns) })
    }

    /// Computes an aggregate incrementally. A row's state is that of the row before, plus the rows
    /// that enter its frame and minus those that leave.
    fn fold(
        &self,
        batch: &RangeBatch<'_>,
        frames: &[Range<usize>],
        columns: &[ArrayRef],
        failures: &mut Failures,
    ) -> Result<ArrayRef> {
        let nowhere = frames.len() as u32;
        let (mut enters, mut leaves) = (vec![nowhere; frames.len()], vec![nowhere; frames.len()]);
        for (rows, _) in &batch.ranges {
            let mut inside = rows.start..rows.start;
            for row in rows.clone() {
                let frame = frames[row].start..frames[row].end.max(frames[row].start);
                leaves[inside.start..frame.start.min(inside.end)].fill(row as u32);
                enters[inside.end.max(frame.start)..frame.end].fill(row as u32);
                inside = frame;
            }
        }
        let through_peers = self.through_peers(batch);
        if let Some((first, _)) = through_peers {
            enters[first..].fill(nowhere);
        }
        let mut states = self.states(frames.len())?;
        self.feed(states.as_mut(), &enters, None, columns)?;
        if self.frame.start.is_some() {
            self.feed(states.as_mut(), &leaves, Some(&vec![-1; frames.len()]), columns)?;
        }
        merge(states.as_mut(), 0, self.after(batch))?;
        let mut before = Vec::new();
        for (rows, from) in &batch.ranges {
            self.carried(*from).clone_into(&mut before);
            for row in rows.clone() {
                let whole = through_peers.filter(|(first, _)| row == *first);
                merge(states.as_mut(), row, whole.map_or(&before, |(_, state)| state))?;
                before.clear();
                states.save(row as u32, &mut before);
            }
        }
        states.finish(&(0..nowhere).collect::<Vec<_>>(), failures)
    }

    fn nth_values(
        &self,
        nth: usize,
        batch: &RangeBatch<'_>,
        frames: &[Range<usize>],
        arguments: &[ArrayRef],
        codec: &SortedRows,
    ) -> Result<ArrayRef> {
        const VALUES: usize = 0;
        const DEFAULTS: usize = 1;
        const CARRIED: usize = 2;
        let (mut picks, mut carried_rows) = (Vec::with_capacity(frames.len()), Vec::new());
        for (rows, from) in &batch.ranges {
            let skipped =
                from.filter(|_| self.frame.start.is_none()).map_or(0, |from| from.rows as usize);
            let Some(ahead) = nth.checked_sub(skipped) else {
                picks.resize(rows.end, (CARRIED, carried_rows.len()));
                carried_rows.push(self.carried(*from));
                continue;
            };
            let pick = |row: usize| {
                frames[row].clone().nth(ahead).map_or((DEFAULTS, row), |at| (VALUES, at))
            };
            picks.extend(rows.clone().map(pick));
        }
        let carried =
            codec.row_codec.decode(&mut carried_rows)?.swap_remove(self.plan.arguments[0] as usize);
        let defaults = arguments.get(1).cloned();
        let defaults =
            defaults.unwrap_or_else(|| new_null_array(arguments[0].data_type(), frames.len()));
        Ok(interleave(&[&arguments[0], &defaults, &carried], &picks)?)
    }

    /// Computes a sliding `min` or `max` with a monotonic queue.
    fn sliding_extremes(
        &self,
        codec: &ExtremeCodec,
        frames: &[Range<usize>],
        columns: &[ArrayRef],
        after: &[u8],
    ) -> Result<ArrayRef> {
        let rows: Vec<u32> = (0..frames.len() as u32).collect();
        let arguments = &pick(columns, &self.plan.arguments);
        let feed = Feed { groups: &rows, arguments, weights: None, mask: self.mask(columns) };
        let (mut values, mut value_rows) = (Rows::default(), Vec::new());
        codec.encode(&feed.without_nulls(), |value, row, _| {
            values.push(value);
            value_rows.push(row);
        })?;
        let (mut queue, mut next) = (VecDeque::new(), 0);
        codec.decode(frames.iter().map(|frame| {
            while value_rows.get(next).is_some_and(|row| *row < frame.end) {
                while queue.pop_back_if(|last| values.get(*last) >= values.get(next)).is_some() {}
                queue.push_back(next);
                next += 1;
            }
            while queue.pop_front_if(|first| value_rows[*first] < frame.start).is_some() {}
            queue.front().map_or(after, |first| least(values.get(*first), after))
        }))
    }
}

fn units(plan: &WindowCall, order: &[SortKey], types: &[Type]) -> Result<Units> {
    let has_offset = [plan.start, plan.end].into_iter().flatten().any(|offset| offset != 0);
    match (plan.units(), order) {
        (window_call::Units::Rows, _) => Ok(Units::Rows),
        (window_call::Units::Range, [key]) if has_offset => match &types[key.column as usize] {
            of if has_ordinals(of) || of.is_decimal() => {
                Ok(Units::Range(RangeColumn { key: *key, of: of.clone() }))
            }
            of => Err(Error::invalid(format!("RANGE with an offset cannot be ordered by {of}"))),
        },
        (window_call::Units::Range, _) if has_offset => {
            Err(Error::invalid("RANGE with an offset needs exactly one ORDER BY column"))
        }
        _ => Ok(Units::Groups),
    }
}

/// The lesser of two encoded values, where an empty one is NULL.
fn least<'a>(one: &'a [u8], other: &'a [u8]) -> &'a [u8] {
    if one.is_empty() || other.is_empty() { one.max(other) } else { one.min(other) }
}

fn merge(states: &mut dyn Accumulator, group: usize, saved: &[u8]) -> Result<()> {
    if saved.is_empty() { Ok(()) } else { states.merge(group as u32, &mut ValueReader::new(saved)) }
}

/// Computes `row_number`, `rank` or `dense_rank`: 1, plus the summary's count of what came `before`
/// the range, plus how far the row's `position` is from that of the range's first row.
fn numbers(
    batch: &RangeBatch<'_>,
    before: fn(&PrefixSummary, i64) -> i64,
    position: impl Fn(usize) -> usize,
) -> ArrayRef {
    let mut numbers = Vec::with_capacity(batch.entries.len());
    for (rows, from) in &batch.ranges {
        let distances = rows.clone().map(|row| (position(row) - position(rows.start)) as i64);
        numbers.extend(distances.map(|far| from.map_or(0, |from| before(from, far)) + 1 + far));
    }
    Arc::new(Int64Array::from(numbers))
}
