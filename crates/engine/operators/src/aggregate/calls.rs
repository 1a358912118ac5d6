//! The calls of one GROUP BY, such as `sum(x)` and `count(*)`, with their state for each group in
//! memory.

use arrow::array::ArrayRef;
use noetl_core::{Epoch, Result};
use noetl_pb::AggregateCall;
use noetl_state::BATCH_BYTES;
use noetl_stream::{BATCH_ROWS, Change, OperatorContext};
use noetl_types::Type;

use super::{distinct::Distinct, ordered::Ordered};
use crate::{
    accumulator::{self, Accumulator, Failures, Feed, filter_mask},
    pick,
    state::{Groups, ValueReader, put_int, renumbering, retain, vec_bytes},
    stateless::{add, too_many_rows},
};

enum CallState {
    Folded(Box<dyn Accumulator>),
    Ordered(Box<Ordered>),
}

impl CallState {
    fn get(&self) -> &dyn Accumulator {
        match self {
            Self::Folded(accumulator) => accumulator.as_ref(),
            Self::Ordered(ordered) => ordered.as_ref(),
        }
    }

    fn get_mut(&mut self) -> &mut dyn Accumulator {
        match self {
            Self::Folded(accumulator) => accumulator.as_mut(),
            Self::Ordered(ordered) => ordered.as_mut(),
        }
    }
}

struct BoundCall {
    function: CallState,
    /// The arguments, then the columns that order them.
    columns: Vec<u32>,
    filter: Option<u32>,
    /// The call is fed by one of the `distincts`, and not straight from the input.
    distinct: bool,
}

pub(super) struct Calls {
    calls: Vec<BoundCall>,
    /// One for each argument list of the DISTINCT calls, with the indices of the calls that it
    /// feeds.
    distincts: Vec<(Distinct, Vec<usize>)>,
    /// Each group's rows. It is checked for overflow, and no count in an accumulator is greater.
    rows: Vec<i64>,
}

impl Calls {
    pub(super) fn new(
        context: &OperatorContext,
        plans: &[AggregateCall],
        input: &[Type],
        append_only: bool,
    ) -> Result<Self> {
        let mut calls = Vec::new();
        let mut distinct_calls: Vec<(Vec<u32>, Vec<usize>)> = Vec::new();
        for (index, plan) in plans.iter().enumerate() {
            let extreme = matches!(plan.function.as_str(), "min" | "max");
            let mut columns = plan.arguments.clone();
            let function = match accumulator::build(plan, append_only)? {
                Some(accumulator) => CallState::Folded(accumulator),
                None => {
                    columns.extend(plan.order.iter().map(|key| key.column));
                    let types = pick(input, &columns);
                    CallState::Ordered(Box::new(Ordered::new(context, index, plan, &types)?))
                }
            };
            let distinct = plan.distinct && !extreme;
            if distinct {
                match distinct_calls.iter_mut().find(|(shared, _)| *shared == columns) {
                    Some((_, sharing)) => sharing.push(index),
                    None => distinct_calls.push((columns.clone(), vec![index])),
                }
            }
            calls.push(BoundCall { function, columns, filter: plan.filter, distinct });
        }
        let distincts = distinct_calls.into_iter().map(|(columns, calls)| {
            let types = pick(input, &columns);
            (Distinct::new(context.table(2), calls[0], &types, calls.len(), append_only), calls)
        });
        Ok(Self { distincts: distincts.collect(), calls, rows: Vec::new() })
    }

    #[inline]
    pub(super) fn rows(&self, group: u32) -> i64 {
        self.rows[group as usize]
    }

    /// The calls whose results grow with their groups.
    fn lists(&self) -> impl Iterator<Item = &Ordered> {
        self.calls.iter().filter_map(|call| match &call.function {
            CallState::Ordered(ordered) if ordered.is_list() => Some(&**ordered),
            _ => None,
        })
    }

    pub(super) fn has_lists(&self) -> bool {
        self.lists().next().is_some()
    }

