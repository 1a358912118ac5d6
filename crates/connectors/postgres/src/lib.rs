//! PostgreSQL as a source, by query or by change capture, as a sink, and for plain steps.

mod capture;
mod command;
mod names;
mod query;
mod rows;
mod sink;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use noetl_connect::{DecodeOptions, Decoder, Environment, Sink, SinkSetup, Source};
use noetl_core::{Context, Credential, Error, Result, Secret, Settings};
use noetl_playbook::{PostgresSink, PostgresSource};
use noetl_proto::Column;

pub use capture::{CapturedTable, describe_capture};
pub use command::run_plain;

use self::{names::TableName, sink::TableSink, wire::Target};

pub fn source(tool: &PostgresSource, environment: &Environment) -> Result<Arc<dyn Source>> {
    match &tool.query {
        _ if tool.cdc => Ok(Arc::new(capture::Capture::new(tool, environment))),
        Some(query) => Ok(Arc::new(query::QuerySource::new(&tool.auth, query, environment))),
        None => {
            Err(Error::invalid("a Postgres source needs a `query`, or a `table` with `cdc: true`"))
        }
    }
}

/// For a capture, it adds the columns `_unchanged` and `_op`.
pub fn decoder(
    tool: &PostgresSource,
    columns: &[Column],
    options: DecodeOptions,
) -> Result<Box<dyn Decoder>> {
    Ok(Box::new(rows::RowDecoder::new(columns, options, tool.cdc)?))
}

pub fn sink(
    tool: &PostgresSink,
    setup: SinkSetup,
    environment: &Environment,
) -> Result<Box<dyn Sink>> {
    let scope = environment.workload_scope();
    let table = TableName::parse(&scope.text(&tool.table)?)?;
    let pop = tool.pop.as_ref().map(|pop| scope.sql(pop)).transpose()?;
    Ok(Box::new(TableSink::new(Target::of(&tool.auth, environment)?, table, setup, pop, false)))
}

/// Signs in as a step would, and returns the server's version and `wal_level`. Nothing is tried if
/// the credential does not look like one for PostgreSQL.
pub async fn probe(
    name: &str,
    credential: &Credential,
    settings: &Settings,
) -> Result<Option<(String, String)>> {
    if !Target::is_named_by(credential) {
        return Ok(None);
    }
    let target =
        Target::parse(credential)?.guarded(name, credential, Arc::new(settings.clone()))?;
    let query = "SELECT current_setting('server_version'), current_setting('wal_level')";
    let reply = target.connect().await?.run(query).await?;
    let value = |column| reply.value(column).unwrap_or_default().to_owned();
    Ok(Some((value(0), value(1))))
}

/// Keeps a table with `storage: db` as `<playbook>.<step>` in NoETL's own database.
pub fn mirror_sink(
    url: &Secret,
    playbook: &str,
    step: &str,
    setup: SinkSetup,
) -> Result<Box<dyn Sink>> {
    let target = Target::parse(&Credential::Text(url.clone())).context("NOETL_POSTGRES_URL")?;
    [playbook, step].into_iter().try_for_each(names::check_length)?;
    let table = TableName { schema: Some(playbook.to_owned()), name: step.to_owned() };
    Ok(Box::new(TableSink::new(target, table, setup, None, true)))
}
