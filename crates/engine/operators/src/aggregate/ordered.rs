//! Calls that need every value of their group: `min` and `max` under retraction, `string_agg`,
//! `array_agg` and `single_value`.
//!
//! The values are in a sorted multiset ([`Bags`]), and the group's own state is just the result. So
//! `min` reads stored values only when its least one is deleted, and then only the next few.

use arrow::array::ArrayRef;
use noetl_core::{Epoch, Error, Result};
use noetl_pb::AggregateCall;
use noetl_state::{BATCH_BYTES, StateTable};
use noetl_stream::OperatorContext;
use noetl_types::Type;
use smallvec::SmallVec;

use super::lists::{ListCall, SEVERAL};
use crate::{
    accumulator::{Accumulator, ExtremeCodec, Failures, Feed, decode_optional},
    state::{
        Bags, CONCURRENT_SCANS, DeltaSlice, Groups, ValueReader, put_bytes, retain, vec_bytes,
    },
};

const LOADED_EXTREMES: usize = if cfg!(test) { 2 } else { 64 };

enum OrderedKind {
    Extreme(ExtremeCodec),
    List(ListCall),
}

pub(super) struct Ordered {
    kind: OrderedKind,
    bags: Bags,
    /// Each group's encoded result. Empty for NULL.
    results: Vec<SmallVec<[u8; 16]>>,
    result_bytes: usize,
    working_bytes: usize,
}

impl Ordered {
    /// `types` are those of the arguments, then of the columns that order them.
    pub(super) fn new(
        context: &OperatorContext,
        tag: usize,
        call: &AggregateCall,
        types: &[Type],
    ) -> Result<Self> {
        let kind = match call.function.as_str() {
            "min" | "max" => {
                OrderedKind::Extreme(ExtremeCodec::new(&types[0], call.function == "max"))
            }
            _ => {
                let max_bytes = context.memory.limit().aggregated_value() as usize;
                OrderedKind::List(ListCall::new(call, types, max_bytes)?)
            }
        };
        let bags = Bags::new(context.table(1), &(tag as u16).to_be_bytes());
        let working_bytes = context.memory.working_bytes();
        Ok(Self { kind, bags, results: Vec::new(), result_bytes: 0, working_bytes })
    }

    pub(super) fn result_bytes(&self, group: u32) -> usize {
        self.results[group as usize].len()
    }

    pub(super) fn is_list(&self) -> bool {
        matches!(&self.kind, OrderedKind::List(list) if !list.single)
    }

    pub(super) fn table(&self) -> &StateTable {
        self.bags.table()
    }

    pub(super) async fn apply_pending(&mut self, groups: &Groups, epoch: Epoch) -> Result<()> {
        let deltas = self.bags.take_deltas();
        self.bags.apply(&deltas, groups, epoch).await?;
        if matches!(self.kind, OrderedKind::List(_)) {
            let changed: Vec<u32> = deltas.by_group().map(|(group, _)| group).collect();
            return self.rebuild_lists(groups, &changed).await;
        }
        let may_change = |(group, slice): &(u32, DeltaSlice<'_>)| {
            let least = &self.results[*group as usize][..];
            self.bags.get(*group).total() != 0
                || slice.iter().any(|(value, weight)| weight <= 0 && value == least)
        };
        let changed: Vec<u32> =
            deltas.by_group().filter(may_change).map(|(group, _)| group).collect();
        let keep_below = self.bags.memory_bytes() + self.working_bytes;
        for changed in changed.chunks(CONCURRENT_SCANS) {
            let emptied = self.cold(changed, 1);
            self.bags.load(groups, &emptied, LOADED_EXTREMES).await?;
            for &group in changed {
                let least = self.bags.get(group).iter().next().map_or(&[][..], |(value, _)| value);
                set(&mut self.results[group as usize], least, &mut self.result_bytes);
            }
            for group in emptied {
                let least = &self.results[group as usize];
                if self.bags.memory_bytes() > keep_below && !least.is_empty() {
                    self.bags.unload(group, least);
                }
            }
        }
        Ok(())
    }

    /// The groups that have fewer values in memory than `wanted`, and may have more in storage.
    fn cold(&self, groups: &[u32], wanted: i64) -> Vec<u32> {
        let is_cold = |group: &u32| {
            self.bags.get(*group).horizon().is_some() && self.bags.get(*group).total() < wanted
        };
        groups.iter().copied().filter(is_cold).collect()
    }

