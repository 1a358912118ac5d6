//! Cursors, and the statements that SQL's `PREPARE` has named.

use std::{collections::HashMap, sync::Arc};

use noetl_core::{Error, Result};
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_types::Type;
use parking_lot::Mutex;

use super::{Outcome, Session};
use crate::{
    query::{Output, RowBuffer, Rows},
    sql::{self, CursorCommand, Kind, Parameter, Statement},
};

const MAX_CURSORS: usize = 100;
const MAX_PREPARED: usize = 10_000;

#[derive(Default)]
pub(crate) struct Cursors {
    /// In a mutex only because a stream cannot be shared between threads.
    open: Mutex<HashMap<String, Cursor>>,
    prepared: HashMap<String, Arc<Prepared>>,
}

struct Cursor {
    rows: Rows,
    /// `WITH HOLD`: it outlasts a transaction that commits.
    is_held: bool,
    is_committed: bool,
}

pub(super) struct Prepared {
    pub statement: Statement,
    pub types: Vec<Option<Type>>,
}

fn no_cursor(name: &str) -> Error {
    Error::invalid(format!("cursor \"{name}\" does not exist")).with_sqlstate("34000")
}

impl Cursors {
    pub(crate) fn columns(&self, name: &str) -> Option<Vec<Output>> {
        self.open.lock().get(name).map(|cursor| cursor.rows.columns.clone())
    }

    pub(crate) fn is_any_open(&self) -> bool {
        !self.open.lock().is_empty()
    }

    pub(crate) fn is_prepared(&self, name: &str) -> bool {
        self.prepared.contains_key(name)
    }

    /// `None` is all of them.
    pub(super) fn deallocate(&mut self, name: Option<&str>) {
        self.prepared.retain(|own, _| name.is_some_and(|name| name != own));
    }

    pub(super) fn end_transaction(&mut self, is_committed: bool) {
        self.open.get_mut().retain(|_, cursor| {
            cursor.is_committed |= is_committed;
            cursor.is_held && cursor.is_committed
        });
    }

    /// What the statement runs, if it is an `EXECUTE`.
    pub(super) fn prepared_by(&self, statement: &Statement) -> Result<Option<Arc<Prepared>>> {
        let Kind::Cursor(CursorCommand::Execute { name, .. }) = &statement.kind else {
            return Ok(None);
        };
        self.prepared(name).map(Some)
    }

    fn prepared(&self, name: &str) -> Result<Arc<Prepared>> {
        let missing = || {
            Error::invalid(format!("prepared statement \"{name}\" does not exist"))
                .with_sqlstate("26000")
        };
        self.prepared.get(name).cloned().ok_or_else(missing)
    }
}

impl Session {
    pub(super) async fn run_cursor_command(
        &mut self,
        command: &CursorCommand,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        let tag = match command {
            CursorCommand::Declare { name, is_held, query } => {
                self.check_new_cursor(name, *is_held)?;
                let rows = self.scope()?.query(query.clone(), parameters).await?;
                let cursor =
                    Cursor { rows, is_held: *is_held, is_committed: self.transaction.is_none() };
                self.cursors.open.get_mut().insert(name.clone(), cursor);
                "DECLARE CURSOR"
            }
            CursorCommand::Fetch { name, count, skips } => {
                return self.fetch(name, *count, *skips).await;
            }
            CursorCommand::Close(Some(name)) => self
                .cursors
                .open
                .get_mut()
                .remove(name)
                .map(|_| "CLOSE CURSOR")
                .ok_or_else(|| no_cursor(name))?,
            CursorCommand::Close(None) => {
                self.cursors.open.get_mut().clear();
                "CLOSE CURSOR ALL"
            }
            CursorCommand::Prepare { name, types, text } => {
                let types = types.iter().map(|declared| declared.to_string().parse().map(Some));
                self.prepare(name, types.collect::<Result<_>>()?, text).await.map(|()| "PREPARE")?
            }
            CursorCommand::Execute { name, arguments } => {
                let prepared = self.cursors.prepared(name)?;
                if arguments.len() != prepared.types.len() {
                    return Err(sql::syntax_error(format!(
                        "prepared statement \"{name}\" takes {} parameters",
                        prepared.types.len()
                    )));
                }
                let texts = self.scope()?.values(arguments).await?;
                let parameters = texts
                    .into_iter()
                    .zip(&prepared.types)
                    .map(|(text, sql_type)| Parameter { text, sql_type: sql_type.clone() });
                let parameters = Vec::from_iter(parameters);
                return match &prepared.statement.kind {
                    Kind::Other(tree)
                        if let datafusion::sql::sqlparser::ast::Statement::Query(query) =
                            &**tree =>
                    {
                        self.scope()?.query(query.clone(), &parameters).await.map(Outcome::Rows)
                    }
                    _ => self.execute_other(&prepared.statement, &parameters).await,
                };
            }
        };
        Ok(Outcome::Done(tag.into()))
    }

