//! CREATE INDEX.

use datafusion::sql::sqlparser::ast::{CreateIndex, Expr, IndexType};
use noetl_catalog::{PUBLIC, stored_name};
use noetl_core::{Error, Result};
use noetl_pb::Uniqueness;

use super::{catalog, free_name, keep_if, skip, until_filled};
use crate::{
    query::is_searchable,
    session::Session,
    sql::{Name, folded, last_part, quoted, unsupported},
};

pub(super) async fn create(session: &mut Session, index: &CreateIndex) -> Result<()> {
    let (names, table_name, objects) =
        (column_names(index)?, Name::of(&index.table_name)?, catalog(session)?);
    let table = session.scope()?.relation(&table_name)?;
    // Any other relation is in a pipeline that commits by itself, or is replaced by an edit.
    let Some(object) = objects
        .get(table.id)
        .filter(|_| table.schema == PUBLIC && table.relation.writes_node.is_some())
    else {
        let message = format!(
            "cannot index \"{table_name}\": only a table that CREATE TABLE made with no connector \
             can have an index; make a view that is grouped by those columns instead"
        );
        return Err(Error::invalid(message).with_sqlstate("0A000"));
    };
    objects.check_owner(&session.variables.role, object)?;
    let (columns, name) = (table.listed_columns(&names)?, index.name.as_ref().map(last_part));
    if let Some(existing) =
        name.as_ref().and_then(|name| objects.lookup(objects.name_of(object).0, name))
    {
        skip(
            session,
            index.if_not_exists,
            format!("relation \"{}\" already exists", existing.name),
            "42P07",
        )?;
        noetl_catalog::check_not_failed(existing)?;
        return until_filled(session, existing.id).await;
    }
    let columns: Vec<_> = columns.iter().map(|column| *column as u32).collect();
    add(
        session,
        table.id,
        name,
        &columns,
        if index.unique { Uniqueness::Index } else { Uniqueness::None },
    )
    .await
}

/// Writes obey a unique index from the moment that it is in the catalog, so the rows that it finds
/// once it is filled are all that can clash.
pub(super) async fn add(
    session: &mut Session,
    table: u64,
    name: Option<String>,
    columns: &[u32],
    uniqueness: Uniqueness,
) -> Result<()> {
    let relations = session.scope()?.catalog.clone();
    let (stored, object) = relations
        .stored(table)
        .zip(relations.objects.get(table))
        .ok_or_else(|| Error::not_found("the table has been dropped"))?;
    if let Some(&column) =
        columns.iter().find(|column| !is_searchable(&stored.types[**column as usize]))
    {
        let (name, sql_type) =
            (&stored.columns[column as usize].name, &stored.types[column as usize]);
        return Err(unsupported(format!("column \"{name}\": an index on {sql_type}")));
    }
    let names =
        Vec::from_iter(columns.iter().map(|column| stored.columns[*column as usize].name.as_str()));
    let name = name
        .map(|name| stored_name(relations.objects.name_of(object).0, &name))
        .unwrap_or_else(|| {
            let suffix = match uniqueness {
                Uniqueness::PrimaryKey => "pkey".to_owned(),
                Uniqueness::Constraint => format!("{}_key", names.join("_")),
                _ => format!("{}_idx", names.join("_")),
            };
            free_name(&relations.objects, format!("{}_{suffix}", stored.name))
        });
    let first_name = session.first_name(&name);
    let id = session
        .server
        .engine
        .create_index(&first_name, table, columns, uniqueness, &object.owner)
        .await?;
    let check = async {
        until_filled(session, id).await?;
        let list = Vec::from_iter(names.iter().map(|name| quoted(name)));
        let (present, list) = (list.join(" IS NOT NULL AND "), list.join(", "));
        let repeated = format!(
            "SELECT 1 FROM {} WHERE {present} IS NOT NULL GROUP BY {list} HAVING count(*) > 1",
            stored.in_sql()
        );
        if uniqueness != Uniqueness::None && super::finds_any(session, &repeated).await? {
            return Err(Error::failed(format!(
                "could not create unique index \"{name}\": ({list}) has duplicates"
            ))
            .with_sqlstate("23505"));
        }
        Ok(())
    };
    keep_if(session, id, check).await?;
    session.created(id, name).await
}

fn column_names(index: &CreateIndex) -> Result<Vec<String>> {
    let has_options = !index.with.is_empty()
        || !index.index_options.is_empty()
        || !index.alter_options.is_empty()
        || index.nulls_distinct.is_some();
    let refused = [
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
