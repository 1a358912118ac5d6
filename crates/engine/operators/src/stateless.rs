//! Operators that map each row to at most one row, and remember nothing.

use arrow::{array::AsArray, datatypes::Int64Type};
use async_trait::async_trait;
use noetl_core::{Error, Result};
use noetl_pb::Column;
use noetl_stream::{Change, Derivation, Operator, OperatorContext, Origin, Output};

use crate::expression::Expression;

pub(crate) struct Project {
    exprs: Vec<Expression>,
    input_columns: Vec<Column>,
}

impl Project {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Project) -> Result<Self> {
        let exprs = plan.exprs.iter().map(|expr| Expression::new(context, expr));
        Ok(Self { exprs: exprs.collect::<Result<_>>()?, input_columns: context.inputs.concat() })
    }

    pub(crate) fn apply(&self, change: &Change, origin: Option<&Origin<'_>>) -> Result<Change> {
        let columns = self.exprs.iter().map(|expr| expr.evaluate(change, origin));
        Ok(change.with_columns(columns.collect::<Result<_>>()?))
    }
}

#[async_trait]
impl Operator for Project {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let projected = self.apply(&change, out.origin())?;
        let from = Derivation { input: &change, columns: &self.input_columns, kept: None };
        out.emit_derived(projected, from).await
    }
}

pub(crate) struct Filter {
    predicate: Expression,
    input_columns: Vec<Column>,
}

impl Filter {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Filter) -> Result<Self> {
        let predicate = plan.predicate.as_ref();
        let predicate = predicate.ok_or_else(|| Error::internal("a filter has no predicate"))?;
        let predicate = Expression::new(context, predicate)?;
        Ok(Self { predicate, input_columns: context.inputs.concat() })
    }
}

#[async_trait]
impl Operator for Filter {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let kept = self.predicate.evaluate(&change, out.origin())?;
        let kept = kept.as_boolean();
        let from = Derivation { input: &change, columns: &self.input_columns, kept: Some(kept) };
        out.emit_derived(change.filter(kept)?, from).await
    }
}

pub(crate) struct Union;

#[async_trait]
impl Operator for Union {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        out.emit(change).await
    }
}

pub(crate) struct Repeat;

#[async_trait]
impl Operator for Repeat {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let times = |change: &Change| change.columns[change.columns.len() - 1].clone();
        let any = times(&change);
        let any = any.as_primitive::<Int64Type>().iter().map(|times| times.map(|times| times > 0));
        let mut change = change.filter(&any.collect())?;
        let weights = (times(&change).as_primitive::<Int64Type>().values().iter().enumerate())
            .map(|(row, times)| multiply(change.weight(row), *times))
            .collect::<Result<_>>()?;
        change.columns.pop();
        out.emit(Change::weighted(change.columns, weights)).await
    }
}

#[inline]
pub(crate) fn multiply(weight: i64, times: i64) -> Result<i64> {
    weight.checked_mul(times).ok_or_else(too_many_rows)
}

#[inline]
pub(crate) fn add(count: i64, weight: i64) -> Result<i64> {
    count.checked_add(weight).ok_or_else(too_many_rows)
}

#[cold]
pub(crate) fn too_many_rows() -> Error {
    Error::exhausted("there are more than 2^63 copies of a row, or rows with one key")
        .with_sqlstate("22003")
}
