//! Works out the types of parameters that a client left open, for drivers that ask.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, LimitClause, Query, Visit, Visitor};
use noetl_core::Result;
use noetl_types::Type;

use super::{Output, Scope, execution::offload};
use crate::sql::{Parameter, parameter_index};

impl Scope<'_> {
    /// Fills in what it can. A query that does not plan gets its error when it is described or run.
    pub(crate) async fn infer_parameters(&self, query: Box<Query>, types: &mut [Option<Type>]) {
        let _ = query.visit(&mut Evident(types));
        if types.iter().all(Option::is_some) {
            return;
        }
        let nulls = nulls(types);
        let known = |index| Ok(nulls.get(index).filter(|p: &&Parameter| p.sql_type.is_some()));
        let Ok(resolved) = self.resolve(query, &known).await else { return };
        let inferred = offload(async { noetl_expr::parameter_types(&resolved.plan().await?.plan) });
        for (number, sql_type) in self.limit.run(inferred).await.unwrap_or_default() {
            if let Some(slot) = number.checked_sub(1).and_then(|index| types.get_mut(index)) {
                *slot = Some(sql_type);
            }
        }
    }

    /// The columns that the query gives, with parameters of these types.
    pub(crate) async fn describe(
        &self,
        query: Box<Query>,
        types: &[Option<Type>],
    ) -> Result<Vec<Output>> {
        let nulls = nulls(types);
        let resolved = self.resolve(query, &|index| Parameter::at(&nulls, index)).await?;
        self.limit.run(offload(async { resolved.plan().await?.outputs() })).await
    }
}

fn nulls(types: &[Option<Type>]) -> Vec<Parameter> {
    types.iter().map(|sql_type| Parameter { sql_type: sql_type.clone(), text: None }).collect()
}

/// A parameter is not rounded to the scale of the column that it meets.
fn unconstrained(sql_type: Type) -> Type {
    if sql_type.is_decimal() { Type::Numeric } else { sql_type }
}

/// Gives `expr` a type, if it is a parameter that has none yet.
pub(crate) fn suggest(types: &mut [Option<Type>], expr: &Expr, sql_type: &Type) {
    if let Some(slot) = parameter_index(expr).and_then(|index| types.get_mut(index)) {
        slot.get_or_insert_with(|| unconstrained(sql_type.clone()));
    }
}

/// Types the parameters that are cast, or are a LIMIT or OFFSET.
pub(crate) struct Evident<'a>(pub &'a mut [Option<Type>]);

impl Visitor for Evident<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) = &query.limit_clause {
            let offset = offset.as_ref().map(|offset: &ast::Offset| &offset.value);
            limit.iter().chain(offset).for_each(|count| suggest(self.0, count, &Type::Int8));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let Expr::Cast { expr, data_type, .. } = expr
            && let Ok(sql_type) = data_type.to_string().parse()
        {
            suggest(self.0, expr, &sql_type);
        }
        ControlFlow::Continue(())
    }
}
