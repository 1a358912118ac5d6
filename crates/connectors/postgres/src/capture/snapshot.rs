//! Copies tables in one exported snapshot, which several connections read a range at a time.
//!
//! The stream starts before the snapshot, and leaves out the transactions that the snapshot shows. A
//! table is locked only while one of its ranges is read.

use std::sync::{Arc, Mutex, PoisonError};

use async_stream::try_stream;
use async_trait::async_trait;
use futures::stream::BoxStream;
use noetl_connect::Chunk;
use noetl_core::{Error, ErrorKind, Result};
use noetl_database::{Copied, CopyRequest, KeyRange, Snapshot, rows::Cutter};
use serde::{Deserialize, Serialize};

use super::{
    Origin, Postgres, SESSION,
    audit::Baseline,
    pgoutput::LastChange,
    publication,
    slot::Inserted,
    table::{Table, with_tree},
};
use crate::{
    names::{list, literal, quote},
    query::fill,
    wire::{Connection, Target},
};

/// How many pages are sampled for each range, to find where the ranges start.
const SAMPLE_PAGES: usize = 8;
const PAGE_BYTES: u64 = 8192;
/// The SQLSTATEs for a missing table and a missing column.
const UNDEFINED: [&str; 2] = ["42P01", "42703"];

/// The transactions that a snapshot shows.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Visible {
    /// Those before this id, but for the ones that were running.
    below: u32,
    running: Vec<u32>,
    /// All of them committed before this position, which tells them from later ones with the same id.
    before_lsn: u64,
}

impl Visible {
    /// `text` is as `pg_current_snapshot` gives it.
    fn parse(text: &str, before_lsn: u64) -> Result<Self> {
        let ids = text
            .split([':', ','])
            .filter(|id| !id.is_empty())
            .map(|id| id.parse::<u64>().map(|id| id as u32));
        match &ids.collect::<Result<Vec<_>, _>>().map_err(Error::failed)?[..] {
            [_, below, running @ ..] => {
                Ok(Self { below: *below, running: running.to_vec(), before_lsn })
            }
            _ => Err(Error::failed("the server gave no snapshot")),
        }
    }

    pub(super) fn shows(&self, id: u32, commit_lsn: u64) -> bool {
        commit_lsn < self.before_lsn
            && (id.wrapping_sub(self.below) as i32) < 0
            && !self.running.contains(&id)
    }
}

struct Exported {
    target: Target,
    name: String,
    tables: Vec<Table>,
    start: u64,
    end: Inserted,
    /// Its open transaction keeps the snapshot alive.
    exporter: tokio::sync::Mutex<Connection>,
    idle: Mutex<Vec<Connection>>,
}

pub(super) async fn export(
    database: &Postgres,
    requests: Vec<CopyRequest<Postgres>>,
) -> Result<(Arc<dyn Snapshot<Postgres>>, Vec<Copied<Postgres>>)> {
    let mut connection = database.connect().await?;
    let published: Vec<_> = requests.iter().map(|request| &request.table).collect();
    let start = publication::prepare(database, &mut connection, &published).await?;
    // One may have its commit in the WAL before that, and not show yet.
    publication::await_transactions(&mut connection).await?;
    let mut ranges = Vec::new();
    for CopyRequest { table, resumed, .. } in &requests {
        let table = Table::describe(&mut connection, &table.name).await?;
        let own = if resumed.is_some() {
            Vec::new()
        } else {
            key_ranges(&mut connection, &table).await?
        };
        ranges.push((table.key, own));
    }
    let begin = "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ; SELECT pg_export_snapshot(), pg_current_snapshot()";
    let exported = connection.run(begin).await?;
    let end = Inserted::now(&mut connection).await?;
    let visible = Visible::parse(exported.value(1).unwrap_or_default(), end.lsn)?;

    let (mut tables, mut copied) = (Vec::new(), Vec::new());
    for (request, (key, ranges)) in requests.iter().zip(ranges) {
        let table = Table::describe(&mut connection, &request.table.name).await?;
        let publication = database.publication(&request.table, None);
        let baseline = Baseline::read(&mut connection, &table, &publication).await?;
        if !baseline.is_published() {
            return Err(Error::failed(format!(
                "publication {publication} does not give the changes of {} under its own name; capture \
                 either a partition or its parent, not both",
                table.name
            )));
        }
        if table.key != key {
            return Err(changed(&table));
        }
        let (baseline, visible) = (Some(baseline), Some(visible.clone()));
        let origin =
            Origin { oid: table.oid, baseline, visible, last_change: LastChange::before(start) };
        copied.push(Copied { origin, description: table.description(), ranges });
        tables.push(table);
    }
    let (target, name) =
        (database.target.clone(), exported.value(0).unwrap_or_default().to_owned());
    let snapshot = Exported {
        target,
        name,
        tables,
        start,
        end,
        exporter: connection.into(),
        idle: Mutex::default(),
    };
    Ok((Arc::new(snapshot), copied))
}

