//! A transaction's writes. They are worked out on the session's own worker, and wait there for `COMMIT`.

use std::{collections::BTreeMap, sync::Arc};

use datafusion::execution::memory_pool::MemoryReservation;
use noetl_core::{Error, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Changes, Uncommitted, Write, WriteByKey,
    commit::{self, TableWrites},
    target::Target,
    unique,
};
use crate::{
    catalog::Stored,
    query::{COLUMN_BYTES, Scope},
    server::ServerState,
    session::{Outcome, Session, Transaction},
    sql::{Parameter, unsupported},
    variables::Isolation,
};

/// So many statements are kept even when memory is full.
const UNCOUNTED_STATEMENTS: usize = 1000;

/// By the table's id.
#[derive(Default)]
pub(crate) struct Buffered(Mutex<BTreeMap<u64, Table>>);

/// How many statements each table had at a savepoint.
pub(crate) type Mark = BTreeMap<u64, usize>;

struct Table {
    stored: Arc<Stored>,
    statements: Vec<Arc<Changes>>,
    /// So many of those are before a savepoint.
    marked: usize,
    /// Made once the table is read.
    index: Option<Arc<Uncommitted>>,
    memory: MemoryReservation,
}

impl Buffered {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(crate) fn has(&self, table: u64) -> bool {
        self.0.lock().contains_key(&table)
    }

    pub(crate) fn tables(&self) -> Vec<u64> {
        self.0.lock().keys().copied().collect()
    }

    pub(crate) fn mark(&mut self) -> Mark {
        let mark = |(id, table): (&u64, &mut Table)| {
            table.marked = table.statements.len();
            (*id, table.marked)
        };
        self.0.get_mut().iter_mut().map(mark).collect()
    }

    pub(crate) fn truncate(&mut self, mark: &Mark) {
        self.0.get_mut().retain(|id, table| {
            table.marked = mark.get(id).copied().unwrap_or(0);
            table.index.take_if(|_| table.marked < table.statements.len());
            table.statements.truncate(table.marked);
            table.marked > 0
        });
    }

    /// What to lay over a table's committed rows.
    pub(crate) fn of(
        &self,
        server: &ServerState,
        stored: &Stored,
    ) -> Result<Option<Arc<Uncommitted>>> {
        let mut tables = self.0.lock();
        let Some(table) = tables.get_mut(&stored.id) else { return Ok(None) };
        commit::check_same(&table.stored, stored)?;
        let index =
            match table.index.take().and_then(|index| Some((index.statements_for(stored)?, index)))
            {
                Some((known, index)) if known == table.statements.len() => index,
                Some((known, mut index)) => {
                    Arc::make_mut(&mut index).extend(&table.statements[known..]).map(|()| index)?
                }
                None => Arc::new(Uncommitted::new(server, stored, &table.statements)?),
            };
        Ok(Some(table.index.insert(index).clone()))
    }

    fn push(&self, server: &ServerState, stored: &Arc<Stored>, changes: Changes) -> Result<()> {
        let new = || {
            let memory = server.reservation("transaction");
            Table { stored: stored.clone(), statements: Vec::new(), marked: 0, index: None, memory }
        };
        let mut tables = self.0.lock();
        let table = tables.entry(stored.id).or_insert_with(new);
        commit::check_same(&table.stored, stored)?;
        // A long run of inserts becomes one statement, whose rows can spill.
        let open = table.statements[table.marked..].last_mut().and_then(Arc::get_mut);
        if let Some(last) = open.filter(|_| changes.deleted.rows() == 0) {
            let mut digests = changes.digests[1].iter().copied();
            return changes
                .written
                .batches()
                .try_for_each(|batch| last.push(server, false, batch?, digests.next().flatten()));
        }
        let held = changes.in_memory().map_or(0, |(deleted, written)| {
            deleted.iter().chain(written).map(|rows| rows.bytes()).sum()
        });
        if table.statements.len() > UNCOUNTED_STATEMENTS
            && table.memory.try_grow(held + COLUMN_BYTES * (stored.columns.len() + 2)).is_err()
        {
            let message = "out of memory: the transaction has too many statements; raise NOETL_MEMORY_LIMIT_MB, or commit more often";
            return Err(Error::exhausted(message).with_sqlstate("53200"));
        }
        table.statements.push(Arc::new(changes));
        Ok(())
    }

