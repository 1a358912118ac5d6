//! What every other crate shares: the error type, ids, settings, credentials and metrics.

mod credentials;
mod error;
mod lag;
mod memory;
pub mod metrics;
mod settings;
pub mod version;
mod warnings;

pub use credentials::{Credential, Credentials, Secret};
pub use error::{Context, Error, ErrorKind, Result};
pub use lag::Lag;
pub use memory::{MemoryLimit, PoolMemory};
pub use settings::{CloudTier, PoolSettings, RecoverMode, Settings};
pub use warnings::warn_once;

use std::time::{SystemTime, UNIX_EPOCH};

/// Identifies the changes between two barriers. Epochs rise, with gaps.
pub type Epoch = u64;

/// A virtual node: one of the `NOETL_SHARD_COUNT` shards that rows are hashed into by key.
pub type Vnode = u16;

/// Identifies a state table: one key-value map in a pipeline's LSM tree.
pub type TableId = u64;

pub const KB: u64 = 1024;
pub const MB: u64 = 1024 * KB;

const TABLES_PER_NODE: u64 = 4;

/// The table in which a stored relation's node keeps the log of its changes.
pub const RELATION_LOG_SLOT: u8 = 2;

/// One of the four state tables that a plan node owns.
pub fn table_id(node: u64, slot: u8) -> TableId {
    assert!(u64::from(slot) < TABLES_PER_NODE, "a node has four state tables");
    // Version 0.1.0 gave out node ids after a restore that are too large, and stored them wrapped.
    node.wrapping_mul(TABLES_PER_NODE) + u64::from(slot)
}

/// The plan node that owns a state table.
pub fn table_node(table: TableId) -> u64 {
    table / TABLES_PER_NODE
}

pub const RETRY_REQUEST_PREFIX: &str = "retry/";

/// Where in meta's registry a step is asked to retry the rows that it has set aside.
pub fn retry_request_key(pipeline: &str, step: &str) -> String {
    format!("{RETRY_REQUEST_PREFIX}{pipeline}/{step}")
}

/// Microseconds since 1970.
pub fn now_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}
