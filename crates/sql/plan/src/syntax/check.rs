//! Refuses, by name, what no view can maintain whatever the types of its columns.

use datafusion::sql::sqlparser::ast::{Expr, SetExpr, Statement, TableFactor, Value};
use noetl_core::{Error, Result};

use super::{
    names::last_part,
    walk::{Part, walk},
};
use crate::unmaintainable;

pub const VOLATILE: &[&str] = &[
    "random",
    "gen_random_uuid",
    "uuid",
    "uuid_generate_v4",
    "clock_timestamp",
    "timeofday",
    "nextval",
    "currval",
    "setval",
    "pg_sleep",
];

pub(super) fn maintainable(statement: &mut Statement) -> Result<()> {
    walk(statement, &mut |part| {
        let construct = match part {
            Part::Query(query) if !query.locks.is_empty() => "FOR UPDATE or FOR SHARE".to_owned(),
            Part::Query(query) => match *query.body {
                SetExpr::Insert(_)
                | SetExpr::Update(_)
                | SetExpr::Delete(_)
                | SetExpr::Merge(_) => "a statement that writes".to_owned(),
                _ => return Ok(()),
            },
            Part::Table(TableFactor::Table { sample: Some(_), .. }) => "TABLESAMPLE".to_owned(),
            Part::Select(select) if select.into.is_some() => "SELECT INTO".to_owned(),
            Part::Expr(Expr::Function(function)) => match last_part(&function.name).as_str() {
                name if VOLATILE.contains(&name) => format!("the volatile function `{name}`"),
                _ => return Ok(()),
            },
            Part::Expr(Expr::Value(value)) if matches!(value.value, Value::Placeholder(_)) => {
                return Err(Error::invalid("a view takes no parameters").with_sqlstate("42P02"));
            }
            _ => return Ok(()),
        };
        Err(unmaintainable(construct))
    })
}

/// Those that a view can use have been rewritten by now.
pub(super) fn no_table_functions(statement: &mut Statement) -> Result<()> {
    walk(statement, &mut |part| match part {
        Part::Table(
            TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. },
        ) => Err(unmaintainable(format!("the table function `{}`", last_part(name)))),
        _ => Ok(()),
    })
}
