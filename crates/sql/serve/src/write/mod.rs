//! INSERT, UPDATE, DELETE, MERGE, TRUNCATE and COPY.
//!
//! A statement is worked out whole and checked, on the worker that owns the table's pipeline, and
//! then handed over in one piece. Until then it can fail or be cancelled without a trace. One in a
//! transaction is [`buffered`] instead.

mod buffered;
mod by_key;
mod commit;
mod conflict;
mod forward;
mod insert;
mod keys;
mod locks;
mod matching;
mod merge;
mod overlay;
mod partitions;
mod returning;
mod rules;
mod target;
mod uncommitted;
mod unique;
mod update;

use std::sync::Arc;

use arrow::{
    array::{Int16Array, RecordBatch},
    datatypes::{DataType, Field, Schema},
};
pub(crate) use buffered::{Buffered, Mark};
use by_key::WriteByKey;
pub(crate) use commit::commit_parts;
use datafusion::sql::sqlparser::ast::{self, SelectItem, TableFactor, TableWithJoins};
pub(crate) use forward::Peers;
use futures::FutureExt;
use keys::Keys;
use noetl_core::{Error, ErrorKind, Result};
use noetl_types::Type;
pub(crate) use overlay::Overlays;
pub(crate) use rules::modifier;
use target::Target;
pub(crate) use uncommitted::Uncommitted;

use crate::{
    Owner, WrittenRows,
    catalog::Stored,
    copy::Copied,
    query::{Batch, Output, RowBuffer, Scope},
    server::{self, ServerState},
    session::{Outcome, Session},
    sql::{Kind, Name, Parameter, Statement, folded, unsupported},
};

/// How often a statement starts again because its pipeline was deployed anew under it.
const MAX_ATTEMPTS: u32 = 50;
const RETRY_PAUSE: std::time::Duration = std::time::Duration::from_millis(10);

/// An INSERT of more rows locks the table instead of its keys.
const MAX_LOCKED_KEYS: usize = 1024;

const UPSERT: i16 = 0;
const DELETE: i16 = 1;

