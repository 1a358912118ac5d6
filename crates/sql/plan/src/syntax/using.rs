//! Joins with USING or NATURAL: what the merged column is called, and each side's own.

use std::collections::HashMap;

use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, Join, JoinConstraint, JoinOperator, ObjectName, Query, Select,
    SelectItem, SelectItemQualifiedWildcardKind, SetExpr, TableFactor, TableWithJoins,
    WildcardAdditionalOptions,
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

/// `*` has the columns of USING first, where DataFusion leaves them in their place. That takes
/// knowing which tables have them, so a later join may merge only what an earlier one has.
pub(super) fn lead_with_merged(select: &mut Select) {
    let [from] = &select.from[..] else { return };
    let is_star = |item: &SelectItem| matches!(item, SelectItem::Wildcard(options) if options.opt_exclude.is_none());
    let (Some(star), Some(first)) =
        (select.projection.iter().position(is_star), table_name(&from.relation))
    else {
        return;
    };
    let (mut merged, mut tables) = (Vec::<String>::new(), vec![(first, Vec::new())]);
    for join in &from.joins {
        let own = match shape(join) {
            Some((JoinConstraint::Using(columns), ..)) => {
                Vec::from_iter(columns.iter().map(last_part))
            }
            Some((JoinConstraint::Natural, ..)) => return,
            _ => Vec::new(),
        };
        if tables.len() == 1 {
            (tables[0].1, merged) = (own.clone(), own.clone());
        }
        let Some(table) =
            table_name(&join.relation).filter(|_| own.iter().all(|column| merged.contains(column)))
        else {
            return;
        };
        merged.retain(|column| !own.contains(column));
        merged.splice(..0, own.clone());
        tables.push((table, own));
    }
    if merged.is_empty() {
        return;
    }
    let quoted = |name: &String| Ident::with_quote('"', name);
    let mut items = Vec::from_iter(
        merged.iter().map(|name| SelectItem::UnnamedExpr(Expr::Identifier(quoted(name)))),
    );
    for (table, own) in tables {
        let excluded = Vec::from_iter(own.iter().map(|name| ObjectName::from(vec![quoted(name)])));
        let opt_exclude = (!own.is_empty()).then_some(ExcludeSelectItem::Multiple(excluded));
        let table = SelectItemQualifiedWildcardKind::ObjectName(vec![table.clone()].into());
        items.push(SelectItem::QualifiedWildcard(
            table,
            WildcardAdditionalOptions { opt_exclude, ..Default::default() },
        ));
    }
    select.projection.splice(star..=star, items);
}

/// DataFusion finds the table of `t.*` only by all the parts that FROM gives its name.
pub(super) fn qualify_stars(select: &mut Select) {
    let mut lists = Vec::from_iter(&select.from);
    let mut names = Vec::new();
    while let Some(from) = lists.pop() {
        lists.extend(nested(from));
        for table in from.joins.iter().map(|join| &join.relation).chain([&from.relation]) {
            match table {
                TableFactor::Table { name, alias: None, .. } => names.push(name.clone()),
                _ => names.extend(table_name(table).map(|alias| vec![alias.clone()].into())),
            }
        }
    }
    for item in &mut select.projection {
        if let SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(given), _) =
            item
            && let [only] =
                Vec::from_iter(names.iter().filter(|name| last_part(name) == last_part(given)))[..]
        {
            *given = only.clone();
        }
    }
}

/// The name of each table, and whether an outer join may pad it with NULLs.
pub(super) fn tables_of(from: &TableWithJoins) -> Vec<(String, bool)> {
    let of = |table: &TableFactor| match table {
        TableFactor::NestedJoin { table_with_joins, .. } => tables_of(table_with_joins),
        _ => Vec::from_iter(table_name(table).map(|name| (folded(name), false))),
    };
    let mut tables = of(&from.relation);
    for join in &from.joins {
        let (pads_left, pads_right) =
            shape(join).map_or((false, false), |shape| (shape.1, shape.2));
        tables.iter_mut().for_each(|table| table.1 |= pads_left);
        tables.extend(
            of(&join.relation).into_iter().map(|(name, is_padded)| (name, is_padded || pads_right)),
        );
    }
    tables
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
