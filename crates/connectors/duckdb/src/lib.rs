//! DuckDB, for plain steps.

use std::sync::Arc;

use async_trait::async_trait;
use noetl_connect::{Environment, PlainConnector, Registry, guard};
use noetl_core::Result;
use noetl_options::Options;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub fn register(registry: &mut Registry) {
    registry.plain_steps.add("duckdb", |options: DuckdbCommand| Arc::new(options));
}

#[derive(Options, Serialize, Deserialize)]
struct DuckdbCommand {
    /// The SQL to run.
    #[option(shape = Template)]
    command: String,
    /// A database file; else one in memory.
    #[option(shape = Template)]
    database: Option<String>,
}

#[async_trait]
impl PlainConnector for DuckdbCommand {
    async fn run(&self, environment: &Environment) -> Result<Value> {
        let scope = environment.workload_scope();
        let path = |template| guard::file_path(environment, scope.text(template)?);
        let database = self.database.as_deref().map(path).transpose()?;
        let (settings, sql) = (&environment.settings, scope.sql(&self.command)?);
        noetl_libduckdb::query(settings, database.as_deref(), &sql, environment.any_file).await
    }
}
