//! SQL over the Postgres protocol, gRPC and HTTP, and the console.
//!
//! The three fronts share one executor, `Session`. A query reads one [`Committed`] version. A write
//! runs on the worker that owns the table's pipeline, and is acknowledged once it is committed.

mod activity;
mod advisory;
mod catalog;
mod console;
mod copy;
mod ddl;
mod engine;
mod grpc;
mod http;
mod postgres;
mod query;
mod reads;
mod sequences;
mod server;
mod session;
mod sql;
mod system;
mod variables;
mod write;

pub use engine::{
    CatalogEdit, Committed, Engine, NewTable, NewView, Owner, SetAsideRows, TableChange,
    WrittenRows,
};
pub use grpc::SqlService;
pub use reads::Reads;
pub use server::Server;
pub use sql::sqlstate;
