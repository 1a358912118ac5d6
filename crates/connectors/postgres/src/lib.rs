//! PostgreSQL as a source, by query or by change capture, as a sink, and for plain steps.

mod capture;
mod command;
mod names;
mod options;
mod query;
mod sink;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use noetl_connect::{ListedTable, Listing, Registry, Sink, SinkSetup};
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
    registry
        .table_listers
        .push(|name, credential, settings| Box::pin(list_tables(name, credential, settings)));
    registry.db_storage = Some(db_storage);
}

/// `None` if the credential is not plainly for PostgreSQL.
fn target_of(name: &str, credential: &Credential, settings: &Settings) -> Result<Option<Target>> {
    let guarded =
        || Target::parse(credential)?.guarded(name, credential, Arc::new(settings.clone()));
    Target::is_named_by(credential).then(guarded).transpose()
}

/// Leaves out partitions, and the tables of PostgreSQL, its extensions and NoETL.
async fn list_tables(
    name: &str,
    credential: &Credential,
    settings: &Settings,
) -> Result<Option<Listing>> {
    let Some(target) = target_of(name, credential, settings)? else { return Ok(None) };
    let sql = "SELECT nspname, relname, format('%I.%I', nspname, relname) FROM pg_class c \
        JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p') AND relpersistence = 'p' \
        AND NOT relispartition AND nspname NOT IN ('pg_catalog', 'information_schema', 'noetl') \
        AND relname <> 'noetl_sink_progress' \
        AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'e') ORDER BY 1, 2";
    let table = |row: Vec<Option<String>>| {
        let [schema, name, written] =
            [0, 1, 2].map(|column| row[column].clone().unwrap_or_default());
        ListedTable { schema, name, written, is_in_default_schema: false }
    };
    let tables = target.connect().await?.run(sql).await?.rows.into_iter().map(table).collect();
    Ok(Some(Listing { kind: "postgres", server: target.database(), tables }))
}

/// Signs in as a step would.
async fn probe(name: &str, credential: &Credential, settings: &Settings) -> Result<Option<String>> {
    let Some(target) = target_of(name, credential, settings)? else { return Ok(None) };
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
