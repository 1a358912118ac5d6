//! PostgreSQL as a source, by query or by change capture, as a sink, and for plain steps.

mod capture;
mod command;
mod names;
mod options;
mod query;
mod rows;
mod sink;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use noetl_connect::{Registry, Sink, SinkSetup};
use noetl_core::{Context, Credential, Error, Result, Settings};

use self::{
    names::TableName,
    options::{PostgresCommand, PostgresSink, PostgresSource},
    sink::TableSink,
    wire::Target,
};

pub fn register(registry: &mut Registry) {
    registry.sources.add("postgres", |options: PostgresSource| Arc::new(options));
    registry.sinks.add("postgres", |options: PostgresSink| Arc::new(options));
    registry.plain_steps.add("postgres", |options: PostgresCommand| Arc::new(options));
    registry
        .credential_probes
        .push(|name, credential, settings| Box::pin(probe(name, credential, settings)));
    registry.db_storage = Some(db_storage);
}

/// Signs in as a step would.
async fn probe(name: &str, credential: &Credential, settings: &Settings) -> Result<Option<String>> {
    if !Target::is_named_by(credential) {
        return Ok(None);
    }
    let target =
        Target::parse(credential)?.guarded(name, credential, Arc::new(settings.clone()))?;
    let query = "SELECT current_setting('server_version'), current_setting('wal_level')";
    let reply = target.connect().await?.run(query).await?;
    let cdc = match reply.value(1) {
        Some("logical") => "ready for CDC",
        _ => "CDC would need wal_level = logical",
    };
    Ok(Some(format!("PostgreSQL {}; {cdc}", reply.value(0).unwrap_or_default())))
}

/// Keeps a table as `<playbook>.<step>` in NoETL's own database.
fn db_storage(
    settings: &Settings,
    playbook: &str,
    step: &str,
    setup: SinkSetup,
) -> Result<Box<dyn Sink>> {
    let url = settings.postgres_url.clone();
    let url = url.ok_or_else(|| Error::failed("`storage: db` needs NOETL_POSTGRES_URL"))?;
    let target = Target::parse(&Credential::Text(url)).context("NOETL_POSTGRES_URL")?;
    [playbook, step].into_iter().try_for_each(names::check_length)?;
    let table = TableName { schema: Some(playbook.to_owned()), name: step.to_owned() };
    let target = Box::new(move || Ok(target.clone()));
    Ok(Box::new(TableSink::new(target, table, setup, None, true)))
}
