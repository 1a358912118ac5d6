//! The stored encodings of keys and rows, and the vnode hash. `docs/formats.md` gives the bytes.
//! They are part of the run format, so changing any of them needs a new run version.

mod column;
mod decode;
mod encode;
mod fast_path;
pub mod integer;
mod rows;
#[cfg(test)]
mod tests;
mod vnode;

use arrow::{array::ArrayRef, compute::SortOptions};
use noetl_core::{Result, Vnode};
use noetl_types::Type;

pub use encode::Encoder;
pub use rows::Rows;
pub use vnode::{hashes, vnodes};

/// Every stored key starts with its vnode, big-endian.
pub const VNODE_BYTES: usize = size_of::<Vnode>();

/// Which encoding to use: `Key` bytes sort as the values do, and `Row` bytes read back exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    Key,
    Row,
}

const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: false };

/// Encodes keys, whose bytes sort as their values do. No key is a prefix of another, so keys can be
/// concatenated, and the leading columns of a key are a prefix of it.
#[derive(Clone, Debug)]
pub struct KeyCodec {
    types: Vec<Type>,
    orders: Vec<SortOptions>,
}

impl KeyCodec {
    /// Ascending, with NULLs last.
    pub fn new(types: &[Type]) -> Self {
        Self::ordered(types, &vec![ASCENDING; types.len()])
    }

    pub fn ordered(types: &[Type], orders: &[SortOptions]) -> Self {
        assert_eq!(types.len(), orders.len(), "each key column has an order");
        Self { types: types.to_vec(), orders: orders.to_vec() }
    }

    /// Whether values of this type decode from a key unchanged. Floats and intervals do not: a key
    /// gives `-0` back as `0`, and an interval as days and a time.
    pub fn is_exact(of: &Type) -> bool {
        match of {
            Type::Float4 | Type::Float8 | Type::Interval => false,
            Type::Array(element) => Self::is_exact(element),
            _ => true,
        }
    }

    /// An encoder that appends single rows of `columns` to the caller's buffer.
    pub fn encoder<'a>(&self, columns: &'a [ArrayRef]) -> Result<Encoder<'a>> {
        Encoder::new(Encoding::Key, &self.types, &self.orders, columns)
    }

    /// Encodes the first `rows` rows of `columns`, replacing what `out` held.
    pub fn encode(&self, columns: &[ArrayRef], rows: usize, out: &mut Rows) -> Result<()> {
        self.encoder(columns)?.write_all(rows, out);
        Ok(())
    }

    /// Replaces `out` with keys that start with their vnode, as two big-endian bytes.
    pub fn encode_with_vnodes(
        &self,
        columns: &[ArrayRef],
        vnodes: &[Vnode],
        out: &mut Rows,
    ) -> Result<()> {
        let encoder = self.encoder(columns)?;
        out.clear();
        for (row, vnode) in vnodes.iter().enumerate() {
            out.push_with(|key| {
                key.extend_from_slice(&vnode.to_be_bytes());
                encoder.write(row, key);
            });
        }
        Ok(())
    }

    /// Decodes one row from each slice, and advances the slice past it.
    pub fn decode(&self, keys: &mut [&[u8]]) -> Result<Vec<ArrayRef>> {
        let columns = self.types.iter().zip(&self.orders);
        columns
            .map(|(of, order)| decode::column(of, Encoding::Key, order.descending, keys))
            .collect()
    }
}

/// Encodes rows compactly. They decode bit for bit, but their bytes do not sort.
#[derive(Clone, Debug)]
pub struct RowCodec {
    types: Vec<Type>,
}

impl RowCodec {
    pub fn new(types: &[Type]) -> Self {
        Self { types: types.to_vec() }
    }

    /// An encoder that appends single rows of `columns` to the caller's buffer.
    pub fn encoder<'a>(&self, columns: &'a [ArrayRef]) -> Result<Encoder<'a>> {
        Encoder::new(Encoding::Row, &self.types, &vec![ASCENDING; self.types.len()], columns)
    }

    /// Encodes the first `rows` rows of `columns`, replacing what `out` held.
    pub fn encode(&self, columns: &[ArrayRef], rows: usize, out: &mut Rows) -> Result<()> {
        self.encoder(columns)?.write_all(rows, out);
        Ok(())
    }

    /// Decodes one row from each slice, and advances the slice past it.
    pub fn decode(&self, rows: &mut [&[u8]]) -> Result<Vec<ArrayRef>> {
        self.types.iter().map(|of| decode::column(of, Encoding::Row, false, rows)).collect()
    }

    /// Decodes the columns that `wanted` marks and steps over the others. It stops at the last
    /// wanted one.
    pub fn decode_some(
        &self,
        rows: &mut [&[u8]],
        wanted: &[bool],
    ) -> Result<Vec<Option<ArrayRef>>> {
        let mut columns = vec![None; self.types.len()];
        let end = wanted.iter().rposition(|wanted| *wanted).map_or(0, |last| last + 1);
        for (index, of) in self.types[..end].iter().enumerate() {
            if wanted[index] {
                columns[index] = Some(decode::column(of, Encoding::Row, false, rows)?);
            } else {
                rows.iter_mut().try_for_each(|row| self.take_column(index, row).map(drop))?;
            }
        }
        Ok(columns)
    }

    /// Cuts one column's bytes off the front of a row. A row is its columns' bytes, end to end.
    #[inline]
    pub fn take_column<'a>(&self, index: usize, row: &mut &'a [u8]) -> Result<&'a [u8]> {
        decode::take_value(&self.types[index], Encoding::Row, 0, row).ok_or_else(decode::damaged)
    }
}
