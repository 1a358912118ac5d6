//! The one place that names each connector.

#[cfg(test)]
mod tests;

use noetl_connect::Registry;

/// The connectors that NoETL's binaries have.
pub fn builtin() -> Registry {
    let mut registry = Registry::default();
    noetl_files::register(&mut registry);
    noetl_postgres::register(&mut registry);
    noetl_mysql::register(&mut registry);
    noetl_http::register(&mut registry);
    noetl_nats::register(&mut registry);
    #[cfg(feature = "kafka")]
    noetl_kafka::register(&mut registry);
    noetl_webhook::register(&mut registry);
    noetl_duckdb::register(&mut registry);
    noetl_blackhole::register(&mut registry);
    registry
}
