//! Prepares `WITH RECURSIVE` for DataFusion.

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Cte, Expr, Ident, Query, Select, SelectItem, SetExpr, TableAliasColumnDef,
    TableFactor,
};
use noetl_core::Result;

use super::{
    names::{folded, item_name, last_part},
    template::{call, expr_like, query_like},
    using::table_name,
};

fn tables(select: &mut Select) -> impl Iterator<Item = &mut TableFactor> {
    select.from.iter_mut().flat_map(|from| {
        from.joins.iter_mut().map(|join| &mut join.relation).chain([&mut from.relation])
    })
}

fn is_named(table: &TableFactor, wanted: &Ident) -> bool {
    matches!(table, TableFactor::Table { name, .. } if name.0.len() == 1 && last_part(name) == folded(wanted))
}

/// The first rows and the recursive part, if each is one SELECT.
fn halves(cte: &mut Cte) -> Option<(&mut Select, &mut Select)> {
    fn select(body: &mut SetExpr) -> Option<&mut Select> {
        match body {
            SetExpr::Select(select) => Some(select),
            SetExpr::Query(query) => select(&mut query.body),
            _ => None,
        }
    }
    let SetExpr::SetOperation { left, right, .. } = cte.query.body.as_mut() else { return None };
    let (first, step) = (select(left)?, select(right)?);
    let is_recursive = tables(step).any(|table| is_named(table, &cte.alias.name));
    is_recursive.then_some((first, step))
}

/// The first rows decide the types, so a computed column must not get the scale of a literal.
pub(super) fn widen_first_rows(query: &mut Query) -> Result<()> {
    let ctes =
        query.with.iter_mut().filter(|with| with.recursive).flat_map(|with| &mut with.cte_tables);
    for (first, step) in ctes.filter_map(halves) {
        for (item, next) in first.projection.iter_mut().zip(&step.projection) {
            let (SelectItem::ExprWithAlias { expr: next, .. }, Some(name)) =
                (next, item_name(item))
            else {
                continue;
            };
            if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item
                && !matches!(next, Expr::Identifier(_) | Expr::CompoundIdentifier(_))
            {
                let expr = call("unconstrained", std::slice::from_ref(expr))?;
                *item = SelectItem::ExprWithAlias { expr, alias: Ident::with_quote('"', name) };
            }
        }
    }
    Ok(())
}

/// Takes `inner = outer.column` out of a condition, where `outer` is none of these tables.
fn take_link(condition: &mut Expr, own: &[String]) -> Option<(Expr, Expr)> {
    let is_outer = |expr: &Expr| matches!(expr, Expr::CompoundIdentifier(path) if path.len() == 2 && !own.contains(&folded(&path[0])));
    let link = match condition {
        Expr::Nested(inner) => return take_link(inner, own),
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            return take_link(left, own).or_else(|| take_link(right, own));
        }
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right }
            if is_outer(left) != is_outer(right) =>
        {
            let (inner, outer) = if is_outer(right) { (left, right) } else { (right, left) };
            ((**inner).clone(), (**outer).clone())
        }
        _ => return None,
    };
    *condition = expr_like("true", &[], None).ok()?;
    Some(link)
}

/// A recursion that starts from a value of an outer query is run once from every value, which its
/// rows carry along. The outer query's value then picks among them.
pub(super) fn uncorrelate(query: &mut Query) -> Result<()> {
    let Some(with) = query.with.as_mut().filter(|with| with.recursive) else { return Ok(()) };
    for at in (0..with.cte_tables.len()).rev() {
        let cte = &mut with.cte_tables[at];
        let (mut picked, name) = (cte.clone(), cte.alias.name.clone());
        let (all, origin) = (
            Ident::with_quote('"', format!("{} (all)", folded(&name))),
            Ident::new("noetl_origin"),
        );
        let Some((first, step)) = halves(cte) else { continue };
        let own: Option<Vec<_>> =
            tables(first).map(|table| table_name(table).map(folded)).collect();
        let names: Option<Vec<_>> = first.projection.iter().map(item_name).collect();
        let is_plain = step.projection.iter().all(|item| item_name(item).is_some());
        let (Some(own), Some(mut names), true) = (own, names, is_plain) else { continue };
        let Some((inner, outer)) =
            first.selection.as_mut().and_then(|condition| take_link(condition, &own))
        else {
            continue;
        };
        first.projection.push(SelectItem::ExprWithAlias { expr: inner, alias: origin.clone() });
        step.projection.push(SelectItem::UnnamedExpr(Expr::Identifier(origin.clone())));
        for table in tables(step).filter(|table| is_named(table, &name)) {
            if let TableFactor::Table { name: written, alias, .. } = table {
                alias.get_or_insert_with(|| super::template::alias(name.clone(), []));
                *written = vec![all.clone()].into();
            }
        }
        names.splice(
            ..cte.alias.columns.len().min(names.len()),
            cte.alias.columns.iter().map(|column| folded(&column.name)),
        );
        let columns = names.into_iter().map(|name| Ident::with_quote('"', name));
        cte.alias.name = all.clone();
        cte.alias.columns = columns
            .clone()
            .chain([origin])
            .map(|name| TableAliasColumnDef { name, data_type: None })
            .collect();
        picked.query = query_like("SELECT 1 FROM source WHERE noetl_origin = $0", &[outer], None)?;
        if let SetExpr::Select(select) = picked.query.body.as_mut() {
            select.projection =
                columns.map(|name| SelectItem::UnnamedExpr(Expr::Identifier(name))).collect();
            if let Some(TableFactor::Table { name, .. }) = tables(select).next() {
                *name = vec![all].into();
            }
        }
        with.cte_tables.insert(at + 1, picked);
    }
    Ok(())
}
