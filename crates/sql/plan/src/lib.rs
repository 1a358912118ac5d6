//! SQL to stream plans. Planning does no I/O.
//!
//! A view goes through five stages:
//!
//! 1. `syntax` parses it within limits, and respells what DataFusion reads differently from
//!    PostgreSQL.
//! 2. `analyze` has DataFusion resolve its names and types.
//! 3. `import` turns that plan into the small algebra of `rel`. Subqueries become joins on the
//!    way, by `decorrelate`.
//! 4. `optimize` pushes predicates down, orders joins and drops unused columns.
//! 5. `physical` emits nodes, and places exchanges by what it knows of each stream.
//!
//! An ad-hoc query that DataFusion would get wrong takes stages 1 to 4, and `adhoc` hands the
//! result back to DataFusion.

mod adhoc;
mod analyze;
mod bounds;
mod builder;
mod decorrelate;
mod explain;
mod functions;
mod import;
mod optimize;
mod physical;
mod predicate;
mod recursion;
mod rel;
mod scalar;
mod session;
mod syntax;
#[cfg(test)]
mod tests;

use noetl_core::{Error, Result};
use noetl_pb::{Column, Stream};

pub use datafusion::sql::sqlparser::ast::Query;

pub use crate::{
    adhoc::correct_plan,
    builder::{Builder, Staging, route},
    explain::explain,
    functions::with_functions,
    syntax::{
        EMIT_FINAL, Names, Part, Use, VOLATILE, call, check_depth, column_name, derived, expand,
        expr_like, folded, last_part, name_columns, output_name, parse, parser, parser_error,
        plain_argument, query_like, relations_in, rewrite_statement, strip_emit, table_alias,
        tokenize, walk,
    },
};

pub enum Upstream {
    /// Hidden columns are invisible to SQL.
    Rows(Vec<Column>),
    /// A view that stores nothing, and is planned inline.
    Query(String),
}

/// The relations that a view may read.
pub trait Upstreams {
    /// Puts plain views and SQL functions in place of their names. See [`expand`].
    fn expand(&self, _query: &mut Query) -> Result<()> {
        Ok(())
    }

    fn resolve(&self, schema: Option<&str>, name: &str) -> Result<Upstream>;

    /// The declared primary key of a table, whose columns are never NULL. It saves state in plans,
    /// and lets a query that groups by the key select the table's other columns.
    fn primary_key(&self, _schema: Option<&str>, _name: &str) -> Option<Vec<u32>> {
        None
    }

    /// Called once for each relation, with all the columns that are used anywhere. The stream has
    /// those first, in that order, and may have hidden ones after.
    fn open(
        &mut self,
        schema: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream>;
}

/// Adds the nodes that keep the result of `sql` up to date.
pub fn plan_view(
    sql: &str,
    upstreams: &mut dyn Upstreams,
    builder: &mut Builder,
) -> Result<Stream> {
    with_deep_stack(|| {
        let (statement, is_final) = syntax::view_query(sql, &|query| upstreams.expand(query))?;
        let plan = analyze::view(statement, upstreams)?;
        let mut query = import::query(&plan, None)?;
        optimize::optimize(&mut query);
        let rows = match query.sources.iter().any(|source| source.recursion.is_some()) {
            true => recursion::Steps::new(upstreams).build(query, builder)?,
            false => physical::build(query, upstreams, builder)?,
        };
        if is_final { physical::hold_back(&rows, builder) } else { Ok(rows) }
    })
}

/// Planning recurses as deep as the limits in `syntax` allow, whatever stack the caller has.
fn with_deep_stack<T>(work: impl FnOnce() -> T) -> T {
    const STACK_BYTES: usize = 256 << 20;
    stacker::grow(STACK_BYTES, work)
}

/// Refuses a construct by name.
fn unmaintainable(construct: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{construct} cannot be maintained in a view")).with_sqlstate("0A000")
}

fn too_complex(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the query is too complex: {what}")).with_sqlstate("54001")
}
