//! What passes from a sequential reader to the decoders, and from them to the engine.

use arrow::array::{ArrayRef, Int64Array};
use bytes::Bytes;
use noetl_core::{Error, Result};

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
