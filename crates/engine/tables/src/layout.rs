//! How a relation's rows are stored.
//!
//! | | key | value |
//! |---|---|---|
//! | keyed | vnode, key columns | [`RowOrigin`], the other columns |
//! | multiset | vnode, every column | count |
//!
//! A key cannot tell `-0` from `0`, or one month from 30 days. Key columns of such types are
//! written again, exactly: in the value, or at the end of a multiset's key.

use arrow::{
    array::{ArrayRef, AsArray},
    datatypes::{DataType, Int64Type},
};
use noetl_codec::{Encoder, KeyCodec, RowCodec, Rows, VNODE_BYTES, integer, vnodes};
use noetl_core::{Error, Result, Vnode};
use noetl_pb::{Column, Layout};
use noetl_state::{Entries, prefix_end};
use noetl_stream::{BATCH_ROWS, Change, OperatorContext};
use noetl_types::Type;

use crate::KeyRanges;

/// The first key of a range, and the key that it ends below.
pub(crate) type Bounds = (Vec<u8>, Option<Vec<u8>>);

/// The read that last returned a row, and where in it. Zero for rows that came another way.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct RowOrigin {
    pub(crate) read: u64,
    pub(crate) position: i64,
}

impl RowOrigin {
    #[inline]
    pub(crate) fn put(self, out: &mut Vec<u8>) {
        integer::put(self.read as i64, out);
        integer::put(self.position, out);
    }

    /// Splits a keyed value into its origin and its columns.
    #[inline]
    pub(crate) fn split(mut value: &[u8]) -> Result<(Self, &[u8])> {
        let (read, position) = (take_integer(&mut value)? as u64, take_integer(&mut value)?);
        Ok((Self { read, position }, value))
    }
}

#[inline]
pub(crate) fn take_integer(bytes: &mut &[u8]) -> Result<i64> {
    integer::take(bytes).ok_or_else(|| Error::corrupt("a stored row is cut short"))
}

#[inline]
pub(crate) fn vnode_of(key: &[u8]) -> Vnode {
    Vnode::from_be_bytes([key[0], key[1]])
}

#[derive(Clone)]
pub(crate) struct RelationCodec {
    pub(crate) columns: Vec<Column>,
    pub(crate) multiset: bool,
    pub(crate) key: Vec<usize>,
    /// The columns that the key does not hold, or does not hold exactly.
    pub(crate) rest: Vec<usize>,
    pub(crate) rest_codec: RowCodec,
    key_codec: KeyCodec,
    distribution: Vec<usize>,
    vnode_count: u16,
}

impl RelationCodec {
    pub(crate) fn new(layout: Option<&Layout>, vnode_count: u16) -> Result<Self> {
        let layout = layout.ok_or_else(|| Error::internal("a stored relation has no layout"))?;
        let types = noetl_types::types(&layout.columns)?;
        let indices = |list: &[u32]| list.iter().map(|index| *index as usize).collect::<Vec<_>>();
        let (key, distribution) = (indices(&layout.key), indices(&layout.distribution));
        if key.iter().any(|c| *c >= types.len()) || distribution.iter().any(|c| !key.contains(c)) {
            return Err(Error::internal("a layout's distribution or key names another column"));
        }
        let in_key_exactly = |c: &usize| key.contains(c) && KeyCodec::is_exact(&types[*c]);
        let rest: Vec<_> = (0..types.len()).filter(|column| !in_key_exactly(column)).collect();
        Ok(Self {
            columns: layout.columns.clone(),
            multiset: layout.multiset,
            key_codec: KeyCodec::new(&pick(&types, &key)),
            rest_codec: RowCodec::new(&pick(&types, &rest)),
            key,
            rest,
            distribution,
            vnode_count,
        })
    }

    /// The vnodes whose rows reach an actor.
    pub(crate) fn vnodes_of(&self, context: &OperatorContext) -> Vec<Vnode> {
        if context.node.single && !self.distribution.is_empty() {
            return (0..self.vnode_count).collect();
        }
        context.vnodes.iter().copied().filter(|vnode| *vnode < self.used_vnodes()).collect()
    }

