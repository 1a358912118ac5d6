//! Builds the results of `string_agg`, `array_agg` and `single_value` from their groups' bags.

use arrow::array::{ArrayRef, UInt32Array};
use noetl_codec::RowCodec;
use noetl_core::{Error, MB, Result};
use noetl_pb::{AggregateCall, SortKey};
use noetl_state::BATCH_BYTES;
use noetl_stream::BATCH_ROWS;
use noetl_types::Type;

use crate::{
    accumulator::{LongList, collect_lists},
    batching::rows_per_batch,
    state::{Bag, Bags, Groups, SortedRows, ValueReader, row_of},
};

/// The result of `single_value` for several rows. No encoded value is a lone byte of 0.
pub(super) const SEVERAL: [u8; 1] = [0];
/// A longer list is built in steps of this many values.
const STEP_ENTRIES: usize = if cfg!(test) { 5 } else { BATCH_ROWS };

pub(super) struct ListCall {
    pub(super) rows: SortedRows,
    pub(super) result_codec: RowCodec,
    pub(super) single: bool,
    function: String,
    arguments: usize,
    max_bytes: usize,
}

impl ListCall {
    /// `types` are those of the arguments, then of the columns that order them.
    pub(super) fn new(call: &AggregateCall, types: &[Type], max_bytes: usize) -> Result<Self> {
        let arguments = call.arguments.len();
        let keys = call.order.iter().zip(arguments as u32..);
        let mut order: Vec<_> = keys.map(|(key, column)| SortKey { column, ..*key }).collect();
        // Ties are broken by the value, which is also the order that PostgreSQL gives DISTINCT.
        order.push(SortKey::default());
        Ok(Self {
            rows: SortedRows::new(types, &order),
            result_codec: RowCodec::new(&[call.result_type.parse()?]),
            single: call.function == "single_value",
            function: call.function.clone(),
            arguments,
            max_bytes,
        })
    }

    /// About the size of a bag's result, if [`Self::of_short`] can build that.
    pub(super) fn short_bytes(&self, bag: &Bag) -> Option<usize> {
        if self.single {
            return Some(bag.iter().next().map_or(0, |(entry, _)| entry.len()));
        }
        let is_few = bag.horizon().is_none() && bag.total() as usize <= STEP_ENTRIES;
        let bytes = || bag.iter().map(|(entry, count)| entry.len() * count as usize).sum();
        is_few.then(bytes).filter(|bytes| *bytes <= BATCH_BYTES)
    }

    /// Calls `set` with the encoded result of each group. They are built in one batch.
    pub(super) fn of_short(
        &self,
        bags: &Bags,
        groups: &[u32],
        mut set: impl FnMut(u32, &[u8]),
    ) -> Result<()> {
        let (mut rows, mut counts, mut lists) = (Vec::new(), Vec::new(), Vec::new());
        for group in groups {
            let (start, wanted) = (rows.len(), if self.single { 1 } else { usize::MAX });
            for (entry, count) in bags.get(*group).iter().take(wanted) {
                rows.push(row_of(entry));
                counts.push(count as usize);
            }
            lists.push(start..rows.len());
        }
        let arguments = self.decode(rows)?;
        let results = [if self.single {
            let firsts: UInt32Array =
                lists.into_iter().map(|mut rows| Some(rows.next()? as u32)).collect();
            arrow::compute::take(&arguments[0], &firsts, None)?
        } else {
            let copies = |row: usize| std::iter::repeat_n(row, counts[row]);
            collect_lists(&arguments, lists.into_iter().map(|rows| rows.flat_map(copies)))?
        }];
        let (encoder, mut encoded) = (self.result_codec.encoder(&results)?, Vec::new());
        for (row, group) in groups.iter().enumerate() {
            encoded.clear();
            if self.single && bags.get(*group).total() > 1 {
                encoded.extend(SEVERAL);
            } else {
                encoder.write(row, &mut encoded);
            }
            set(*group, &encoded);
        }
        Ok(())
    }

    /// One group's encoded result, from its bag in memory if that is whole, and else from storage.
    pub(super) async fn of_long(
        &self,
        bags: &Bags,
        groups: &Groups,
        group: u32,
    ) -> Result<Vec<u8>> {
        let (bag, mut list) = (bags.get(group), LongList::new(&self.decode(Vec::new())?));
        if bag.horizon().is_none() {
            let mut entries = bag.iter().peekable();
            while entries.peek().is_some() {
                self.extend(&mut list, entries.by_ref().take(STEP_ENTRIES).collect())?;
            }
        } else {
            let mut prefix = Vec::new();
            bags.prefix(groups, group, &mut prefix);
            let mut cursor = bags.table().scan_prefix(&prefix);
            while let Some(entries) = cursor.next(STEP_ENTRIES).await? {
                let entries = entries.keys.iter().zip(entries.values.iter());
                let entries = entries
                    .map(|(key, count)| Ok((&key[prefix.len()..], ValueReader::new(count).int()?)));
                self.extend(&mut list, entries.collect::<Result<_>>()?)?;
            }
        }
        let (result, mut encoded) = ([list.finish()?], Vec::new());
        self.result_codec.encoder(&result)?.write(0, &mut encoded);
        Ok(encoded)
    }

    fn extend(&self, list: &mut LongList, entries: Vec<(&[u8], i64)>) -> Result<()> {
        let arguments = self.decode(entries.iter().map(|(entry, _)| row_of(entry)).collect())?;
        let widest = entries.iter().map(|(entry, _)| entry.len()).max().unwrap_or(0);
        let copies = entries.iter().enumerate();
        let mut rows =
            copies.flat_map(|(row, (_, n))| std::iter::repeat_n(row, *n as usize)).peekable();
        while rows.peek().is_some() {
            list.extend(&arguments, rows.by_ref().take(rows_per_batch(widest)))?;
            if list.bytes() > self.max_bytes {
                let (function, megabytes) = (&self.function, self.max_bytes / MB as usize);
                let message = format!(
                    "a result of {function} is larger than {megabytes} MB, which is the most that \
                     NOETL_MEMORY_LIMIT_MB allows for one value: raise that, or make smaller groups"
                );
                return Err(Error::exhausted(message).with_sqlstate("54000"));
            }
        }
        Ok(())
    }

    fn decode(&self, mut rows: Vec<&[u8]>) -> Result<Vec<ArrayRef>> {
        let mut columns = self.rows.row_codec.decode(&mut rows)?;
        columns.truncate(self.arguments);
        Ok(columns)
    }
}
