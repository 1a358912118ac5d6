//! The transaction that the sinks of one pipeline into one database share.
//!
//! A range is first tried in bulk: rows that cannot go straight into their table are staged, and
//! applied at the commit. If that is refused, the next try goes row by row, to find which.

use noetl_connect::is_refusal;
use noetl_core::{Error, Result};
use tokio::sync::Mutex;

use super::statements::{RETURNING_ROWS, Staged, part};
use crate::{names::list, wire::Connection};

pub(super) const UNIQUE_VIOLATION: &str = "23505";

/// These are local, since a pooler would pass them on to other clients. A writer that hangs must not
/// keep its successor from the marker for ever.
const BEGIN: &str = "BEGIN; SET LOCAL TimeZone = 'UTC'; SET LOCAL IntervalStyle = postgres; \
    SET LOCAL extra_float_digits = 3; SET LOCAL idle_in_transaction_session_timeout = '2min'";

/// It is taken out while it is used, so that a failed or cancelled write leaves nothing behind.
#[derive(Default)]
pub(crate) struct Session(pub(super) Mutex<Kept>);

#[derive(Default)]
pub(super) struct Kept {
    pub(super) transaction: Option<Transaction>,
    /// Why the last commit in bulk was refused.
    pub(super) refusal: Option<Error>,
}

pub(super) struct Transaction {
    pub(super) connection: Connection,
    pub(super) is_open: bool,
    /// If this try goes row by row: why the last was refused.
    pub(super) refusal: Option<Error>,
    pub(super) staged: Vec<Staged>,
}

impl Transaction {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, is_open: false, refusal: None, staged: Vec::new() }
    }

    pub(super) async fn begin(&mut self, refusal: Option<Error>) -> Result<()> {
        // A deferred constraint would refuse the whole commit.
        let at_once = if refusal.is_some() { "; SET CONSTRAINTS ALL IMMEDIATE" } else { "" };
        self.connection.run(&format!("{BEGIN}{at_once}")).await?;
        (self.is_open, self.refusal) = (true, refusal);
        Ok(())
    }

    pub(super) async fn apply_staged(&mut self) -> Result<()> {
        let (linked, apart): (Vec<_>, Vec<_>) = std::mem::take(&mut self.staged)
            .into_iter()
            .partition(|staged| staged.to.constraints.depend_on_order());
        let mut statements = Vec::new();
        apart.iter().for_each(|staged| staged.add_own_statements(&mut statements));
        if !statements.is_empty() {
            self.connection.run(&statements.join("; ")).await?;
        }
        if linked.is_empty() {
            return Ok(());
        }
        let together = |reinserts: bool| {
            let mut parts = Vec::new();
            for staged in &linked {
                staged
                    .add_statements(reinserts && !staged.to.constraints.acts_on_delete, &mut parts);
            }
            as_one(parts)
        };
        match self.connection.run(&format!("SAVEPOINT linked; {}", together(false))).await {
            Err(error) if error.sqlstate() == Some(UNIQUE_VIOLATION) => {}
            applied => return applied.map(drop),
        }
        // A row may be taking a unique value that another has yet to give up.
        self.connection.recover("ROLLBACK TO linked").await?;
        for staged in linked.iter().filter(|staged| staged.to.constraints.acts_on_delete) {
            for sql in staged.to.constraints.unique.iter().flat_map(|unique| staged.parking(unique))
            {
                self.connection.run(&sql).await?;
            }
        }
        self.connection.run(&together(true)).await.map(drop)
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        self.connection.run("COMMIT").await?;
        (self.is_open, self.refusal) = (false, None);
        Ok(())
    }

    /// Going row by row, a row may be refused just for coming before another. The cause is then the
    /// one that the whole range was refused for.
    pub(super) fn cause(&self, error: Error) -> Error {
        let is_other =
            |whole: &&Error| is_refusal(&error) && !error.message().contains(whole.message());
        let is_of_order =
            error.sqlstate().is_some_and(|state| [UNIQUE_VIOLATION, "23503"].contains(&state));
        self.refusal.as_ref().filter(is_other).filter(|_| is_of_order).cloned().unwrap_or(error)
    }
}

/// One statement that runs these in turn. Foreign keys are checked only at its end.
fn as_one(statements: Vec<String>) -> String {
    let counts =
        (0..statements.len()).map(|number| format!("(SELECT count(*) FROM {})", part(number)));
    let parts = statements.iter().enumerate().map(|(number, sql)| {
        let returning = if sql.ends_with(RETURNING_ROWS) { "" } else { " RETURNING 1" };
        format!("{} AS ({sql}{returning})", part(number))
    });
    format!("WITH {} SELECT ARRAY[{}]", list(parts), list(counts))
}
