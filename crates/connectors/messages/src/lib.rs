//! What the connectors of streams share.
//!
//! A connector puts messages into a [`Batch`], and [`Schemas`] makes that a chunk, with each schema
//! that its messages name. The [`decoder`] turns every format into JSON objects, takes off the
//! envelope, and parses the objects as those of a JSON file. So a value means the same in all formats,
//! and fields are matched to columns by name, whichever version of a schema wrote them.

mod avro;
mod batch;
mod debezium;
mod decode;
mod fields;
mod options;
mod protobuf;
mod records;
mod sample;
mod schemas;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Message};
pub use decode::decoder;
pub use fields::Fields;
pub use options::{Position, Reading, SinkFormat, StartOption, capabilities};
pub use sample::discover;
pub use schemas::Schemas;
