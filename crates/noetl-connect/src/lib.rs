//! The contract between the engine and its connectors, and the file, bucket and HTTP connectors.

mod contract;
mod environment;
pub mod guard;

pub use contract::*;
pub use environment::{Environment, Variables, row_to_json};
pub use noetl_format::{Chunk, DecodeOptions, Decoded, Decoder};
pub use noetl_playbook::{Delivery, Mode};
