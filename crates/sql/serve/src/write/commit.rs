//! Applies a transaction's writes on the owner of their pipeline, unless another was first.
//!
//! With each batch of rows comes a hash of the rows that had those keys in the transaction's
//! snapshot. Under the tables' locks, the owner checks that they are the same now.

use std::{
    hash::{DefaultHasher, Hasher},
    sync::Arc,
};

use futures::{FutureExt, TryStreamExt};
use noetl_codec::RowCodec;
use noetl_core::{Error, ErrorKind, Result};
use noetl_pb::CommitPart;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{Changes, MAX_ATTEMPTS, RETRY_PAUSE, Uncommitted, feed, forward, keys::Keys, unique};
use crate::{
    Owner,
    catalog::Stored,
    query::{Batch, Part, RowBuffer, Scope, StoredTable},
    server,
    session::Session,
};

pub(super) struct TableWrites {
    pub table: u64,
    pub node: u64,
    pub statements: Vec<Arc<Changes>>,
}

impl TableWrites {
    pub(super) fn new(stored: &Stored, statements: Vec<Arc<Changes>>) -> Self {
        Self { table: stored.id, node: stored.relation.node, statements }
    }

    fn find(&self, scope: &Scope<'_>) -> Result<Arc<Stored>> {
        let found =
            scope.catalog.stored(self.table).filter(|stored| stored.relation.node == self.node);
        found
            .cloned()
            .ok_or_else(|| serialization_failure("a table was dropped or altered meanwhile"))
    }
}

fn serialization_failure(why: impl std::fmt::Display) -> Error {
    Error::failed(format!("could not serialize access: {why}; run the transaction again"))
        .with_sqlstate("40001")
}

pub(super) fn changed(stored: &Stored) -> Error {
    serialization_failure(format!("table \"{}\" was dropped or altered meanwhile", stored.name))
}

pub(super) fn check_same(then: &Stored, now: &Stored) -> Result<()> {
    if then.relation == now.relation { Ok(()) } else { Err(changed(now)) }
}

/// A hash of the table's rows that have the keys of these, in any order.
async fn digest(table: &StoredTable, stored: &Stored, rows: &Batch) -> Result<u64> {
    let (keys, mut seen) = (Keys::new(stored), super::keys::KeySet::new());
    let wanted = keys.retain(rows, |key| seen.insert(key.into()))?.pick(&stored.key).columns;
    let mut found = table.read(&Vec::from_iter(0..stored.columns.len()), Part::Keys(wanted));
    let (codec, mut bytes, mut sum) = (RowCodec::new(&stored.types), Vec::new(), 0_u64);
    while let Some(batch) = found.try_next().await? {
        let encoder = codec.encoder(&batch.columns)?;
        for row in 0..batch.rows {
            bytes.clear();
            encoder.write(row, &mut bytes);
            let mut hasher = DefaultHasher::new();
            hasher.write(&bytes);
            sum = sum.wrapping_add(hasher.finish());
        }
    }
    Ok(sum)
}

/// For each deleted batch, and each written one.
pub(super) async fn digests(
    scope: &Scope<'_>,
    stored: &Arc<Stored>,
    changes: &Changes,
) -> Result<[Vec<Option<u64>>; 2]> {
    let (table, mut digests) =
        (scope.committed_table(stored, Vec::new())?, [Vec::new(), Vec::new()]);
    for (rows, digests) in [&changes.deleted, &changes.written].into_iter().zip(&mut digests) {
        for batch in rows.batches() {
            digests.push(Some(scope.limit.run(digest(&table, stored, &batch?)).await?));
        }
    }
    Ok(digests)
}

/// The tables are all in one pipeline. It returns once this worker shows their rows.
pub(super) async fn run(
    scope: &Scope<'_>,
    cancel: &CancellationToken,
    tables: &[TableWrites],
) -> Result<()> {
    let pipeline = tables[0].find(scope)?.pipeline;
    let mut attempts = 1..MAX_ATTEMPTS;
    loop {
        let outcome = match scope.limit.run(scope.server.engine.owner(pipeline)).await? {
            Owner::Here { generation } => here(scope, pipeline, generation, tables).await,
            Owner::At(address) => forward::commit(scope.server, &address, tables, cancel).await,
        };
        match (outcome, attempts.next()) {
            (Err(error), Some(attempt)) if error.kind() == ErrorKind::Conflict => {
                tokio::time::sleep(RETRY_PAUSE * attempt).await
            }
            (outcome, _) => return outcome,
        }
    }
}