    /// Splits off as many of the first groups as have results that fit one batch.
    pub(super) fn next_batch<'a>(&self, groups: &mut &'a [u32]) -> Option<&'a [u32]> {
        let (mut count, mut bytes) = (groups.len().min(BATCH_ROWS), 0);
        if self.has_lists() {
            let fits = |group: &&u32| {
                let had_room = bytes < BATCH_BYTES;
                bytes += self.lists().map(|list| list.result_bytes(**group)).sum::<usize>();
                had_room
            };
            count = groups[..count].iter().take_while(fits).count();
        }
        groups.split_off(..count).filter(|batch| !batch.is_empty())
    }

    pub(super) fn resize(&mut self, groups: usize) {
        self.rows.resize(groups, 0);
        self.calls.iter_mut().for_each(|call| call.function.get_mut().resize(groups));
    }

    /// Feeds the calls that are not DISTINCT.
    pub(super) fn update(&mut self, change: &Change, groups: &[u32]) -> Result<()> {
        let weights = change.weights.as_deref();
        let all = Feed { groups, arguments: &[], weights, mask: None };
        let (rows, mut overflowed) = (&mut self.rows[..], false);
        all.for_each(|_, group, weight| {
            let (sum, overflow) = rows[group].overflowing_add(weight);
            rows[group] = sum;
            overflowed |= overflow;
        });
        if overflowed {
            return Err(too_many_rows());
        }
        for call in self.calls.iter_mut().filter(|call| !call.distinct) {
            let mask = call.filter.and_then(|column| filter_mask(&change.columns[column as usize]));
            let arguments = &change.pick(&call.columns);
            call.function.get_mut().update(Feed { groups, arguments, weights, mask })?;
        }
        Ok(())
    }

    pub(super) async fn update_distinct(
        &mut self,
        change: &Change,
        ids: &[u32],
        groups: &Groups,
    ) -> Result<()> {
        for (distinct, calls) in &mut self.distincts {
            distinct.find(&change.pick(&self.calls[calls[0]].columns), ids, groups).await?;
            for (slot, call) in calls.iter().enumerate() {
                let call = &mut self.calls[*call];
                let mask =
                    call.filter.and_then(|column| filter_mask(&change.columns[column as usize]));
                distinct.update(slot, change.weights.as_deref(), mask, call.function.get_mut())?;
            }
        }
        Ok(())
    }

    /// At a barrier, stores the values that ordered and DISTINCT calls keep, and updates the
    /// ordered calls' results.
    pub(super) async fn apply_pending(&mut self, groups: &mut Groups, epoch: Epoch) -> Result<()> {
        let mut tables = [None, None];
        for call in &mut self.calls {
            if let CallState::Ordered(ordered) = &mut call.function {
                ordered.apply_pending(groups, epoch).await?;
                tables[0] = Some(ordered.table());
            }
        }
        for (distinct, _) in &mut self.distincts {
            distinct.store(groups, epoch);
            tables[1] = Some(distinct.table());
        }
        for table in tables.into_iter().flatten() {
            groups.sweep(table, epoch).await?;
        }
        Ok(())
    }

    pub(super) fn save(&self, group: u32, out: &mut Vec<u8>) {
        put_int(out, self.rows(group));
        self.calls.iter().for_each(|call| call.function.get().save(group, out));
    }

    pub(super) fn merge(&mut self, group: u32, saved: &mut ValueReader<'_>) -> Result<()> {
        self.rows[group as usize] = add(self.rows(group), saved.int()?)?;
        self.calls.iter_mut().try_for_each(|call| call.function.get_mut().merge(group, saved))
    }

    pub(super) fn finish(&self, groups: &[u32], failures: &mut Failures) -> Result<Vec<ArrayRef>> {
        self.calls.iter().map(|call| call.function.get().finish(groups, failures)).collect()
    }

    pub(super) fn retain(&mut self, kept: &[u32]) {
        if !self.distincts.is_empty() {
            let new_ids = renumbering(kept, self.rows.len());
            self.distincts
                .iter_mut()
                .for_each(|(distinct, _)| distinct.compact(|id| new_ids[id as usize]));
        }
        retain(&mut self.rows, kept);
        self.calls.iter_mut().for_each(|call| call.function.get_mut().retain(kept));
    }

    pub(super) fn memory_bytes(&self) -> usize {
        let calls = self.calls.iter().map(|call| call.function.get().memory_bytes());
        let distincts = self.distincts.iter().map(|(distinct, _)| distinct.memory_bytes());
        vec_bytes(&self.rows) + calls.chain(distincts).sum::<usize>()
    }
}
