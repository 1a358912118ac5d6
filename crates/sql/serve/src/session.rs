//! The statement executor behind every front.

mod commands;
mod cursors;
mod transaction;

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, CopySource, ObjectName};
use futures::FutureExt;
use noetl_catalog::DEFAULT_OWNER;
use noetl_core::{Error, Result};
use noetl_net::Caller;
use noetl_pb::FlushRequest;
use noetl_types::Type;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use self::transaction::Transaction;
use crate::{
    activity::{self, Activity},
    advisory,
    copy::{self, CopyFormat, CopyIn},
    ddl,
    query::{self, Limit, Output, Rows, Scope},
    server::{self, ServerState},
    sql::{Kind, Name, Parameter, SessionCommand, Statement, unsupported},
    variables::Variables,
    write,
};

/// A statement waits about 10 s for captured tables that are catching up with each other.
const CATCH_UP_TRIES: u32 = 200;
const CATCH_UP_PAUSE: std::time::Duration = std::time::Duration::from_millis(50);

pub(crate) enum Outcome {
    Rows(Rows),
    /// PostgreSQL's command tag.
    Done(String),
    /// The front feeds it the client's data, then calls `finish_copy`.
    CopyIn(Box<CopyIn>),
    CopyOut(Rows, CopyFormat),
}

/// What a prepared statement takes and gives.
pub(crate) struct Description {
    /// `None` where nothing tells the type.
    pub parameters: Vec<Option<Type>>,
    pub columns: Option<Vec<Output>>,
}

pub(crate) struct Session {
    pub server: Arc<ServerState>,
    pub variables: Variables,
    /// Cancels the running statement.
    pub cancel: CancellationToken,
    /// For the front to send.
    pub notices: Vec<String>,
    pub warnings: Vec<String>,
    /// Another worker passed the statements on.
    pub forwarded: bool,
    pub transaction: Option<Transaction>,
    /// Whether it may have objects in its temporary schema.
    pub has_temporary: bool,
    pub cursors: cursors::Cursors,
    initial: Variables,
    /// `None` if it stands in for a session on another worker.
    activity: Option<Arc<Mutex<Activity>>>,
}

impl Session {
    pub(crate) fn new(server: Arc<ServerState>, mut variables: Variables) -> Self {
        let activity = variables.temporary_schema.is_empty().then(|| {
            let (process_id, user, database) =
                (variables.process_id, variables.user.clone(), variables.database.clone());
            let started_micros = noetl_core::now_micros();
            let activity = Activity {
                process_id,
                user,
                database,
                started_micros,
                state: "idle",
                ..Activity::default()
            };
            let activity = Arc::new(Mutex::new(activity));
            variables.set_temporary_schema(
                server.activities.open(server.engine.worker_id(), activity.clone()),
            );
            activity
        });
        Self {
            server,
            initial: variables.clone(),
            variables,
            cancel: CancellationToken::new(),
            notices: Vec::new(),
            warnings: Vec::new(),
            forwarded: false,
            transaction: None,
            has_temporary: false,
            cursors: Default::default(),
            activity,
        }
    }

    /// A session for one gRPC or HTTP request.
    pub(crate) fn for_request(server: Arc<ServerState>, Caller(role): Caller) -> Self {
        let user = if role.is_empty() { DEFAULT_OWNER } else { &role };
        Self::new(server, Variables::new(user, &role, "noetl", 0))
    }

    /// Starts the clock for a statement.
    pub(crate) fn limit(&self) -> Limit {
        let longest = self.server.time_limit;
        let time = self.variables.statement_timeout.map_or(longest, |own| own.min(longest));
        Limit::new(time, self.cancel.clone())
    }

