//! CSV, JSON, NDJSON and Parquet, read and written.

mod chunk;

pub use chunk::{Chunk, DecodeOptions, Decoded, Decoder};
