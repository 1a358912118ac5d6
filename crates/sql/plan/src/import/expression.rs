//! Imports scalar expressions. A subquery, or `now()`, becomes a column that a join supplies.

use datafusion::{
    arrow::datatypes::Field,
    common::{
        Column, DFSchema,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    logical_expr::{
        self as df, ExprSchemable, Operator, Subquery, expr::SetQuantifier,
        utils::split_conjunction,
    },
};
use noetl_core::{Error, Result};
use noetl_pb::Expr;
use noetl_types::Type;

use super::{FieldIds, Imported, Importer};
use crate::{
    analyze::external,
    decorrelate,
    functions::UNMERGED,
    optimize::prune,
    predicate::conjuncts,
    rel::{Id, Ids, Kind, Op, Rel, aggregate_call},
    scalar::{self, BOOLEAN, INTEGER},
    unmaintainable,
};

impl FieldIds {
    fn find(&self, column: &Column) -> Option<Id> {
        self.schema.maybe_index_of_column(column).map(|index| self.ids[index])
    }
}

/// Whether importing `expr` joins something to its input.
pub(super) fn needs_join(expr: &df::Expr) -> bool {
    expr.exists(|expr| Ok(crate::adhoc::is_subquery(expr) || clock_type(expr).is_some()))
        .unwrap_or(true)
}

fn clock_type(expr: &df::Expr) -> Option<Type> {
    let df::Expr::ScalarFunction(function) = expr else { return None };
    match function.name() {
        "now" => Some(Type::TimestampTz),
        "current_date" => Some(Type::Date),
        _ => None,
    }
}

/// The literal value of an expression that `what` requires to be constant.
pub(super) fn constant(expr: &df::Expr, what: &str) -> Result<Expr> {
    let value = noetl_expr::lower(expr, &DFSchema::empty()).map(scalar::fold).ok();
    let refusal = || Error::invalid(format!("{what} must be a constant")).with_sqlstate("0A000");
    value.filter(|value| scalar::as_literal(value).is_some()).ok_or_else(refusal)
}

impl Importer {
    pub(super) fn scalar(&mut self, expr: &df::Expr, at: &mut Imported) -> Result<Expr> {
        let (mut fields, mut values) = (Vec::new(), Vec::new());
        let plain = expr.clone().transform_down(|expr| {
            let Some(value) = self.leaf(&expr, at).map_err(external)? else {
                return Ok(Transformed::no(expr));
            };
            let name = values.len().to_string();
            fields.push(Field::new(&name, expr.get_type(&at.fields.schema)?, true));
            values.push(value);
            let column = df::Expr::Column(Column::new_unqualified(name));
            Ok(Transformed::new(column, true, TreeNodeRecursion::Jump))
        });
        let plain = plain.map_err(noetl_expr::error)?.data.unalias_nested().data;
        let schema = DFSchema::from_unqualified_fields(fields.into(), Default::default());
        let schema = schema.map_err(noetl_expr::error)?;
        if let df::Expr::Column(_) = plain {
            return Ok(values.remove(0));
        }
        if let Some(opaque) = &mut self.opaque {
            return opaque.wrap(&plain, &schema, &values);
        }
        let mut lowered = noetl_expr::lower(&plain, &schema)?;
        scalar::edit_columns(&mut lowered, &mut |index, column| {
            *column = scalar::cast(values[index as usize].clone(), &column.r#type);
        });
        let folded = scalar::fold(lowered);
        scalar::check_limits(&folded)?;
        Ok(folded)
    }

    pub(super) fn bind(&mut self, expr: &df::Expr, at: &mut Imported) -> Result<Id> {
        let value = self.scalar(expr, at)?;
        let name = scalar::label(&value);
        Ok(at.rel.bind(value, &name, &mut self.columns))
    }

    pub(super) fn bind_all(&mut self, exprs: &[df::Expr], at: &mut Imported) -> Result<Vec<Id>> {
        exprs.iter().map(|expr| self.bind(expr, at)).collect()
    }

    /// Plain terms go first, so that subqueries are joined to the rows that pass them.
    pub(super) fn filter(&mut self, predicate: &df::Expr, at: &mut Imported) -> Result<()> {
        let terms = split_conjunction(predicate).into_iter();
        let (joined, plain): (Vec<_>, Vec<_>) = terms.partition(|term| needs_join(term));
        for group in std::iter::once(plain.as_slice()).chain(joined.chunks(1)) {
            let mut predicates = Vec::new();
            for term in group {
                predicates.push(self.condition(term, at)?);
            }
            let predicates = self.without_shifted_keys(conjuncts(scalar::and(predicates)));
            at.rel.update(|rel| rel.filter(predicates));
        }
        Ok(())
    }

    /// Drops `a.window_end = b.window_end` where the windows have one size and their starts are equal.
    fn without_shifted_keys(&self, predicates: Vec<Expr>) -> Vec<Expr> {
        let shift = |end| scalar::as_call(self.shifted.get(&scalar::as_column(end)?)?);
        let unshifted = |predicate| {
            let ("=", [a, b]) = scalar::as_call(predicate)? else { return None };
            let ((_, [a, length]), (_, [b, same])) = (shift(a)?, shift(b)?) else { return None };
            (length == same).then(|| scalar::compare("=", a.clone(), b.clone()))
        };
        let is_needed = |p: &_| unshifted(*p).is_none_or(|starts| !predicates.contains(&starts));
        predicates.iter().filter(is_needed).cloned().collect()
    }

    pub(super) fn condition(&mut self, expr: &df::Expr, at: &mut Imported) -> Result<Expr> {
        let value = self.scalar(expr, at)?;
        Ok(scalar::fold(self.retype(value, BOOLEAN)))
    }

    /// The value of a column, a subquery or the clock. `None` for any other expression.
    fn leaf(&mut self, expr: &df::Expr, at: &mut Imported) -> Result<Option<Expr>> {
        let negate_if = |negated, value| if negated { scalar::not(value) } else { value };
        let missing = |column| Error::invalid(format!("column {column} cannot be used here"));
        Ok(Some(match expr {
            df::Expr::Column(column) => {
                self.columns.expr(at.fields.find(column).ok_or_else(|| missing(column))?)
            }
            df::Expr::OuterReferenceColumn(_, column) => {
                let id = self.outer.iter().rev().find_map(|scope| scope.find(column));
                self.columns.expr(id.ok_or_else(|| missing(column))?)
            }
            df::Expr::ScalarFunction(function) if function.name() == UNMERGED => {
                let value = self.scalar(&function.args[0], at)?;
                let own = scalar::as_column(&value).and_then(|id| self.unmerged.get(&id));
                own.map_or(value, |&id| self.columns.expr(id))
            }
            df::Expr::Exists(exists) => {
                let (rows, _) = self.subquery(&exists.subquery, 0, at)?;
                negate_if(exists.negated, self.mark(rows, Vec::new(), at)?)
            }
            df::Expr::InSubquery(test) => {
                negate_if(test.negated, self.any(&test.expr, Operator::Eq, &test.subquery, at)?)
            }
            df::Expr::SetComparison(test) if test.quantifier == SetQuantifier::Any => {
                self.any(&test.expr, test.op, &test.subquery, at)?
            }
            df::Expr::SetComparison(test) => {
                let opposite = test.op.negate().unwrap_or(test.op);
                scalar::not(self.any(&test.expr, opposite, &test.subquery, at)?)
            }
            df::Expr::ScalarSubquery(subquery) => {
                let (rows, ids) = self.subquery(subquery, 1, at)?;
                let left = std::mem::take(&mut at.rel);
                let (rel, id) = decorrelate::join_scalar(left, rows, ids[0], &mut self.columns)?;
                at.rel = rel;
                self.columns.expr(id)
            }
            _ => match clock_type(expr).filter(|_| self.opaque.is_none()) {
                Some(wanted) => {
                    let id = self.columns.add("now", &Type::TimestampTz.to_string());
                    at.rel.update(|rel| rel.join(Kind::Inner, Rel::leaf(Op::Now(id)), Vec::new()));
                    scalar::cast(self.columns.expr(id), &wanted.to_string())
                }
                None => return Ok(None),
            },
        }))
    }

    /// The rows of a subquery, and its first `width` columns.
    fn subquery(
        &mut self,
        query: &Subquery,
        width: usize,
        at: &Imported,
    ) -> Result<(Rel, Vec<Id>)> {
        self.outer.push(at.fields.clone());
        let imported = self.plan(&query.subquery);
        self.outer.pop();
        let Imported { rel, fields, .. } = imported?;
        let ids =
            fields.ids.get(..width).ok_or_else(|| Error::invalid("a subquery has no column"))?;
        Ok((prune(rel, &ids.iter().copied().collect()), ids.to_vec()))
    }

    fn attach(&mut self, kind: Kind, rows: Rel, on: Vec<Expr>, at: &mut Imported) -> Result<()> {
        at.rel = decorrelate::join(std::mem::take(&mut at.rel), kind, rows, on, &mut self.columns)?;
        Ok(())
    }

    fn mark(&mut self, rows: Rel, on: Vec<Expr>, at: &mut Imported) -> Result<Expr> {
        let mark = self.columns.add("matched", BOOLEAN);
        self.attach(Kind::Mark(mark), rows, on, at)?;
        Ok(self.columns.expr(mark))
    }

    /// `value op ANY (subquery)`: true on a match, and otherwise false unless a NULL was compared.
    fn any(
        &mut self,
        value: &df::Expr,
        op: Operator,
        subquery: &Subquery,
        at: &mut Imported,
    ) -> Result<Expr> {
        let operator = match op {
            Operator::NotEq => "<>".to_owned(),
            _ if scalar::mirrored(&op.to_string()).is_some() => op.to_string(),
            _ => return Err(unmaintainable(format!("`{op}` with ANY or ALL of a subquery"))),
        };
        let value = self.scalar(value, at)?;
        let (rows, ids) = self.subquery(subquery, 1, at)?;
        let has_no_nulls = rows.is_never_null(ids[0])
            && scalar::as_column(&value).is_some_and(|id| at.rel.is_never_null(id));
        let (mut copy, renamed) = rows.copy(&mut self.columns)?;
        let (mut left, mut right) = self.unify(value.clone(), self.columns.expr(ids[0]));
        if !matches!(op, Operator::Eq | Operator::NotEq) {
            (left, right) = (self.sortable(left), self.sortable(right));
        }
        let matched = self.mark(rows, vec![scalar::compare(&operator, left, right)], at)?;
        if has_no_nulls {
            return Ok(matched);
        }

        // The subquery's null level is 0 for no rows, 1 for some and 2 if one is NULL. It seldom
        // changes, and in a NOT IN the comparison with it becomes a DynamicFilter.
        let number = |value: u8| scalar::literal(value, INTEGER);
        let if_null = |value, then, otherwise| {
            let is_null = scalar::call("is_null", vec![value], BOOLEAN);
            scalar::choose(is_null, number(then), number(otherwise))
        };
        let row_level = if_null(self.columns.expr(renamed[&ids[0]]), 2, 1);
        let row_level = copy.bind(row_level, "doubt", &mut self.columns);
        let call = aggregate_call("max", row_level, INTEGER, &mut self.columns);
        let (null_level, calls) = (call.0, vec![call]);
        let summary = copy.then(Op::Aggregate { group: Vec::new(), calls });
        self.attach(Kind::Inner, prune(summary, &Ids::from([null_level])), Vec::new(), at)?;
        let null_level = scalar::coalesce(self.columns.expr(null_level), number(0));
        let is_certain = scalar::compare(">", if_null(value, 1, 2), null_level);
        let unknown = scalar::and(vec![scalar::null(BOOLEAN), scalar::not(is_certain)]);
        Ok(scalar::or(vec![matched, unknown]))
    }
}
