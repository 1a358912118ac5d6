//! Change capture from the binary log. It makes nothing on the server.

mod binlog;
mod gtid;
mod image;
mod obstacles;
mod settings;
mod snapshot;
mod statement;
mod table;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use mysql_async::{Conn, Params, Row, prelude::Queryable};
use noetl_connect::{
    CapturedTable, ChangeStream, Discovered, Environment, Obstacle, Source, Variables,
};
use noetl_core::{Error, Result};
use noetl_database::{
    Copied, CopyRequest, Database, Description, Finding, Followed, Log, Position, Reader, Snapshot,
};
use tokio::sync::Mutex;

use self::{
    binlog::Binlog,
    gtid::Gtids,
    settings::{Settings, is_mariadb},
    table::{Table, TableName},
};
use crate::{
    options::MysqlSource,
    server::{Server, failure},
};

/// No mode may pad text or change how definitions are shown. Writers wait behind a lock that is
/// waited for, so that must be brief. A long copy is not a runaway query. Each comment is run only
/// by the kind of server that has its settings.
const SESSION: &str = "SET sql_mode = '', sql_quote_show_create = 1, lock_wait_timeout = 1, autocommit = 1 \
    /*!80000 , max_execution_time = 0, information_schema_stats_expiry = 0 */ \
    /*M! , max_statement_time = 0 */";
const RECOVERY: &str = "run with --fresh to copy the tables again";

pub(crate) struct Mysql {
    server: Server,
    /// For queries, which a connection that streams cannot take.
    control: Mutex<Option<Conn>>,
}

async fn connect(server: &Server) -> Result<Conn> {
    let mut connection = server.connect().await?;
    connection.query_drop(SESSION).await.map_err(failure)?;
    Ok(connection)
}

async fn gtids(
    connection: &mut Conn,
    sql: &str,
    parameters: impl Into<Params> + Send,
) -> Result<Gtids> {
    let text: Option<Option<String>> =
        connection.exec_first(sql, parameters).await.map_err(failure)?;
    Gtids::parse(
        &text.flatten().ok_or_else(|| Error::unavailable("the binary log has just changed"))?,
    )
}

/// The transactions that the server has.
async fn executed(connection: &mut Conn) -> Result<Gtids> {
    let name = if is_mariadb(connection).await? { "gtid_binlog_pos" } else { "gtid_executed" };
    gtids(connection, &format!("SELECT @@global.{name}"), ()).await
}

/// Those of them that its log no longer has.
async fn purged(connection: &mut Conn) -> Result<Gtids> {
    if !is_mariadb(connection).await? {
        return gtids(connection, "SELECT @@global.gtid_purged", ()).await;
    }
    let oldest: Option<Row> = connection.query_first("SHOW BINARY LOGS").await.map_err(failure)?;
    let file = oldest.and_then(|row| row.unwrap().into_iter().next());
    gtids(connection, "SELECT binlog_gtid_pos(?, 4)", (file,)).await
}

async fn describe(connection: &mut Conn, name: &TableName) -> Result<Table> {
    let settings = Settings::read(connection).await?;
    match settings.obstacles().first() {
        Some(Obstacle { problem, .. }) => Err(name.refused(problem)),
        None if name.schema.is_empty() => {
            Err(name.refused("name its database, in `table` or in the credential's URL"))
        }
        None => Table::describe(connection, &settings, name).await,
    }
}

impl Mysql {
    async fn connect(&self) -> Result<Conn> {
        connect(&self.server).await
    }

    /// Runs queries on the kept connection, which is closed if they fail.
    async fn ask<T>(&self, queries: impl AsyncFnOnce(&mut Conn) -> Result<T>) -> Result<T> {
        let kept = self.control.lock().await.take();
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let answer =
            tokio::time::timeout(self.server.silence_limit(), queries(&mut connection)).await;
        let answer = answer.map_err(|_| Error::unavailable("MySQL does not answer"))??;
        *self.control.lock().await = Some(connection);
        Ok(answer)
    }

