//! CSV, JSON, NDJSON and Parquet, read and written.
//!
//! Reading has two stages. A [`Chunker`] goes through one input in order and only finds where
//! records end. A [`decoder`] turns any of its chunks, on any thread, into the wanted columns:
//! the text formats find each column's `cells`, and `convert` parses them a column at a time.

mod cells;
mod chunk;
mod chunker;
mod convert;
mod csv;
mod decode;
mod digits;
pub mod folders;
mod infer;
pub mod json;
mod notation;
mod options;
mod parquet;
mod sampled;
mod survey;
#[cfg(test)]
mod tests;
mod wanted;
mod window;
mod write;

pub use chunk::{Chunk, DecodeOptions, Decoded, Decoder};
pub use chunker::{Chunker, Input, Place};
pub use csv::delimiter_of;
pub use decode::decoder;
pub use infer::{infer, infer_folders, infer_records};
pub use notation::Notation;
pub use options::{EmptyRows, Format, Quoting, Reading};
pub use sampled::Sampled;
pub use survey::Survey;
pub use write::{JsonRows, Writer};
