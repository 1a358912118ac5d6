//! Decides what a capture does about a table that is not as it was.

use noetl_connect::{CapturedTable, OnSchemaChange};
use noetl_core::{Error, Result};

use crate::{Database, Description, Finding, SourceColumn, Stage, assembler::Table, cannot_follow};

/// By its exact name, or else in any case.
pub(crate) fn find<'a>(columns: &'a [SourceColumn], name: &str) -> Option<&'a SourceColumn> {
    let loosely = || columns.iter().find(|column| column.name.eq_ignore_ascii_case(name));
    columns.iter().find(|column| column.name == name).or_else(loosely)
}

fn is_subset(some: &[String], all: &[String]) -> bool {
    some.iter().all(|column| all.contains(column))
}

pub fn is_same_key(a: &[String], b: &[String]) -> bool {
    a.len() == b.len() && is_subset(a, b)
}

/// Whether the table's rows are still told apart, and deleted, as its plan takes them to be.
fn keeps_key(captured: &CapturedTable, now: &Description) -> bool {
    let planned = &captured.planned.key;
    let is_unique = !now.key.is_empty() && is_subset(&now.key, planned);
    match now.whole_rows {
        true => captured.counts_rows || planned.is_empty() || is_unique,
        false => !captured.needs_whole_rows && is_same_key(&now.key, planned),
    }
}

pub(crate) enum Verdict {
    GoesOn,
    /// It can take no more changes, and waits to be replaced by a table with the new columns.
    Waits,
}

impl<D: Database> Table<D> {
    /// An error means that it cannot go on at all.
    pub(crate) fn judge(&mut self, now: &Description, finding: Finding) -> Result<Verdict> {
        let CapturedTable { on_schema_change, planned, is_inferred, .. } = &self.captured;
        let (follows, discovered) = (*on_schema_change == OnSchemaChange::Follow, now.discovered());
        self.is_outdated = follows && *is_inferred && discovered != *planned;
        let only_grew = planned.columns.iter().all(|column| discovered.columns.contains(column))
            && keeps_key(&self.captured, now);
        if self.is_outdated && !only_grew {
            return Ok(Verdict::Waits);
        }
        let retyped = self.check_columns(&now.source_columns())?;
        if !keeps_key(&self.captured, now) {
            return Err(cannot_follow("the captured table's key or replica identity changed"));
        }
        match (finding, retyped) {
            (Finding::Lost(error), _) if !follows => return Err(error),
            (Finding::Lost(_), _) => {
                self.copy_again("it was replaced, or not all its changes were logged")
            }
            (_, Some(column)) if !follows => {
                return Err(cannot_follow(format!("column `{column}` was given another type")));
            }
            (_, Some(column)) => {
                self.copy_again(&format!("its column `{column}` has another type"))
            }
            (Finding::Rewritten(reason), None) => self.copy_again(&reason),
            (Finding::Nothing, None) => {}
        }
        Ok(Verdict::GoesOn)
    }

    /// Returns a column that it takes, and that has another type than when it was copied.
    fn check_columns(&mut self, now: &[SourceColumn]) -> Result<Option<String>> {
        let (CapturedTable { columns: wanted, step, .. }, then) =
            (&self.captured, &self.state.columns);
        if let Some(column) = wanted.iter().find(|name| find(now, name).is_none()) {
            let change = "is not in the captured table, or was dropped or renamed";
            return Err(cannot_follow(format!("column `{column}` {change}")));
        }
        if then.is_empty() || self.state.stage == Stage::Unread && !self.state.is_shown {
            return Ok(None);
        }
        let missing_from = |all: &[SourceColumn], column: &&SourceColumn| !all.contains(column);
        let new = now.iter().find(|column| missing_from(then, column));
        match (self.captured.on_schema_change, new.or(then.iter().find(|c| missing_from(now, c)))) {
            (OnSchemaChange::Fail, Some(SourceColumn { name, .. })) => {
                return Err(Error::failed(format!(
                    "column `{name}` of {} was added, dropped or given another type, and the source \
                     has `on_schema_change: fail`; `noetl refresh` copies the table as it is now",
                    self.options
                )));
            }
            (OnSchemaChange::Ignore, _) => {
                for SourceColumn { name, .. } in
                    now.iter().filter(|c| find(then, &c.name).is_none())
                {
                    tracing::warn!(
                        step,
                        "table {} has the new column `{name}`, which is left out",
                        self.options
                    );
                }
            }
            _ => {}
        }
        let is_retyped = |name: &&String| {
            find(then, name).map(|c| &c.family) != find(now, name).map(|c| &c.family)
        };
        Ok(wanted.iter().find(is_retyped).cloned())
    }
}
