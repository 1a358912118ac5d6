//! The results of `string_agg` and `array_agg`, from rows that are in order already.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BinaryBuilder, ListArray, StringArray, UInt32Array},
    buffer::{NullBuffer, OffsetBuffer},
    compute::{cast, take},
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
    let [texts, separators] = [values, separators].map(|column| cast(column, &DataType::Binary));
    let (texts, separators) = (texts?, separators?);
    let (texts, separators) = (texts.as_binary::<i32>(), separators.as_binary::<i32>());
    let (mut results, mut joined) = (BinaryBuilder::new(), Vec::new());
    for rows in lists {
        joined.clear();
        let mut any = false;
        for row in rows.filter(|row| texts.is_valid(*row)) {
            if any && separators.is_valid(row) {
                joined.extend_from_slice(separators.value(row));
            }
            joined.extend_from_slice(texts.value(row));
            any = true;
            if results.values_slice().len() + joined.len() > MAX_BATCH_BYTES {
                return Err(too_long());
            }
        }
        results.append_option(any.then_some(&joined));
    }
    Ok(match values.data_type() {
        DataType::Binary => Arc::new(results.finish()),
        _ => Arc::new(StringArray::try_from_binary(results.finish())?),
    })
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
    let field = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    let valid: NullBuffer = lengths.iter().map(|length| *length > 0).collect();
    let elements = take(values, &UInt32Array::from(elements), None)?;
    Ok(Arc::new(ListArray::try_new(
        field,
        OffsetBuffer::from_lengths(lengths),
        elements,
        Some(valid),
    )?))
}