    fn qualified(&self, table: &TableName) -> TableName {
        match self.server.database.clone().filter(|_| table.schema.is_empty()) {
            Some(schema) => TableName { schema, name: table.name.clone() },
            None => table.clone(),
        }
    }
}

fn table_of(options: &MysqlSource, environment: &Environment) -> Result<TableName> {
    TableName::parse(
        &environment.workload_scope().text(options.table.as_deref().unwrap_or_default())?,
    )
}

#[async_trait]
impl Database for Mysql {
    type Position = Gtids;
    type Table = TableName;
    type Origin = Table;

    fn table(captured: &CapturedTable) -> Result<TableName> {
        let options = serde_json::from_value(captured.tool.options.clone().into());
        table_of(&options.map_err(Error::corrupt)?, &captured.environment)
    }

    fn silence_limit(&self) -> Duration {
        self.server.silence_limit()
    }

    async fn end(&self) -> Result<Gtids> {
        self.ask(async |connection| executed(connection).await).await
    }

    async fn claim(&self, position: &Gtids, _: Option<&str>) -> Result<()> {
        let both = self
            .ask(async |connection| Ok((executed(connection).await?, purged(connection).await?)));
        let (executed, purged) = both.await?;
        let problem = match () {
            () if !executed.covers(position) => {
                "lacks transactions that were captured, so it is behind the former primary, or was \
                 restored or replaced"
            }
            () if !position.covers(&purged) => "has purged binary logs that were not yet captured",
            () => return Ok(()),
        };
        Err(Error::failed(format!("MySQL at {} {problem}; {RECOVERY}", self.server)))
    }

    async fn catalog_version(&self, _: &[&TableName]) -> Result<String> {
        let settings = self.ask(async |connection| Settings::read_values(connection).await);
        Ok(format!("{:?}", settings.await?))
    }

    async fn audit(
        &self,
        table: &TableName,
        origin: Option<&mut Table>,
        _: Option<&str>,
    ) -> Result<(Description, Finding)> {
        let name = self.qualified(table);
        let now = self.ask(async |connection| describe(connection, &name).await).await?;
        let finding = match origin {
            Some(then) if then.name != now.name || !now.columns.starts_with(&then.columns) => {
                Finding::Rewritten("its columns changed".into())
            }
            _ => Finding::Nothing,
        };
        Ok((now.description(), finding))
    }

    async fn snapshot(
        &self,
        requests: Vec<CopyRequest<Self>>,
    ) -> Result<(Arc<dyn Snapshot<Self>>, Vec<Copied<Self>>)> {
        snapshot::export(self, requests).await
    }

    async fn follow(
        &self,
        from: &Gtids,
        tables: &[Followed<'_, Self>],
        _: Option<&str>,
    ) -> Result<Box<dyn Log<Self>>> {
        let events = binlog::request(self.connect().await?, from).await?;
        Ok(Box::new(Binlog::new(events, from, tables)))
    }
}

pub(crate) struct Capture {
    options: MysqlSource,
    environment: Environment,
    reader: Reader<Mysql>,
}

impl Capture {
    pub(crate) fn new(options: &MysqlSource, environment: &Environment) -> Self {
        let (auth, own) = (options.auth.clone(), environment.clone());
        let connect =
            move || Ok(Mysql { server: Server::of(&auth, &own)?, control: Mutex::default() });
        let reader = Reader::new(environment, connect);
        Self { options: options.clone(), environment: environment.clone(), reader }
    }
}

#[async_trait]
impl Source for Capture {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        let name = table_of(&self.options, &self.environment)?;
        Ok(self.reader.database()?.audit(&name, None, None).await?.0.discovered())
    }

    fn capture(&self, tables: Vec<CapturedTable>, offset: Option<Bytes>) -> Result<ChangeStream> {
        self.reader.open(tables, offset)
    }

    async fn obstacles(&self) -> Result<Vec<Obstacle>> {
        let database = self.reader.database()?;
        let name = database.qualified(&table_of(&self.options, &self.environment)?);
        obstacles::find(&database, &name).await
    }

    async fn acknowledge(&self, _: u32, offset: Bytes) -> Result<()> {
        self.reader.acknowledge(offset).await
    }
}
