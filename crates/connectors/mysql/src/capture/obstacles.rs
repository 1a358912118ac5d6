//! What would keep a table from being captured, for `noetl doctor`.

use futures::StreamExt;
use mysql_async::prelude::Queryable;
use noetl_connect::Obstacle;
use noetl_core::Result;

use super::{
    Mysql, binlog,
    settings::Settings,
    table::{Table, TableName},
};
use crate::server::{failure, quote};

/// Tries each right, since roles and wildcards make a user's list of them hard to judge.
pub(super) async fn find(database: &Mysql, name: &TableName) -> Result<Vec<Obstacle>> {
    let mut connection = database.connect().await?;
    let account: Option<String> =
        connection.query_first("SELECT current_user()").await.map_err(failure)?;
    let account = account.unwrap_or_default();
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    let grant = |purpose: &str, right: &str, on: &str| {
        let statement = format!("GRANT {right} ON {on} TO {}@{};", quote(user), quote(host));
        Obstacle::new(format!("the user may not {purpose}"), statement)
    };
    let (settings, mut found) = match Settings::read(&mut connection).await {
        Ok(settings) => (settings, Vec::new()),
        Err(_) => (
            Settings::read_values(&mut connection).await?,
            vec![grant("ask about the binary log", "REPLICATION CLIENT", "*.*")],
        ),
    };
    found.extend(settings.obstacles());
    if settings.obstacles().is_empty() {
        let end = super::executed(&mut connection).await?;
        let first = match binlog::request(database.connect().await?, &end).await {
            Ok(mut events) => events.next().await.transpose().map_err(failure).map(drop),
            Err(error) => Err(error),
        };
        found.extend(first.err().map(|_| grant("read the binary log", "REPLICATION SLAVE", "*.*")));
    }
    let select = connection.query_drop(format!("SELECT * FROM {} LIMIT 0", name.quoted())).await;
    if matches!(select, Err(mysql_async::Error::Server(error)) if error.state == "42000") {
        found.push(grant(&format!("read {name}"), "SELECT", &name.quoted()));
        return Ok(found);
    }
    match Table::describe(&mut connection, &settings, name).await {
        Ok(table) if table.key.is_empty() && !settings.is_mariadb() => {
            let lock = format!("LOCK TABLES {} READ", name.quoted());
            if connection
                .query_drop(lock)
                .await
                .map_err(failure)
                .is_err_and(|error| !error.is_transient())
            {
                let purpose = format!("lock {name}, which has no key, as its copy begins");
                found.push(grant(&purpose, "LOCK TABLES", &format!("{}.*", quote(&name.schema))));
            }
        }
        Ok(_) => {}
        Err(error) => found.push(Obstacle { problem: error.message().to_owned(), statement: None }),
    }
    connection.disconnect().await.map_err(failure)?;
    Ok(found)
}
