//! Local files, as a source and as a sink.

mod append;
mod sink;
mod source;

pub(crate) use sink::FileTarget;
pub(crate) use source::Files;
