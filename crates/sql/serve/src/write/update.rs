//! UPDATE and DELETE, each as a query for the rows that it changes.

use datafusion::sql::sqlparser::ast::{
    Assignment, AssignmentTarget, BinaryOperator, Delete, DoUpdate, Expr, Query, Update,
    UpdateTableFromKind,
};
use noetl_core::Result;
use noetl_types::Type;

use super::{
    Changes,
    matching::{self, qualified},
    target::{GIVEN, TARGET, Target},
    unique,
};
use crate::{
    query::{Batch, suggest},
    sql::{self, is_default_keyword, quoted, unsupported},
};

/// The columns that a statement sets, with their new values.
pub(super) struct Assignments {
    pub columns: Vec<usize>,
    pub values: Vec<Expr>,
}

impl Assignments {
    pub(super) fn new(target: &Target, assignments: &[Assignment]) -> Result<Self> {
        let (mut names, mut values) = (Vec::new(), Vec::new());
        let mut subscript = None;
        for assignment in assignments {
            match (&assignment.target, &assignment.value) {
                (AssignmentTarget::ColumnName(name), index)
                    if sql::last_part(name) == sql::SUBSCRIPT =>
                {
                    subscript = Some(index.clone())
                }
                (AssignmentTarget::ColumnName(name), value) => {
                    names.push(sql::last_part(name));
                    let old = || qualified(&target.alias, &sql::last_part(name));
                    let with_element =
                        |index| noetl_plan::call("set_subscript", &[old(), index, value.clone()]);
                    values.push(subscript.take().map_or_else(|| Ok(value.clone()), with_element)?);
                }
                (AssignmentTarget::Tuple(several), Expr::Tuple(row))
                    if several.len() == row.len() =>
                {
                    names.extend(several.iter().map(sql::last_part));
                    values.extend(row.iter().cloned());
                }
                _ => return Err(unsupported("setting several columns from anything but a list")),
            }
        }
        let columns = target.stored.listed_columns(&names)?;
        for (value, &column) in values.iter_mut().zip(&columns) {
            if is_default_keyword(value) {
                *value = target.default_expr(column)?;
            } else {
                super::rules::check_not_generated(&target.stored, column)?;
            }
        }
        Ok(Self { columns, values })
    }

    fn moves_rows(&self, target: &Target) -> bool {
        self.columns.iter().any(|column| target.stored.key.contains(column))
    }
}

/// The query for the rows that a DELETE removes. With none, that is all of them.
pub(super) fn deleted(target: &mut Target, delete: Option<&Delete>) -> Result<Box<Query>> {
    if delete.is_some_and(|delete| delete.limit.is_some() || !delete.order_by.is_empty()) {
        return Err(unsupported("DELETE with ORDER BY or LIMIT"));
    }
    target.provide_stored()?;
    let others = delete.and_then(|delete| delete.using.as_deref()).unwrap_or_default();
    matching::query(target, others, delete.and_then(|delete| delete.selection.clone()), &[])
}

pub(super) async fn delete(target: &mut Target<'_>, delete: Option<&Delete>) -> Result<Changes> {
    target.check_changeable()?;
    let query = deleted(target, delete)?;
    let (server, mut changes) = (target.scope.server, Changes::default());
    matching::for_each(target, query, |old| changes.deleted.push(server, old)).await?;
    Ok(changes)
}

fn updated(target: &mut Target, update: &Update) -> Result<(Assignments, Box<Query>)> {
    if update.limit.is_some() || !update.order_by.is_empty() {
        return Err(unsupported("UPDATE with ORDER BY or LIMIT"));
    }
    target.provide_stored()?;
    let others = match &update.from {
        Some(UpdateTableFromKind::AfterSet(from) | UpdateTableFromKind::BeforeSet(from)) => {
            &from[..]
        }
        None => &[],
    };
    let assignments = Assignments::new(target, &update.assignments)?;
    let query = matching::query(target, others, update.selection.clone(), &assignments.values)?;
    Ok((assignments, query))
}

/// Types the parameters that stand for whole values. It answers with a query for the rest.
pub(super) fn suggest_types(
    target: &mut Target,
    update: &Update,
    types: &mut [Option<Type>],
) -> Result<Box<Query>> {
    let (assignments, query) = updated(target, update)?;
    for (value, &column) in assignments.values.iter().zip(&assignments.columns) {
        suggest(types, value, &target.stored.types[column]);
    }
    Ok(query)
}

pub(super) async fn update(target: &mut Target<'_>, update: &Update) -> Result<Changes> {
    let (assignments, query) = updated(target, update)?;
    let mut changes = Changes::default();
    apply(target, &assignments, query, assignments.moves_rows(target), &mut changes).await?;
    check_moves(target, changes).await
}

/// A row may move to a key that another leaves, but never onto one that stays.
pub(super) async fn check_moves(target: &Target<'_>, changes: Changes) -> Result<Changes> {
    if changes.deleted.rows() > 0 {
        unique::check(target, &changes).await?;
    }
    Ok(changes)
}

/// Adds the updates of `INSERT … ON CONFLICT DO UPDATE`.
pub(super) async fn on_conflict(
    target: &mut Target<'_>,
    arbiter: &[usize],
    existing: Vec<Batch>,
    excluded: Batch,
    action: &DoUpdate,
    changes: &mut Changes,
) -> Result<()> {
    let stored = target.stored.clone();
    target.provide_rows(TARGET, stored.arrow.clone(), existing)?;
    target.provide_rows(GIVEN, stored.arrow.clone(), [excluded])?;
    let binary =
        |left, op, right| Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) };
    let same_key = arbiter.iter().map(|&column| &stored.columns[column].name).map(|name| {
        binary(qualified(&target.alias, name), BinaryOperator::Eq, qualified("excluded", name))
    });
    let own = action.selection.clone().map(|condition| Expr::Nested(Box::new(condition)));
    let condition = same_key.chain(own).reduce(|a, b| binary(a, BinaryOperator::And, b));

    let excluded = sql::parse_query(&format!("SELECT 1 FROM {} AS excluded", quoted(GIVEN)))?;
    let others = excluded.body.as_select().map_or(&[][..], |select| &select.from);
    let assignments = Assignments::new(target, &action.assignments)?;
    let query = matching::query(target, others, condition, &assignments.values)?;
    apply(target, &assignments, query, assignments.moves_rows(target), changes).await
}

/// A row that is moved is deleted, and then written.
pub(super) async fn apply(
    target: &Target<'_>,
    assignments: &Assignments,
    query: Box<Query>,
    moves_rows: bool,
    changes: &mut Changes,
) -> Result<()> {
    target.check_changeable()?;
    let (server, stored) = (target.scope.server, &target.stored);
    let change = |mut old: Batch| {
        let values = old.columns.split_off(stored.columns.len());
        let mut new = old.clone();
        for (values, &column) in values.iter().zip(&assignments.columns) {
            new.columns[column] = target.assign(values, column)?;
        }
        if moves_rows {
            changes.deleted.push(server, old)?;
        }
        changes.written.push(server, new)
    };
    matching::for_each(target, query, change).await
}
