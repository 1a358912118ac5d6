//! Change capture by logical replication: one slot and one publication for all of a reader's tables.

mod audit;
mod obstacles;
mod pgoutput;
mod publication;
mod slot;
mod snapshot;
mod table;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use noetl_connect::{
    Backlog, CapturedTable, ChangeStream, Discovered, Environment, Obstacle, Source, Variables,
};
use noetl_core::{Context, Error, Result};
use noetl_database::{
    Copied, CopyRequest, Database, Description, Finding, Followed, Log, Reader, Snapshot, Stage,
    TableState,
};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use self::{audit::Baseline, pgoutput::LastChange, slot::Slot, snapshot::Visible, table::Table};
use crate::{
    names::{TableName, derived},
    options::PostgresSource,
    wire::{Connection, Field, Target},
};

/// A long snapshot is not a runaway query, and it must not leave out rows that the stream will bring.
/// A publication must be in the log before the position is taken that it counts from.
const SESSION: &str = "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; \
    SET row_security = off; SET synchronous_commit = local; SET IntervalStyle = postgres; \
    SET extra_float_digits = 3";

/// A table to capture, and the publication that a DBA has made for it, if any.
#[derive(Clone)]
pub(crate) struct Published {
    name: TableName,
    publication: Option<String>,
}

impl Published {
    fn of(options: &PostgresSource, environment: &Environment) -> Result<Self> {
        let name =
            environment.workload_scope().text(options.table.as_deref().unwrap_or_default())?;
        Ok(Self { name: TableName::parse(&name)?, publication: options.publication.clone() })
    }
}

impl fmt::Display for Published {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

/// What a table's copied rows rest on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Origin {
    oid: u32,
    /// Release 0.1.0 stored none.
    baseline: Option<Baseline>,
    visible: Option<Visible>,
    last_change: LastChange,
}

/// The offset of release 0.1.0.
#[derive(Deserialize)]
struct ReleasedOffset {
    /// Absent during the snapshot.
    lsn: Option<u64>,
    table_oid: u32,
    fields: Vec<Field>,
}

pub(crate) struct Postgres {
    target: Target,
    /// Of the slot and the publication that NoETL makes.
    own_name: String,
    /// The one that a DBA has made, if any.
    slot: Option<String>,
    /// For queries, which a connection that streams cannot take.
    control: Mutex<Option<Connection>>,
}

impl Postgres {
    async fn connect(&self) -> Result<Connection> {
        let mut connection = self.target.connect().await?;
        connection.run(SESSION).await.map(|_| connection)
    }

    /// Runs queries on the kept connection, which is closed if they fail.
    async fn ask<T>(&self, queries: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let kept = self.control.lock().await.take();
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let answer = queries(&mut connection).await?;
        *self.control.lock().await = Some(connection);
        Ok(answer)
    }

    fn own_name(&self, former: Option<&str>) -> String {
        former.map_or_else(|| self.own_name.clone(), |identity| derived("noetl", identity))
    }

    fn slot(&self, former: Option<&str>) -> Slot {
        match self.slot.clone().filter(|_| former.is_none()) {
            Some(name) => Slot { name, is_own: false },
            None => Slot { name: self.own_name(former), is_own: true },
        }
    }

    fn publication(&self, table: &Published, former: Option<&str>) -> String {
        table.publication.clone().unwrap_or_else(|| self.own_name(former))
    }
}

#[async_trait]
impl Database for Postgres {
    type Position = u64;
    type Table = Published;
    type Origin = Origin;

    fn table(captured: &CapturedTable) -> Result<Published> {
        let options = serde_json::from_value(captured.tool.options.clone().into());
        Published::of(&options.map_err(Error::corrupt)?, &captured.environment)
    }

    fn import(offset: &[u8]) -> Result<TableState<Self>> {
        let ReleasedOffset { lsn, table_oid: oid, fields } = serde_json::from_slice(offset)
            .map_err(Error::corrupt)
            .context("a capture's checkpoint")?;
        let Some(lsn) = lsn else { return Ok(TableState::default()) };
        Ok(TableState {
            stage: Stage::Following,
            position: Some(lsn),
            origin: Some(Origin {
                oid,
                baseline: None,
                visible: None,
                last_change: LastChange::before(lsn),
            }),
            columns: fields.iter().map(Field::source_column).collect(),
            is_shown: true,
            former: None,
        })
    }

    /// The server is asked for its position every second. While it decodes a large transaction, it
    /// answers only every 30 s.
    fn silence_limit(&self) -> Duration {
        2 * self.target.silence_limit()
    }

    async fn end(&self) -> Result<u64> {
        self.ask(async |connection| slot::flushed(connection).await).await
    }

