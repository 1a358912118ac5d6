//! The results of `string_agg` and `array_agg`, from rows that are in order already.

use std::sync::Arc;

use arrow::{
    array::{
        Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, ListArray, StringArray, UInt32Array,
    },
    buffer::{NullBuffer, OffsetBuffer},
    compute::{cast, concat, take},
    datatypes::{DataType, Field},
};
use noetl_core::{Error, Result};

/// Arrow's offsets are 32 bits.
const MAX_BATCH_BYTES: usize = i32::MAX as usize;

/// One result for each list of rows: an array for one argument, and a string for two.
pub(crate) fn collect_lists<L: Iterator<Item = usize>>(
    arguments: &[ArrayRef],
    lists: impl Iterator<Item = L>,
) -> Result<ArrayRef> {
    match arguments {
        [values, separators] => strings(values, separators, lists),
        _ => arrays(&arguments[0], lists),
    }
}

fn too_long() -> Error {
    Error::exhausted("the results of string_agg or array_agg take more than 2 GB in one batch")
}

fn strings<L: Iterator<Item = usize>>(
    values: &ArrayRef,
    separators: &ArrayRef,
    lists: impl Iterator<Item = L>,
) -> Result<ArrayRef> {
    let (texts, separators) = (as_bytes(values)?, as_bytes(separators)?);
    let mut results = BinaryBuilder::new();
    for rows in lists {
        let mut joined = None;
        join(&texts, &separators, rows, &mut joined)?;
        if results.values_slice().len() + joined.as_ref().map_or(0, Vec::len) > MAX_BATCH_BYTES {
            return Err(too_long());
        }
        results.append_option(joined);
    }
    as_type(results.finish(), values.data_type())
}

fn as_bytes(column: &ArrayRef) -> Result<BinaryArray> {
    Ok(cast(column, &DataType::Binary)?.as_binary().clone())
}

fn as_type(bytes: BinaryArray, of: &DataType) -> Result<ArrayRef> {
    Ok(match of {
        DataType::Binary => Arc::new(bytes),
        _ => Arc::new(StringArray::try_from_binary(bytes)?),
    })
}

/// Adds rows to a string, which is `None` until one of them has a text.
fn join(
    texts: &BinaryArray,
    separators: &BinaryArray,
    rows: impl Iterator<Item = usize>,
    joined: &mut Option<Vec<u8>>,
) -> Result<()> {
    for row in rows.filter(|row| texts.is_valid(*row)) {
        if let Some(joined) = joined.as_mut().filter(|_| separators.is_valid(row)) {
            joined.extend_from_slice(separators.value(row));
        }
        let joined = joined.get_or_insert_default();
        joined.extend_from_slice(texts.value(row));
        if joined.len() > MAX_BATCH_BYTES {
            return Err(too_long());
        }
    }
    Ok(())
}

/// One result that is built from many batches.
pub(crate) enum LongList {
    String(Option<Vec<u8>>, DataType),
    /// The elements in pieces, and their bytes.
    Array(Vec<ArrayRef>, usize),
}

impl LongList {
    /// `arguments` give the types, and have no rows.
    pub(crate) fn new(arguments: &[ArrayRef]) -> Self {
        match arguments {
            [values, _] => Self::String(None, values.data_type().clone()),
            _ => Self::Array(vec![arguments[0].clone()], 0),
        }
    }

    pub(crate) fn extend(
        &mut self,
        arguments: &[ArrayRef],
        rows: impl Iterator<Item = usize>,
    ) -> Result<()> {
        match self {
            Self::String(joined, _) => {
                join(&as_bytes(&arguments[0])?, &as_bytes(&arguments[1])?, rows, joined)?;
            }
            Self::Array(pieces, bytes) => {
                let rows = UInt32Array::from_iter_values(rows.map(|row| row as u32));
                let piece = take(&arguments[0], &rows, None)?;
                *bytes += piece.get_buffer_memory_size();
                pieces.push(piece);
            }
        }
        if self.bytes() > MAX_BATCH_BYTES { Err(too_long()) } else { Ok(()) }
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::String(joined, _) => joined.as_ref().map_or(0, Vec::len),
            Self::Array(_, bytes) => *bytes,
        }
    }

    /// An array of one row.
    pub(crate) fn finish(self) -> Result<ArrayRef> {
        match self {
            Self::String(joined, of) => as_type(BinaryArray::from_iter([joined]), &of),
            Self::Array(pieces, _) => {
                let elements = concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
                let lengths = vec![elements.len()];
                list_array(elements, lengths)
            }
        }
    }
}

fn arrays<L: Iterator<Item = usize>>(
    values: &ArrayRef,
    lists: impl Iterator<Item = L>,
) -> Result<ArrayRef> {
    let (mut elements, mut lengths) = (Vec::new(), Vec::new());
    let element_bytes = size_of::<u32>() + values.data_type().primitive_width().unwrap_or(8);
    let max_elements = MAX_BATCH_BYTES / element_bytes;
    for rows in lists {
        let before = elements.len();
        elements.extend(rows.map(|row| row as u32));
        lengths.push(elements.len() - before);
        if elements.len() > max_elements {
            return Err(too_long());
        }
    }
    list_array(take(values, &UInt32Array::from(elements), None)?, lengths)
}

/// A list with no elements is NULL.
fn list_array(elements: ArrayRef, lengths: Vec<usize>) -> Result<ArrayRef> {
    let field = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
    let valid: NullBuffer = lengths.iter().map(|length| *length > 0).collect();
    Ok(Arc::new(ListArray::try_new(
        field,
        OffsetBuffer::from_lengths(lengths),
        elements,
        Some(valid),
    )?))
}
