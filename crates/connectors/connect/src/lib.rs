//! The contract between the engine and its connectors. It names no connector.
//!
//! A *connector* is a crate that reads from, writes to, or runs commands on some other system. It
//! has a struct of options for each role that it plays, and adds them to the [`Registry`] under
//! the `kind` that users write:
//!
//! | role | the options implement | which opens |
//! |---|---|---|
//! | source | [`SourceConnector`] | a [`Source`] |
//! | sink | [`SinkConnector`] | a [`Sink`] |
//! | plain step | [`PlainConnector`] | |
//!
//! The struct derives [`noetl_options::Options`], which gives it its keys in YAML and in SQL's
//! `WITH`, their errors and their JSON Schema. It is stored in plans as serde writes it, and a step
//! whose stored options change is rebuilt. So keep its fields in their order, and make a new one an
//! `Option`.
//!
//! The planner, the engine and the command line learn what they need from a connector's
//! [`SourceCapabilities`] and [`SinkCapabilities`], and never from its kind.

mod capture;
mod config;
mod environment;
pub mod guard;
mod records;
mod registry;
pub mod resume;
mod sink;
mod source;
mod step;
mod stream;
mod with;

pub use capture::*;
pub use config::{Host, SourceConfig, Spooling, StreamConfig, chunk_columns};
pub use environment::{Environment, Variables, row_to_json};
pub use noetl_format::{Chunk, DecodeOptions, Decoded, Decoder, Sampled};
pub use records::{LocalRecords, Record, Records};
pub use registry::*;
pub use sink::*;
pub use source::*;
pub use step::*;
pub use stream::*;
