//! What passes from a sequential reader to the decoders, and from them to the engine.

use arrow::array::{ArrayRef, Int64Array};
use bytes::Bytes;
use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Notation, Sampled, csv::Header, parquet::Annotations};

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
    /// A database's `char(n)` loses its trailing spaces, which mean nothing in a comparison there.
    pub trims_padding: bool,
    /// For a stream that feeds a keyed table: the key's columns. The decoder then adds `_op`.
    pub key: Vec<String>,
    /// If the source's columns were inferred.
    pub sampled: Option<Sampled>,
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

/// Chunks are recorded for replay, so their context is a stored format. A stored chunk must give the
/// same rows for ever, since it is decoded again to retract them. Version 2 adds a [`FileContext`].
const CONTEXT_VERSION: u32 = 2;

/// The `context` of this crate's chunks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    version: u32,
    /// The file, object or page, for messages.
    pub name: String,
    /// The line that the chunk starts on, or for Parquet its first row; from 1.
    pub line: u64,
    pub layout: Layout,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileContext>,
}

/// What all the chunks of a file or an object have in common.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileContext {
    pub notation: Notation,
    pub parquet: Annotations,
    /// Other files have any column that it lacks.
    pub may_lack_columns: bool,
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
    pub(crate) fn new(name: &str, line: u64, layout: Layout, file: Option<FileContext>) -> Self {
        let version = if file.is_some() { CONTEXT_VERSION } else { 1 };
        Self { version, name: name.to_owned(), line, layout, file }
    }

    pub(crate) fn notation(&self) -> Option<&Notation> {
        self.file.as_ref().map(|file| &file.notation).filter(|own| !own.is_plain())
    }

    pub(crate) fn chunk(&self, data: Bytes, position: i64) -> Result<Chunk> {
        let context = serde_json::to_vec(self).map_err(Error::internal)?.into();
        Ok(Chunk { data, context, position })
    }

    pub(crate) fn of(chunk: &Chunk) -> Result<Self> {
        let origin = serde_json::from_slice::<Self>(&chunk.context).ok();
        origin
            .filter(|origin| (1..=CONTEXT_VERSION).contains(&origin.version))
            .ok_or_else(|| Error::corrupt("a recorded read is damaged, or of an unknown version"))
    }
}
