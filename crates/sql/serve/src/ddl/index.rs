//! CREATE INDEX.

use datafusion::sql::sqlparser::ast::{CreateIndex, Expr, IndexType, ObjectName};
use noetl_catalog::PUBLIC;
use noetl_core::{Error, Result};

use super::{fill_or_drop, new_name, until_existing_is_filled};
use crate::{
    query::is_searchable,
    session::{Outcome, Session},
    sql::{Name, folded, quoted_ident, unsupported},
};

pub(crate) async fn create_index(session: &mut Session, index: &CreateIndex) -> Result<Outcome> {
    let names = column_names(index)?;
    let table_name = Name::of(&index.table_name)?;
    let table = session.scope()?.relation(&table_name)?;
    let objects = session.server.engine.committed().catalog.clone();
    // Any other relation is in a pipeline that commits by itself, or is replaced by an edit.
    if table.schema != PUBLIC || table.relation.writes_node.is_none() {
        let message = format!(
            "cannot index \"{table_name}\": only a table that CREATE TABLE made with no connector \
             can have an index; make a view that is grouped by those columns instead"
        );
        return Err(Error::invalid(message).with_sqlstate("0A000"));
    }
    let columns = table.listed_columns(&names)?;
    if let Some(&column) = columns.iter().find(|column| !is_searchable(&table.types[**column])) {
        let (name, sql_type) = (&table.columns[column].name, &table.types[column]);
        return Err(unsupported(format!("column \"{name}\": an index on {sql_type}")));
    }
    let name = index.name.clone().unwrap_or_else(|| {
        let stem = format!("{}_{}_idx", table.name, names.join("_"));
        let numbered = (1..).map(|number| format!("{stem}{number}"));
        let mut choices = [stem.clone()].into_iter().chain(numbered);
        let free = choices.find(|name| objects.in_schema(PUBLIC, name).is_none());
        ObjectName::from(vec![quoted_ident(free.unwrap_or_default())])
    });
    match new_name(session, &name, index.if_not_exists)? {
        Some(name) => {
            let columns: Vec<_> = columns.iter().map(|column| *column as u32).collect();
            let (engine, owner) = (&session.server.engine, &session.variables.user);
            fill_or_drop(session, engine.create_index(&name, table.id, &columns, owner).await?)
                .await?;
        }
        None => until_existing_is_filled(session, &name).await?,
    }
    Ok(Outcome::Done("CREATE INDEX".into()))
}

fn column_names(index: &CreateIndex) -> Result<Vec<String>> {
    let has_options = !index.with.is_empty()
        || !index.index_options.is_empty()
        || !index.alter_options.is_empty()
        || index.nulls_distinct.is_some();
    let refused = [
        (index.unique, "a UNIQUE index"),
        (
            index.using.as_ref().is_some_and(|using| *using != IndexType::BTree),
            "any index but btree",
        ),
        (index.predicate.is_some(), "an index with WHERE"),
        (!index.include.is_empty(), "an index with INCLUDE"),
        (index.columns.is_empty(), "an index of no columns"),
        (has_options, "an option of an index"),
    ];
    if let Some((_, what)) = refused.iter().find(|check| check.0) {
        return Err(unsupported(what));
    }
    let names = index.columns.iter().map(|part| match &part.column.expr {
        Expr::Identifier(name) if part.to_string() == name.to_string() => Ok(folded(name)),
        _ => Err(unsupported(format!("an index on anything but a column's name, such as {part},"))),
    });
    names.collect()
}
