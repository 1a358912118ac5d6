//! The statement executor behind every front.

mod commands;

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, CopySource};
use futures::FutureExt;
use noetl_core::{Error, Result};
use noetl_proto::FlushRequest;
use noetl_types::Type;
use tokio_util::sync::CancellationToken;

use self::commands::Transaction;
use crate::{
    copy::{self, CopyFormat, CopyIn},
    ddl,
    query::{self, Limit, Output, Rows, Scope},
    server::ServerState,
    sql::{Kind, Parameter, SessionCommand, Statement, unsupported},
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
    initial: Variables,
    transaction: Option<Transaction>,
}

impl Session {
    pub(crate) fn new(server: Arc<ServerState>, variables: Variables) -> Self {
        Self {
            server,
            initial: variables.clone(),
            variables,
            cancel: CancellationToken::new(),
            notices: Vec::new(),
            warnings: Vec::new(),
            forwarded: false,
            transaction: None,
        }
    }

    /// A session for one gRPC or HTTP request.
    pub(crate) fn for_request(server: Arc<ServerState>) -> Self {
        Self::new(server, Variables::new("noetl", "noetl", 0))
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Starts the clock for a statement.
    pub(crate) fn limit(&self) -> Limit {
        let longest = self.server.time_limit;
        let time = self.variables.statement_timeout.map_or(longest, |own| own.min(longest));
        Limit::new(time, self.cancel.clone())
    }

    /// What a statement that starts now reads.
    pub(crate) fn scope(&self) -> Result<Scope<'_>> {
        Scope::new(&self.server, &self.variables, self.limit())
    }

    pub(crate) async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        if let Some(transaction) = &mut self.transaction {
            transaction.has_started |= !matches!(statement.kind, Kind::SessionCommand(_));
        }
        if self.server.is_stale() && statement.reads_relations() {
            let warning = Box::pin(self.server.check_staleness(self.variables.max_staleness));
            self.warnings.extend(warning.await?);
        }
        let mut tries = 0..CATCH_UP_TRIES;
        loop {
            match self.execute_now(statement, parameters).await {
                Err(error)
                    if error.sqlstate() == Some(query::CATCHING_UP) && tries.next().is_some() => {}
                outcome => return outcome,
            }
            Box::pin(self.limit().run(tokio::time::sleep(CATCH_UP_PAUSE).map(Ok))).await?;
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
        Box::pin(self.execute_other(statement, parameters)).await
    }

    async fn execute_other(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        if self.variables.is_read_only() && !statement.is_read_only() {
            let command = statement.text.split(|c: char| !c.is_ascii_alphabetic()).next();
            let command = command.unwrap_or_default().to_ascii_uppercase();
            let message = format!("cannot execute {command} in a read-only transaction");
            return Err(Error::invalid(message).with_sqlstate("25006"));
        }
        let outcome = match &statement.kind {
            Kind::SessionCommand(command) => return self.run_command(command),
            Kind::Flush => return self.flush().await,
            Kind::CreateView { query, explain: true, .. } => {
                let plan = ddl::explain_view(self, query)?;
                return Ok(Outcome::Rows(query::plan_rows(&plan)));
            }
            Kind::CreateView { view, query, .. } => ddl::create_view(self, view, query).await?,
            Kind::CreateTable { table, append_only } => {
                ddl::create_table(self, table, *append_only).await?
            }
            Kind::CreateConnector(create) => ddl::create_connector(self, create).await?,
            Kind::DropConnector { kind, names, if_exists, cascade } => {
                ddl::drop(self, *kind, names, *if_exists, *cascade).await?
            }
            Kind::Other(tree) => match &**tree {
                ast::Statement::Explain { statement, analyze, .. } => {
                    let ast::Statement::Query(query) = &**statement else {
                        return Err(unsupported("EXPLAIN of this statement"));
                    };
                    let plan = self.scope()?.explain(query.clone(), parameters, *analyze).await?;
                    return Ok(Outcome::Rows(query::plan_rows(&plan)));
                }
                ast::Statement::Copy { source, to, target, options, legacy_options, .. } => {
                    let format = CopyFormat::new(target, options, legacy_options)?;
                    return self.copy(statement, source, *to, format).await;
                }
                ast::Statement::AlterTable(table) => ddl::alter_table(self, table).await?,
                ast::Statement::CreateIndex(index) => ddl::create_index(self, index).await?,
                ast::Statement::Drop { object_type, if_exists, names, cascade, .. } => {
                    ddl::drop(self, ddl::dropped_kind(*object_type)?, names, *if_exists, *cascade)
                        .await?
                }
                _ => {
                    let write = write::Write::of(statement)?.ok_or_else(|| {
                        let words: Vec<_> = statement.text.split_whitespace().take(2).collect();
                        unsupported(format!("`{}`", words.join(" ")))
                    })?;
                    write::run(self, &statement.text, write, parameters).await?
                }
            },
        };
        self.count_write();
        Ok(outcome)
    }

    async fn flush(&self) -> Result<Outcome> {
        let engine = &self.server.engine;
        let flush = async {
            let flushed = engine.client().flush(FlushRequest {}).await?;
            engine.reach(flushed.revision).await
        };
        self.limit().run(flush).await?;
        Ok(Outcome::Done("FLUSH".into()))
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
        let copied = copy.finish()?;
        let outcome = write::run(self, &copied.statement, write::Write::Copy(&copied), &[]).await?;
        self.count_write();
        Ok(outcome)
    }

    /// Works out a statement's types without running it. `declared` are those that the client gave.
    pub(crate) async fn describe(
        &self,
        statement: &Statement,
        declared: &[Option<Type>],
    ) -> Result<Description> {
        let mut parameters = declared.to_vec();
        let columns = match &statement.kind {
            Kind::SessionCommand(SessionCommand::Show(name)) => Some(self.show(name)?.columns),
            Kind::CreateView { explain: true, .. } => Some(query::plan_rows("").columns),
            Kind::Other(tree) => {
                let scope = self.scope()?;
                match &**tree {
                    ast::Statement::Query(query) => {
                        scope.infer_parameters(query.clone(), &mut parameters).await;
                        Some(scope.describe(query.clone(), &parameters).await?)
                    }
                    ast::Statement::Explain { .. } => Some(query::plan_rows("").columns),
                    _ => match write::Write::of(statement)? {
                        Some(write) => write::describe(scope, write, &mut parameters).await?,
                        None => None,
                    },
                }
            }
            _ => None,
        };
        Ok(Description { parameters, columns })
    }

    fn count_write(&mut self) {
        if let Some(transaction) = &mut self.transaction {
            transaction.writes += 1;
        }
    }
}
