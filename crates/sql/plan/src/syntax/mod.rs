//! Parses SQL, and prepares its syntax tree for DataFusion.

mod aggregates;
mod check;
mod dialect;
mod event_time;
mod exclusion;
mod expand;
mod grouping;
mod implicit;
mod limits;
mod names;
mod order;
mod recursive;
mod rewrite;
mod row_functions;
mod template;
mod using;
mod walk;
mod whole_row;

pub use check::VOLATILE;
use datafusion::sql::{
    parser::Statement as AnyStatement,
    resolve::resolve_table_references,
    sqlparser::{
        ast::{Query, Statement},
        dialect::PostgreSqlDialect,
        parser::ParserError,
        tokenizer::{TokenWithSpan, Tokenizer},
    },
};
pub use dialect::parser;
pub use event_time::{EMIT_FINAL, strip_emit};
pub use expand::{Names, Use, expand};
pub use limits::check_depth;
pub use names::{column_name, folded, last_part, name_columns, output_name, plain_argument};
use noetl_core::{Error, Result};
pub use template::{alias as table_alias, call, derived, expr_like, query_like};
pub use walk::{Part, walk};

use crate::{too_complex, with_deep_stack};

/// Parses PostgreSQL's dialect, within the limits.
pub fn parse(sql: &str) -> Result<Vec<Statement>> {
    parser(tokenize(sql)?).parse_statements().map_err(parser_error)
}

/// Refuses SQL that would make too deep a tree.
pub fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let tokens = Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize_with_location();
    let tokens = tokens.map_err(syntax_error)?;
    limits::check_depth(&tokens)?;
    Ok(tokens)
}

pub fn parser_error(error: ParserError) -> Error {
    match error {
        ParserError::RecursionLimitExceeded => too_complex("it is nested too deeply"),
        ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
            syntax_error(message)
        }
    }
}

fn syntax_error(message: impl std::fmt::Display) -> Error {
    Error::invalid(format!("syntax error: {message}")).with_sqlstate("42601")
}

/// Respells what DataFusion lacks or reads differently from PostgreSQL, such as TUMBLE and HOP, and
/// gives columns PostgreSQL's names.
pub fn rewrite_statement(statement: &mut Statement) -> Result<()> {
    limits::check_expansion(statement)?;
    rewrite::rewrite(statement)?;
    noetl_expr::rewrite_statement(statement)
}

/// The one query of a view, checked and rewritten, and whether it ends in [`EMIT_FINAL`].
pub(crate) fn view_query(
    sql: &str,
    expand: &dyn Fn(&mut Query) -> Result<()>,
) -> Result<(Statement, bool)> {
    if sql.len() > limits::MAX_VIEW_BYTES {
        return Err(too_complex(format!("it is longer than {} bytes", limits::MAX_VIEW_BYTES)));
    }
    let mut tokens = tokenize(sql)?;
    let is_final = strip_emit(&mut tokens);
    let statements = parser(tokens).parse_statements().map_err(parser_error)?;
    let Ok([mut statement @ Statement::Query(_)]) = <[Statement; 1]>::try_from(statements) else {
        return Err(syntax_error("a view takes one SELECT query"));
    };
    if let Statement::Query(query) = &mut statement {
        expand(query)?;
    }
    check::maintainable(&mut statement)?;
    aggregates::respell_regressions(&mut statement)?;
    rewrite_statement(&mut statement)?;
    check::no_table_functions(&mut statement)?;
    Ok((statement, is_final))
}

/// The schema and name of each relation that a view's query reads. It refuses bad syntax, and the
/// unmaintainable constructs that show without knowing any column's type.
pub fn relations_in(sql: &str) -> Result<Vec<(Option<String>, String)>> {
    with_deep_stack(|| {
        let statement = AnyStatement::Statement(Box::new(view_query(sql, &|_| Ok(()))?.0));
        let (relations, _) =
            resolve_table_references(&statement, true).map_err(noetl_expr::error)?;
        Ok(relations
            .iter()
            .map(|r| (r.schema().map(str::to_owned), r.table().to_owned()))
            .collect())
    })
}
