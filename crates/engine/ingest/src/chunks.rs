//! Chunks on an edge, where each is one row, and in storage.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, BinaryArray, Int64Array},
    buffer::{Buffer, OffsetBuffer, ScalarBuffer},
    datatypes::Int64Type,
};
use bytes::Bytes;
use noetl_connect::Chunk;
use noetl_core::{Error, Result};
use noetl_stream::Change;
use prost::Message;

/// The place of `_parent` in a ForEach's output. The parent's own columns follow it.
pub(crate) const PARENT: usize = 3;

/// The place of `_read` in a Read's output: the first of the tries at the chunk's read.
pub(crate) const FIRST_TRY: usize = 3;

pub(crate) fn to_arrays(chunks: &[Chunk]) -> Vec<ArrayRef> {
    let binary = |part: fn(&Chunk) -> &Bytes| -> ArrayRef {
        Arc::new(match chunks {
            // A file's chunks go one at a time, and are not copied.
            [only] => {
                let offsets = OffsetBuffer::from_lengths([part(only).len()]);
                BinaryArray::new(offsets, Buffer::from(part(only).clone()), None)
            }
            _ => BinaryArray::from_iter_values(chunks.iter().map(part)),
        })
    };
    let positions = Int64Array::from_iter_values(chunks.iter().map(|chunk| chunk.position));
    vec![binary(|chunk| &chunk.data), binary(|chunk| &chunk.context), Arc::new(positions)]
}

/// What a Read emits for a chunk.
pub(crate) fn of_read(chunk: Chunk, first_try: u64) -> Change {
    let mut columns = to_arrays(&[chunk]);
    columns.push(Arc::new(Int64Array::from_value(first_try as i64, 1)));
    Change::inserts(columns, 1)
}

pub(crate) fn from_arrays(columns: &[ArrayRef], row: usize) -> Chunk {
    let shared = |column: &ArrayRef| {
        let array = column.as_binary::<i32>();
        let start = array.value_offsets()[row] as usize;
        let value = array.values().slice_with_length(start, array.value_length(row) as usize);
        Bytes::from_owner(ScalarBuffer::<u8>::from(value))
    };
    let position = columns[2].as_primitive::<Int64Type>().value(row);
    Chunk { data: shared(&columns[0]), context: shared(&columns[1]), position }
}

#[derive(Message)]
struct StoredChunks {
    #[prost(message, repeated, tag = "1")]
    chunks: Vec<StoredChunk>,
}

#[derive(Message)]
struct StoredChunk {
    #[prost(bytes = "bytes", tag = "1")]
    data: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    context: Bytes,
    #[prost(int64, tag = "3")]
    position: i64,
}

pub(crate) fn encode(chunks: &[Chunk]) -> Bytes {
    let store = |Chunk { data, context, position }| StoredChunk { data, context, position };
    StoredChunks { chunks: chunks.iter().cloned().map(store).collect() }.encode_to_vec().into()
}

pub(crate) fn decode(bytes: Bytes) -> Result<Vec<Chunk>> {
    let load = |StoredChunk { data, context, position }| Chunk { data, context, position };
    Ok(stored::<StoredChunks>(bytes)?.chunks.into_iter().map(load).collect())
}

/// Reads back one of this crate's records.
pub(crate) fn stored<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|error| Error::corrupt(error).context("a source's checkpoint"))
}
