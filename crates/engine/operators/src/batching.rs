//! How many rows to emit at once where rows are repeated, and may be wide.

use arrow::{
    array::{Array, ArrayRef, AsArray},
    datatypes::DataType,
};
use noetl_state::BATCH_BYTES;
use noetl_stream::BATCH_ROWS;

pub(crate) fn rows_per_batch(row_bytes: usize) -> usize {
    (BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_ROWS)
}

/// An upper bound on the bytes of one row's variable-length values.
pub(crate) fn widest_row<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> usize {
    columns.into_iter().map(|column| widest(column)).sum()
}

fn widest(column: &dyn Array) -> usize {
    let widest = match column.data_type() {
        DataType::Utf8 => column.as_string::<i32>().offsets().lengths().max(),
        DataType::LargeUtf8 => column.as_string::<i64>().offsets().lengths().max(),
        DataType::Binary => column.as_binary::<i32>().offsets().lengths().max(),
        DataType::List(_) => {
            let lists = column.as_list::<i32>();
            let element =
                lists.value_type().primitive_width().unwrap_or(8) + widest(lists.values());
            lists.offsets().lengths().max().map(|longest| longest * element)
        }
        _ => None,
    };
    widest.unwrap_or(0)
}
