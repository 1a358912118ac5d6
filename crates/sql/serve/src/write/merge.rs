//! MERGE, as one query for each `WHEN`. All read the table as it was before the statement.

use std::ops::ControlFlow::{Break, Continue};

use datafusion::sql::sqlparser::ast::{
    Expr, GroupByExpr, Merge, MergeAction, MergeClauseKind, MergeInsertKind, Query, TableWithJoins,
    Value, visit_expressions,
};
use noetl_core::{Error, Result};
use noetl_plan::{VOLATILE, expr_like, last_part};

use super::{
    Changes, insert,
    matching::{self, qualified},
    target::{TARGET, Target},
    unique,
    update::{self, Assignments},
};
use crate::sql::{self, is_default_keyword, quoted, unsupported};

pub(super) enum Action {
    Update(Assignments),
    Delete,
    /// The columns that the query fills.
    Insert(Vec<usize>),
}

/// An action, and the query for its rows.
type When = (Action, Box<Query>);

fn source(merge: &Merge) -> [TableWithJoins; 1] {
    [TableWithJoins { relation: merge.source.clone(), joins: Vec::new() }]
}

/// Each `WHEN` would see other values, so a row could get two actions, or none.
fn refuse_volatile(target: &Target<'_>, merge: &Merge) -> Result<()> {
    if merge.clauses.len() == 1 {
        return Ok(());
    }
    let conditions = merge.clauses.iter().filter_map(|own| own.predicate.clone());
    let mut read = sql::select_from_template("SELECT 1", |select| {
        select.projection =
            conditions.zip(0..).map(|(own, at)| sql::select_item(own, at)).collect();
        (select.from, select.selection) = (source(merge).to_vec(), Some((*merge.on).clone()));
    })?;
    target.scope.expand(&mut read)?;
    let found = visit_expressions(&read, |expr| match expr {
        Expr::Function(call) if VOLATILE.contains(&last_part(&call.name).as_str()) => {
            Break(call.name.to_string())
        }
        _ => Continue(()),
    });
    match found {
        Break(name) => Err(unsupported(format!(
            "{name}() in the source or a condition of a MERGE with several WHEN clauses"
        ))),
        Continue(()) => Ok(()),
    }
}

/// Each `WHEN`, and the condition under which any changes a matched row.
pub(super) fn actions(target: &mut Target<'_>, merge: &Merge) -> Result<(Vec<When>, Expr)> {
    if merge.output.is_some() {
        return Err(unsupported("MERGE with RETURNING"));
    }
    refuse_volatile(target, merge)?;
    target.provide_stored()?;
    let (on, source, truth) =
        ((*merge.on).clone(), source(merge), |value| Expr::value(Value::Boolean(value)));
    let matches = format!("SELECT 1 FROM {} AS {}", quoted(TARGET), quoted(&target.alias));
    let subquery =
        sql::select_from_template(&matches, |select| select.selection = Some(on.clone()))?;
    // For rows with no match and with one: when they apply, and when an earlier WHEN takes them.
    let mut sides = [(Expr::Exists { subquery, negated: true }, truth(false)), (on, truth(false))];
    let mut actions = Vec::new();
    for clause in &merge.clauses {
        if clause.clause_kind == MergeClauseKind::NotMatchedBySource {
            return Err(unsupported("WHEN NOT MATCHED BY SOURCE"));
        }
        let (applies, taken) =
            &mut sides[usize::from(clause.clause_kind == MergeClauseKind::Matched)];
        let terms =
            [applies.clone(), taken.clone(), clause.predicate.clone().unwrap_or(truth(true))];
        let condition = Some(expr_like("($0) AND ($1) IS NOT TRUE AND ($2)", &terms, None)?);
        *taken = expr_like("$1 OR ($2)", &terms, None)?;
        actions.push(match &clause.action {
            MergeAction::Delete { .. } => {
                (Action::Delete, matching::query(target, &source, condition, &[])?)
            }
            MergeAction::Update(set)
                if set.update_predicate.is_none() && set.delete_predicate.is_none() =>
            {
                let assignments = Assignments::new(target, &set.assignments)?;
                let query = matching::query(target, &source, condition, &assignments.values)?;
                (Action::Update(assignments), query)
            }
            MergeAction::Insert(new) if new.insert_predicate.is_none() => {
                let MergeInsertKind::Values(values) = &new.kind else {
                    return Err(unsupported("INSERT ROW"));
                };
                let [row] = &values.rows[..] else {
                    return Err(sql::syntax_error("MERGE inserts one row at a time"));
                };
                let columns =
                    insert::filled_columns(&target.stored, &new.columns, row.content.len())?;
                let given = columns.into_iter().zip(row.content.iter().cloned());
                let (columns, values): (Vec<_>, Vec<_>) =
                    given.filter(|(_, value)| !is_default_keyword(value)).unzip();
                let query = sql::select_from_template("SELECT 1", |select| {
                    select.projection = values
                        .into_iter()
                        .enumerate()
                        .map(|(at, value)| sql::select_item(value, at))
                        .collect();
                    (select.from, select.selection) = (source.to_vec(), condition);
                })?;
                (Action::Insert(columns), query)
            }
            _ => return Err(unsupported("WHERE in an action of MERGE (write WHEN … AND)")),
        });
    }
    let [_, (on, taken)] = sides;
    Ok((actions, expr_like("($0) AND ($1)", &[on, taken], None)?))
}

pub(super) async fn merge(target: &mut Target<'_>, merge: &Merge) -> Result<Changes> {
    let (actions, is_changed) = actions(target, merge)?;
    check_matched_once(target, merge, is_changed).await?;
    let (server, mut changes) = (target.scope.server, Changes::default());
    for (action, query) in actions {
        match action {
            Action::Update(assignments) => {
                let before = changes.deleted.rows();
                update::apply(target, &assignments, query, true, &mut changes).await?;
                changes.moved += changes.deleted.rows() - before;
            }
            Action::Delete => {
                target.check_changeable()?;
                matching::for_each(target, query, |old| changes.deleted.push(server, old)).await?;
            }
            Action::Insert(columns) => {
                let given = target.scope.query(query, target.parameters).await?;
                insert::push_rows(target, &columns, given, &mut changes.written).await?;
            }
        }
    }
    unique::check(target, &changes).await.map(|()| changes)
}

async fn check_matched_once(target: &Target<'_>, merge: &Merge, is_changed: Expr) -> Result<()> {
    let template = format!(
        "SELECT 1 FROM {} AS {} HAVING count(*) > 1 LIMIT 1",
        quoted(TARGET),
        quoted(&target.alias)
    );
    let key = target
        .stored
        .key
        .iter()
        .map(|column| qualified(&target.alias, &target.stored.columns[*column].name));
    let query = sql::select_from_template(&template, |select| {
        select.from.extend(source(merge));
        (select.selection, select.group_by) =
            (Some(is_changed), GroupByExpr::Expressions(key.collect(), Vec::new()));
    })?;
    if target.collect(query).await?.1.iter().any(|batch| batch.rows > 0) {
        return Err(Error::failed(
            "MERGE cannot change a row twice: several rows of its source match one",
        )
        .with_sqlstate("21000"));
    }
    Ok(())
}