    /// What a statement that starts now reads.
    pub(crate) fn scope(&self) -> Result<Scope<'_>> {
        Scope::new(&self.server, &self.variables, self.transaction.as_ref(), self.limit())
    }

    /// The caller must [`Self::fail`] the session after an error, also one in the rows.
    pub(crate) async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        self.apply_effects()?;
        if let Some(activity) = &self.activity {
            activity.lock().start(statement.shown_text());
        }
        if let Kind::SessionCommand(command) = &statement.kind {
            return Box::pin(self.run_command(command)).await;
        }
        if self.server.reads.expect_reads() {
            Box::pin(self.server.catch_up()).await;
        }
        self.start_statement()?;
        if self.server.is_stale() && statement.reads_relations() {
            let warning = Box::pin(self.server.check_staleness(self.variables.max_staleness));
            self.warnings.extend(warning.await?);
        }
        let mut tries = 0..CATCH_UP_TRIES;
        loop {
            match self.variables.locale.scope(self.execute_now(statement, parameters)).await {
                Err(error)
                    if error.sqlstate() == Some(query::CATCHING_UP) && tries.next().is_some() => {}
                outcome => {
                    self.notices.append(&mut self.variables.effects.lock().notices);
                    return outcome;
                }
            }
            Box::pin(self.limit().run(tokio::time::sleep(CATCH_UP_PAUSE).map(Ok))).await?;
            self.renew_snapshot();
        }
    }

    async fn execute_now(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        if let Kind::Other(tree) = &statement.kind
            && let ast::Statement::Query(query) = &**tree
        {
            let scope = self.scope()?;
            return Ok(Outcome::Rows(match query::lookup(&scope, query, parameters).await? {
                Some(row) => row,
                None => Box::pin(scope.query(query.clone(), parameters)).await?,
            }));
        }
        // Boxed, so that a lookup does not pay for the size of these futures.
        self.execute_other(statement, parameters).await
    }

    fn execute_other<'a>(
        &'a mut self,
        statement: &'a Statement,
        parameters: &'a [Parameter],
    ) -> futures::future::BoxFuture<'a, Result<Outcome>> {
        Box::pin(async move {
            if self.variables.is_read_only() && !statement.is_read_only() {
                let message =
                    format!("cannot execute {} in a read-only transaction", statement.command());
                return Err(Error::invalid(message).with_sqlstate("25006"));
            }
            let tree = match &statement.kind {
                Kind::Flush { tag, names } => return self.flush(tag, names).await,
                Kind::Nothing { tag, names } => {
                    return self.check_names(names).map(|()| Outcome::Done((*tag).into()));
                }
                Kind::Refused(what) => return Err(unsupported(what)),
                Kind::Cursor(command) => {
                    return Box::pin(self.run_cursor_command(command, parameters)).await;
                }
                Kind::Other(tree) => &**tree,
                _ => return Box::pin(ddl::run(self, statement, parameters)).await,
            };
            if let Some(write) = write::Write::of(statement) {
                return write::run(self, &statement.text, write, parameters).await;
            }
            match tree {
                ast::Statement::Explain { statement, analyze, options, .. } => {
                    let mut analyze = *analyze;
                    for option in
                        options.iter().flatten().map(|option| option.to_string().to_uppercase())
                    {
                        match option.as_str() {
                            "ANALYZE" | "ANALYZE TRUE" | "ANALYZE ON" => analyze = true,
                            "FORMAT TEXT" | "ANALYZE FALSE" | "ANALYZE OFF" | "COSTS FALSE"
                            | "COSTS OFF" => {}
                            _ => return Err(unsupported(format!("EXPLAIN ({option})"))),
                        }
                    }
                    let ast::Statement::Query(query) = &**statement else {
                        return Err(unsupported("EXPLAIN of this statement"));
                    };
                    let plan = self.scope()?.explain(query.clone(), parameters, analyze).await?;
                    Ok(Outcome::Rows(query::plan_rows(&plan)))
                }
                ast::Statement::Copy { source, to, target, options, legacy_options, .. } => {
                    self.copy(
                        statement,
                        source,
                        *to,
                        CopyFormat::new(target, options, legacy_options)?,
                    )
                    .await
                }
                _ => Box::pin(ddl::run(self, statement, parameters)).await,
            }
        })
    }

    fn check_names(&self, names: &[ObjectName]) -> Result<()> {
        let scope = self.scope()?;
        names.iter().try_for_each(|name| scope.readable(&Name::of(name)?).map(drop))
    }

    async fn flush(&mut self, tag: &str, names: &[ObjectName]) -> Result<Outcome> {
        self.check_names(names)?;
        self.commit_implicit().await?;
        let engine = &self.server.engine;
        let flush = async {
            let flushed = engine.client().flush(FlushRequest {}).await?;
            engine.reach(flushed.revision).await
        };
        self.limit().run(flush).await?;
        self.renew_snapshot();
        Ok(Outcome::Done(tag.into()))
    }

    async fn copy(
        &self,
        statement: &Statement,
        source: &CopySource,
        out: bool,
        format: CopyFormat,
    ) -> Result<Outcome> {
        if out {
            let rows = self.scope()?.query(copy::query(source)?, &[]).await?;
            return Ok(Outcome::CopyOut(rows, format));
        }
        Ok(Outcome::CopyIn(Box::new(CopyIn::new(self, &statement.text, source, format)?)))
    }

    pub(crate) async fn finish_copy(&mut self, copy: CopyIn) -> Result<Outcome> {
        let (locale, copied) = (self.variables.locale, copy.finish()?);
        locale.scope(write::run(self, &copied.statement, write::Write::Copy(&copied), &[])).await
    }

    /// Works out a statement's types without running it. `declared` are those that the client gave.
    pub(crate) async fn describe(
        &self,
        statement: &Statement,
        declared: &[Option<Type>],
    ) -> Result<Description> {
        let (mut parameters, prepared) = (declared.to_vec(), self.cursors.prepared_by(statement)?);
        if let Some(prepared) = &prepared {
            let columns =
                Box::pin(self.describe(&prepared.statement, &prepared.types)).await?.columns;
            return Ok(Description { parameters, columns });
        }
        let columns = match &statement.kind {
            Kind::SessionCommand(SessionCommand::Show(name)) => Some(self.show(name)?.columns),
            Kind::Cursor(command) => self.describe_cursor_command(command, &mut parameters).await?,
            Kind::CreateView { explain: true, .. } => Some(query::plan_rows("").columns),
            Kind::Other(tree) => {
                let scope = self.scope()?;
                match (&**tree, write::Write::of(statement)) {
                    (ast::Statement::Query(query), _) => {
                        scope.infer_parameters(query.clone(), &mut parameters).await;
                        Some(scope.describe(query.clone(), &parameters).await?)
                    }
                    (ast::Statement::Explain { .. }, _) => Some(query::plan_rows("").columns),
                    (_, Some(write)) => write::describe(scope, write, &mut parameters).await?,
                    (_, None) => None,
                }
            }
            _ => None,
        };
        Ok(Description { parameters, columns })
    }

    /// Shows in `pg_stat_activity` that it waits for its client.
    pub(crate) fn note_idle(&self) {
        let Some(mut activity) = self.activity.as_ref().map(|activity| activity.lock()) else {
            return;
        };
        activity.transaction_micros = self.transaction.as_ref().map(|own| own.began_micros);
        activity.application = self.variables.given("application_name").concat();
        activity.state = match &self.transaction {
            None => "idle",
            Some(own) if own.has_failed => "idle in transaction (aborted)",
            Some(_) => "idle in transaction",
        };
    }

    async fn release_locks(&self, give_up: fn(&mut advisory::Hold)) {
        if self
            .server
            .advisory_locks
            .change(&self.variables.temporary_schema, |_, hold| give_up(hold))
        {
            // If this fails, the worker's sweep tries again.
            _ = Box::pin(advisory::release_unheld(&self.server)).await;
        }
    }

    pub(crate) async fn drop_temporary(&mut self) -> Result<()> {
        if self.has_temporary {
            activity::drop_temporary(&self.server, |schema| {
                schema == self.variables.temporary_schema
            })
            .await?;
        }
        self.has_temporary = false;
        Ok(())
    }
}

/// What it has not committed was never written, so only its objects need undoing.
impl Drop for Session {
    fn drop(&mut self) {
        let (server, own) = (self.server.clone(), self.variables.temporary_schema.clone());
        if self.activity.is_some() {
            server.activities.close(&own);
            if server.advisory_locks.change(&own, |_, _| {}) {
                let server = server.clone();
                server::spawn(async move { advisory::release_unheld(&server).await });
            }
        }
        if self.has_temporary {
            // If this fails, the worker's sweep tries again.
            server::spawn(async move {
                activity::drop_temporary(&server, |schema| schema == own).await
            });
        }
    }
}