    /// No row is in a vnode from this one on.
    pub(crate) fn used_vnodes(&self) -> u16 {
        if self.distribution.is_empty() { 1 } else { self.vnode_count }
    }

    /// Replaces `out` with the storage key of each row.
    pub(crate) fn keys(&self, columns: &[ArrayRef], rows: usize, out: &mut Rows) -> Result<()> {
        self.key_prefixes(&pick(columns, &self.key), rows, out)?;
        if self.multiset && !self.rest.is_empty() {
            let rest = self.rest_columns(columns);
            let (exact, prefixes) = (self.rest_encoder(&rest)?, std::mem::take(out));
            for (row, prefix) in prefixes.iter().enumerate() {
                out.push_with(|key| {
                    key.extend_from_slice(prefix);
                    exact.write(row, key);
                });
            }
        }
        Ok(())
    }

    /// As [`Self::keys`], from the key columns alone, and without what a multiset adds.
    pub(crate) fn key_prefixes(&self, key: &[ArrayRef], rows: usize, out: &mut Rows) -> Result<()> {
        let hashed =
            self.hashed_columns(key).ok_or_else(|| Error::internal("a key is cut short"))?;
        let mut of_rows = Vec::new();
        vnodes(&hashed, rows, self.vnode_count, &mut of_rows)?;
        self.key_codec.encode_with_vnodes(key, &of_rows, out)
    }

    pub(crate) fn bounds(&self, ranges: &KeyRanges) -> Result<Vec<Bounds>> {
        let KeyRanges { prefixes, least, greatest } = ranges;
        let encode = |columns: &[ArrayRef], rows| {
            let types = columns.iter().map(|column| Type::from_arrow(column.data_type()));
            let mut encoded = Rows::default();
            KeyCodec::new(&types.collect::<Result<Vec<_>>>()?).encode(
                columns,
                rows,
                &mut encoded,
            )?;
            Ok::<_, Error>(encoded)
        };
        let (least, greatest) = (encode(least.as_slice(), 1)?, encode(greatest.as_slice(), 1)?);
        let mut own_vnodes = Vec::new();
        if let Some(hashed) = self.hashed_columns(prefixes) {
            vnodes(&hashed, ranges.count(), self.vnode_count, &mut own_vnodes)?;
        }
        let mut bounds = Vec::new();
        for (row, prefix) in encode(prefixes, ranges.count())?.iter().enumerate() {
            for vnode in own_vnodes.get(row).map_or(0..self.vnode_count, |own| *own..own + 1) {
                let key = |next: &Rows| [&vnode.to_be_bytes(), prefix, next.get(0)].concat();
                bounds.push((key(&least), prefix_end(&key(&greatest))));
            }
        }
        Ok(bounds)
    }

    /// The columns that decide a row's vnode, if these leading columns of its key include them all.
    pub(crate) fn hashed_columns(&self, leading: &[ArrayRef]) -> Option<Vec<ArrayRef>> {
        let in_key = |column| leading.get(self.key.iter().position(|c| c == column)?).cloned();
        self.distribution.iter().map(in_key).collect()
    }

    pub(crate) fn rest_columns(&self, columns: &[ArrayRef]) -> Vec<ArrayRef> {
        pick(columns, &self.rest)
    }

