//! The statements that concern only the session: settings and transaction blocks.
//!
//! Each statement commits by itself. `BEGIN` and `COMMIT` are accepted because drivers send them,
//! and the session counts the writes in between so that `ROLLBACK` never pretends to undo one.

use noetl_core::{Error, Result};

use super::{Outcome, Session};
use crate::{
    query::Rows,
    sql::{Modes, SessionCommand},
    variables::{DEFAULT_READ_ONLY, READ_ONLY, Variables, boolean},
};

const MAX_SAVEPOINTS: usize = 10_000;

#[derive(Default)]
pub(super) struct Transaction {
    /// It has run a query or a write, so it can no longer stop being read-only.
    pub has_started: bool,
    pub writes: u64,
    savepoints: Vec<Savepoint>,
    /// Settings to go back to, after `SET LOCAL`.
    outer: Option<Variables>,
    /// `default_transaction_read_only` at `BEGIN`, for `ROLLBACK` to restore.
    default_read_only: Vec<String>,
}

struct Savepoint {
    name: String,
    writes: u64,
    read_only: bool,
}

impl Session {
    pub(super) fn show(&self, name: &str) -> Result<Rows> {
        if name == "all" {
            let (names, values) = self.variables.all().into_iter().unzip();
            return Ok(Rows::of_text([("name", names), ("setting", values)]).tagged("SHOW"));
        }
        Ok(Rows::of_text([(name, vec![self.variables.get(name)?])]).tagged("SHOW"))
    }

    pub(super) fn run_command(&mut self, command: &SessionCommand) -> Result<Outcome> {
        let tag = match command {
            SessionCommand::Show(name) => return self.show(name).map(Outcome::Rows),
            SessionCommand::Set { name, values, local } => {
                self.set(name, values, *local).map(|()| "SET")?
            }
            SessionCommand::Reset(Some(name)) => self.set(name, &[], false).map(|()| "RESET")?,
            SessionCommand::Reset(None) | SessionCommand::DiscardAll => {
                let transaction_read_only = self.variables.transaction_read_only;
                self.variables = self.initial.clone();
                self.variables.transaction_read_only = transaction_read_only;
                if *command == SessionCommand::DiscardAll { "DISCARD ALL" } else { "RESET" }
            }
            SessionCommand::Begin(modes) => {
                let default_read_only = self.variables.given(DEFAULT_READ_ONLY);
                self.transaction
                    .get_or_insert(Transaction { default_read_only, ..Transaction::default() });
                self.note_isolation(modes);
                self.set_read_only(modes.read_only.unwrap_or(self.variables.is_read_only()))?;
                "BEGIN"
            }
            SessionCommand::SetTransaction(modes) => {
                self.note_isolation(modes);
                modes.read_only.map(|read_only| self.set_read_only(read_only)).transpose()?;
                "SET"
            }
            SessionCommand::SetCharacteristics(modes) => {
                self.note_isolation(modes);
                if let Some(read_only) = modes.read_only {
                    self.set(DEFAULT_READ_ONLY, &[read_only.to_string()], false)?;
                }
                "SET"
            }
            SessionCommand::Commit => {
                self.end_transaction();
                "COMMIT"
            }
            SessionCommand::Rollback => match self.end_transaction() {
                Some(transaction) => {
                    self.variables.set(DEFAULT_READ_ONLY, &transaction.default_read_only)?;
                    refuse_undo(transaction.writes)?
                }
                None => "ROLLBACK",
            },
            SessionCommand::Savepoint(name)
            | SessionCommand::Release(name)
            | SessionCommand::RollbackTo(name) => self.savepoint(command, name)?,
            SessionCommand::Deallocate(Some(_)) => "DEALLOCATE",
            SessionCommand::Deallocate(None) => "DEALLOCATE ALL",
            SessionCommand::NoOp(tag) => tag,
        };
        Ok(Outcome::Done(tag.into()))
    }

    /// With no values, a setting goes back to what it was when the session began.
    fn set(&mut self, name: &str, values: &[String], local: bool) -> Result<()> {
        if name == READ_ONLY {
            return self.set_read_only(match values {
                [] => self.variables.default_read_only,
                _ => boolean(name, &values.join(", "))?,
            });
        }
        let values = if values.is_empty() { &self.initial.given(name) } else { values };
        match &mut self.transaction {
            None if local => return Ok(()),
            Some(transaction) if local => {
                transaction.outer.get_or_insert_with(|| self.variables.clone());
            }
            Some(Transaction { outer: Some(outer), .. }) => drop(outer.set(name, values)?),
            _ => {}
        }
        self.notices.extend(self.variables.set(name, values)?);
        Ok(())
    }

    fn note_isolation(&mut self, modes: &Modes) {
        if modes.isolated {
            self.notices.push("each statement reads the latest committed version".into());
        }
    }

    /// Sets the access mode of the transaction block, or outside one of the current request.
    fn set_read_only(&mut self, read_only: bool) -> Result<()> {
        match &self.transaction {
            Some(transaction) => {
                let is_fixed = transaction.has_started || !transaction.savepoints.is_empty();
                if is_fixed && self.variables.is_read_only() && !read_only {
                    let message = "a read-only transaction can become read-write only before its \
                                   first query or savepoint";
                    return Err(Error::invalid(message).with_sqlstate("25001"));
                }
            }
            None => self.warnings.push(format!(
                "outside BEGIN, the access mode lasts only for this request; \
                 set {DEFAULT_READ_ONLY} for the session"
            )),
        }
        self.variables.transaction_read_only = Some(read_only);
        Ok(())
    }

    /// Call it between requests. One that is outside a block was a transaction of its own.
    pub(crate) fn end_request(&mut self) {
        if self.transaction.is_none() {
            self.variables.transaction_read_only = None;
        }
    }

    fn end_transaction(&mut self) -> Option<Transaction> {
        let mut transaction = self.transaction.take();
        if let Some(outer) = transaction.as_mut().and_then(|ended| ended.outer.take()) {
            self.variables = outer;
        }
        self.end_request();
        transaction
    }

    fn savepoint(&mut self, action: &SessionCommand, name: &str) -> Result<&'static str> {
        let Some(Transaction { savepoints, writes, .. }) = &mut self.transaction else {
            return Err(Error::invalid("a savepoint needs a transaction").with_sqlstate("25P01"));
        };
        if let SessionCommand::Savepoint(_) = action {
            if savepoints.len() == MAX_SAVEPOINTS {
                return Err(Error::exhausted(format!("more than {MAX_SAVEPOINTS} savepoints")));
            }
            let read_only = self.variables.is_read_only();
            savepoints.push(Savepoint { name: name.to_owned(), writes: *writes, read_only });
            return Ok("SAVEPOINT");
        }
        let position = savepoints.iter().rposition(|kept| kept.name == name).ok_or_else(|| {
            Error::invalid(format!("savepoint \"{name}\" does not exist")).with_sqlstate("3B001")
        })?;
        self.variables.transaction_read_only = Some(savepoints[position].read_only);
        if let SessionCommand::Release(_) = action {
            savepoints.truncate(position);
            return Ok("RELEASE");
        }
        savepoints.truncate(position + 1);
        refuse_undo(*writes - savepoints[position].writes)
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