    pub(super) async fn describe_cursor_command(
        &self,
        command: &CursorCommand,
        parameters: &mut [Option<Type>],
    ) -> Result<Option<Vec<Output>>> {
        match command {
            CursorCommand::Declare { query, .. } => {
                self.scope()?.infer_parameters(query.clone(), parameters).await
            }
            CursorCommand::Fetch { name, skips: false, .. } => {
                return self.cursors.columns(name).map(Some).ok_or_else(|| no_cursor(name));
            }
            _ => {}
        }
        Ok(None)
    }

    fn check_new_cursor(&self, name: &str, is_held: bool) -> Result<()> {
        let open = self.cursors.open.lock();
        let (message, sqlstate) = match () {
            () if !is_held && self.transaction.is_none() => {
                ("DECLARE CURSOR can only be used in transaction blocks".into(), "25P01")
            }
            () if open.contains_key(name) => (format!("cursor \"{name}\" already exists"), "42P03"),
            () if open.len() == MAX_CURSORS => {
                (format!("a session keeps at most {MAX_CURSORS} cursors"), "54000")
            }
            () => return Ok(()),
        };
        Err(Error::invalid(message).with_sqlstate(sqlstate))
    }

    async fn fetch(&mut self, name: &str, count: usize, skips: bool) -> Result<Outcome> {
        let (limit, mut taken, mut fetched) = (self.limit(), 0, RowBuffer::default());
        let rows =
            &mut self.cursors.open.get_mut().get_mut(name).ok_or_else(|| no_cursor(name))?.rows;
        rows.limit = Some(limit);
        while taken < count
            && let Some(batch) = rows.next(count - taken).await?
        {
            taken += batch.rows;
            if !skips {
                fetched.push(&self.server, batch)?;
            }
        }
        Ok(match skips {
            true => Outcome::Done(format!("MOVE {taken}")),
            false => Outcome::Rows(
                Rows::buffered(rows.columns.clone(), fetched).tagged(format!("FETCH {taken}")),
            ),
        })
    }

    async fn prepare(
        &mut self,
        name: &str,
        mut types: Vec<Option<Type>>,
        text: &str,
    ) -> Result<()> {
        let prepared = &self.cursors.prepared;
        if prepared.contains_key(name) {
            return Err(Error::invalid(format!("prepared statement \"{name}\" already exists"))
                .with_sqlstate("42P05"));
        }
        if prepared.len() == MAX_PREPARED
            || prepared.values().map(|own| own.statement.text.len()).sum::<usize>()
                > MAX_MESSAGE_BYTES
        {
            return Err(Error::exhausted(format!(
                "a session keeps at most {MAX_PREPARED} statements, of 64 MB"
            ))
            .with_sqlstate("54000"));
        }
        let statement = sql::parse(text, &self.server.runtime.memory_pool)?.next().transpose()?;
        let statement =
            statement.filter(|own| own.is_query() || crate::write::Write::of(own).is_some());
        let statement = statement
            .ok_or_else(|| sql::syntax_error("PREPARE takes a query, INSERT, UPDATE or DELETE"))?;
        types.resize(statement.parameter_count().max(types.len()), None);
        let types = Box::pin(self.describe(&statement, &types)).await?.parameters;
        self.cursors.prepared.insert(name.to_owned(), Arc::new(Prepared { statement, types }));
        Ok(())
    }
}