    /// Whether any of its tables is in another pipeline than this.
    fn has_other_than(&self, pipeline: u64) -> bool {
        self.0.lock().values().any(|table| table.stored.pipeline != pipeline)
    }

    /// Commits each pipeline's tables together. It returns whether there was anything to write.
    pub(crate) async fn commit(
        &self,
        scope: &Scope<'_>,
        cancel: &CancellationToken,
    ) -> Result<bool> {
        let mut pipelines: BTreeMap<u64, Vec<TableWrites>> = BTreeMap::new();
        for (id, table) in self.0.lock().iter_mut() {
            table.index = None;
            match scope.catalog.stored(*id) {
                Some(now) => commit::check_same(&table.stored, now)?,
                // The transaction itself drops it.
                None if scope.committed.catalog.get(*id).is_some() => continue,
                None => return Err(commit::changed(&table.stored)),
            }
            pipelines
                .entry(table.stored.pipeline)
                .or_default()
                .push(TableWrites::new(&table.stored, table.statements.clone()));
        }
        for (done, tables) in pipelines.values().enumerate() {
            commit::run(scope, cancel, tables).await.map_err(|error| match done {
                0 => error,
                _ => error
                    .context("the transaction is committed only in some of its pipelines")
                    .with_sqlstate("40003"),
            })?;
        }
        Ok(!pipelines.is_empty())
    }
}

pub(super) async fn run(
    session: &Session,
    transaction: &Transaction,
    write: Write<'_>,
    parameters: &[Parameter],
) -> Result<Outcome> {
    if session.variables.isolation() == Isolation::Serializable && !transaction.is_implicit {
        return Err(unsupported("a write in a SERIALIZABLE transaction (use REPEATABLE READ)"));
    }
    let mut target = Target::new(session.scope()?, write, parameters)?;
    let mut changes = match WriteByKey::of(&target, write) {
        Some(by_key) => by_key.changes(&target, &by_key.keys(&target)?).await?,
        None => write.changes(&mut target).await?,
    };
    let (outcome, stored) = (write.outcome(&mut target, &changes).await?, target.stored.clone());
    if changes.deleted.rows() + changes.written.rows() == 0 {
        return Ok(outcome);
    }
    if transaction.is_private(stored.id) {
        return commit::run(
            &target.scope,
            &session.cancel,
            &[TableWrites::new(&stored, vec![Arc::new(changes)])],
        )
        .await
        .map(|()| outcome);
    }
    // A new row's hidden key is its own, and a script's plain INSERT rests on nothing that it has read.
    let adds = matches!(write, Write::Insert(..) | Write::Copy(_) | Write::Fill(..));
    if write.reads_its_table(&target)
        && !(adds && stored.primary_key().is_none() && stored.uniques.is_empty())
        || stored.primary_key().is_some() && !transaction.is_implicit
    {
        changes.digests = commit::digests(&target.scope, &stored, &changes).await?;
    }
    if transaction.writes.has_other_than(stored.pipeline) && !transaction.writes.has(stored.id) {
        let notice = format!(
            "\"{}\" is in another pipeline than an earlier write, and each pipeline commits by itself",
            stored.name
        );
        session.variables.effects.lock().notices.push(notice);
    }
    let written =
        if stored.uniques.is_empty() { Vec::new() } else { unique::values(&stored, &changes)? };
    transaction.writes.push(&session.server, &stored, changes)?;
    unique::check_values(&target.scope, &stored, written).await?;
    Ok(outcome)
}
