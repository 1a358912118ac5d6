//! Computes one window function over a sheet of rows.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, Int64Array, UInt32Array, new_null_array},
    buffer::NullBuffer,
    compute::interleave,
};
use noetl_codec::Rows;
use noetl_core::{Error, Result};
use noetl_proto::{AggregateCall, SortKey, WindowCall, window_call};
use noetl_types::Type;

use super::frames::{Axis, Checkpoint, Frame, Mark, Sheet, Units};
use crate::{
    accumulator::{self, Accumulator, ExtremeCodec, Failures, Feed, collect_lists, filter_mask},
    ordinal::has_ordinals,
    pick,
    state::{Reader, SortedRows, row_of},
};

enum Function {
    RowNumber,
    Rank,
    DenseRank,
    /// The value in the frame's row of this number, from 0, or else the default.
    Nth(usize),
    Last,
    /// An aggregate that has an accumulator.
    Folded,
    /// `min` or `max` over a frame that rows leave.
    SlidingExtreme(ExtremeCodec),
    List,
}

pub(super) struct Call {
    /// Its place among the window's calls.
    index: usize,
    plan: AggregateCall,
    function: Function,
    pub(super) frame: Frame,
    pub(super) result: Type,
}

impl Call {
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
            "row_number" => (Function::RowNumber, so_far(Units::Rows)),
            "rank" => (Function::Rank, so_far(Units::Groups)),
            "dense_rank" => (Function::DenseRank, so_far(Units::Groups)),
            "lag" => (Function::Nth(0), one_row(plan.offset.saturating_neg())),
            "lead" => (Function::Nth(0), one_row(plan.offset)),
            "first_value" => (Function::Nth(0), frame),
            "nth_value" if plan.offset > 0 => (Function::Nth(plan.offset as usize - 1), frame),
            "nth_value" => {
                return Err(Error::invalid("argument of nth_value must be greater than zero"));
            }
            "last_value" => (Function::Last, frame),
            _ if accumulator::build(&call, plan.start.is_none())?.is_some() => {
                (Function::Folded, frame)
            }
            name @ ("min" | "max") => {
                (Function::SlidingExtreme(ExtremeCodec::new(&result, name == "max")), frame)
            }
            _ => (Function::List, frame),
        };
        Ok(Self { index, plan: call, function, frame, result })
    }

    /// Whether a checkpoint can stand in for the rows before it.
    pub(super) fn resumes(&self) -> bool {
        !matches!(self.function, Function::List)
    }

    pub(super) fn compute(
        &self,
        sheet: &Sheet<'_>,
        columns: &[ArrayRef],
        codec: &SortedRows,
        failures: &mut Failures,
    ) -> Result<ArrayRef> {
        let frames = || self.frame.of_rows(sheet, columns);
        let arguments = pick(columns, &self.plan.arguments);
        match &self.function {
            Function::RowNumber => Ok(numbers(sheet, |from| from.rows, |row| row)),
            Function::Rank => {
                Ok(numbers(sheet, |from| from.rows, |row| sheet.peers[sheet.peers_of[row]].start))
            }
            Function::DenseRank => {
                Ok(numbers(sheet, |from| from.peer_groups, |row| sheet.peers_of[row]))
            }
            Function::Nth(nth) => self.nth_values(*nth, sheet, &frames(), &arguments, codec),
            Function::Last => {
                let lasts: UInt32Array =
                    frames().into_iter().map(|frame| Some(frame.last()? as u32)).collect();
                Ok(arrow::compute::take(&arguments[0], &lasts, None)?)
            }
            Function::Folded => self.fold(sheet, &frames(), columns, failures),
            Function::SlidingExtreme(codec) => self.sliding_extremes(codec, &frames(), columns),
            Function::List => {
                let mask = self.mask(columns);
                let counts = |row: &usize| mask.as_ref().is_none_or(|mask| mask.is_valid(*row));
                collect_lists(&arguments, frames().into_iter().map(|frame| frame.filter(counts)))
            }
        }
    }

    /// Adds to each mark what this call needs to know of the rows before it.
    pub(super) fn carry(
        &self,
        sheet: &Sheet<'_>,
        columns: &[ArrayRef],
        marks: &mut [Mark],
    ) -> Result<()> {
        let mut carried = vec![Vec::new(); marks.len()];
        match self.function {
            _ if self.frame.start.is_some() || marks.is_empty() => {}
            Function::Nth(nth) => {
                for (mark, carried) in marks.iter().zip(&mut carried) {
                    let (rows, from) = &sheet.stretches[mark.stretch];
                    match nth.checked_sub(from.map_or(0, |from| from.rows as usize)) {
                        None => carried.extend_from_slice(self.carried(*from)),
                        Some(ahead) if ahead < mark.row - rows.start => {
                            carried.extend_from_slice(row_of(sheet.entries[rows.start + ahead]));
                        }
                        Some(_) => {}
                    }
                }
            }
            Function::Folded => {
                // Each row goes to the next mark of its stretch, and each mark takes in the last.
                let mut next_marks = vec![marks.len() as u32; sheet.entries.len()];
                let mut filled = 0;
                for (number, mark) in marks.iter().enumerate() {
                    next_marks[filled.max(sheet.stretches[mark.stretch].0.start)..mark.row]
                        .fill(number as u32);
                    filled = mark.row;
                }
                let mut states = self.states(marks.len())?;
                self.feed(states.as_mut(), &next_marks, None, columns)?;
                for (number, mark) in marks.iter().enumerate() {
                    let before = match number
                        .checked_sub(1)
                        .filter(|last| marks[*last].stretch == mark.stretch)
                    {
                        Some(last) => &carried[last],
                        None => self.carried(sheet.stretches[mark.stretch].1),
                    };
                    merge(states.as_mut(), number, before)?;
                    states.save(number as u32, &mut carried[number]);
                }
            }
            _ => {}
        }
        marks
            .iter_mut()
            .zip(carried)
            .for_each(|(mark, carried)| mark.checkpoint.carried.push(carried));
        Ok(())
    }

    fn carried<'a>(&self, from: Option<&'a Checkpoint>) -> &'a [u8] {
        from.map_or(&[], |from| &from.carried[self.index])
    }

    fn mask(&self, columns: &[ArrayRef]) -> Option<NullBuffer> {
        filter_mask(&columns[self.plan.filter? as usize])
    }

    /// One more than `groups`, for the rows that belong to none.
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

    /// A row's state is that of the row before, with the rows that enter and leave its frame.
    fn fold(
        &self,
        sheet: &Sheet<'_>,
        frames: &[Range<usize>],
        columns: &[ArrayRef],
        failures: &mut Failures,
    ) -> Result<ArrayRef> {
        let nowhere = frames.len() as u32;
        let (mut enters, mut leaves) = (vec![nowhere; frames.len()], vec![nowhere; frames.len()]);
        for (rows, _) in &sheet.stretches {
            let mut inside = rows.start..rows.start;
            for row in rows.clone() {
                let frame = frames[row].start..frames[row].end.max(frames[row].start);
                leaves[inside.start..frame.start.min(inside.end)].fill(row as u32);
                enters[inside.end.max(frame.start)..frame.end].fill(row as u32);
                inside = frame;
            }
        }
        let mut states = self.states(frames.len())?;
        self.feed(states.as_mut(), &enters, None, columns)?;
        if self.frame.start.is_some() {
            self.feed(states.as_mut(), &leaves, Some(&vec![-1; frames.len()]), columns)?;
        }
        let mut before = Vec::new();
        for (rows, from) in &sheet.stretches {
            self.carried(*from).clone_into(&mut before);
            for row in rows.clone() {
                merge(states.as_mut(), row, &before)?;
                before.clear();
                states.save(row as u32, &mut before);
            }
        }
        states.finish(&(0..nowhere).collect::<Vec<_>>(), failures)
    }

    fn nth_values(
        &self,
        nth: usize,
        sheet: &Sheet<'_>,
        frames: &[Range<usize>],
        arguments: &[ArrayRef],
        codec: &SortedRows,
    ) -> Result<ArrayRef> {
        const VALUES: usize = 0;
        const DEFAULTS: usize = 1;
        const CARRIED: usize = 2;
        let (mut picks, mut carried_rows) = (Vec::with_capacity(frames.len()), Vec::new());
        for (rows, from) in &sheet.stretches {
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

    /// Keeps a queue of the rows in the frame that no later row beats.
    fn sliding_extremes(
        &self,
        codec: &ExtremeCodec,
        frames: &[Range<usize>],
        columns: &[ArrayRef],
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
            queue.front().map_or(&[][..], |first| values.get(*first))
        }))
    }
}

