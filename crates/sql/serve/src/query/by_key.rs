//! Finds one relation's rows from a condition that leaves only a few keys, with no plan.
//!
//! Expressions are typed as a query's are, and evaluated as a view's are. Whatever is not plainly of
//! this kind gives `None` and is left to DataFusion, errors included.

use std::{cell::OnceCell, ops::ControlFlow};

use arrow::array::{ArrayRef, AsArray};
use datafusion::{
    common::{DFSchema, TableReference},
    logical_expr,
    sql::sqlparser::ast::{BinaryOperator, Expr, visit_expressions},
};
use noetl_core::Result;
use noetl_expr::Evaluator;
use noetl_types::{ColumnBuilder, Type};

use super::{Batch, Scope, access::Access};
use crate::{
    catalog::Stored,
    sql::{self, Parameter, constant, folded},
};

/// This work cannot be cancelled half way, so larger expressions and more keys are planned.
const MAX_EXPRESSION_PARTS: usize = 10_000;
const MAX_KEYS: usize = 1024;

/// The rows of a relation that meet a condition.
pub(crate) struct ByKey {
    /// The key's columns.
    pub keys: Vec<ArrayRef>,
    /// `None` if the keys are all that it says.
    condition: Option<Evaluator>,
}

impl ByKey {
    /// Whether `keep` needs more than the rows' keys.
    pub(crate) fn has_condition(&self) -> bool {
        self.condition.is_some()
    }

    /// Those of the rows that meet the condition. They have the keys, and every stored column.
    pub(crate) fn keep(&self, rows: Batch) -> Result<Batch> {
        let Some(condition) = &self.condition else { return Ok(rows) };
        rows.filter(condition.evaluate(&rows.columns, rows.rows)?.as_boolean())
    }
}

/// What a statement's expressions can name: the columns of one row of one relation.
pub(crate) struct RowScope<'a> {
    scope: &'a Scope<'a>,
    stored: &'a Stored,
    /// What the statement calls the relation.
    qualifier: &'a str,
    parameters: &'a [Parameter],
    schema: OnceCell<Option<DFSchema>>,
}

impl<'a> RowScope<'a> {
    pub(crate) fn new(
        scope: &'a Scope<'a>,
        stored: &'a Stored,
        qualifier: &'a str,
        parameters: &'a [Parameter],
    ) -> Self {
        Self { scope, stored, qualifier, parameters, schema: OnceCell::new() }
    }

    /// The column that an expression is.
    pub(super) fn column(&self, expr: &Expr) -> Option<usize> {
        let name = match expr {
            Expr::Identifier(name) => name,
            Expr::CompoundIdentifier(parts) => match &parts[..] {
                [qualifier, name] if folded(qualifier) == self.qualifier => name,
                _ => return None,
            },
            _ => return None,
        };
        self.stored.find_column(&folded(name))
    }

    pub(crate) fn by_key(&self, condition: &Expr) -> Option<ByKey> {
        let mut key = vec![None; self.stored.primary_key()?.len()];
        if self.read_key(condition, &mut key).is_some() {
            return Some(ByKey { keys: key.into_iter().collect::<Option<_>>()?, condition: None });
        }
        let filters = [self.bound(condition)?];
        let keys = Access { stored: self.stored, filters: &filters }.keys()?;
        let condition = self.compiled(&filters[0]).filter(|c| *c.result_type() == Type::Bool)?;
        (keys[0].len() <= MAX_KEYS).then_some(ByKey { keys, condition: Some(condition) })
    }

    pub(crate) fn evaluator(&self, expr: &Expr) -> Option<Evaluator> {
        self.compiled(&self.bound(expr)?)
    }

    /// Fills `key` from a condition that sets its columns to constants, and says nothing else.
    fn read_key(&self, condition: &Expr, key: &mut [Option<ArrayRef>]) -> Option<()> {
        match condition {
            Expr::Nested(inner) => self.read_key(inner, key),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.read_key(left, key)?;
                self.read_key(right, key)
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                let (column, value) = (self.column(left).map(|column| (column, right)))
                    .or_else(|| self.column(right).map(|column| (column, left)))?;
                let position = self.stored.key.iter().position(|&k| k == column)?;
                // Reading a constant as one of these could round it onto another key.
                let sql_type = Some(&self.stored.types[column])
                    .filter(|t| !t.is_decimal() && !t.is_float() && t.element().is_none())?;
                let mut builder = ColumnBuilder::new(sql_type, 1);
                builder.push_text(&constant(value, sql_type, self.parameters)??).ok()?;
                key[position].replace(builder.finish()).is_none().then_some(())
            }
            _ => None,
        }
    }

    fn schema(&self) -> Option<&DFSchema> {
        let table = TableReference::bare(self.qualifier);
        let make = || DFSchema::try_from_qualified_schema(table, &self.stored.arrow).ok();
        self.schema.get_or_init(make).as_ref()
    }

    fn bound(&self, expr: &Expr) -> Option<logical_expr::Expr> {
        let mut parts = 0;
        let check = visit_expressions(expr, |part| {
            parts += 1;
            let is_plain = is_operator_or_constant(part) || self.column(part).is_some();
            if is_plain && parts <= MAX_EXPRESSION_PARTS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        let mut expr = check.is_continue().then(|| expr.clone())?;
        let parameters = |index| Parameter::at(self.parameters, index);
        sql::bind(&mut expr, &parameters, self.scope.variables).ok()?;
        noetl_expr::bind_expression(self.scope.server.planner(), expr, self.schema()?).ok()
    }

    fn compiled(&self, bound: &logical_expr::Expr) -> Option<Evaluator> {
        Evaluator::new(&noetl_expr::lower(bound, self.schema()?).ok()?).ok()
    }
}

/// A call is left out, since it may take any time, or be an aggregate.
fn is_operator_or_constant(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Value(_)
            | Expr::TypedString(_)
            | Expr::Interval(_)
            | Expr::Nested(_)
            | Expr::Tuple(_)
            | Expr::Cast { .. }
            | Expr::UnaryOp { .. }
            | Expr::BinaryOp { .. }
            | Expr::Between { .. }
            | Expr::InList { .. }
            | Expr::AnyOp { .. }
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::Case { .. }
    )
}
