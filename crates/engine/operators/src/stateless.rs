//! Operators that map each row to at most one row, and remember nothing.

use arrow::{array::AsArray, datatypes::Int64Type};
use async_trait::async_trait;
use noetl_core::{Error, Result};
use noetl_stream::{Change, Operator, OperatorContext, Output};

use crate::expression::Expression;

pub(crate) struct Project(Vec<Expression>);

impl Project {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_proto::Project) -> Result<Self> {
        let exprs = plan.exprs.iter().map(|expr| Expression::new(context, expr));
        Ok(Self(exprs.collect::<Result<_>>()?))
    }

    pub(crate) fn apply(&self, change: &Change) -> Result<Change> {
        let columns = self.0.iter().map(|expr| expr.evaluate(change)).collect::<Result<_>>()?;
        Ok(change.with_columns(columns))
    }
}

#[async_trait]
impl Operator for Project {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let projected = self.apply(&change)?;
        drop(change);
        out.emit(projected).await
    }
}

pub(crate) struct Filter(Expression);

impl Filter {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_proto::Filter) -> Result<Self> {
        let predicate = plan.predicate.as_ref();
        let predicate = predicate.ok_or_else(|| Error::internal("a filter has no predicate"))?;
        Ok(Self(Expression::new(context, predicate)?))
    }
}

#[async_trait]
impl Operator for Filter {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let kept = change.filter(self.0.evaluate(&change)?.as_boolean())?;
        drop(change);
        out.emit(kept).await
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
