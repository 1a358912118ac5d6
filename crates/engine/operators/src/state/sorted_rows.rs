//! Encodes rows as *entries*, whose bytes sort by an ORDER BY. An entry is the sort key, the exact
//! row, and the sort key's length.

use arrow::{array::ArrayRef, compute::SortOptions};
use noetl_codec::{Encoder, KeyCodec, RowCodec, Rows};
use noetl_core::Result;
use noetl_pb::SortKey;
use noetl_types::Type;

use crate::pick;

const LENGTH_BYTES: usize = 4;

#[inline]
pub(crate) fn order_of(entry: &[u8]) -> &[u8] {
    let length = entry.last_chunk::<LENGTH_BYTES>().map_or(0, |length| u32::from_le_bytes(*length));
    &entry[..length as usize]
}

#[inline]
pub(crate) fn row_of(entry: &[u8]) -> &[u8] {
    &entry[order_of(entry).len()..entry.len() - LENGTH_BYTES]
}

pub(crate) struct SortedRows {
    order_columns: Vec<u32>,
    order_codec: KeyCodec,
    pub(crate) row_codec: RowCodec,
    orders: Rows,
}

impl SortedRows {
    pub(crate) fn new(types: &[Type], order: &[SortKey]) -> Self {
        let order_columns: Vec<u32> = order.iter().map(|key| key.column).collect();
        let options = order.iter().map(|key| SortOptions::new(key.descending, key.nulls_first));
        let options: Vec<_> = options.collect();
        Self {
            order_codec: KeyCodec::ordered(&pick(types, &order_columns), &options),
            order_columns,
            row_codec: RowCodec::new(types),
            orders: Rows::default(),
        }
    }

    pub(crate) fn encode<'a>(
        &'a mut self,
        columns: &'a [ArrayRef],
        rows: usize,
    ) -> Result<EncodedBatch<'a>> {
        self.order_codec.encode(&pick(columns, &self.order_columns), rows, &mut self.orders)?;
        Ok(EncodedBatch {
            orders: &self.orders,
            rows: self.row_codec.encoder(columns)?,
            entry: Vec::new(),
        })
    }
}

/// A batch whose sort keys are ready, and whose rows are encoded only if they are wanted.
pub(crate) struct EncodedBatch<'a> {
    orders: &'a Rows,
    rows: Encoder<'a>,
    entry: Vec<u8>,
}

impl EncodedBatch<'_> {
    #[inline]
    pub(crate) fn order(&self, row: usize) -> &[u8] {
        self.orders.get(row)
    }

    /// Encodes one row's entry. `extra` is appended to the row, and [`row_of`] returns it too.
    #[inline]
    pub(crate) fn entry(&mut self, row: usize, extra: &[u8]) -> &[u8] {
        let order = self.orders.get(row);
        self.entry.clear();
        self.entry.extend_from_slice(order);
        self.rows.write(row, &mut self.entry);
        self.entry.extend_from_slice(extra);
        self.entry.extend_from_slice(&(order.len() as u32).to_le_bytes());
        &self.entry
    }
}
