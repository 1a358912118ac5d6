//! Copies tables.
//!
//! MySQL cannot share a snapshot between connections, so each range of a table with a key is read as
//! it is at that time. The log from before the first read to after the last makes them agree. A
//! table with no key cannot take a change twice, so it is read as of exactly one position.

use std::{ops::DerefMut, sync::Arc};

use async_stream::try_stream;
use async_trait::async_trait;
use futures::stream::BoxStream;
use mysql_async::{Conn, Value, prelude::Queryable};
use noetl_connect::Chunk;
use noetl_core::{Context, Error, ErrorKind, Result};
use noetl_database::{Copied, CopyRequest, KeyRange, Position, Snapshot};
use tokio::sync::Mutex;

use super::{
    Gtids, Mysql, executed, gtids,
    settings::Settings,
    table::{Column, Table},
};
use crate::{
    query::chunks,
    server::{Server, failure, quote},
    types::Kind,
};

const BEGIN: &str = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ; \
    START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
/// Text comes in its column's character set, as it does in the log.
const RAW_TEXT: &str = "SET character_set_results = NULL";
/// A column or a table is unknown: it has changed since it was described.
const GONE: [u16; 2] = [1054, 1146];

struct Tables {
    server: Server,
    start: Gtids,
    /// Each with whether it is read on `exact`.
    tables: Vec<(Table, bool)>,
    /// In a transaction as of `start`.
    exact: Mutex<Conn>,
}

/// Begins a transaction, and returns a position that it has. For the `exact` tables it has no more.
async fn begin(
    database: &Mysql,
    connection: &mut Conn,
    settings: &Settings,
    exact: &[String],
) -> Result<Gtids> {
    if settings.is_mariadb() {
        connection.query_drop(BEGIN).await.map_err(failure)?;
        let status = connection.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await;
        let mut status: Vec<(String, String)> = status.map_err(failure)?;
        status.sort();
        let [(_, file), (_, offset)] = &status[..] else {
            return Err(Error::failed("the server does not say where in its log a snapshot is"));
        };
        return gtids(connection, "SELECT binlog_gtid_pos(?, ?)", (file, offset)).await;
    }
    let mut locker = database.connect().await?;
    if !exact.is_empty() {
        let lock = format!("LOCK TABLES {} READ", exact.join(" READ, "));
        let locked = locker.query_drop(lock).await.map_err(failure);
        locked.context("a table with no key is locked for a moment as its copy begins")?;
    }
    let start = executed(connection).await?;
    connection.query_drop(BEGIN).await.map_err(failure)?;
    // It fails if the lock was lost meanwhile.
    locker.query_drop("UNLOCK TABLES").await.map_err(failure)?;
    locker.disconnect().await.map_err(failure)?;
    Ok(start)
}

pub(super) async fn export(
    database: &Mysql,
    requests: Vec<CopyRequest<Mysql>>,
) -> Result<(Arc<dyn Snapshot<Mysql>>, Vec<Copied<Mysql>>)> {
    let mut connection = database.connect().await?;
    let settings = Settings::read(&mut connection).await?;
    let exact = requests.iter().filter(|request| request.must_be_exact);
    let mut exact: Vec<_> =
        exact.map(|request| database.qualified(&request.table).quoted()).collect();
    exact.sort();
    exact.dedup();
    let start = begin(database, &mut connection, &settings, &exact).await?;
    let (mut tables, mut copied) = (Vec::new(), Vec::new());
    for CopyRequest { table, must_be_exact, resumed } in requests {
        let (origin, ranges) = match resumed {
            Some(origin) => (origin, Vec::new()),
            None => {
                let origin =
                    Table::describe(&mut connection, &settings, &database.qualified(&table))
                        .await?;
                let keys = match must_be_exact {
                    true => Vec::new(),
                    false => dividing_keys(&mut connection, &origin).await?,
                };
                (origin, KeyRange::between(keys))
            }
        };
        tables.push((origin.clone(), must_be_exact));
        copied.push(Copied { description: origin.description(), origin, ranges });
    }
    // An open transaction would keep the server's old row versions, and DDL waiting.
    let next = if exact.is_empty() { "COMMIT" } else { RAW_TEXT };
    connection.query_drop(next).await.map_err(failure)?;
    let (server, exact) = (database.server.clone(), Mutex::new(connection));
    Ok((Arc::new(Tables { server, start, tables, exact }), copied))
}

/// The first column of the primary key, with SQL that writes one of its values as text, and SQL that
/// reads that back from a parameter.
async fn divider(
    connection: &mut Conn,
    table: &Table,
) -> Result<Option<(String, String, &'static str)>> {
    let sql = "SELECT column_name FROM information_schema.statistics WHERE table_schema = ? \
        AND table_name = ? AND index_name = 'PRIMARY' AND seq_in_index = 1 AND sub_part IS NULL";
    let first = connection.exec_first(sql, (&table.name.schema, &table.name.name)).await;
    let first: Option<String> = first.map_err(failure)?;
    let column = table.columns.iter().find(|column| Some(&column.name) == first.as_ref());
    Ok(column.and_then(|Column { name, kind, .. }| {
        let (name, parameter) = (quote(name), parameter(kind)?);
        let text = match kind {
            Kind::Binary { .. } => format!("hex({name})"),
            _ => format!("CAST({name} AS CHAR)"),
        };
        Some((name, text, parameter))
    }))
}

