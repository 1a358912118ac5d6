//! Calls that need every value of their group: `min` and `max` under retraction, `string_agg`,
//! `array_agg` and `single_value`.
//!
//! The values are in a sorted multiset ([`Bags`]), and the group's own state is just the result. So
//! `min` reads stored values only when its least one is deleted, and then only the next few.

use arrow::array::{ArrayRef, UInt32Array};
use noetl_codec::RowCodec;
use noetl_core::{Epoch, Error, Result};
use noetl_proto::{AggregateCall, SortKey};
use noetl_state::StateTable;
use noetl_stream::BATCH_ROWS;
use noetl_types::Type;
use smallvec::SmallVec;

use crate::{
    accumulator::{Accumulator, ExtremeCodec, Failures, Feed, collect_lists, decode_optional},
    state::{
        Bags, DeltaSlice, Groups, SortedRows, ValueReader, put_bytes, retain, row_of, vec_bytes,
    },
};

const LOADED_EXTREMES: usize = if cfg!(test) { 2 } else { 64 };
/// The result of `single_value` for several rows. No encoded value is a lone byte of 0.
const SEVERAL: [u8; 1] = [0];

enum OrderedKind {
    Extreme(ExtremeCodec),
    List(ListCall),
}

struct ListCall {
    rows: SortedRows,
    arguments: usize,
    result_codec: RowCodec,
    single: bool,
}

pub(super) struct Ordered {
    kind: OrderedKind,
    bags: Bags,
    /// Each group's encoded result. Empty for NULL.
    results: Vec<SmallVec<[u8; 16]>>,
    result_bytes: usize,
}

impl Ordered {
    /// `types` are those of the arguments, then of the columns that order them.
    pub(super) fn new(
        table: StateTable,
        tag: usize,
        call: &AggregateCall,
        types: &[Type],
    ) -> Result<Self> {
        let kind = match call.function.as_str() {
            "min" | "max" => {
                OrderedKind::Extreme(ExtremeCodec::new(&types[0], call.function == "max"))
            }
            function => {
                let arguments = call.arguments.len();
                let keys = call.order.iter().zip(arguments as u32..);
                let mut order: Vec<_> =
                    keys.map(|(key, column)| SortKey { column, ..*key }).collect();
                // Ties are broken by the value, which is also the order that PostgreSQL gives
                // DISTINCT.
                order.push(SortKey::default());
                OrderedKind::List(ListCall {
                    rows: SortedRows::new(types, &order),
                    arguments,
                    result_codec: RowCodec::new(&[call.result_type.parse()?]),
                    single: function == "single_value",
                })
            }
        };
        let bags = Bags::new(table, &(tag as u16).to_be_bytes());
        Ok(Self { kind, bags, results: Vec::new(), result_bytes: 0 })
    }

    pub(super) fn table(&self) -> &StateTable {
        self.bags.table()
    }

    pub(super) async fn apply_pending(&mut self, groups: &Groups, epoch: Epoch) -> Result<()> {
        let deltas = self.bags.take_deltas();
        self.bags.apply(&deltas, groups, epoch).await?;
        if matches!(self.kind, OrderedKind::List(_)) {
            let changed: Vec<u32> = deltas.by_group().map(|(group, _)| group).collect();
            for changed in changed.chunks(BATCH_ROWS) {
                self.rebuild_lists(groups, changed).await?;
            }
            return Ok(());
        }
        let may_change = |(group, slice): &(u32, DeltaSlice<'_>)| {
            let least = &self.results[*group as usize][..];
            self.bags.get(*group).total() != 0
                || slice.iter().any(|(value, weight)| weight <= 0 && value == least)
        };
        let changed: Vec<u32> =
            deltas.by_group().filter(may_change).map(|(group, _)| group).collect();
        let emptied: Vec<u32> =
            changed.iter().copied().filter(|group| self.bags.get(*group).total() == 0).collect();
        self.bags.load(groups, &emptied, LOADED_EXTREMES).await?;
        for group in changed {
            let least = self.bags.get(group).iter().next().map_or(&[][..], |(value, _)| value);
            set(&mut self.results[group as usize], least, &mut self.result_bytes);
        }
        Ok(())
    }

    async fn rebuild_lists(&mut self, groups: &Groups, changed: &[u32]) -> Result<()> {
        let OrderedKind::List(list) = &self.kind else { return Ok(()) };
        self.bags.load(groups, changed, usize::MAX).await?;
        let (mut rows, mut counts, mut lists) = (Vec::new(), Vec::new(), Vec::new());
        for group in changed {
            let start = rows.len();
            for (entry, count) in
                self.bags.get(*group).iter().take(if list.single { 1 } else { usize::MAX })
            {
                rows.push(row_of(entry));
                counts.push(count as usize);
            }
            lists.push(start..rows.len());
        }
        let arguments = &list.rows.row_codec.decode(&mut rows)?[..list.arguments];
        let results = [if list.single {
            let firsts: UInt32Array =
                lists.into_iter().map(|mut rows| Some(rows.next()? as u32)).collect();
            arrow::compute::take(&arguments[0], &firsts, None)?
        } else {
            let copies = |row: usize| std::iter::repeat_n(row, counts[row]);
            collect_lists(arguments, lists.into_iter().map(|rows| rows.flat_map(copies)))?
        }];
        let (encoder, mut encoded) = (list.result_codec.encoder(&results)?, Vec::new());
        for (row, group) in changed.iter().enumerate() {
            encoded.clear();
            if list.single && self.bags.get(*group).total() > 1 {
                encoded.extend(SEVERAL);
            } else {
                encoder.write(row, &mut encoded);
            }
            set(&mut self.results[*group as usize], &encoded, &mut self.result_bytes);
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
            OrderedKind::Extreme(_) => self.bags.stored_from(group, result),
            OrderedKind::List(_) => self.bags.stored_from(group, &[]),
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
        self.bags.memory_bytes() + vec_bytes(&self.results) + self.result_bytes
    }
}
