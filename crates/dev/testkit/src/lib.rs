//! Real servers for tests and benchmarks. Each listens on a free loopback port, keeps its files in
//! a temporary folder, and is killed when it is dropped or the test process dies.
//!
//! Everything here blocks, and panics with the server's log if it cannot do its job.

mod cluster;
pub mod docker;
mod gcs;
mod minio;
mod mysql;
mod nats;
mod needs;
mod network;
mod noetl;
mod pgbouncer;
mod postgres;
mod process;
pub mod tpch;

pub use cluster::{COMPACTOR, Cluster, METAS, WORKERS};
pub use gcs::Gcs;
pub use minio::Minio;
pub use mysql::{Flavor, Mysql};
pub use nats::Nats;
pub use needs::can_run;
pub use network::{Network, Trouble};
pub use noetl::{Finished, Noetl, Server, binary, in_repository};
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use process::{
    Process, free_port, http_status, metric, metric_sum, output, program, spawn, try_output,
    wait_until,
};

/// The bucket that `Minio` and `Gcs` start with.
pub const BUCKET: &str = "noetl";

fn owned(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}