#[derive(Clone, Copy)]
pub(crate) enum Write<'a> {
    Insert(&'a ast::Insert, &'a Statement),
    Update(&'a ast::Update),
    Delete(&'a ast::Delete),
    Merge(&'a ast::Merge),
    Truncate(&'a ast::ObjectName),
    Copy(&'a Copied),
    /// A new table takes the rows of a query.
    Fill(&'a Name, &'a ast::Query),
}

/// What a statement does to its table, as whole rows. The deletes come first.
#[derive(Default)]
struct Changes {
    deleted: RowBuffer,
    written: RowBuffer,
    /// How many rows a MERGE has in both.
    moved: usize,
    /// In a transaction, for each deleted batch and each written one. See [`commit`].
    digests: [Vec<Option<u64>>; 2],
}

impl Changes {
    fn push(
        &mut self,
        server: &ServerState,
        deletes: bool,
        batch: Batch,
        digest: Option<u64>,
    ) -> Result<()> {
        let (rows, digests) = match deletes {
            true => (&mut self.deleted, &mut self.digests[0]),
            false => (&mut self.written, &mut self.digests[1]),
        };
        if digest.is_some() && batch.rows > 0 {
            digests.resize(rows.batch_count(), None);
            digests.push(digest);
        }
        rows.push(server, batch)
    }

    /// The deleted rows and the written, unless any are on disk.
    fn in_memory(&self) -> Option<(&[Batch], &[Batch])> {
        self.deleted.in_memory().zip(self.written.in_memory())
    }
}

impl<'a> Write<'a> {
    pub(crate) fn of(statement: &'a Statement) -> Option<Self> {
        let Kind::Other(tree) = &statement.kind else { return None };
        Some(match &**tree {
            ast::Statement::Insert(insert) => Self::Insert(insert, statement),
            ast::Statement::Update(update) => Self::Update(update),
            ast::Statement::Delete(delete) => Self::Delete(delete),
            ast::Statement::Merge(merge) => Self::Merge(merge),
            ast::Statement::Truncate(ast::Truncate { table_names, identity: None, .. })
                if table_names.len() == 1 =>
            {
                Self::Truncate(&table_names[0].name)
            }
            _ => return None,
        })
    }

    /// What it needs on its table. Whatever can tell of the stored rows needs `SELECT`.
    fn privileges(self) -> impl Iterator<Item = &'static str> {
        let updates = |on: &ast::OnInsert| matches!(on, ast::OnInsert::OnConflict(on) if on.action != ast::OnConflictAction::DoNothing);
        let own: &[&str] = match self {
            Self::Insert(insert, _) if insert.on.as_ref().is_some_and(updates) => {
                &["INSERT", "UPDATE", "SELECT"]
            }
            Self::Insert(..) | Self::Copy(_) | Self::Fill(..) => &["INSERT"],
            Self::Update(_) => &["UPDATE", "SELECT"],
            Self::Delete(delete) if delete.selection.is_some() || delete.using.is_some() => {
                &["DELETE", "SELECT"]
            }
            Self::Delete(_) => &["DELETE"],
            Self::Merge(_) => &["SELECT"],
            Self::Truncate(_) => &["TRUNCATE"],
        };
        let clauses = if let Self::Merge(merge) = self { &merge.clauses[..] } else { &[] };
        let actions = clauses.iter().map(|clause| match clause.action {
            ast::MergeAction::Insert(_) => "INSERT",
            ast::MergeAction::Update(_) => "UPDATE",
            ast::MergeAction::Delete { .. } => "DELETE",
        });
        own.iter().copied().chain(actions).chain(self.returning().map(|_| "SELECT"))
    }

    /// The table, and what the statement calls it.
    fn table(self) -> Result<(Name, String)> {
        let (name, alias) = match self {
            Self::Insert(insert, _) => match &insert.table {
                ast::TableObject::TableName(name) => {
                    (Name::of(name)?, insert.table_alias.as_ref().map(|alias| &alias.alias))
                }
                _ => return Err(unsupported("INSERT into anything but a table")),
            },
            Self::Update(update) => plain_table(std::slice::from_ref(&update.table))?,
            Self::Delete(delete) => match &delete.from {
                ast::FromTable::WithFromKeyword(from) | ast::FromTable::WithoutKeyword(from) => {
                    plain_table(from)?
                }
            },
            Self::Merge(merge) => named_table(&merge.table)?,
            Self::Truncate(name) => (Name::of(name)?, None),
            Self::Copy(copied) => (copied.table.clone(), None),
            Self::Fill(name, _) => (name.clone(), None),
        };
        let alias = alias.map_or_else(|| name.relation.clone(), folded);
        Ok((name, alias))
    }

    pub(crate) fn returning(self) -> Option<&'a [SelectItem]> {
        match self {
            Self::Insert(insert, _) => insert.returning.as_deref(),
            Self::Update(update) => update.returning.as_deref(),
            Self::Delete(delete) => delete.returning.as_deref(),
            Self::Merge(_) | Self::Truncate(_) | Self::Copy(_) | Self::Fill(..) => None,
        }
    }

    fn reads_its_table(self, target: &Target<'_>) -> bool {
        let is_checked = target.refuses_duplicates() || !target.stored.uniques.is_empty();
        match self {
            Self::Insert(insert, _) => is_checked || insert::reads_tables(insert),
            Self::Copy(_) => is_checked,
            _ => true,
        }
    }

    /// The rows that the statement counts and returns.
    fn affected(self, changes: &Changes) -> &RowBuffer {
        match self {
            Self::Delete(_) | Self::Truncate(_) => &changes.deleted,
            _ => &changes.written,
        }
    }

    fn tag(self, changes: &Changes) -> String {
        let count = self.affected(changes).rows();
        match self {
            Self::Insert(..) => format!("INSERT 0 {count}"),
            Self::Update(_) => format!("UPDATE {count}"),
            Self::Delete(_) => format!("DELETE {count}"),
            Self::Merge(_) => format!("MERGE {}", count + changes.deleted.rows() - changes.moved),
            Self::Truncate(_) => "TRUNCATE TABLE".to_owned(),
            Self::Copy(_) => format!("COPY {count}"),
            Self::Fill(..) => format!("SELECT {count}"),
        }
    }

    async fn changes(self, target: &mut Target<'_>) -> Result<Changes> {
        match self {
            Self::Insert(insert, statement) => insert::insert(target, insert, statement).await,
            Self::Copy(copied) => insert::copy(target, copied).await,
            Self::Update(statement) => update::update(target, statement).await,
            Self::Delete(statement) => update::delete(target, Some(statement)).await,
            Self::Merge(statement) => merge::merge(target, statement).await,
            Self::Truncate(_) => update::delete(target, None).await,
            Self::Fill(_, query) => insert::fill(target, query).await,
        }
    }

    /// Checks the rows, and works out the statement's answer.
    async fn outcome(self, target: &mut Target<'_>, changes: &Changes) -> Result<Outcome> {
        rules::check(target, changes).await?;
        Ok(match self.returning() {
            Some(items) => Outcome::Rows(
                returning::rows(target, items, self.affected(changes))
                    .await?
                    .tagged(self.tag(changes)),
            ),
            None => Outcome::Done(self.tag(changes)),
        })
    }
}

fn plain_table(from: &[TableWithJoins]) -> Result<(Name, Option<&ast::Ident>)> {
    match from {
        [TableWithJoins { relation, joins }] if joins.is_empty() => named_table(relation),
        _ => Err(unsupported("writing several tables")),
    }
}

fn named_table(table: &TableFactor) -> Result<(Name, Option<&ast::Ident>)> {
    let TableFactor::Table { name, alias, args: None, .. } = table else {
        return Err(unsupported("writing anything but a table"));
    };
    Ok((Name::of(name)?, alias.as_ref().map(|alias| &alias.name)))
}

/// The node that takes a table's writes.
pub(crate) fn writes_node(stored: &Stored) -> Result<u64> {
    stored.relation.writes_node.ok_or_else(|| {
        let why = match stored.is_view() {
            true => "it is a view",
            false if stored.schema == noetl_catalog::PUBLIC => "its connector fills it",
            false => "its upstream step fills it",
        };
        let message = format!("cannot write to \"{}.{}\": {why}", stored.schema, stored.name);
        Error::invalid(message).with_sqlstate("42809")
    })
}

/// Runs a write, and returns once this worker shows it.
pub(crate) async fn run(
    session: &Session,
    text: &str,
    write: Write<'_>,
    parameters: &[Parameter],
) -> Result<Outcome> {
    if let Some(transaction) = &session.transaction {
        return Box::pin(buffered::run(session, transaction, write, parameters)).await;
    }
    let (name, limit) = (write.table()?.0, session.limit());
    let mut attempt = 1;
    loop {
        let stored = session.scope()?.relation(&name)?;
        writes_node(&stored)?;
        let outcome = match limit.run(session.server.engine.owner(stored.pipeline)).await? {
            Owner::Here { generation } => {
                run_here(session, stored.relation.node, generation, write, parameters).await
            }
            Owner::At(_) if session.forwarded => {
                return Err(Error::conflict("the table has another owner by now"));
            }
            Owner::At(address) => {
                forward::forward(session, &address, text, write, parameters).await
            }
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::Conflict && attempt < MAX_ATTEMPTS => {
                tokio::time::sleep(RETRY_PAUSE * attempt).await;
                attempt += 1;
            }
            outcome => return outcome,
        }
    }
}

/// `Conflict` means that nothing was applied, and that the statement may start again.
async fn run_here(
    session: &Session,
    node: u64,
    generation: u64,
    write: Write<'_>,
    parameters: &[Parameter],
) -> Result<Outcome> {
    let new_target = || {
        let target = Target::new(session.scope()?, write, parameters)?;
        let is_same = target.stored.relation.node == node;
        is_same.then_some(target).ok_or_else(|| Error::conflict("the table has been replaced"))
    };
    let mut target = new_target()?;
    let stored = target.stored.clone();
    let is_plain = write.returning().is_none_or(|items| returning::is_plain(&target, items));
    let by_key = WriteByKey::of(&target, write).filter(|_| is_plain && stored.uniques.is_empty());
    let blind = match write.reads_its_table(&target) {
        true => None,
        false => Some(write.changes(&mut target).await?),
    };
    let keys = match (&by_key, &blind) {
        (Some(by_key), _) => Some(by_key.keys(&target)?),
        (_, Some(Changes { written, .. })) if written.rows() <= MAX_LOCKED_KEYS => {
            written.in_memory().map(|written| Keys::new(&stored).set(written)).transpose()?
        }
        _ => None,
    };

    let overlay = session.server.overlays.of(node);
    let locks = session.limit().run(async { Ok(overlay.locks.lock(keys.as_ref()).await) }).await?;
    if blind.is_none() {
        session.limit().run(overlay.until_spills_commit(generation)).await?;
    }
    let (pending, last_commit) = overlay.pending(generation, keys.as_ref())?;
    let changes = Arc::new(match blind {
        Some(changes) => changes,
        None => {
            // The committed version is taken after the overlay, so that no write is missed.
            target = new_target()?;
            if !pending.is_empty() {
                let uncommitted = Uncommitted::new(&session.server, &stored, &pending)?;
                target.scope.uncommitted = Some((node, Arc::new(uncommitted)));
            }
            match by_key.as_ref().zip(keys.as_ref()) {
                Some((by_key, keys)) => by_key.changes(&target, keys).await?,
                None => write.changes(&mut target).await?,
            }
        }
    });
    let outcome = write.outcome(&mut target, &changes).await?;
    if !stored.uniques.is_empty() {
        let with_own = Uncommitted::new(
            &session.server,
            &stored,
            &[&pending[..], std::slice::from_ref(&changes)].concat(),
        )?;
        target.scope.uncommitted = Some((node, Arc::new(with_own)));
        unique::check_values(&target.scope, &stored, unique::values(&stored, &changes)?).await?;
    }
    let rows = feed(&stored, vec![changes.clone()])?;
    let memory = target.into_memory();
    if rows.count == 0 {
        drop(locks);
        // That no row matched is true only if the writes that it saw do commit.
        if let Some(commit) = last_commit {
            commit.await.map_err(|error| error.with_kind(ErrorKind::Conflict))?;
        }
        return Ok(outcome);
    }
    let (engine, handover) = (&session.server.engine, overlay.handover.lock().await);
    let epoch = engine.write(stored.pipeline, generation, vec![rows]).await?;
    let commit = epoch.map(|epoch| epoch.map(drop)).boxed().shared();
    overlay.push(generation, changes.clone(), keys, commit.clone());
    drop((handover, locks));
    let committed = server::spawn(async move {
        let _memory = memory;
        commit.await.inspect(|()| overlay.committed(&changes))
    });
    committed.await??;
    Ok(outcome)
}

/// The changes as a Writes node takes them.
fn feed(stored: &Stored, statements: Vec<Arc<Changes>>) -> Result<WrittenRows> {
    let op = Arc::new(Field::new("_op", DataType::Int16, true));
    let fields: Vec<_> = stored.arrow.fields().iter().cloned().chain([op]).collect();
    let schema = Arc::new(Schema::new(fields));
    let count =
        statements.iter().map(|changes| changes.deleted.rows() + changes.written.rows()).sum();
    let of = |changes: Arc<Changes>, op: i16| {
        (0..).map_while(move |number| {
            let rows = if op == DELETE { &changes.deleted } else { &changes.written };
            Some((rows.get(number)?, op))
        })
    };
    let all = statements
        .into_iter()
        .flat_map(move |changes| of(changes.clone(), DELETE).chain(of(changes, UPSERT)));
    let batches = all.map(move |(batch, op)| {
        let Batch { mut columns, rows } = batch?;
        columns.push(Arc::new(Int16Array::from_value(op, rows)));
        Ok(RecordBatch::try_new(schema.clone(), columns)?)
    });
    Ok(WrittenRows { writes_node: writes_node(stored)?, batches: Box::new(batches), count })
}

/// Fills in the types of a write's parameters, and answers with the columns that it returns.
pub(crate) async fn describe(
    scope: Scope<'_>,
    write: Write<'_>,
    types: &mut [Option<Type>],
) -> Result<Option<Vec<Output>>> {
    let mut target = Target::new(scope, write, &[])?;
    if types.iter().any(Option::is_none) {
        let query = match write {
            Write::Insert(insert, _) => insert::suggest_types(&target.stored, insert, types)?,
            Write::Update(statement) => Some(update::suggest_types(&mut target, statement, types)?),
            Write::Delete(statement) => Some(update::deleted(&mut target, Some(statement))?),
            Write::Merge(statement) => {
                for (_, query) in merge::actions(&mut target, statement)?.0 {
                    target.scope.infer_parameters(query, types).await;
                }
                None
            }
            Write::Truncate(_) | Write::Copy(_) | Write::Fill(..) => None,
        };
        if let Some(query) = query {
            target.scope.infer_parameters(query, types).await;
        }
    }
    let Some(items) = write.returning() else { return Ok(None) };
    let query = returning::query(&mut target, items, None)?;
    target.scope.describe(query, types).await.map(Some)
}
