//! A batch as self-describing bytes, in Arrow's stream format.

use arrow::{
    array::RecordBatch,
    buffer::Buffer,
    ipc::{reader::StreamDecoder, writer::StreamWriter},
};
use bytes::Bytes;
use noetl_core::{Error, Result};

pub fn encode(batch: &RecordBatch) -> Result<Bytes> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    Ok(writer.into_inner()?.into())
}

/// Decodes without copying, where the buffers in `bytes` are aligned.
pub fn decode(bytes: Bytes) -> Result<RecordBatch> {
    let mut decoder = StreamDecoder::new();
    match decoder.decode(&mut Buffer::from(bytes)) {
        Ok(Some(batch)) => Ok(batch),
        Ok(None) => Err(Error::corrupt("an encoded batch is cut short")),
        Err(error) => Err(Error::corrupt(format!("an encoded batch is damaged: {error}"))),
    }
}
