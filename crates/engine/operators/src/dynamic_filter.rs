//! Compares a column with a value that moves, such as `now()` or a scalar subquery.
//!
//! Table 0 keeps each vnode's rows sorted by that column, with those that pass first. The value is
//! encoded as a *limit*, and an entry passes if it sorts below it. When the value moves, only the
//! entries between the old and the new limit are read. Table 1 keeps the limit under every vnode.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::BooleanArray, compute::SortOptions};
use async_trait::async_trait;
use noetl_codec::{KeyCodec, RowCodec, Rows};
use noetl_core::{Error, Result, Vnode};
use noetl_proto::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use crate::{
    input_types,
    state::{Bags, Groups, OutputBuffer, SCAN_ENTRIES, ValueReader},
};

/// The byte between an entry's value and its row. A limit that ends in this byte leaves out the rows
/// that equal the value, and one that ends in the next takes them in.
const AFTER_VALUE: u8 = 0;

pub(crate) struct DynamicFilter {
    column: u32,
    inclusive: bool,
    distribution: Vec<u32>,
    vnodes: Arc<[Vnode]>,
    vnode_count: u16,
    value_codec: KeyCodec,
    row_codec: RowCodec,
    /// One group for each of `vnodes`.
    groups: Groups,
    rows: Bags,
    limits: StateTable,
    /// The entries below it pass. Absent until it is first needed.
    limit: Option<Vec<u8>>,
    limit_changes: BTreeMap<Vec<u8>, i64>,
}

impl DynamicFilter {
    pub(crate) fn new(
        context: &OperatorContext,
        plan: &noetl_proto::DynamicFilter,
    ) -> Result<Self> {
        let (descending, inclusive) = match plan.comparison.as_str() {
            "<" => (false, false),
            "<=" => (false, true),
            ">" => (true, false),
            ">=" => (true, true),
            other => return Err(Error::invalid(format!("a filter cannot follow `{other}`"))),
        };
        let types = input_types(context, 0)?;
        let value_type = &types[plan.column as usize..][..1];
        let mut groups = Groups::new(context, &[], &[], None, &context.table(0));
        for vnode in context.vnodes.iter() {
            groups.assign_vnode(*vnode);
        }
        let mut rows = Bags::new(context.table(0), &[]);
        rows.resize(groups.len(), groups.is_complete());
        Ok(Self {
            column: plan.column,
            inclusive,
            distribution: plan.distribution.clone(),
            vnodes: context.vnodes.clone(),
            vnode_count: context.vnode_count,
            value_codec: KeyCodec::ordered(value_type, &[SortOptions::new(descending, false)]),
            row_codec: RowCodec::new(&types),
            groups,
            rows,
            limits: context.table(1),
            limit: None,
            limit_changes: BTreeMap::new(),
        })
    }

    async fn load_limit(&mut self) -> Result<()> {
        if let (None, Some(vnode)) = (&self.limit, self.vnodes.first()) {
            self.limit =
                Some(self.limits.get(&vnode.to_be_bytes()).await?.unwrap_or_default().to_vec());
        }
        Ok(())
    }

    fn add_limit_changes(&mut self, change: &Change) -> Result<()> {
        let mut values = Rows::default();
        self.value_codec.encode(&change.columns[..1], change.rows, &mut values)?;
        for (row, value) in values.iter().enumerate() {
            if change.columns[0].is_valid(row) {
                let limit = [value, &[AFTER_VALUE + u8::from(self.inclusive)]].concat();
                *self.limit_changes.entry(limit).or_default() += change.weight(row);
            }
        }
        Ok(())
    }

