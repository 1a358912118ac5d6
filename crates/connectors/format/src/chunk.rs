//! What passes from a sequential reader to the decoders, and from them to the engine.

use arrow::array::{ArrayRef, Int64Array};
use bytes::Bytes;
use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::csv::Header;

/// Whole records, not yet parsed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    pub data: Bytes,
    /// What the decoder needs besides, such as the file's name and header.
    pub context: Bytes,
    /// Its rows are at this position and those just after. Chunks never overlap and they rise, and
    /// the same input gives the same positions.
    pub position: i64,
}

#[derive(Clone, Debug, Default)]
pub struct DecodeOptions {
    /// The types came from a sample, so a value that does not fit says how to declare them.
    pub inferred: bool,
    /// Columns that are NULL, and not an error, if the input lacks them.
    pub optional: Vec<String>,
}

#[derive(Debug)]
pub struct Decoded {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
    pub positions: Int64Array,
    /// The records left out, each with its text. The error names the place, column and value.
    pub rejected: Vec<(Error, String)>,
}

/// Parses chunks, in any order and with no I/O.
pub trait Decoder: Send {
    fn decode(&mut self, chunk: &Chunk) -> Result<Decoded>;
}

/// Chunks are recorded for replay, so their context is a stored format.
const CONTEXT_VERSION: u32 = 1;

/// The `context` of this crate's chunks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    version: u32,
    /// The file, object or page, for messages.
    pub name: String,
    /// The line that the chunk starts on, or for Parquet its first row; from 1.
    pub line: u64,
    pub layout: Layout,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Layout {
    Csv(Header),
    /// One JSON value a line.
    JsonLines,
    /// JSON values, with commas or space between them.
    JsonValues,
    /// A Parquet file with one row group, less the first `offset` bytes.
    RowGroup {
        offset: u64,
    },
    /// Arrow IPC.
    Batch,
}

impl Origin {
    pub(crate) fn new(name: &str, line: u64, layout: Layout) -> Self {
        Self { version: CONTEXT_VERSION, name: name.to_owned(), line, layout }
    }

    pub(crate) fn chunk(&self, data: Bytes, position: i64) -> Result<Chunk> {
        let context = serde_json::to_vec(self).map_err(Error::internal)?.into();
        Ok(Chunk { data, context, position })
    }

    pub(crate) fn of(chunk: &Chunk) -> Result<Self> {
        let origin = serde_json::from_slice::<Self>(&chunk.context).ok();
        origin
            .filter(|origin| origin.version == CONTEXT_VERSION)
            .ok_or_else(|| Error::corrupt("a recorded read is damaged, or of an unknown version"))
    }
}
