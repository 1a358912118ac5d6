//! Stores a stream's rows. An epoch's changes are netted first, so a keyed relation is written
//! without being read, and a row that comes and goes is not written at all.

use async_trait::async_trait;
use noetl_codec::{Rows, integer};
use noetl_core::{Epoch, Error, Result};
use noetl_pb::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{
    BATCH_ROWS, Change, Frontier, NetRows, Operator, OperatorContext, Output, WeightedRows,
    too_many_copies,
};

use crate::layout::{RelationCodec, RowOrigin};

pub(crate) struct Materialize(pub(crate) RowWriter);

#[async_trait]
impl Operator for Materialize {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        self.0.add(&change)?;
        out.emit(change).await
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        _: &mut Frontier,
        _: &mut dyn Output,
    ) -> Result<()> {
        self.0.write(barrier.epoch).await
    }

    fn memory_bytes(&self) -> usize {
        self.0.net.memory_bytes()
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        self.0.net.spill()
    }
}

pub(crate) struct RowWriter {
    pub(crate) codec: RelationCodec,
    pub(crate) table: StateTable,
    /// A multiset's counts may be negative.
    pub(crate) signed: bool,
    /// What was added since the last write: the storage key, then the other columns.
    pub(crate) net: NetRows,
    keys: Rows,
}

impl RowWriter {
    /// It writes the node's first table.
    pub(crate) fn new(codec: RelationCodec, context: &OperatorContext) -> Self {
        let (table, net) = (context.table(0), NetRows::new(&context.memory));
        Self { codec, table, signed: false, net, keys: Rows::default() }
    }

    pub(crate) fn add(&mut self, change: &Change) -> Result<()> {
        self.codec.keys(&change.columns, change.rows, &mut self.keys)?;
        let rest = self.codec.rest_columns(&change.columns);
        let encoder = self.codec.rest_encoder(&rest)?;
        let mut bytes = Vec::new();
        for (row, key) in self.keys.iter().enumerate() {
            key.clone_into(&mut bytes);
            if !self.codec.multiset {
                encoder.write(row, &mut bytes);
            }
            self.net.add(&bytes, key.len(), change.weight(row))?;
        }
        Ok(())
    }

    pub(crate) async fn write(&mut self, epoch: Epoch) -> Result<()> {
        for part in self.net.take()? {
            let batch = match (part?, self.codec.multiset) {
                (part, true) => self.multiset_writes(&part).await?,
                (part, false) => keyed_writes(&part),
            };
            self.table.write_and_spill(epoch, batch).await?;
        }
        Ok(())
    }

    async fn multiset_writes(&self, net: &WeightedRows) -> Result<WriteBatch> {
        let (mut batch, mut rest) = (WriteBatch::default(), net.changed().peekable());
        while rest.peek().is_some() {
            let changed: Vec<_> = rest.by_ref().take(8 * BATCH_ROWS).collect();
            let keys: Rows = changed.iter().map(|(key, ..)| key).collect();
            let stored = self.table.get_many(&keys).await?;
            for ((key, _, weight), stored) in changed.into_iter().zip(stored) {
                let count =
                    stored.map_or(Ok(0), |value| self.codec.split_value(&value).map(|v| v.1))?;
                match count.checked_add(weight) {
                    Some(0) => batch.delete(key),
                    Some(count) if count > 0 || self.signed => {
                        batch.put_with(key, |value| integer::put(count, value))
                    }
                    Some(_) => {
                        let row = self.codec.key_text(key)?;
                        return Err(Error::internal(format!("{row} was retracted but not stored")));
                    }
                    None => return Err(too_many_copies()),
                }
            }
        }
        Ok(batch)
    }
}

/// The writes of a keyed relation. Deletes come first, since an update retracts its key's old row.
fn keyed_writes(net: &WeightedRows) -> WriteBatch {
    let mut batch = WriteBatch::default();
    let changed = net.changed();
    changed.clone().filter(|(.., weight)| *weight < 0).for_each(|(key, ..)| batch.delete(key));
    for (key, rest, _) in changed.filter(|(.., weight)| *weight > 0) {
        batch.put_with(key, |value| {
            RowOrigin::default().put(value);
            value.extend_from_slice(rest);
        });
    }
    batch
}
