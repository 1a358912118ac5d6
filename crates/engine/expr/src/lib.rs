//! Scalar expressions with PostgreSQL's meaning. Views and ad-hoc queries share one set of kernels:
//! a view runs them through an `Evaluator`, and a query through DataFusion.

mod aggregate_kind;
mod call;
mod coerce;
mod evaluator;
mod foreign;
mod functions;
mod generators;
mod registry;
mod sql;
#[cfg(test)]
mod tests;

pub use aggregate_kind::{AggregateKind, Combine, Statistic, aggregate_type};
pub use evaluator::Evaluator;
pub use functions::{JSONB_SORT_KEY, RESERVED_WORDS, quote_identifier, quote_literal};
pub use registry::contains as is_function;
pub use sql::{
    array_function, bind_expression, error, lower, now_at, parameter_types, rewrite_statement,
    session_state,
};
