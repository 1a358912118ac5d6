//! Carries our errors through DataFusion, and gives its own a kind and a SQLSTATE.

use arrow::error::ArrowError;
use datafusion::{
    common::{DataFusionError, SchemaError},
    sql::sqlparser::parser::ParserError,
};
use noetl_core::Error;

pub(crate) fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// Parts of DataFusion's planning messages, and the SQLSTATE of each.
const PLAN_STATES: [(&str, &str); 5] = [
    ("No function matches", "42883"),
    ("not found", "42P01"),
    ("GROUP BY", "42803"),
    ("must be boolean", "42804"),
    ("non-boolean", "42804"),
];

pub fn error(error: DataFusionError) -> Error {
    let first: &(dyn std::error::Error + 'static) = &error;
    let mut causes = std::iter::successors(Some(first), |cause| cause.source());
    if let Some(ours) = causes.find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    match error.find_root() {
        DataFusionError::SQL(cause, _) => match cause.as_ref() {
            ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => {
                Error::invalid(format!("syntax error: {cause}")).with_sqlstate("42601")
            }
            ParserError::RecursionLimitExceeded => too_deep(),
        },
        DataFusionError::SchemaError(cause, _) => schema_error(cause),
        // DataFusion's suggestions would name functions that are only for our own rewrites.
        DataFusionError::Plan(message) if message.starts_with("Invalid function") => {
            let name = message.split('\'').nth(1).unwrap_or_default();
            Error::invalid(format!("function \"{name}\" does not exist")).with_sqlstate("42883")
        }
        DataFusionError::Plan(message) => {
            let state = PLAN_STATES.iter().find(|state| message.contains(state.0));
            Error::invalid(message.replace('\n', " ")).with_sqlstate(state.map_or("42000", |s| s.1))
        }
        DataFusionError::NotImplemented(message) => {
            Error::invalid(format!("not supported: {message}")).with_sqlstate("0A000")
        }
        DataFusionError::ResourcesExhausted(message) => {
            Error::exhausted(format!("out of memory: {message}")).with_sqlstate("53200")
        }
        DataFusionError::ArrowError(cause, _) if matches!(**cause, ArrowError::DivideByZero) => {
            noetl_types::division_by_zero()
        }
        DataFusionError::ArrowError(cause, _) => Error::failed(cause).with_sqlstate("22000"),
        DataFusionError::Execution(message) if message.contains("more than one row") => {
            Error::failed("more than one row returned by a subquery used as an expression")
                .with_sqlstate("21000")
        }
        DataFusionError::Execution(message) => Error::failed(message).with_sqlstate("22000"),
        DataFusionError::Internal(message) => Error::internal(message),
        other => Error::failed(other.strip_backtrace()),
    }
}

pub(super) fn too_deep() -> Error {
    Error::invalid("an expression is nested too deeply").with_sqlstate("54001")
}

fn schema_error(error: &SchemaError) -> Error {
    match error {
        SchemaError::FieldNotFound { field, valid_fields } => {
            let mut names: Vec<_> = valid_fields.iter().map(|f| f.name.as_str()).take(40).collect();
            names.dedup();
            let known = match names.is_empty() {
                true => String::new(),
                false => format!("; the columns are {}", names.join(", ")),
            };
            Error::invalid(format!("column \"{}\" does not exist{known}", field.flat_name()))
                .with_sqlstate("42703")
        }
        SchemaError::AmbiguousReference { field } => {
            Error::invalid(format!("column reference \"{}\" is ambiguous", field.name))
                .with_sqlstate("42702")
        }
        SchemaError::DuplicateQualifiedField { name, .. }
        | SchemaError::DuplicateUnqualifiedField { name } => {
            Error::invalid(format!("column \"{name}\" specified more than once"))
                .with_sqlstate("42701")
        }
    }
}
