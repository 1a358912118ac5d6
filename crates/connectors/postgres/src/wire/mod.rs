//! A small client for PostgreSQL's protocol. It hands rows on as the bytes that arrived, and speaks
//! the replication protocol, which general drivers do not.

mod body;
mod certificate;
mod connection;
mod startup;
mod target;
mod tls;
mod watchdog;

pub(crate) use body::{Field, Reader};
pub(crate) use connection::{Connection, Message};
pub(crate) use startup::output_settings;
pub(crate) use target::Target;