    fn filter_rows(&mut self, change: &Change) -> Result<Change> {
        let mut vnodes = Vec::new();
        let hashed = change.pick(&self.distribution);
        noetl_codec::vnodes(&hashed, change.rows, self.vnode_count, &mut vnodes)?;
        let column = &change.columns[self.column as usize..][..1];
        let (values, rows) =
            (self.value_codec.encoder(column)?, self.row_codec.encoder(&change.columns)?);
        let limit = self.limit.as_deref().unwrap_or_default();
        let (mut entry, mut passes) = (Vec::new(), vec![false; change.rows]);
        for row in (0..change.rows).filter(|row| column[0].is_valid(*row)) {
            entry.clear();
            values.write(row, &mut entry);
            entry.push(AFTER_VALUE);
            rows.write(row, &mut entry);
            let group = self.vnodes.binary_search(&vnodes[row]);
            let group = group.map_err(|_| Error::internal("a row reached the wrong actor"))?;
            self.rows.add(group as u32, &entry, change.weight(row));
            passes[row] = &entry[..] < limit;
        }
        change.filter(&BooleanArray::from(passes))
    }

    /// Emits the rows with entries from `from` up to `below`.
    async fn emit_range(
        &self,
        [from, below]: [&[u8]; 2],
        sign: i64,
        out: &mut dyn Output,
    ) -> Result<()> {
        let mut crossed = OutputBuffer::default();
        for (group, vnode) in self.vnodes.iter().enumerate() {
            let bag = self.rows.get(group as u32);
            if bag.horizon().is_none() {
                for (entry, count) in bag.range(bag.seek(from)..bag.seek(below)) {
                    crossed.push(entry, None, sign * count);
                    self.flush_at_least(&mut crossed, BATCH_ROWS, out).await?;
                }
                continue;
            }
            let [from, below] = [from, below].map(|limit| [&vnode.to_be_bytes(), limit].concat());
            let mut cursor = self.rows.table().scan(&from, Some(&below));
            while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
                for (key, count) in entries.keys.iter().zip(entries.values.iter()) {
                    crossed.push(
                        &key[noetl_codec::VNODE_BYTES..],
                        None,
                        sign * ValueReader::new(count).int()?,
                    );
                }
                self.flush_at_least(&mut crossed, BATCH_ROWS, out).await?;
            }
        }
        self.flush_at_least(&mut crossed, 1, out).await
    }

    async fn flush_at_least(
        &self,
        entries: &mut OutputBuffer,
        at_least: usize,
        out: &mut dyn Output,
    ) -> Result<()> {
        if entries.len() < at_least {
            return Ok(());
        }
        let decode = |entries: &mut [&[u8]]| {
            self.value_codec.decode(entries)?;
            entries.iter_mut().for_each(|entry| *entry = entry.get(1..).unwrap_or_default());
            self.row_codec.decode(entries)
        };
        entries.flush(&decode, out).await
    }
}

#[async_trait]
impl Operator for DynamicFilter {
    async fn change(&mut self, input: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        if input == 1 {
            return self.add_limit_changes(&change);
        }
        self.load_limit().await?;
        out.emit(self.filter_rows(&change)?).await
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        _: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.load_limit().await?;
        let old = self.limit.take().unwrap_or_default();
        let deltas = self.rows.take_deltas();
        self.rows.apply(&deltas, &self.groups, at.epoch).await?;

        let mut limits = std::mem::take(&mut self.limit_changes);
        *limits.entry(old.clone()).or_default() += 1;
        let new = limits.into_iter().rfind(|(_, count)| *count > 0).unwrap_or_default().0;
        if new != old {
            let (range, sign) = if new > old { ([&old, &new], 1) } else { ([&new, &old], -1) };
            self.emit_range(range.map(Vec::as_slice), sign, out).await?;
            let mut writes = WriteBatch::default();
            self.vnodes.iter().for_each(|vnode| writes.put(&vnode.to_be_bytes(), &new));
            self.limits.write(at.epoch, writes);
        }
        self.limit = Some(new);
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.rows.memory_bytes()
    }

    fn evict(&mut self) {
        self.rows.retain(&[]);
        self.rows.resize(self.groups.len(), false);
    }
}
