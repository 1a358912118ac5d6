//! The epoch-versioned LSM on the object store.
//!
//! Operators write a [`WriteBatch`] at each barrier. It is sorted into a *segment*, which readers
//! see at once. An epoch's segments are uploaded as *runs*: immutable sorted objects. Meta commits
//! those to the pipeline's *tree*, and a [`Snapshot`] of that tree then replaces the segments.
//! Segments that outgrow memory are uploaded early, and read from their runs until the commit.
//! Only committed runs survive a crash. The [`policy`] picks runs for the compactor to merge.

mod batch;
mod column_scan;
mod compact;
mod cursor;
mod lookup;
mod pipeline;
pub mod policy;
mod run;
mod segment;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod writer;

pub use batch::{Address, EntryLog, WriteBatch, prefetch};
pub use column_scan::{ColumnRequest, ColumnScan, ColumnSlice, Scanned};
pub use cursor::{BATCH_BYTES, Cursor, Entries};
pub use pipeline::PipelineState;
pub use run::{RUN_FOLDER, RowDecoder, as_integers, parse_run_path, run_path};
pub use store::{Snapshot, StateStore};
pub use table::{StateTable, prefix_end};

/// A key with its value, or with `None` where it was deleted.
pub type Entry<'a> = (&'a [u8], Option<&'a [u8]>);
