//! Walks a statement and respells its expressions, apart from those that DataFusion reads as
//! syntax. Doing so twice changes nothing more.

use std::{collections::HashSet, mem, ops::ControlFlow};

use datafusion::sql::sqlparser::ast::*;
use noetl_core::{Error, Result};

use super::{
    error::too_deep,
    respell::{function_name, null, plain_argument, rewrite, unnest_row_function},
};

/// How deep operators and calls may nest. `AND` and `OR` do not count.
const MAX_DEPTH: usize = 200;

/// Call this after naming the output columns, since their default names come from the syntax.
pub fn rewrite_statement(statement: &mut Statement) -> Result<()> {
    respell(statement)
}

pub(super) fn respell(tree: &mut impl VisitMut) -> Result<()> {
    match tree.visit(&mut Rewriter::default()) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(error) => Err(error),
    }
}

#[derive(Default)]
struct Rewriter {
    /// Expressions still to be met that DataFusion reads as syntax, such as the 1 of `ORDER BY 1`.
    kept: HashSet<*const Expr>,
    inside_kept: Option<*const Expr>,
    depth: usize,
}

fn is_number(expr: &Expr) -> bool {
    matches!(expr, Expr::Value(ValueWithSpan { value: Value::Number(..), .. }))
}

fn nests(expr: &Expr) -> usize {
    usize::from(!matches!(
        expr,
        Expr::BinaryOp { op: BinaryOperator::And | BinaryOperator::Or, .. }
    ))
}

impl Rewriter {
    fn keep<'a>(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) {
        self.kept.extend(exprs.into_iter().map(std::ptr::from_ref));
    }

    fn keep_numbers<'a>(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) {
        self.keep(exprs.into_iter().filter(|expr| is_number(expr)));
    }

    fn keep_frame(&mut self, window: &WindowSpec) {
        let bounds =
            window.window_frame.iter().flat_map(|f| f.end_bound.iter().chain([&f.start_bound]));
        self.keep(bounds.filter_map(|bound| match bound {
            WindowFrameBound::Preceding(by) | WindowFrameBound::Following(by) => by.as_deref(),
            WindowFrameBound::CurrentRow => None,
        }));
    }
}

impl VisitorMut for Rewriter {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if let Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) = &query.order_by {
            self.keep_numbers(keys.iter().map(|key| &key.expr));
        }
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) = &query.limit_clause {
            self.keep_numbers(limit.iter().chain(offset.as_ref().map(|offset| &offset.value)));
        }
        self.keep_numbers(query.fetch.iter().flat_map(|fetch| &fetch.quantity));
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        if let GroupByExpr::Expressions(keys, _) = &select.group_by {
            self.keep_numbers(keys);
        }
        if let Some(Distinct::On(keys)) = &select.distinct {
            self.keep_numbers(keys);
        }
        for NamedWindowDefinition(_, window) in &select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = window {
                self.keep_frame(window);
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        unnest_row_function(table);
        if let TableFactor::Table { args: Some(TableFunctionArgs { args, .. }), .. }
        | TableFactor::Function { args, .. } = table
        {
            self.keep(args.iter().filter_map(plain_argument));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if self.kept.remove(&std::ptr::from_ref(expr)) {
            self.inside_kept.get_or_insert(expr);
        }
        if let Expr::Function(function) = expr {
            if let Some(WindowType::WindowSpec(window)) = &function.over {
                self.keep_frame(window);
            }
            if let FunctionArguments::List(list) = &function.args
                && matches!(function_name(&function.name).as_deref(), Some("round" | "trunc"))
            {
                self.keep_numbers(list.args.get(1).and_then(plain_argument));
            }
        }
        self.depth += nests(expr);
        if self.depth > MAX_DEPTH {
            ControlFlow::Break(too_deep())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.depth -= nests(expr);
        if self.inside_kept.is_some() {
            self.inside_kept.take_if(|kept| std::ptr::eq(*kept, expr));
            return ControlFlow::Continue(());
        }
        match rewrite(mem::replace(expr, null())) {
            Ok(rewritten) => *expr = rewritten,
            Err(error) => return ControlFlow::Break(error),
        }
        ControlFlow::Continue(())
    }
}