fn units(plan: &WindowCall, order: &[SortKey], types: &[Type]) -> Result<Units> {
    let has_offset = [plan.start, plan.end].into_iter().flatten().any(|offset| offset != 0);
    match (plan.units(), order) {
        (window_call::Units::Rows, _) => Ok(Units::Rows),
        (window_call::Units::Range, [key]) if has_offset => match &types[key.column as usize] {
            of if has_ordinals(of) || of.is_decimal() => {
                Ok(Units::Range(Axis { key: *key, of: of.clone() }))
            }
            of => Err(Error::invalid(format!("RANGE with an offset cannot be ordered by {of}"))),
        },
        (window_call::Units::Range, _) if has_offset => {
            Err(Error::invalid("RANGE with an offset needs exactly one ORDER BY column"))
        }
        _ => Ok(Units::Groups),
    }
}

fn merge(states: &mut dyn Accumulator, group: usize, saved: &[u8]) -> Result<()> {
    if saved.is_empty() { Ok(()) } else { states.merge(group as u32, &mut Reader::new(saved)) }
}

/// Numbers rows from 1 by how far `place` has moved in their stretch, after what came `before`.
fn numbers(
    sheet: &Sheet<'_>,
    before: fn(&Checkpoint) -> i64,
    place: impl Fn(usize) -> usize,
) -> ArrayRef {
    let mut numbers = Vec::with_capacity(sheet.entries.len());
    for (rows, from) in &sheet.stretches {
        let first = from.map_or(0, before) + 1;
        numbers.extend(rows.clone().map(|row| first + (place(row) - place(rows.start)) as i64));
    }
    Arc::new(Int64Array::from(numbers))
}
