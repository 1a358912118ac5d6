//! Joins with USING or NATURAL: what the merged column is called, and each side's own.

use std::collections::HashMap;

use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, Join, JoinConstraint, JoinOperator, ObjectName, Query, Select,
    SelectItem, SetExpr, TableFactor, TableWithJoins,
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
    nested(from).for_each(|inner| merged_in_from(inner, merged));
    for join in &from.joins {
        let Some((constraint, pads_left, pads_right)) = shape(join) else { continue };
        let right = table_name(&join.relation).map(folded);
        let columns = match constraint {
            JoinConstraint::Using(columns) => columns.iter().map(last_part).map(Some).collect(),
            JoinConstraint::Natural => vec![None],
            _ => Vec::new(),
        };
        let merge = |column| Merged { column, right: right.clone(), pads_left, pads_right };
        merged.extend(columns.into_iter().filter(|_| pads_left || pads_right).map(merge));
    }
}

/// For each column of a USING list, a table that has it. The importer gives every such table's
/// column the merged value.
pub(super) fn using_tables(from: &[TableWithJoins]) -> HashMap<String, Ident> {
    let mut tables = HashMap::new();
    for from in from {
        for (position, join) in from.joins.iter().enumerate().rev() {
            let left = table_name(&from.relation).filter(|_| position == 0);
            if let Some((JoinConstraint::Using(columns), ..)) = shape(join)
                && let Some(table) = left.or(table_name(&join.relation))
            {
                tables.extend(columns.iter().map(|column| (last_part(column), table.clone())));
            }
        }
    }
    tables
}

/// `*` has the columns of USING first, where DataFusion leaves them in their place.
pub(super) fn lead_with_merged(select: &mut Select) {
    let [from] = &select.from[..] else { return };
    let mut merged: Vec<ObjectName> = Vec::new();
    for join in from.joins.iter().rev() {
        if let Some((JoinConstraint::Using(columns), ..)) = shape(join) {
            let new = columns
                .iter()
                .filter(|new| merged.iter().all(|old| last_part(old) != last_part(new)));
            merged.extend(Vec::from_iter(new.cloned()));
        }
    }
    let is_plain_star = |item: &SelectItem| matches!(item, SelectItem::Wildcard(options) if options.opt_exclude.is_none());
    let Some(star) =
        select.projection.iter().position(is_plain_star).filter(|_| !merged.is_empty())
    else {
        return;
    };
    let column = |name: &ObjectName| {
        SelectItem::UnnamedExpr(Expr::Identifier(Ident::with_quote('"', last_part(name))))
    };
    let columns: Vec<_> = merged.iter().map(column).collect();
    if let SelectItem::Wildcard(options) = &mut select.projection[star] {
        options.opt_exclude = Some(ExcludeSelectItem::Multiple(merged));
    }
    select.projection.splice(star..star, columns);
}

fn nested(from: &TableWithJoins) -> impl Iterator<Item = &TableWithJoins> {
    let tables = from.joins.iter().map(|join| &join.relation).chain([&from.relation]);
    tables.filter_map(|table| match table {
        TableFactor::NestedJoin { table_with_joins, .. } => Some(table_with_joins.as_ref()),
        _ => None,
    })
}

/// The join's condition, and whether it pads its left and its right side with NULLs.
fn shape(join: &Join) -> Option<(&JoinConstraint, bool, bool)> {
    match &join.join_operator {
        JoinOperator::Join(on) | JoinOperator::Inner(on) => Some((on, false, false)),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => Some((on, false, true)),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => Some((on, true, false)),
        JoinOperator::FullOuter(on) => Some((on, true, true)),
        _ => None,
    }
}

pub(super) fn table_name(table: &TableFactor) -> Option<&Ident> {
    match table {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. } => Some(&alias.name),
        TableFactor::Table { name, .. } => name.0.last()?.as_ident(),
        _ => None,
    }
}
