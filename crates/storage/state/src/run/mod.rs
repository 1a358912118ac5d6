//! The run format.
//!
//! ```text
//! run     = section* frame(RunIndex) version:u32 "NRUN"
//! section = frame(block)+ frame(chunk)* frame(Directory)
//! frame   = payload raw_length:u32 codec:u8 crc32:u32
//! ```
//! A section holds a range of one table's keys. A reader needs the small index, and then only the
//! directories and blocks of the keys that it wants. Chunks hold the same rows again, by column.

mod block;
mod builder;
mod chunk;
mod columns;
mod filter;
mod frame;
mod index;
mod reader;
mod sketch;
mod upload;

use noetl_pb::{Run, RunId};
use object_store::path::Path;

pub(crate) use block::Block;
pub(crate) use builder::{BLOCK_BYTES, RunBuilder};
pub use chunk::as_integers;
pub use columns::RowDecoder;
pub(crate) use filter::key_hash;
pub(crate) use index::{Directory, RunIndex, Section};
#[cfg(test)]
pub(crate) use reader::disk_key;
pub(crate) use reader::{CachedPart, PartId, RunReader, disk_prefix};
pub(crate) use sketch::Sketch;
pub(crate) use upload::BuiltRun;

/// Where runs are kept in the object store.
pub const RUN_FOLDER: &str = "state";

/// A run with no chunks is written as version 1, which earlier releases read too.
const ROWS_VERSION: u32 = 1;
const VERSION: u32 = 2;
const MAGIC: [u8; 4] = *b"NRUN";

pub fn run_path(lease: u64, sequence: u64) -> Path {
    Path::from(format!("{RUN_FOLDER}/{lease}-{sequence}.run"))
}

/// `None` for an object that is not a run.
pub fn parse_run_path(path: &Path) -> Option<RunId> {
    let (lease, sequence) = path.filename()?.strip_suffix(".run")?.split_once('-')?;
    let id = RunId { lease: lease.parse().ok()?, sequence: sequence.parse().ok()? };
    (run_path(id.lease, id.sequence) == *path).then_some(id)
}

fn path_of(run: &Run) -> Path {
    run_path(run.lease, run.sequence)
}