fn changed(table: &Table) -> Error {
    Error::unavailable(format!("table {} was altered while it was copied", table.name))
}

fn key_list(table: &Table) -> String {
    list(table.key.iter().map(|column| quote(column)))
}

/// Cuts a table at keys from a sample of its pages. One with no key is read whole.
async fn key_ranges(connection: &mut Connection, table: &Table) -> Result<Vec<KeyRange>> {
    let size = format!("{} SELECT sum(pg_relation_size(member)) FROM tree", with_tree(table.oid));
    let bytes: u64 =
        connection.run(&size).await?.value(0).and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
    let count = KeyRange::count_for(bytes);
    if count == 1 || table.key.is_empty() {
        return Ok(KeyRange::between(Vec::new()));
    }
    let percent = 100.0 * (count * SAMPLE_PAGES) as f64 / (bytes / PAGE_BYTES) as f64;
    let (key, source) = (key_list(table), table.source());
    let sample =
        format!("SELECT {key} FROM {source} TABLESAMPLE SYSTEM ({percent}) ORDER BY {key}");
    let sample = connection.run(&sample).await?.rows;
    let step = sample.len().div_ceil(count).max(1);
    let keys = sample.into_iter().step_by(step).skip(1);
    Ok(KeyRange::between(keys.map(|key| key.into_iter().flatten().collect()).collect()))
}

impl Exported {
    /// A connection on which the rows of a range are about to come.
    async fn open(&self, table: &Table, range: &KeyRange) -> Result<Connection> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => {
                let mut connection = self.target.connect().await?;
                connection.run(SESSION).await.map(|_| connection)?
            }
        };
        // A table that was truncated or rewritten since the snapshot would look empty in it.
        let begin = format!(
            "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}; {} LIMIT 0; \
             {} SELECT {} = {} AND bool_and(relkind = 'p' OR pg_relation_filenode(member) IS NOT DISTINCT FROM relfilenode) \
             FROM tree JOIN pg_class c ON c.oid = member",
            literal(&self.name),
            table.select(),
            with_tree(table.oid),
            table.name.oid(),
            table.oid
        );
        match connection.run(&begin).await {
            Ok(same) if same.value(0) == Some("t") => {}
            Err(error) if error.kind() != ErrorKind::Failed => return Err(error),
            Err(error) if !error.sqlstate().is_some_and(|state| UNDEFINED.contains(&state)) => {
                return Err(error);
            }
            _ => return Err(changed(table)),
        }
        let bound = |operator: &str, key: &Option<Vec<String>>| {
            let bound = |key: &Vec<String>| {
                format!("({}) {operator} ({})", key_list(table), list(key.iter().map(literal)))
            };
            key.as_ref().map_or("true".to_owned(), bound)
        };
        let (from, below) = (bound(">=", &range.from), bound("<", &range.below));
        connection.send_query(&format!("{} WHERE {from} AND {below}; COMMIT", table.select()))?;
        Ok(connection)
    }
}

#[async_trait]
impl Snapshot<Postgres> for Exported {
    fn start(&self) -> u64 {
        self.start
    }

    fn read(self: Arc<Self>, table: usize, range: KeyRange) -> BoxStream<'static, Result<Chunk>> {
        Box::pin(try_stream! {
            let mut connection = self.open(&self.tables[table], &range).await?;
            let (mut cutter, mut more) = (Cutter::default(), true);
            while more {
                more = fill(&mut connection, &mut cutter).await?;
                if !cutter.is_empty() {
                    yield cutter.cut()?;
                }
            }
            self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(connection);
        })
    }

    async fn end(&self) -> Result<u64> {
        self.end.flushed(&mut *self.exporter.lock().await).await
    }
}