/// Commits what another worker sends.
pub(crate) async fn commit_parts(
    session: &Session,
    mut parts: Streaming<CommitPart>,
) -> Result<()> {
    let mut tables: Vec<TableWrites> = Vec::new();
    loop {
        let part = parts
            .message()
            .await?
            .ok_or_else(|| Error::cancelled("the transaction was not sent whole"))?;
        if part.arrow.is_empty() {
            break;
        }
        if tables.last().is_none_or(|last| last.table != part.table) {
            tables.push(TableWrites { table: part.table, node: part.node, statements: Vec::new() });
        }
        let Some(TableWrites { statements, .. }) = tables.last_mut() else { continue };
        if statements.last().is_none_or(|last| part.deletes && last.written.rows() > 0) {
            statements.push(Arc::default());
        }
        if let Some(changes) = statements.last_mut().and_then(Arc::get_mut) {
            changes.push(
                &session.server,
                part.deletes,
                noetl_types::ipc::decode(part.arrow)?.into(),
                part.digest,
            )?;
        }
    }
    session.server.catch_up().await;
    let scope = session.scope()?;
    let pipeline = tables
        .first()
        .ok_or_else(|| Error::invalid("a transaction has no rows"))?
        .find(&scope)?
        .pipeline;
    match scope.limit.run(scope.server.engine.owner(pipeline)).await? {
        Owner::Here { generation } => here(&scope, pipeline, generation, &tables).await,
        Owner::At(_) => Err(Error::conflict("the table has another owner by now")),
    }
}

/// `Conflict` means that nothing was applied, and that it may be tried again.
async fn here(
    outer: &Scope<'_>,
    pipeline: u64,
    generation: u64,
    tables: &[TableWrites],
) -> Result<()> {
    let (server, mut tables) = (outer.server, Vec::from_iter(tables));
    // In one order, so that no two transactions wait for each other.
    tables.sort_by_key(|writes| writes.node);
    let overlays: Vec<_> = tables.iter().map(|writes| server.overlays.of(writes.node)).collect();
    let (mut locks, mut fed) = (Vec::new(), Vec::new());
    for (writes, overlay) in tables.iter().zip(&overlays) {
        locks.push(outer.limit.run(overlay.locks.lock(None).map(Ok)).await?);
        outer.limit.run(overlay.until_spills_commit(generation)).await?;
        let pending = overlay.pending(generation, None)?.0;
        // The committed version is taken after the overlay, so that no write is missed.
        let scope = Scope::new(server, outer.variables, None, outer.limit.clone())?;
        let stored = writes.find(&scope)?;
        check(scope, &stored, &pending, &writes.statements).await?;
        fed.push(feed(&stored, writes.statements.clone())?);
    }
    let commit = server
        .engine
        .write(pipeline, generation, fed)
        .await?
        .map(|epoch| epoch.map(drop))
        .boxed()
        .shared();
    let mut last = Vec::new();
    for (writes, overlay) in tables.iter().zip(&overlays) {
        writes
            .statements
            .iter()
            .for_each(|changes| overlay.push(generation, changes.clone(), None, commit.clone()));
        last.extend(writes.statements.last().map(|changes| (overlay.clone(), changes.clone())));
    }
    drop(locks);
    let forget =
        move |(): &()| last.iter().for_each(|(overlay, changes)| overlay.committed(changes));
    server::spawn(async move { commit.await.inspect(forget) }).await?
}

async fn check(
    mut scope: Scope<'_>,
    stored: &Arc<Stored>,
    pending: &[Arc<Changes>],
    own: &[Arc<Changes>],
) -> Result<()> {
    let mut uncommitted = Arc::new(Uncommitted::new(scope.server, stored, pending)?);
    scope.uncommitted = Some((stored.relation.node, uncommitted.clone()));
    let table = scope.table(stored, Vec::new())?;
    for changes in own {
        for (rows, digests) in
            [&changes.deleted, &changes.written].into_iter().zip(&changes.digests)
        {
            check_digests(&scope, &table, stored, rows, digests).await?;
        }
    }
    if stored.uniques.is_empty() {
        return Ok(());
    }
    Arc::make_mut(&mut uncommitted).extend(own)?;
    scope.uncommitted = Some((stored.relation.node, uncommitted));
    for changes in own {
        unique::check_values(&scope, stored, unique::values(stored, changes)?).await?;
    }
    Ok(())
}

async fn check_digests(
    scope: &Scope<'_>,
    table: &StoredTable,
    stored: &Stored,
    rows: &RowBuffer,
    digests: &[Option<u64>],
) -> Result<()> {
    for (number, expected) in
        digests.iter().enumerate().filter_map(|(number, digest)| Some((number, (*digest)?)))
    {
        let batch = rows.get(number).ok_or_else(|| Error::internal("a digest has no rows"))??;
        if scope.limit.run(digest(table, stored, &batch)).await? != expected {
            return Err(serialization_failure(format!(
                "a row of \"{}\" that it writes was changed meanwhile",
                stored.name
            )));
        }
    }
    Ok(())
}
