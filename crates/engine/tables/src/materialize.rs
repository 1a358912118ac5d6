//! Stores a stream's rows. An epoch's changes are netted first, so a keyed relation is written
//! without being read, and a row that comes and goes is not written at all.

use std::hash::BuildHasher;

use async_trait::async_trait;
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};
use noetl_codec::{Rows, integer};
use noetl_core::{Epoch, Error, Result};
use noetl_proto::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, Output};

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
        self.0.memory_bytes()
    }
}

pub(crate) struct RowWriter {
    pub(crate) codec: RelationCodec,
    pub(crate) table: StateTable,
    /// A multiset's counts may be negative.
    pub(crate) signed: bool,
    net: NetWeights,
    keys: Rows,
}

impl RowWriter {
    pub(crate) fn new(codec: RelationCodec, table: StateTable) -> Self {
        Self { codec, table, signed: false, net: NetWeights::default(), keys: Rows::default() }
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

    /// What was added since the last write, which will then not be written.
    pub(crate) fn take_unwritten(&mut self) -> NetWeights {
        std::mem::take(&mut self.net)
    }

    pub(crate) async fn write(&mut self, epoch: Epoch) -> Result<()> {
        let net = self.take_unwritten();
        let batch = if self.codec.multiset {
            self.multiset_writes(&net).await?
        } else {
            keyed_writes(&net)
        };
        drop(net);
        self.table.write(epoch, batch);
        Ok(())
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let NetWeights { index, rows, weights, .. } = &self.net;
        index.allocation_size() + rows.memory_bytes() + weights.capacity() * size_of::<NetRow>()
    }

    async fn multiset_writes(&self, net: &NetWeights) -> Result<WriteBatch> {
        let mut batch = WriteBatch::default();
        for start in (0..net.weights.len()).step_by(8 * BATCH_ROWS) {
            let changed = net.changed_among(start..net.weights.len().min(start + 8 * BATCH_ROWS));
            let keys: Rows = changed.clone().map(|(key, ..)| key).collect();
            for ((key, _, weight), stored) in changed.zip(self.table.get_many(&keys).await?) {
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

fn too_many_copies() -> Error {
    Error::exhausted("a row has more than 2^63 copies")
}

/// The writes of a keyed relation. Deletes come first, since an update retracts its key's old row.
fn keyed_writes(net: &NetWeights) -> WriteBatch {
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

/// The net weight of each distinct row in this epoch.
#[derive(Default)]
pub(crate) struct NetWeights {
    hasher: RandomState,
    /// Each row's number and hash. With the hash here, growing the index reads no row.
    index: HashTable<(u32, u32)>,
    /// The storage key, then the other columns.
    rows: Rows,
    weights: Vec<NetRow>,
}

struct NetRow {
    key_bytes: usize,
    weight: i64,
}

impl NetWeights {
    #[inline]
    fn add(&mut self, row: &[u8], key_bytes: usize, weight: i64) -> Result<()> {
        let widen = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let hash = self.hasher.hash_one(row) as u32;
        let same =
            |(number, other): &(u32, u32)| *other == hash && self.rows.get(*number as usize) == row;
        match self.index.entry(widen(hash), same, |(_, hash)| widen(*hash)) {
            Entry::Occupied(found) => {
                let sum = &mut self.weights[found.get().0 as usize].weight;
                *sum = sum.checked_add(weight).ok_or_else(too_many_copies)?;
            }
            Entry::Vacant(free) => {
                let number = u32::try_from(self.weights.len()).map_err(|_| {
                    Error::exhausted("one actor changed over 2^32 distinct rows in one epoch")
                })?;
                free.insert((number, hash));
                self.rows.push(row);
                self.weights.push(NetRow { key_bytes, weight });
            }
        }
        Ok(())
    }

    /// The key, the other columns and the weight of the rows whose weight is not 0.
    pub(crate) fn changed(&self) -> impl Iterator<Item = (&[u8], &[u8], i64)> + Clone {
        self.changed_among(0..self.weights.len())
    }

    fn changed_among(
        &self,
        numbers: std::ops::Range<usize>,
    ) -> impl Iterator<Item = (&[u8], &[u8], i64)> + Clone {
        numbers.filter_map(|number| {
            let NetRow { key_bytes, weight } = self.weights[number];
            let (key, rest) = self.rows.get(number).split_at(key_bytes);
            (weight != 0).then_some((key, rest, weight))
        })
    }
}
