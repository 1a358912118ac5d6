//! Transactions. Nothing of one is stored before `COMMIT`, so there is little to undo.
//!
//! Its rows wait in the session. Its changes to the catalog are a list of edits, which it sees laid
//! over the latest catalog. Only a new object is made at once, since it may need filling: under a
//! hidden name, which one of the edits replaces.

use std::sync::Arc;

use noetl_catalog::{Catalog, Edit};
use noetl_core::{Error, Result};
use parking_lot::Mutex;

use super::Session;
use crate::{
    Committed,
    catalog::Relations,
    server::ServerState,
    variables::{Isolation, Variables},
    write::{self, Buffered},
};

const MAX_SAVEPOINTS: usize = 10_000;
/// Each statement replays them.
const MAX_EDITS: usize = 2000;

type Change = Box<dyn Fn(&mut Edit<'_>) -> Result<()> + Send + Sync>;

pub(crate) struct Transaction {
    /// It is several statements of one request, and has no `BEGIN`.
    pub is_implicit: bool,
    pub has_failed: bool,
    pub began_micros: i64,
    /// What it reads, from its first statement on.
    pub snapshot: Option<Arc<Committed>>,
    /// Whether that keeps only its own runs, as it must before the session waits for its client.
    is_pinned: bool,
    pub writes: Buffered,
    /// The settings that will stay if it commits.
    pub(super) lasting: Variables,
    edits: Vec<Change>,
    /// The objects that it has made.
    created: Vec<u64>,
    /// Its statements that took effect at once.
    irreversible: Vec<String>,
    start: Savepoint,
    savepoints: Vec<Savepoint>,
    /// The last result of `catalog`, with the catalog that it was made from.
    edited: Mutex<Option<(Arc<Catalog>, Arc<Relations>)>>,
}

#[derive(Clone, Default)]
struct Savepoint {
    name: String,
    writes: write::Mark,
    edits: usize,
    created: usize,
    irreversible: usize,
    variables: Variables,
    lasting: Variables,
}

impl Transaction {
    pub(super) fn has_started(&self) -> bool {
        self.snapshot.is_some() || !self.savepoints.is_empty()
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.edits.is_empty() || !self.writes.is_empty()
    }

    pub(crate) fn has_created(&self, id: u64) -> bool {
        self.created.contains(&id)
    }

    /// Whether any rollback would drop the object. Nobody else sees it, so it can be changed at once.
    pub(crate) fn is_private(&self, id: u64) -> bool {
        self.created[self.savepoints.last().map_or(0, |last| last.created)..].contains(&id)
            && !self.writes.has(id)
    }

    /// The latest catalog, with its own edits.
    pub(crate) fn catalog(
        &self,
        server: &ServerState,
        latest: &Committed,
    ) -> Result<Arc<Relations>> {
        if self.edits.is_empty() {
            return server.catalog(latest);
        }
        let mut edited = self.edited.lock();
        if let Some((_, known)) =
            edited.as_ref().filter(|known| Arc::ptr_eq(&known.0, &latest.catalog))
        {
            return Ok(known.clone());
        }
        let mut edit = Edit::new(&latest.catalog, &latest.pipelines, 0);
        self.edits.iter().try_for_each(|change| change(&mut edit))?;
        let (objects, pipelines) = edit.into_parts();
        Ok(edited
            .insert((
                latest.catalog.clone(),
                Arc::new(Relations::new(Arc::new(objects), &pipelines)?),
            ))
            .1
            .clone())
    }
}

impl Session {
    /// Starts a transaction for the statements of one request, unless there is one.
    pub(crate) fn begin_implicit(&mut self) {
        let (variables, lasting) = (self.variables.clone(), self.variables.clone());
        self.transaction.get_or_insert_with(|| Transaction {
            is_implicit: true,
            has_failed: false,
            began_micros: noetl_core::now_micros(),
            snapshot: None,
            is_pinned: false,
            writes: Buffered::default(),
            lasting: variables.clone(),
            edits: Vec::new(),
            created: Vec::new(),
            irreversible: Vec::new(),
            start: Savepoint { variables, lasting, ..Savepoint::default() },
            savepoints: Vec::new(),
            edited: Mutex::default(),
        });
    }

    pub(super) fn begin(&mut self) {
        self.begin_implicit();
        let variables = &mut self.variables;
        (variables.transaction_read_only, variables.transaction_isolation) =
            (Some(variables.is_read_only()), Some(variables.isolation()));
        if let Some(transaction) = &mut self.transaction {
            match std::mem::take(&mut transaction.is_implicit) {
                true => transaction.snapshot = None,
                false => self.warnings.push("there is already a transaction in progress".into()),
            }
        }
    }

    pub(super) fn check_not_failed(&self) -> Result<()> {
        if self.transaction.as_ref().is_some_and(|own| own.has_failed) {
            let message =
                "current transaction is aborted, commands ignored until end of transaction block";
            return Err(Error::invalid(message).with_sqlstate("25P02"));
        }
        Ok(())
    }

    pub(super) fn start_statement(&mut self) -> Result<()> {
        self.check_not_failed()?;
        let reads_latest = self.variables.isolation() == Isolation::ReadCommitted;
        if self
            .transaction
            .as_ref()
            .is_some_and(|own| own.snapshot.is_none() || own.is_implicit || reads_latest)
        {
            self.renew_snapshot();
        }
        Ok(())
    }

    /// Each write remembers the rows that it rests on, so a later snapshot hides no conflict of theirs.
    pub(super) fn renew_snapshot(&mut self) {
        if let Some(transaction) = &mut self.transaction {
            (transaction.snapshot, transaction.is_pinned) =
                (Some(self.server.engine.committed()), false);
        }
    }

    /// Notes an error. A block then takes no more statements, and an implicit transaction is undone.
    pub(crate) async fn fail(&mut self) {
        self.variables.effects.lock().settings.clear();
        match &mut self.transaction {
            Some(own) if own.is_implicit => _ = self.roll_back().await,
            Some(own) => own.has_failed = true,
            None => {}
        }
    }

    /// Call it between requests, and before a statement that cannot be undone.
    pub(crate) async fn commit_implicit(&mut self) -> Result<()> {
        if self.transaction.as_ref().is_some_and(|own| own.is_implicit) {
            let read_only = self.variables.transaction_read_only;
            Box::pin(self.commit()).await?;
            self.variables.transaction_read_only = read_only;
        }
        Ok(())
    }

    pub(crate) async fn end_request(&mut self) -> Result<()> {
        let applied = self.apply_effects();
        let committed = self.commit_implicit().await;
        if let Some(own) = self.transaction.as_mut().filter(|own| !own.is_pinned) {
            own.snapshot = own
                .snapshot
                .as_ref()
                .map(|version| Arc::new(self.server.reads.pin_version(version)));
            own.is_pinned = true;
        }
        if self.transaction.is_none() {
            (self.variables.transaction_read_only, self.variables.transaction_isolation) =
                (None, None);
            self.release_locks(|hold| hold.until_commit = false).await;
        }
        applied.and(committed)
    }

    /// Ends a session that is one request.
    pub(crate) async fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        let has_changes = self.transaction.as_ref().is_some_and(Transaction::has_changes);
        outcome.and(self.drop_temporary().await)?;
        if has_changes {
            return Err(Error::invalid(
                "the request ended with no COMMIT, so its transaction was rolled back",
            )
            .with_sqlstate("25000"));
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        if let Err(error) = self.store().await {
            _ = self.roll_back().await;
            return Err(error);
        }
        self.cursors.end_transaction(true);
        if let Some(transaction) = self.transaction.take() {
            self.variables = transaction.lasting;
        }
        (self.variables.transaction_read_only, self.variables.transaction_isolation) = (None, None);
        Ok(())
    }

    async fn store(&self) -> Result<()> {
        let Some(transaction) = self.transaction.as_ref().filter(|own| own.has_changes()) else {
            return Ok(());
        };
        // Making the scope tries the edits, so that few can fail once the rows are in.
        let is_written = transaction.writes.commit(&self.scope()?, &self.cancel).await?;
        if transaction.edits.is_empty() {
            return Ok(());
        }
        let change = |edit: &mut Edit<'_>| {
            transaction.edits.iter().try_for_each(|change| change(edit)).map(|()| 0)
        };
        self.server.engine.edit(&change).await.map(drop).map_err(|error| match is_written {
            true => error
                .context("the transaction's rows are committed, but not its DDL")
                .with_sqlstate("40003"),
            false => error,
        })
    }

    pub(super) async fn roll_back(&mut self) -> Result<()> {
        let Some(start) = self.transaction.as_ref().map(|own| own.start.clone()) else {
            return Ok(());
        };
        let undone = self.undo(start).await;
        self.cursors.end_transaction(false);
        (
            self.transaction,
            self.variables.transaction_read_only,
            self.variables.transaction_isolation,
        ) = (None, None, None);
        undone
    }

    async fn undo(&mut self, to: Savepoint) -> Result<()> {
        let Some(transaction) = &mut self.transaction else { return Ok(()) };
        (self.variables, transaction.lasting, transaction.has_failed) =
            (to.variables, to.lasting, false);
        transaction.writes.truncate(&to.writes);
        transaction.edits.truncate(to.edits);
        *transaction.edited.get_mut() = None;
        let (created, stays) = (
            transaction.created.split_off(to.created),
            transaction.irreversible.split_off(to.irreversible),
        );
        if !created.is_empty() {
            self.server.engine.edit(&|edit| edit.drop(&created, true).map(|()| 0)).await?;
        }
        if stays.is_empty() {
            return Ok(());
        }
        let message = format!(
            "all is rolled back but {}, which took effect when it ran",
            stays.join(" and ")
        );
        Err(Error::failed(message).with_sqlstate("0A000"))
    }

    fn block(&mut self) -> Result<&mut Transaction> {
        let block = self.transaction.as_mut().filter(|own| !own.is_implicit);
        block
            .ok_or_else(|| Error::invalid("a savepoint needs a transaction").with_sqlstate("25P01"))
    }

    pub(super) fn savepoint(&mut self, name: &str) -> Result<()> {
        let variables = self.variables.clone();
        let block = self.block()?;
        if block.savepoints.len() == MAX_SAVEPOINTS {
            return Err(Error::exhausted(format!("more than {MAX_SAVEPOINTS} savepoints")));
        }
        block.savepoints.push(Savepoint {
            name: name.to_owned(),
            writes: block.writes.mark(),
            edits: block.edits.len(),
            created: block.created.len(),
            irreversible: block.irreversible.len(),
            variables,
            lasting: block.lasting.clone(),
        });
        Ok(())
    }

    /// Forgets the savepoints after one, and returns that.
    fn unwind_to(&mut self, name: &str) -> Result<Savepoint> {
        let savepoints = &mut self.block()?.savepoints;
        let position = savepoints.iter().rposition(|kept| kept.name == name);
        let position = position.ok_or_else(|| {
            Error::invalid(format!("savepoint \"{name}\" does not exist")).with_sqlstate("3B001")
        })?;
        savepoints.truncate(position + 1);
        Ok(savepoints[position].clone())
    }

    pub(super) fn release(&mut self, name: &str) -> Result<()> {
        self.variables.transaction_read_only =
            self.unwind_to(name)?.variables.transaction_read_only;
        self.block()?.savepoints.pop();
        Ok(())
    }

    pub(super) async fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let savepoint = self.unwind_to(name)?;
        self.undo(savepoint).await
    }

    /// Changes the catalog: at once, or in a transaction when that commits.
    pub(crate) async fn alter(
        &mut self,
        change: impl Fn(&mut Edit<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let Some(transaction) = &mut self.transaction else {
            return self.server.engine.edit(&|edit| change(edit).map(|()| 0)).await.map(drop);
        };
        if transaction.edits.len() == MAX_EDITS {
            return Err(Error::exhausted(format!(
                "a transaction makes at most {MAX_EDITS} changes to the catalog"
            ))
            .with_sqlstate("54000"));
        }
        transaction.edits.push(Box::new(change));
        *transaction.edited.get_mut() = None;
        transaction.catalog(&self.server, &self.server.engine.committed()).map(drop)
    }

    /// The name to make an object with, which is then passed to [`Self::created`].
    pub(crate) fn first_name(&mut self, name: &str) -> String {
        self.has_temporary |=
            self.transaction.is_some() || name.starts_with(&self.variables.temporary_schema);
        match &self.transaction {
            Some(_) => format!("{}.#{}", self.variables.temporary_schema, rand::random::<u32>()),
            None => name.to_owned(),
        }
    }

    pub(crate) async fn created(&mut self, id: u64, name: String) -> Result<()> {
        let Some(transaction) = &mut self.transaction else { return Ok(()) };
        transaction.created.push(id);
        self.alter(move |edit| edit.rename(id, &name)).await
    }

    /// Call it before a statement that takes effect at once, even in a block. `table` is what it changes.
    pub(crate) async fn before_irreversible(
        &mut self,
        what: &str,
        table: Option<u64>,
    ) -> Result<()> {
        if self.transaction.as_ref().zip(table).is_some_and(|(own, table)| own.is_private(table)) {
            return Ok(());
        }
        self.commit_implicit().await?;
        let Some(transaction) = &mut self.transaction else { return Ok(()) };
        if table.is_some_and(|table| transaction.writes.has(table)) {
            return Err(Error::invalid(format!(
                "{what} cannot follow a write to the table in one transaction"
            ))
            .with_sqlstate("25001"));
        }
        self.warnings.push(format!("{what} takes effect at once, and ROLLBACK cannot undo it"));
        transaction.irreversible.push(what.to_owned());
        Ok(())
    }
}