/// SQL for a value of this kind that is bound as text, if a table can be divided by it.
fn parameter(kind: &Kind) -> Option<&'static str> {
    match kind {
        Kind::Integer { unsigned: true, .. } => Some("CAST(? AS UNSIGNED)"),
        Kind::Integer { .. } => Some("CAST(? AS SIGNED)"),
        Kind::Binary { .. } => Some("unhex(?)"),
        Kind::Text { .. } | Kind::Date | Kind::DateTime | Kind::Timestamp | Kind::Uuid => Some("?"),
        _ => None,
    }
}

/// Each is a column's name and one of its values. They cut the table into about equal ranges.
async fn dividing_keys(connection: &mut Conn, table: &Table) -> Result<Vec<Vec<String>>> {
    let sql = "SELECT coalesce(data_length, 0), coalesce(table_rows, 0) FROM information_schema.tables \
        WHERE table_schema = ? AND table_name = ?";
    let size = connection.exec_first(sql, (&table.name.schema, &table.name.name)).await;
    let (bytes, rows): (u64, u64) = size.map_err(failure)?.unwrap_or_default();
    let (count, mut keys) = (KeyRange::count_for(bytes), Vec::<Vec<String>>::new());
    let Some((column, text, parameter)) = divider(connection, table).await? else {
        return Ok(keys);
    };
    while keys.len() + 1 < count {
        let last: Vec<Value> = keys.last().map(|key| key[1].clone().into()).into_iter().collect();
        let after =
            if last.is_empty() { String::new() } else { format!("WHERE {column} > {parameter}") };
        let (name, step) = (table.name.quoted(), rows / count as u64);
        let sql =
            format!("SELECT {text} FROM {name} {after} ORDER BY {column} LIMIT 1 OFFSET {step}");
        let Some(key) = connection.exec_first(sql, last).await.map_err(failure)? else { break };
        keys.push(vec![column.clone(), key]);
    }
    Ok(keys)
}

fn select(table: &Table, range: KeyRange) -> (String, Vec<Value>) {
    let value = |Column { name, kind, .. }: &Column| match kind {
        Kind::Enum(_) | Kind::Set(_) => format!("CAST({} AS UNSIGNED)", quote(name)),
        Kind::Uuid => format!("CAST({} AS BINARY(16))", quote(name)),
        Kind::Inet { width } => format!("CAST({} AS BINARY({width}))", quote(name)),
        _ => quote(name),
    };
    let values: Vec<_> = table.columns.iter().map(value).collect();
    let mut sql = format!("SELECT {} FROM {} WHERE true", values.join(", "), table.name.quoted());
    let mut parameters = Vec::new();
    for (operator, bound) in [(">=", range.from), ("<", range.below)] {
        let Some([name, value]) = bound.as_deref() else { continue };
        let column = table.columns.iter().find(|column| quote(&column.name) == *name);
        let parameter = column.and_then(|column| parameter(&column.kind)).unwrap_or("?");
        sql += &format!(" AND {name} {operator} {parameter}");
        parameters.push(value.into());
    }
    (sql, parameters)
}

fn read_failure(error: mysql_async::Error) -> Error {
    let is_gone = matches!(&error, mysql_async::Error::Server(error) if GONE.contains(&error.code));
    if is_gone { failure(error).with_kind(ErrorKind::Unavailable) } else { failure(error) }
}

#[async_trait]
impl Snapshot<Mysql> for Tables {
    fn start(&self) -> Gtids {
        self.start.clone()
    }

    fn read(self: Arc<Self>, table: usize, range: KeyRange) -> BoxStream<'static, Result<Chunk>> {
        Box::pin(try_stream! {
            let (table, is_exact) = &self.tables[table];
            let (mut shared, mut own) = (None, None);
            let connection: &mut Conn = if *is_exact {
                shared.insert(self.exact.lock().await).deref_mut()
            } else {
                let connection = own.insert(super::connect(&self.server).await?);
                connection.query_drop(format!("{RAW_TEXT}; {BEGIN}")).await.map_err(failure)?;
                connection
            };
            let (sql, parameters) = select(table, range);
            let result = connection.exec_iter(sql, parameters).await.map_err(read_failure)?;
            let columns = table.columns.iter().map(|column| (column.name.clone(), column.kind.clone()));
            for await chunk in chunks(result, columns.collect()) {
                yield chunk?;
            }
            if let Some(connection) = own {
                connection.disconnect().await.map_err(failure)?;
            }
        })
    }

    async fn end(&self) -> Result<Gtids> {
        let mut connection = super::connect(&self.server).await?;
        let mut end = Gtids::default();
        if !super::is_mariadb(&mut connection).await? {
            // A commit can be seen just before it is listed as executed. Until then it is owned.
            end = gtids(&mut connection, "SELECT @@global.gtid_owned", ()).await?;
        }
        end.merge(&executed(&mut connection).await?);
        connection.disconnect().await.map_err(failure)?;
        Ok(end)
    }
}
