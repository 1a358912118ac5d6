//! One visitor for every pass over a syntax tree. Each visitor type costs much compile time.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Query, Select, TableFactor, VisitMut, VisitorMut};
use noetl_core::{Error, Result};

/// A part is visited after its own parts. A query and a select are announced before them too.
pub enum Part<'a> {
    QueryStart(&'a mut Query),
    Query(&'a mut Query),
    SelectStart(&'a mut Select),
    Select(&'a mut Select),
    Table(&'a mut TableFactor),
    Expr(&'a mut Expr),
}

type Visit<'a> = &'a mut dyn FnMut(Part<'_>) -> Result<()>;

pub fn walk(tree: &mut impl VisitMut, visit: Visit<'_>) -> Result<()> {
    tree.visit(&mut Walker(visit)).break_value().map_or(Ok(()), Err)
}

struct Walker<'a>(Visit<'a>);

impl Walker<'_> {
    fn show(&mut self, part: Part<'_>) -> ControlFlow<Error> {
        self.0(part).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

impl VisitorMut for Walker<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.show(Part::QueryStart(query))
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.show(Part::Query(query))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        self.show(Part::SelectStart(select))
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        self.show(Part::Select(select))
    }

    fn post_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        self.show(Part::Table(table))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.show(Part::Expr(expr))
    }
}
