//! A small client for PostgreSQL's protocol. It hands rows on as the bytes that arrived, and speaks
//! the replication protocol, which general drivers do not.

mod body;
mod connection;
mod startup;
mod target;
mod tls;
mod watchdog;

pub(crate) use body::{Field, Reader, write_field};
pub(crate) use connection::Connection;
pub(crate) use target::Target;
