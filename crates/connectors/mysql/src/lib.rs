//! MySQL and MariaDB as a source, by query or by change capture.

mod capture;
mod options;
mod query;
mod server;
mod types;

use std::sync::Arc;

use mysql_async::prelude::Queryable;
use noetl_connect::{ListedTable, Listing, Registry};
use noetl_core::{Credential, Result, Settings};

use self::{
    options::MysqlSource,
    server::{Server, failure, quote},
};

pub fn register(registry: &mut Registry) {
    registry.sources.add("mysql", |options: MysqlSource| Arc::new(options));
    registry
        .credential_probes
        .push(|name, credential, settings| Box::pin(probe(name, credential, settings)));
    registry
        .table_listers
        .push(|name, credential, settings| Box::pin(list_tables(name, credential, settings)));
}

/// `None` if the credential is not plainly for MySQL.
fn server_of(name: &str, credential: &Credential, settings: &Settings) -> Result<Option<Server>> {
    let parse = || Server::parse(name, credential, Arc::new(settings.clone()));
    Server::is_named_by(credential).then(parse).transpose()
}

async fn probe(name: &str, credential: &Credential, settings: &Settings) -> Result<Option<String>> {
    let Some(server) = server_of(name, credential, settings)? else { return Ok(None) };
    let mut connection = server.connect().await?;
    connection.query_first("SELECT concat('MySQL ', version())").await.map_err(failure)
}

/// Those of the credential's database, or else of all but the server's own.
async fn list_tables(
    name: &str,
    credential: &Credential,
    settings: &Settings,
) -> Result<Option<Listing>> {
    let Some(server) = server_of(name, credential, settings)? else { return Ok(None) };
    let sql = "SELECT table_schema, table_name FROM information_schema.tables \
        WHERE table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') \
        AND table_schema = coalesce(database(), table_schema) \
        AND table_schema NOT IN ('mysql', 'sys', 'performance_schema') ORDER BY 1, 2";
    let is_in_default_schema = server.database.is_some();
    let written = |name: &str| match name.chars().all(|c| c.is_alphanumeric() || c == '_') {
        true => name.to_owned(),
        false => quote(name),
    };
    let table = |(schema, name): (String, String)| {
        let written = match is_in_default_schema {
            true => written(&name),
            false => format!("{}.{}", written(&schema), written(&name)),
        };
        ListedTable { schema, name, written, is_in_default_schema }
    };
    let tables = server.connect().await?.query_map(sql, table).await.map_err(failure)?;
    Ok(Some(Listing { kind: "mysql", server: server.to_string(), tables }))
}
