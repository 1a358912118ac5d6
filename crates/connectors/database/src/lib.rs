//! What the connectors of databases share. It names no database.
//!
//! [`rows`] has the chunks that their sources cut. For change capture, a connector implements
//! [`Database`]: how to describe a table, copy it, and read the log. [`Reader`] does the rest.
//!
//! Each table has a position in the log of its own. A new table is copied from a snapshot while the
//! others go on. The log is then read again from that snapshot, and each table passes over the
//! transactions that it has. A checkpoint may fall only where all the tables that can be seen are at
//! one position, so they always show one state of the database.

mod assembler;
mod audit;
mod copy;
mod database;
mod options;
mod reader;
pub mod rows;
mod session;
mod state;

pub use assembler::Assembler;
pub use audit::is_same_key;
pub use copy::COPY_CONNECTIONS;
pub use database::*;
pub use options::{capabilities, check_query_or_table, query_or_table};
pub use reader::Reader;
pub use state::{Stage, TableState};

/// The error for a change that a capture can neither follow nor repair.
pub fn cannot_follow(change: impl std::fmt::Display) -> noetl_core::Error {
    noetl_core::Error::failed(format!(
        "{change}, which a capture cannot follow; run with --fresh to copy the table again"
    ))
}
