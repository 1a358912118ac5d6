//! Keeps each side's own column within reach after an outer join with USING or NATURAL.

use datafusion::sql::sqlparser::ast::{
    Expr, JoinConstraint, JoinOperator, Query, SetExpr, TableFactor, TableWithJoins,
};
use noetl_core::Result;

use super::{
    names::{folded, last_part},
    template::expr_like,
    walk::{Part, walk},
};
use crate::functions::UNMERGED;

/// A column of an outer join's USING list, as far as the syntax tells.
struct Merged {
    /// Absent for NATURAL, which may merge any column.
    column: Option<String>,
    /// The name of the join's right side.
    right: Option<String>,
    pads_left: bool,
    pads_right: bool,
}

impl Merged {
    fn hides(&self, table: &str, column: &str) -> bool {
        self.column.as_ref().is_none_or(|merged| merged == column)
            && match &self.right {
                Some(right) if right == table => self.pads_right,
                Some(_) => self.pads_left,
                None => true,
            }
    }
}

/// After `a LEFT JOIN b USING (k)`, `k` and `b.k` differ, but DataFusion cannot tell them apart.
pub(super) fn mark_unmerged(query: &mut Query) -> Result<()> {
    let mut merged = Vec::new();
    merged_in_body(&query.body, &mut merged);
    if merged.is_empty() {
        return Ok(());
    }
    walk(query, &mut |part| {
        if let Part::Expr(expr) = part
            && let Expr::CompoundIdentifier(path) = &expr
            && let [.., table, column] = path.as_slice()
            && merged.iter().any(|merged| merged.hides(&folded(table), &folded(column)))
        {
            *expr = expr_like(&format!("{UNMERGED}($0)"), std::slice::from_ref(expr), None)?;
        }
        Ok(())
    })
}

fn merged_in_body(body: &SetExpr, merged: &mut Vec<Merged>) {
    match body {
        SetExpr::Select(select) => select.from.iter().for_each(|from| merged_in_from(from, merged)),
        SetExpr::SetOperation { left, right, .. } => {
            merged_in_body(left, merged);
            merged_in_body(right, merged);
        }
        _ => {}
    }
}

fn merged_in_from(from: &TableWithJoins, merged: &mut Vec<Merged>) {
    for table in from.joins.iter().map(|join| &join.relation).chain([&from.relation]) {
        if let TableFactor::NestedJoin { table_with_joins, .. } = table {
            merged_in_from(table_with_joins, merged);
        }
    }
    for join in &from.joins {
        let (constraint, pads_left, pads_right) = match &join.join_operator {
            JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (on, false, true),
            JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (on, true, false),
            JoinOperator::FullOuter(on) => (on, true, true),
            _ => continue,
        };
        let right = match &join.relation {
            TableFactor::Table { alias: Some(alias), .. }
            | TableFactor::Derived { alias: Some(alias), .. } => Some(folded(&alias.name)),
            TableFactor::Table { name, .. } => Some(last_part(name)),
            _ => None,
        };
        let columns = match constraint {
            JoinConstraint::Using(columns) => columns.iter().map(last_part).map(Some).collect(),
            JoinConstraint::Natural => vec![None],
            _ => Vec::new(),
        };
        let merge = |column| Merged { column, right: right.clone(), pads_left, pads_right };
        merged.extend(columns.into_iter().map(merge));
    }
}
