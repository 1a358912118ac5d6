//! ORDER BY and its neighbours.

use datafusion::sql::sqlparser::ast::{
    Distinct, ExcludeSelectItem, Expr, Function, Ident, LimitClause, OrderByExpr, OrderByKind,
    Query, Select, SelectItem, SetExpr, WindowType,
};
use noetl_core::{Error, Result};

use super::{
    implicit::ImplicitNames,
    names::{folded, item_name, suffixed},
    template::{alias, derived, expr_like, query_like, unsupported},
};

pub(super) fn fetch_as_limit(query: &mut Query) -> Result<()> {
    let Some(fetch) = query.fetch.take() else { return Ok(()) };
    if fetch.percent {
        return Err(unsupported("FETCH with PERCENT"));
    }
    let offset = match query.limit_clause.take() {
        Some(LimitClause::LimitOffset { limit: None, offset, .. }) => offset,
        Some(_) => return Err(Error::invalid("a query takes LIMIT or FETCH, not both")),
        None => None,
    };
    let mut limit = Some(fetch.quantity.map_or_else(|| expr_like("1", &[], None), Ok)?);
    if let Some(count) = limit.take_if(|_| fetch.with_ties) {
        let skipped = offset.as_ref().map(|offset| offset.value.clone());
        keep_ties(
            query,
            skipped.map_or(Ok(count.clone()), |skipped| {
                expr_like("($0) + ($1)", &[skipped, count], None)
            })?,
        )?;
    }
    query.limit_clause = Some(LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
    Ok(())
}

/// Keeps the rows whose rank in the query's order is at most `last`.
fn keep_ties(query: &mut Query, last: Expr) -> Result<()> {
    if !matches!(query.body.as_ref(), SetExpr::Select(select) if select.distinct.is_none()) {
        let mut inner = query_like("SELECT 1", &[], None)?;
        std::mem::swap(&mut inner.body, &mut query.body);
        let rows = derived(inner, alias(Ident::new("ranked"), []), false);
        query.body = query_like("SELECT * FROM source", &[], Some(&rows))?.body;
    }
    let Some((select, keys)) = parts(query) else {
        return Err(Error::invalid("WITH TIES needs an ORDER BY").with_sqlstate("42601"));
    };
    let mut order_by = keys.clone();
    for key in order_by.iter_mut().filter(|key| is_output(&key.expr, &select.projection)) {
        let is_named = |item: &&SelectItem| matches!(&key.expr, Expr::Identifier(name) if item_name(item) == Some(folded(name)));
        let meant = at_position(&key.expr, &select.projection)
            .or_else(|| item_expr(select.projection.iter().find(is_named)?));
        key.expr = meant
            .ok_or_else(|| unsupported("WITH TIES by the position of a column of `*`"))?
            .clone();
    }
    let mut rank = expr_like("rank() OVER ()", &[], None)?;
    if let Expr::Function(Function { over: Some(WindowType::WindowSpec(window)), .. }) = &mut rank {
        window.order_by = order_by;
    }
    select.qualify = Some(expr_like("$0 <= $1", &[rank, last], None)?);
    Ok(())
}

fn item_expr(item: &SelectItem) -> Option<&Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    }
}

fn as_position(expr: &Expr) -> Option<usize> {
    let Expr::Value(value) = expr else { return None };
    value.to_string().parse().ok()
}

/// If `expr` is a position in the select list, with no `*` before it: what stands there.
pub(super) fn at_position<'a>(expr: &Expr, items: &'a [SelectItem]) -> Option<&'a Expr> {
    let exprs: Option<Vec<_>> = items.get(..as_position(expr)?)?.iter().map(item_expr).collect();
    exprs?.pop()
}

fn is_output(expr: &Expr, items: &[SelectItem]) -> bool {
    let is_named = |name| items.iter().any(|item| item_name(item) == Some(folded(name)));
    as_position(expr).is_some() || matches!(expr, Expr::Identifier(name) if is_named(name))
}

fn parts(query: &mut Query) -> Option<(&mut Select, &mut Vec<OrderByExpr>)> {
    match (query.body.as_mut(), &mut query.order_by.as_mut()?.kind) {
        (SetExpr::Select(select), OrderByKind::Expressions(keys)) => Some((select, keys)),
        _ => None,
    }
}

/// DataFusion resolves ORDER BY against the select list and the input at once, and mixes the two
/// up. Here each key becomes a column of the select list, if need be of an inner query's.
pub(super) fn resolve_order(query: &mut Query) -> Result<()> {
    let Some((select, keys)) = parts(query) else { return Ok(()) };
    let implicit = ImplicitNames::of(select)?;
    let items = &mut select.projection;
    for key in keys.iter_mut().filter(|key| !is_output(&key.expr, items)) {
        implicit.expand(&mut key.expr)?;
    }
    if let Some(Distinct::On(on)) = &mut select.distinct {
        for expr in on.iter_mut().chain(keys.iter_mut().map(|key| &mut key.expr)) {
            *expr = at_position(expr, items).unwrap_or(expr).clone();
        }
        return Ok(());
    }
    for key in keys.iter_mut().filter(|key| !is_output(&key.expr, items)) {
        if let Some(at) = items.iter().map_while(item_expr).position(|expr| *expr == key.expr) {
            key.expr = expr_like(&(at + 1).to_string(), &[], None)?;
        }
    }
    let is_aliased = |name: &Ident| {
        let same = |item: &SelectItem| item_name(item) == Some(folded(name));
        items.iter().any(|item| matches!(item, SelectItem::ExprWithAlias { .. }) && same(item))
    };
    let is_safe = |key: &OrderByExpr| match &key.expr {
        Expr::Identifier(_) | Expr::Value(_) => true,
        Expr::CompoundIdentifier(path) => !path.last().is_some_and(is_aliased),
        _ => false,
    };
    if select.distinct == Some(Distinct::Distinct) || keys.iter().all(is_safe) {
        return Ok(());
    }
    let (width, mut hidden) = (items.len(), Vec::new());
    for key in keys {
        if !is_output(&key.expr, &items[..width]) {
            let alias = Ident::with_quote('"', suffixed("sort", items.len()));
            let expr = std::mem::replace(&mut key.expr, Expr::Identifier(alias.clone()));
            hidden.push(alias.clone());
            items.push(SelectItem::ExprWithAlias { expr, alias });
        }
    }
    let mut inner = query_like("SELECT 1", &[], None)?;
    std::mem::swap(&mut inner.body, &mut query.body);
    let rows = derived(inner, alias(Ident::new("sorted"), []), false);
    query.body = query_like("SELECT * FROM source", &[], Some(&rows))?.body;
    if let SetExpr::Select(outer) = query.body.as_mut()
        && let [SelectItem::Wildcard(options)] = outer.projection.as_mut_slice()
    {
        let hidden = hidden.into_iter().map(|name| vec![name].into()).collect();
        options.opt_exclude = Some(ExcludeSelectItem::Multiple(hidden));
    }
    Ok(())
}

/// `ARRAY(subquery)` is `array_agg` in the subquery's order, and empty if it has no rows.
pub(super) fn array_of_rows(query: Box<Query>) -> Result<Expr> {
    let rows = derived(query, alias(Ident::new("elements"), [Ident::new("element")]), false);
    let template = "(SELECT coalesce(array_agg(element), '{}') AS \"array\" FROM source)";
    expr_like(template, &[], Some(&rows))
}
