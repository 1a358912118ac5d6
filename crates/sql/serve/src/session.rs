//! The statement executor behind every front.
//!
//! Each statement commits by itself. `BEGIN` and `COMMIT` are accepted because drivers send them,
//! and the session counts the writes in between so that `ROLLBACK` never pretends.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, CopySource};
use noetl_core::{Error, Result};
use noetl_proto::FlushRequest;
use noetl_types::Type;
use tokio_util::sync::CancellationToken;

use crate::{
    copy::{self, CopyFormat, CopyIn},
    ddl,
    query::{self, Limit, Output, Rows, Scope},
    server::ServerState,
    sql::{Kind, Parameter, SessionCommand, Statement, unsupported},
    variables::Variables,
    write,
};

const MAX_SAVEPOINTS: usize = 10_000;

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

#[derive(Default)]
struct Transaction {
    read_only: bool,
    writes: u64,
    /// Each with `writes` as it was.
    savepoints: Vec<(String, u64)>,
    /// Settings to go back to, after `SET LOCAL`.
    outer: Option<Variables>,
}

pub(crate) struct Session {
    pub server: Arc<ServerState>,
    pub variables: Variables,
    /// Cancels the running statement.
    pub cancel: CancellationToken,
    /// For the front to send.
    pub notices: Vec<String>,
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
        let outcome = match &statement.kind {
            Kind::SessionCommand(command) => return self.run_command(command),
            Kind::Flush => return self.flush().await,
            Kind::CreateView { query, explain: true, .. } => {
                let plan = self.server.engine.explain_view(query).await?;
                return Ok(Outcome::Rows(query::plan_rows(&plan)));
            }
            Kind::CreateView { view, query, .. } => {
                self.check_writable()?;
                ddl::create_view(self, view, query).await?
            }
            Kind::CreateTable { table, append_only } => {
                self.check_writable()?;
                ddl::create_table(self, table, *append_only).await?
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
                ast::Statement::Drop { object_type, if_exists, names, cascade, .. } => {
                    self.check_writable()?;
                    ddl::drop(self, *object_type, names, *if_exists, *cascade).await?
                }
                tree => {
                    let write = write::Write::of(tree)?.ok_or_else(|| {
                        let words: Vec<_> = statement.text.split_whitespace().take(2).collect();
                        unsupported(format!("`{}`", words.join(" ")))
                    })?;
                    self.check_writable()?;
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
        let scope = self.scope()?;
        if out {
            return Ok(Outcome::CopyOut(scope.query(copy::query(source)?, &[]).await?, format));
        }
        self.check_writable()?;
        Ok(Outcome::CopyIn(Box::new(CopyIn::new(&scope, &statement.text, source, format)?)))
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
                    tree => match write::Write::of(tree)? {
                        Some(write) => write::describe(scope, write, &mut parameters).await?,
                        None => None,
                    },
                }
            }
            _ => None,
        };
        Ok(Description { parameters, columns })
    }

    fn check_writable(&self) -> Result<()> {
        if self.transaction.as_ref().is_some_and(|transaction| transaction.read_only) {
            return Err(Error::invalid("the transaction is read-only").with_sqlstate("25006"));
        }
        Ok(())
    }

    fn count_write(&mut self) {
        if let Some(transaction) = &mut self.transaction {
            transaction.writes += 1;
        }
    }

    fn show(&self, name: &str) -> Result<Rows> {
        if name == "all" {
            let (names, values) = self.variables.all().into_iter().unzip();
            return Ok(Rows::of_text([("name", names), ("setting", values)]).tagged("SHOW"));
        }
        Ok(Rows::of_text([(name, vec![self.variables.get(name)?])]).tagged("SHOW"))
    }

    fn run_command(&mut self, command: &SessionCommand) -> Result<Outcome> {
        let tag = match command {
            SessionCommand::Show(name) => return self.show(name).map(Outcome::Rows),
            SessionCommand::Set { name, values, local } => {
                match &mut self.transaction {
                    None if *local => return Ok(Outcome::Done("SET".into())),
                    Some(transaction) if *local => {
                        transaction.outer.get_or_insert_with(|| self.variables.clone());
                    }
                    Some(Transaction { outer: Some(outer), .. }) => drop(outer.set(name, values)?),
                    _ => {}
                }
                self.notices.extend(self.variables.set(name, values)?);
                "SET"
            }
            SessionCommand::Reset(Some(name)) => self.variables.set(name, &[]).map(|_| "RESET")?,
            SessionCommand::Reset(None) | SessionCommand::DiscardAll => {
                self.variables = self.initial.clone();
                if *command == SessionCommand::DiscardAll { "DISCARD ALL" } else { "RESET" }
            }
            SessionCommand::Begin(modes) | SessionCommand::SetTransaction(modes) => {
                let begins = matches!(command, SessionCommand::Begin(_));
                if begins || self.in_transaction() {
                    self.transaction.get_or_insert_default().read_only |= modes.read_only;
                }
                if modes.isolated {
                    self.notices.push("each statement reads the latest committed version".into());
                }
                if begins { "BEGIN" } else { "SET" }
            }
            SessionCommand::Commit => {
                self.end_transaction();
                "COMMIT"
            }
            SessionCommand::Rollback => refuse_undo(self.end_transaction())?,
            SessionCommand::Savepoint(name)
            | SessionCommand::Release(name)
            | SessionCommand::RollbackTo(name) => {
                let transaction = self.transaction.as_mut().ok_or_else(|| {
                    Error::invalid("a savepoint needs a transaction").with_sqlstate("25P01")
                })?;
                transaction.savepoint(command, name)?
            }
            SessionCommand::Deallocate(Some(_)) => "DEALLOCATE",
            SessionCommand::Deallocate(None) => "DEALLOCATE ALL",
            SessionCommand::Idle(tag) => tag,
        };
        Ok(Outcome::Done(tag.into()))
    }

    /// Answers with the number of statements that wrote in it.
    fn end_transaction(&mut self) -> u64 {
        let transaction = self.transaction.take().unwrap_or_default();
        if let Some(outer) = transaction.outer {
            self.variables = outer;
        }
        transaction.writes
    }
}

impl Transaction {
    fn savepoint(&mut self, action: &SessionCommand, name: &str) -> Result<&'static str> {
        if let SessionCommand::Savepoint(_) = action {
            if self.savepoints.len() == MAX_SAVEPOINTS {
                return Err(Error::exhausted(format!("more than {MAX_SAVEPOINTS} savepoints")));
            }
            self.savepoints.push((name.to_owned(), self.writes));
            return Ok("SAVEPOINT");
        }
        let position =
            self.savepoints.iter().rposition(|kept| kept.0 == name).ok_or_else(|| {
                Error::invalid(format!("savepoint \"{name}\" does not exist"))
                    .with_sqlstate("3B001")
            })?;
        if let SessionCommand::Release(_) = action {
            self.savepoints.truncate(position);
            return Ok("RELEASE");
        }
        self.savepoints.truncate(position + 1);
        refuse_undo(self.writes - self.savepoints[position].1)
    }
}

fn refuse_undo(writes: u64) -> Result<&'static str> {
    let what = match writes {
        0 => return Ok("ROLLBACK"),
        1 => "1 write".to_owned(),
        _ => format!("{writes} writes"),
    };
    let message = format!("ROLLBACK cannot undo {what}: each statement was committed when it ran");
    Err(Error::failed(message).with_sqlstate("0A000"))
}