    async fn rebuild_lists(&mut self, groups: &Groups, changed: &[u32]) -> Result<()> {
        let OrderedKind::List(list) = &self.kind else { return Ok(()) };
        let keep_below = self.bags.memory_bytes() + self.working_bytes;
        let (mut short, mut short_bytes, mut loaded) = (Vec::new(), 0, Vec::new());
        let mut chunks = changed.chunks(CONCURRENT_SCANS).peekable();
        while let Some(changed) = chunks.next() {
            let cold = self.cold(changed, if list.single { 2 } else { i64::MAX });
            match list.single {
                true => self.bags.load(groups, &cold, 2).await?,
                false => {
                    let max_bytes = self.working_bytes / CONCURRENT_SCANS;
                    self.bags.load_small(groups, &cold, max_bytes).await?;
                }
            }
            loaded.extend(cold);
            let mut store = |group: u32, result: &[u8]| {
                set(&mut self.results[group as usize], result, &mut self.result_bytes);
            };
            for &group in changed {
                if let Some(bytes) = list.short_bytes(self.bags.get(group)) {
                    short.push(group);
                    short_bytes += bytes;
                } else {
                    store(group, &list.of_long(&self.bags, groups, group).await?);
                }
            }
            let is_over = self.bags.memory_bytes() > keep_below;
            if is_over || short_bytes > BATCH_BYTES || chunks.peek().is_none() {
                list.of_short(&self.bags, &std::mem::take(&mut short), store)?;
                short_bytes = 0;
            }
            if is_over {
                loaded.drain(..).for_each(|group| self.bags.unload(group, &[]));
            }
        }
        Ok(())
    }
}

fn set(result: &mut SmallVec<[u8; 16]>, bytes: &[u8], total_bytes: &mut usize) {
    *total_bytes = *total_bytes - result.len() + bytes.len();
    *result = SmallVec::from_slice(bytes);
}

impl Accumulator for Ordered {
    fn resize(&mut self, groups: usize) {
        self.bags.resize(groups, true);
        self.results.resize(groups, SmallVec::new());
    }

    fn update(&mut self, feed: Feed<'_>) -> Result<()> {
        let bags = &mut self.bags;
        match &mut self.kind {
            OrderedKind::Extreme(codec) => {
                codec.encode(&feed.without_nulls(), |value, group, weight| {
                    bags.add(group as u32, value, weight);
                })
            }
            OrderedKind::List(list) => {
                let mut rows = list.rows.encode(feed.arguments, feed.groups.len())?;
                feed.for_each(|row, group, weight| {
                    bags.add(group as u32, rows.entry(row, &[]), weight)
                });
                Ok(())
            }
        }
    }

    fn save(&self, group: u32, out: &mut Vec<u8>) {
        put_bytes(out, &self.results[group as usize]);
    }

    /// Called only to load a group from storage, since these calls have no partial phase.
    fn merge(&mut self, group: u32, saved: &mut ValueReader<'_>) -> Result<()> {
        let result = saved.bytes()?;
        set(&mut self.results[group as usize], result, &mut self.result_bytes);
        match self.kind {
            _ if result.is_empty() => {}
            OrderedKind::Extreme(_) => self.bags.unload(group, result),
            OrderedKind::List(_) => self.bags.unload(group, &[]),
        }
        Ok(())
    }

    fn finish(&self, groups: &[u32], failures: &mut Failures) -> Result<ArrayRef> {
        let results = groups.iter().map(|group| &self.results[*group as usize][..]);
        let list = match &self.kind {
            OrderedKind::Extreme(codec) => return codec.decode(results),
            OrderedKind::List(list) => list,
        };
        let results = results.enumerate().map(|(index, result)| {
            if result != SEVERAL {
                return result;
            }
            let error =
                Error::failed("more than one row returned by a subquery used as an expression");
            failures.push((index, error.with_sqlstate("21000")));
            &[]
        });
        decode_optional(results, |rows| list.result_codec.decode(rows))
    }

    fn retain(&mut self, kept: &[u32]) {
        self.bags.retain(kept);
        retain(&mut self.results, kept);
        self.result_bytes = self.results.iter().map(SmallVec::len).sum();
    }

    fn memory_bytes(&self) -> usize {
        // A result is copied to be stored, and a changed one to be retracted.
        self.bags.memory_bytes() + vec_bytes(&self.results) + 2 * self.result_bytes
    }
}
