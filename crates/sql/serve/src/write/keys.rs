//! Encodes a table's keys, or the values of one of its unique indexes, so that they can be compared.

use std::collections::HashSet;

use arrow::array::Array;
use noetl_codec::{KeyCodec, Rows};
use noetl_core::Result;

use crate::{catalog::Stored, query::Batch};

pub(super) struct Keys {
    codec: KeyCodec,
    pub columns: Vec<usize>,
}

pub(super) type KeySet = HashSet<Box<[u8]>>;

impl Keys {
    pub(super) fn new(stored: &Stored) -> Self {
        Self::of_columns(stored, &stored.key)
    }

    pub(super) fn of_columns(stored: &Stored, columns: &[usize]) -> Self {
        let types: Vec<_> = columns.iter().map(|&k| stored.types[k].clone()).collect();
        Self { codec: KeyCodec::new(&types), columns: columns.to_vec() }
    }

    /// The keys of whole rows.
    pub(super) fn of(&self, rows: &Batch) -> Result<Rows> {
        self.encode(&rows.pick(&self.columns))
    }

    pub(super) fn encode(&self, key_columns: &Batch) -> Result<Rows> {
        let mut keys = Rows::default();
        self.codec.encode(&key_columns.columns, key_columns.rows, &mut keys)?;
        Ok(keys)
    }

    /// A key with a NULL in it equals no other.
    pub(super) fn has_null(&self, rows: &Batch, row: usize) -> bool {
        self.columns.iter().any(|column| rows.columns[*column].is_null(row))
    }

    pub(super) fn set(&self, batches: &[Batch]) -> Result<KeySet> {
        let mut set = KeySet::new();
        for batch in batches {
            set.extend(self.of(batch)?.iter().map(Box::from));
        }
        Ok(set)
    }

    /// The rows whose keys `keep` accepts, asked in order.
    pub(super) fn retain(&self, rows: &Batch, keep: impl FnMut(&[u8]) -> bool) -> Result<Batch> {
        rows.filter(&Vec::from_iter(self.of(rows)?.iter().map(keep)).into())
    }
}
