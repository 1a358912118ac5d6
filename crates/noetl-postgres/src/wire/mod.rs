//! A small client for PostgreSQL's protocol. It hands rows on as the bytes that arrived, and speaks
//! the replication protocol, which general drivers do not.

mod connection;
mod startup;
mod target;
mod tls;

pub(crate) use connection::{Connection, Field, Reader, write_field};
pub(crate) use target::Target;