    async fn claim(&self, position: &u64, former: Option<&str>) -> Result<()> {
        let slot = self.slot(former);
        self.ask(async |connection| slot.claim(connection, *position).await).await
    }

    async fn retain(&self, tables: &[(&Published, Option<&Origin>)]) -> Result<()> {
        let own = tables.iter().filter(|(table, _)| table.publication.is_none());
        let oids = own.flat_map(|(table, origin)| {
            origin.map(|origin| origin.oid.to_string()).into_iter().chain([table.name.oid()])
        });
        let oids: Vec<_> = oids.collect();
        self.ask(async |connection| publication::retain(connection, &self.own_name, &oids).await)
            .await
    }

    async fn catalog_version(&self, tables: &[&Published]) -> Result<String> {
        let names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
        self.ask(async |connection| audit::catalog_version(connection, &names).await).await
    }

    async fn audit(
        &self,
        table: &Published,
        origin: Option<&mut Origin>,
        former: Option<&str>,
    ) -> Result<(Description, Finding)> {
        let publication = self.publication(table, former);
        self.ask(async |connection| {
            audit::audit(connection, &table.name, &publication, origin).await
        })
        .await
    }

    async fn snapshot(
        &self,
        requests: Vec<CopyRequest<Self>>,
    ) -> Result<(Arc<dyn Snapshot<Self>>, Vec<Copied<Self>>)> {
        snapshot::export(self, requests).await
    }

    async fn follow(
        &self,
        from: &u64,
        tables: &[Followed<'_, Self>],
        former: Option<&str>,
    ) -> Result<Box<dyn Log<Self>>> {
        let publications = tables.iter().map(|own| self.publication(own.table, former)).collect();
        let mut connection = self.target.connect_for_replication().await?;
        connection.run(SESSION).await?;
        Ok(Box::new(
            pgoutput::Stream::start(connection, &self.slot(former), publications, *from, tables)
                .await?,
        ))
    }

    async fn adopt(&self, tables: &[&Published]) -> Result<u64> {
        publication::prepare(self, &mut self.connect().await?, tables).await
    }

    fn adopted(origin: &mut Origin, position: &u64) {
        origin.baseline.iter_mut().for_each(Baseline::forget_publication);
        origin.last_change = LastChange::before(*position);
    }

    async fn release(&self, former: Option<&str>) -> Result<()> {
        let (slot, name) = (self.slot(former), self.own_name(former));
        let remove = self.ask(async |connection| {
            slot.remove(connection).await?;
            connection.run(&format!("DROP PUBLICATION IF EXISTS {name}")).await.map(drop)
        });
        remove.await.context(format!(
            "the replication slot and the publication {name} could not be dropped"
        ))
    }
}

pub(crate) struct Capture {
    options: PostgresSource,
    environment: Environment,
    reader: Reader<Postgres>,
}

impl Capture {
    pub(crate) fn new(options: &PostgresSource, environment: &Environment) -> Self {
        let (auth, slot, own) =
            (options.server.auth.clone(), options.slot.clone(), environment.clone());
        let connect = move || {
            let (target, own_name) = (Target::of(&auth, &own)?, derived("noetl", &own.identity));
            Ok(Postgres { target, own_name, slot: slot.clone(), control: Mutex::default() })
        };
        Self {
            options: options.clone(),
            environment: environment.clone(),
            reader: Reader::new(environment, connect),
        }
    }

    fn table(&self) -> Result<Published> {
        Published::of(&self.options, &self.environment)
    }
}

#[async_trait]
impl Source for Capture {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        let mut connection = self.reader.database()?.connect().await?;
        let table = Table::describe(&mut connection, &self.table()?.name).await?;
        connection.run(&format!("{} LIMIT 0", table.select())).await?;
        Ok(table.description().discovered())
    }

    fn capture(&self, tables: Vec<CapturedTable>, offset: Option<Bytes>) -> Result<ChangeStream> {
        self.reader.open(tables, offset)
    }

    async fn obstacles(&self) -> Result<Vec<Obstacle>> {
        obstacles::find(&self.reader.database()?, &self.table()?).await
    }

    async fn acknowledge(&self, _: u32, offset: Bytes) -> Result<()> {
        self.reader.acknowledge(offset).await
    }

    async fn backlog(&self) -> Result<Option<Backlog>> {
        let database = self.reader.database()?;
        database.slot(None).backlog(&mut database.target.connect().await?).await
    }

    async fn release(&self) -> Result<()> {
        let step = format!("step `{}`", self.environment.step);
        async { self.reader.database()?.release(None).await }.await.context(step)
    }
}
