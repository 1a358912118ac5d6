//! Compares a column with a value that moves, such as `now()` or a scalar subquery.
//!
//! Table 0 keeps each vnode's rows sorted by that column, with those that pass first. The value is
//! encoded as a *limit*, and an entry passes if it sorts below it. When the value moves, only the
//! entries between the old and the new limit are read. Table 1 keeps the limit under every vnode.
//!
//! A limit that follows the clock is stored only when a row comes, goes or crosses it, and then with
//! its epoch. The one that was stored last, in any vnode, divides the rows as the true one does.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::BooleanArray, compute::SortOptions};
use async_trait::async_trait;
use noetl_codec::{KeyCodec, RowCodec, Rows};
use noetl_core::{Epoch, Error, Result, Vnode};
use noetl_pb::Barrier;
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
    follows_clock: bool,
    /// A row has come, gone or crossed the limit since that was stored.
    rows_changed: bool,
    open_epoch: Epoch,
}

impl DynamicFilter {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::DynamicFilter) -> Result<Self> {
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
            follows_clock: plan.follows_clock,
            rows_changed: false,
            open_epoch: context.state.open_epoch(),
        })
    }

    async fn load_limit(&mut self) -> Result<()> {
        if self.limit.is_some() {
            return Ok(());
        }
        let keys: Rows = self.vnodes.iter().map(|vnode| epoch_key(*vnode)).collect();
        let epochs = self.limits.get_many(&keys).await?;
        self.limit = Some(match epochs.into_iter().zip(self.vnodes.iter()).max() {
            Some((_, vnode)) => {
                self.limits.get(&vnode.to_be_bytes()).await?.unwrap_or_default().to_vec()
            }
            None => Vec::new(),
        });
        Ok(())
    }

    fn store_limit(&self, limit: &[u8], epoch: Epoch) {
        let mut writes = WriteBatch::default();
        for vnode in self.vnodes.iter() {
            writes.put(&vnode.to_be_bytes(), limit);
            if self.follows_clock {
                writes.put(&epoch_key(*vnode), &epoch.to_be_bytes());
            }
        }
        self.limits.write(epoch, writes);
    }

    fn add_limit_changes(&mut self, change: &Change) -> Result<()> {
        let mut values = Rows::default();
        self.value_codec.encode(&change.columns[..1], change.rows, &mut values)?;
        for (row, value) in values.iter().enumerate() {
            // No entry is below the empty limit, which stands for NULL.
            let limit = (change.columns[0].is_valid(row))
                .then(|| [value, &[AFTER_VALUE + u8::from(self.inclusive)]].concat());
            *self.limit_changes.entry(limit.unwrap_or_default()).or_default() += change.weight(row);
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

    /// Emits the rows with entries from `from` up to `below`, and returns whether there were any.
    async fn emit_range(
        &self,
        [from, below]: [&[u8]; 2],
        sign: i64,
        out: &mut dyn Output,
    ) -> Result<bool> {
        let (mut crossed, mut any) = (OutputBuffer::default(), false);
        for (group, vnode) in self.vnodes.iter().enumerate() {
            let bag = self.rows.get(group as u32);
            if bag.horizon().is_none() {
                for (entry, count) in bag.range(bag.seek(from)..bag.seek(below)) {
                    any = true;
                    crossed.push(entry, None, sign * count);
                    self.flush_at_least(&mut crossed, BATCH_ROWS, out).await?;
                }
                continue;
            }
            let [from, below] = [from, below].map(|limit| [&vnode.to_be_bytes(), limit].concat());
            let mut cursor = self.rows.table().scan(&from, Some(&below));
            while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
                any = true;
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
        self.flush_at_least(&mut crossed, 1, out).await.map(|()| any)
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
        self.rows_changed = true;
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

        let changes = std::mem::take(&mut self.limit_changes);
        let stays = changes.get(&old).is_none_or(|weight| *weight >= 0);
        let inserted = changes.into_iter().find(|(_, weight)| *weight > 0).map(|(limit, _)| limit);
        let new = inserted.or_else(|| stays.then(|| old.clone())).unwrap_or_default();
        if new != old {
            let (range, sign) = if new > old { ([&old, &new], 1) } else { ([&new, &old], -1) };
            self.rows_changed |= self.emit_range(range.map(Vec::as_slice), sign, out).await?;
        }
        let rows_changed = std::mem::take(&mut self.rows_changed);
        if if self.follows_clock { rows_changed } else { new != old } {
            self.store_limit(&new, at.epoch);
        }
        self.open_epoch = at.epoch + 1;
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

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        let deltas = self.rows.take_deltas();
        self.rows.apply(&deltas, &self.groups, self.open_epoch).await?;
        self.evict();
        self.limits.spill(self.open_epoch).await
    }
}

fn epoch_key(vnode: Vnode) -> Vec<u8> {
    [&vnode.to_be_bytes()[..], &[0]].concat()
}
