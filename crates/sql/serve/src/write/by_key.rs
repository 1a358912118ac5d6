//! An UPDATE or DELETE of a few keys, worked out with no plan.

use arrow::{
    array::{ArrayRef, UInt32Array},
    compute::take,
};
use datafusion::sql::sqlparser::ast::Expr;
use noetl_core::Result;
use noetl_expr::Evaluator;
use noetl_types::ColumnBuilder;

use super::{
    Changes, Write,
    keys::{KeySet, Keys},
    target::Target,
    update::Assignments,
};
use crate::{
    query::{Batch, ByKey},
    sql::constant,
};

pub(super) struct WriteByKey {
    rows: ByKey,
    /// The columns that an UPDATE sets. `None` for a DELETE.
    assignments: Option<Vec<(usize, NewValue)>>,
}

enum NewValue {
    /// One row, of the column's type.
    Constant(ArrayRef),
    Computed(Evaluator),
}

impl WriteByKey {
    /// `None` leaves the statement to the planner, which also reports what is wrong with it.
    pub(super) fn of(target: &Target, write: Write) -> Option<Self> {
        let (condition, assignments) = match write {
            Write::Update(update) if update.from.is_none() => {
                let is_plain = update.limit.is_none() && update.order_by.is_empty();
                let assignments = Assignments::new(target, &update.assignments).ok()?;
                (update.selection.as_ref().filter(|_| is_plain)?, Some(assignments))
            }
            Write::Delete(delete) if delete.using.is_none() => {
                let is_plain = delete.limit.is_none() && delete.order_by.is_empty();
                (delete.selection.as_ref().filter(|_| is_plain)?, None)
            }
            _ => return None,
        };
        let row = target.row_scope();
        let rows = row.by_key(condition)?;
        let new_value = |(column, value): (usize, Expr)| {
            // A row that moves needs a lock on its new key, which is not known yet.
            let sql_type = Some(&target.stored.types[column])
                .filter(|_| !target.stored.key.contains(&column))?;
            let Some(text) = constant(&value, sql_type, target.parameters) else {
                return Some((column, NewValue::Computed(row.evaluator(&value)?)));
            };
            let mut builder = ColumnBuilder::new(sql_type, 1);
            match text {
                Some(text) => builder.push_text(&text).ok()?,
                None => builder.push_null(),
            }
            Some((column, NewValue::Constant(target.assign(&builder.finish(), column).ok()?)))
        };
        let assignments = match assignments {
            Some(Assignments { columns, values }) => {
                Some(columns.into_iter().zip(values).map(new_value).collect::<Option<_>>()?)
            }
            None => None,
        };
        Some(Self { rows, assignments })
    }

    pub(super) fn keys(&self, target: &Target) -> Result<KeySet> {
        let keys = Batch { columns: self.rows.keys.clone(), rows: self.rows.keys[0].len() };
        Ok(Keys::new(&target.stored).encode(&keys)?.iter().map(Box::from).collect())
    }

    /// `wanted` is what [`Self::keys`] gave.
    pub(super) async fn changes(&self, target: &Target<'_>, wanted: &KeySet) -> Result<Changes> {
        target.check_changeable()?;
        let (keys, mut deleted, mut written) = (Keys::new(&target.stored), Vec::new(), Vec::new());
        for found in target.with_keys(self.rows.keys.clone()).await? {
            let old = self.rows.keep(keys.retain(&found, |key| wanted.contains(key))?)?;
            let Some(assignments) = self.assignments.as_ref().filter(|_| old.rows > 0) else {
                deleted.extend(Some(old).filter(|old| old.rows > 0));
                continue;
            };
            let mut new = old.clone();
            for (column, value) in assignments {
                new.columns[*column] = match value {
                    NewValue::Constant(one) => {
                        take(one, &UInt32Array::from_value(0, old.rows), None)?
                    }
                    NewValue::Computed(evaluator) => {
                        target.assign(&evaluator.evaluate(&old.columns, old.rows)?, *column)?
                    }
                };
            }
            written.push(new);
        }
        Ok(Changes { deleted: deleted.into(), written: written.into(), ..Changes::default() })
    }
}
