//! A Materialize that enforces a watermark: a table that follows a view, a table or a `for_each`.
//!
//! Once it has refused a change, its rows differ from its input's, and the input may retract a row
//! that it never stored. So it takes from each epoch only what a key's row should be, and emits the
//! difference from the stored row at the barrier.

use std::collections::BTreeMap;

use async_trait::async_trait;
use noetl_codec::Rows;
use noetl_core::Result;
use noetl_pb::Barrier;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, Output, WeightedRows};

use crate::{layout::StoredRows, materialize::RowWriter, watermark::Watermark};

pub(crate) struct WatermarkedMaterialize {
    writer: RowWriter,
    watermark: Watermark,
}

/// Changes on their way to the watermark, with a number for each row's key.
#[derive(Default)]
struct Batch<'a> {
    rows: StoredRows<'a>,
    keys: Vec<usize>,
}

impl<'a> Batch<'a> {
    fn push(&mut self, number: usize, key: &'a [u8], rest: &'a [u8], weight: i64) {
        self.rows.push(key, rest, weight);
        self.keys.push(number);
    }
}

impl WatermarkedMaterialize {
    pub(crate) fn new(writer: RowWriter, watermark: Watermark) -> Self {
        Self { writer, watermark }
    }

    /// With no key, a row that was refused is late for ever, so its retraction is refused too.
    async fn apply_rows(&mut self, input: &WeightedRows, out: &mut dyn Output) -> Result<()> {
        let mut batch = Batch::default();
        for (number, (key, rest, weight)) in input.changed().enumerate() {
            batch.push(number, key, rest, weight);
            if batch.rows.is_full() {
                self.store_and_emit(std::mem::take(&mut batch), out).await?;
            }
        }
        self.store_and_emit(batch, out).await
    }

    async fn apply_keys(&mut self, input: &WeightedRows, out: &mut dyn Output) -> Result<()> {
        let mut new_rows = BTreeMap::new();
        for (key, rest, weight) in input.changed() {
            let new = new_rows.entry(key).or_insert(None);
            *new = new.or((weight > 0).then_some(rest));
        }
        let new_rows: Vec<_> = new_rows.into_iter().collect();
        for new_rows in new_rows.chunks(BATCH_ROWS) {
            let keys: Rows = new_rows.iter().map(|(key, _)| key).collect();
            let stored = self.writer.table.get_many(&keys).await?;
            let mut batch = Batch::default();
            for (number, (&(key, new), stored)) in new_rows.iter().zip(&stored).enumerate() {
                let old = stored
                    .as_deref()
                    .map(|value| self.writer.codec.split_value(value))
                    .transpose()?;
                let old = old.map(|(rest, _)| rest);
                if old != new {
                    old.into_iter().for_each(|rest| batch.push(number, key, rest, -1));
                    new.into_iter().for_each(|rest| batch.push(number, key, rest, 1));
                }
                if batch.rows.is_full() {
                    self.store_and_emit(std::mem::take(&mut batch), out).await?;
                }
            }
            self.store_and_emit(batch, out).await?;
        }
        Ok(())
    }

    async fn store_and_emit(&mut self, batch: Batch<'_>, out: &mut dyn Output) -> Result<()> {
        let Batch { rows, keys } = batch;
        if keys.is_empty() {
            return Ok(());
        }
        let (change, _) = self.watermark.admit(self.writer.codec.decode(rows)?, |row| keys[row])?;
        self.writer.add(&change)?;
        out.emit(change).await
    }
}

#[async_trait]
impl Operator for WatermarkedMaterialize {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        self.writer.add(&change)
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        for input in self.writer.net.take()? {
            match self.writer.codec.multiset {
                true => self.apply_rows(&input?, out).await?,
                false => self.apply_keys(&input?, out).await?,
            }
            self.writer.write(barrier.epoch).await?;
        }
        self.watermark.advance(barrier, frontier);
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.writer.net.memory_bytes()
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        self.writer.net.spill()
    }
}