    pub(crate) fn rest_encoder<'a>(&self, rest: &'a [ArrayRef]) -> Result<Encoder<'a>> {
        self.rest_codec.encoder(rest)
    }

    /// Splits a stored value into the row's encoded columns and its number of copies.
    #[inline]
    pub(crate) fn split_value<'a>(&self, mut value: &'a [u8]) -> Result<(&'a [u8], i64)> {
        if self.multiset {
            return Ok((&[], take_integer(&mut value)?));
        }
        Ok((RowOrigin::split(value)?.1, 1))
    }

    /// Decodes some columns of stored rows.
    pub(crate) fn project(&self, rows: StoredRows<'_>, projection: &[usize]) -> Result<Change> {
        let StoredRows { mut keys, mut rests, weights, .. } = rows;
        let mut columns = vec![None; self.columns.len()];
        if self.multiset || projection.iter().any(|column| !self.rest.contains(column)) {
            for (column, array) in self.key.iter().zip(self.key_codec.decode(&mut keys)?) {
                columns[*column] = Some(array);
            }
        }
        let wanted: Vec<_> = self.rest.iter().map(|column| projection.contains(column)).collect();
        let exact = if self.multiset { &mut keys } else { &mut rests };
        for (column, array) in self.rest.iter().zip(self.rest_codec.decode_some(exact, &wanted)?) {
            columns[*column] = array;
        }
        let picked = projection.iter().map(|column| columns.get(*column).cloned().flatten());
        let picked = picked.collect::<Option<_>>().ok_or_else(|| Error::internal("no such column"));
        Ok(Change::weighted(picked?, weights))
    }

    /// Decodes some columns of entries, each weighted by its count.
    pub(crate) fn project_entries(
        &self,
        entries: &Entries,
        projection: &[usize],
    ) -> Result<Change> {
        let rows = StoredRows::of(self, entries.keys.iter().zip(entries.values.iter()))?;
        self.project(rows, projection)
    }

    /// What to read of a run's copy by column, for [`Self::change_of`].
    pub(crate) fn copied_columns(&self, projection: &[usize]) -> Result<Vec<(usize, DataType)>> {
        let typed = |at: &usize| {
            let column = self.columns.get(*at).ok_or_else(|| Error::internal("no such column"))?;
            Ok((*at, column.r#type.parse::<Type>()?.arrow()))
        };
        let counts = self.multiset.then_some(Ok((self.columns.len(), DataType::Int64)));
        projection.iter().map(typed).chain(counts).collect()
    }

    pub(crate) fn change_of(&self, mut copied: Vec<ArrayRef>, rows: usize) -> Change {
        match copied.pop_if(|_| self.multiset) {
            Some(counts) => {
                Change::weighted(copied, counts.as_primitive::<Int64Type>().values().to_vec())
            }
            None => Change::inserts(copied, rows),
        }
    }

    pub(crate) fn decode(&self, rows: StoredRows<'_>) -> Result<Change> {
        self.project(rows, &(0..self.columns.len()).collect::<Vec<_>>())
    }

    /// A key as `(a, b)=(1, x)`, for errors.
    pub(crate) fn key_text(&self, key: &[u8]) -> Result<String> {
        let values = self.key_codec.decode(&mut [&key[VNODE_BYTES..]])?;
        let names: Vec<_> = self.key.iter().map(|c| self.columns[*c].name.as_str()).collect();
        Ok(format!("({})={}", names.join(", "), noetl_types::row_text(&values, 0)))
    }
}

/// Stored rows on their way to being decoded, each with a weight.
#[derive(Default)]
pub(crate) struct StoredRows<'a> {
    keys: Vec<&'a [u8]>,
    rests: Vec<&'a [u8]>,
    weights: Vec<i64>,
    bytes: usize,
}

impl<'a> StoredRows<'a> {
    /// Each entry, weighted by its count.
    pub(crate) fn of(
        codec: &RelationCodec,
        entries: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Result<Self> {
        let mut rows = Self::default();
        for (key, value) in entries {
            let (rest, count) = codec.split_value(value)?;
            rows.push(key, rest, count);
        }
        Ok(rows)
    }

    #[inline]
    pub(crate) fn push(&mut self, key: &'a [u8], rest: &'a [u8], weight: i64) {
        self.keys.push(&key[VNODE_BYTES..]);
        self.rests.push(rest);
        self.weights.push(weight);
        self.bytes += key.len() + rest.len();
    }

    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether there are enough rows for one batch.
    pub(crate) fn is_full(&self) -> bool {
        self.len() >= BATCH_ROWS || self.bytes >= noetl_state::BATCH_BYTES
    }
}

fn pick<T: Clone>(all: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|index| all[*index].clone()).collect()
}
