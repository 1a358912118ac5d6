//! Gives a key to captured rows that have none: a digest of the row, and its number among equal rows.
//! A delete takes the highest number, so the numbers have no gaps, and a count for each digest is
//! all the state.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, FixedSizeBinaryArray, Int64Array},
    datatypes::Int16Type,
};
use async_trait::async_trait;
use foldhash::HashMap;
use noetl_codec::{RowCodec, Rows};
use noetl_connect::Operation;
use noetl_core::{Epoch, Error, Result};
use noetl_pb::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};
use ring::digest::{SHA256, digest};

/// `_unchanged` and `_op`.
const CONTROL_COLUMNS: usize = 2;
const VNODE: [u8; 2] = [0, 0];

type Digest = [u8; 16];

pub(crate) struct NumberCopies {
    codec: RowCodec,
    stored: StateTable,
    /// The counts that have changed since they were last written.
    counts: HashMap<Digest, i64>,
    open_epoch: Epoch,
}

fn key(digest: &Digest) -> Vec<u8> {
    [&VNODE[..], digest].concat()
}

impl NumberCopies {
    pub(crate) fn new(context: &OperatorContext) -> Result<Self> {
        let columns = &context.inputs[0];
        Ok(Self {
            codec: RowCodec::new(&noetl_types::types(&columns[..columns.len() - CONTROL_COLUMNS])?),
            stored: context.table(0),
            counts: HashMap::default(),
            open_epoch: context.state.open_epoch(),
        })
    }

    fn digests(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<Digest>> {
        let mut encoded = Rows::default();
        self.codec.encode(columns, rows, &mut encoded)?;
        let first_half = |row| digest(&SHA256, row).as_ref().first_chunk().copied();
        Ok(encoded.iter().filter_map(first_half).collect())
    }

    async fn load(&mut self, digests: &[Digest]) -> Result<()> {
        let cold: Vec<_> = digests.iter().filter(|own| !self.counts.contains_key(*own)).collect();
        let mut keys = Rows::default();
        cold.iter().for_each(|digest| keys.push(&key(digest)));
        for (digest, stored) in cold.into_iter().zip(self.stored.get_many(&keys).await?) {
            let count = stored.map(|bytes| bytes[..].try_into().map(i64::from_le_bytes));
            self.counts.insert(*digest, count.transpose().map_err(Error::corrupt)?.unwrap_or(0));
        }
        Ok(())
    }

    fn take_batch(&mut self) -> WriteBatch {
        let mut batch = WriteBatch::default();
        for (digest, count) in std::mem::take(&mut self.counts) {
            match count {
                0 => batch.delete(&key(&digest)),
                _ => batch.put(&key(&digest), &count.to_le_bytes()),
            }
        }
        batch
    }

    async fn truncate(&mut self) -> Result<()> {
        self.counts.clear();
        let mut cursor = self.stored.scan(&[], None);
        while let Some(entries) = cursor.next(16 * BATCH_ROWS).await? {
            let mut batch = WriteBatch::default();
            entries.keys.iter().for_each(|key| batch.delete(key));
            self.stored.write_and_spill(self.open_epoch, batch).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for NumberCopies {
    async fn change(&mut self, _: usize, mut change: Change, out: &mut dyn Output) -> Result<()> {
        let width = change.columns.len() - CONTROL_COLUMNS;
        let operations = |change: &Change| {
            change.columns[width + 1].as_primitive::<Int16Type>().values().clone()
        };
        let is_truncate = |operation: &i16| *operation == Operation::Truncate as i16;
        if let Some(row) = operations(&change).iter().rposition(is_truncate) {
            self.truncate().await?;
            change = change.slice(row, change.rows - row);
        }
        let digests = self.digests(&change.columns[..width], change.rows)?;
        self.load(&digests).await?;
        let number = |(digest, operation): (&Digest, &i16)| {
            let count = self.counts.entry(*digest).or_default();
            let before = *count;
            match *operation == Operation::Upsert as i16 {
                true => *count += 1,
                false if is_truncate(operation) => {}
                false => *count = (before - 1).max(0),
            }
            before.max(*count)
        };
        let numbers =
            Int64Array::from_iter_values(digests.iter().zip(&operations(&change)).map(number));
        let digests = FixedSizeBinaryArray::try_from_iter(digests.iter())?;
        let added: [ArrayRef; 2] = [Arc::new(digests), Arc::new(numbers)];
        change.columns.splice(width..width, added);
        out.emit(change).await
    }

    async fn barrier(&mut self, at: &Barrier, _: &mut Frontier, _: &mut dyn Output) -> Result<()> {
        let batch = self.take_batch();
        self.stored.write(at.epoch, batch);
        self.open_epoch = at.epoch + 1;
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.counts.capacity() * size_of::<(Digest, i64)>()
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        let batch = self.take_batch();
        self.stored.write_and_spill(self.open_epoch, batch).await
    }
}
