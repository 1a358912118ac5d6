//! `ALTER TABLE … ADD`, `DROP` and `RENAME COLUMN`.

use datafusion::sql::sqlparser::ast::{
    AlterTable, AlterTableOperation, ColumnDef, DropBehavior, Ident,
};
use noetl_catalog::PUBLIC;
use noetl_core::{Context, Error, Result};
use noetl_proto::Column;
use noetl_types::{ColumnWriter, Type};

use super::{MAX_COLUMNS, own_limit, skip, with_columns};
use crate::{
    NewTable, TableChange,
    catalog::Stored,
    session::{Outcome, Session},
    sql::{self, Name, folded, quoted, unsupported},
};

struct Definition {
    column: Column,
    is_not_null: bool,
    default: Option<String>,
    /// The place that it had, or else the text that it has in the old rows.
    filling: (Option<u32>, Option<String>),
}

pub(crate) async fn alter_table(session: &mut Session, statement: &AlterTable) -> Result<Outcome> {
    let (done, name) = (Outcome::Done("ALTER TABLE".into()), Name::of(&statement.name)?);
    let found = session.scope()?.relation(&name);
    let stored = match found {
        Err(error) if error.sqlstate() == Some("42P01") => {
            return skip(session, statement.if_exists, error.message().to_owned(), "42P01")
                .map(|()| done);
        }
        found => found?,
    };
    if stored.schema != PUBLIC || stored.relation.writes_node.is_none() {
        let message = format!(
            "cannot alter \"{name}\": only a table that CREATE TABLE made with no connector can be"
        );
        return Err(Error::invalid(message).with_sqlstate("42809"));
    }
    let definition = |place: &usize| Definition {
        column: stored.columns[*place].clone(),
        is_not_null: stored.relation.not_null.contains(&(*place as u32)),
        default: stored.default_of(*place).map(str::to_owned),
        filling: (Some(*place as u32), None),
    };
    let mut columns: Vec<_> = stored.visible.iter().map(definition).collect();
    for operation in &statement.operations {
        apply(session, &stored, operation, &mut columns).await?;
    }
    let is_same = |(new, old): (&Definition, &usize)| {
        new.filling.0 == Some(*old as u32) && new.column == stored.columns[*old]
    };
    if columns.len() == stored.visible.len() && columns.iter().zip(&stored.visible).all(is_same) {
        return Ok(done);
    }
    if !(1..=MAX_COLUMNS).contains(&columns.len()) {
        return Err(unsupported(format!("a table with no columns, or more than {MAX_COLUMNS}")));
    }
    let place_of = |old: &usize| columns.iter().position(|own| own.filling.0 == Some(*old as u32));
    let numbered = || (0..).zip(&columns);
    let table = NewTable {
        name: stored.name.clone(),
        columns: columns.iter().map(|own| own.column.clone()).collect(),
        key: stored.key.iter().filter_map(place_of).map(|place| place as u32).collect(),
        not_null: numbered().filter(|(_, own)| own.is_not_null).map(|(place, _)| place).collect(),
        defaults: numbered()
            .filter_map(|(place, own)| Some((place, own.default.clone()?)))
            .collect(),
        append_only: stored.append_only,
    };
    let change = TableChange {
        node: stored.relation.node,
        fillings: columns.into_iter().map(|own| own.filling).collect(),
    };
    let notices = own_limit(session).run(session.server.engine.alter_table(table, change)).await?;
    session.notices.extend(notices);
    Ok(done)
}

async fn apply(
    session: &mut Session,
    stored: &Stored,
    operation: &AlterTableOperation,
    columns: &mut Vec<Definition>,
) -> Result<()> {
    let find = |columns: &[Definition], name: &Ident| {
        columns.iter().position(|own| own.column.name == folded(name))
    };
    let about = |name: &Ident, what: &str| {
        format!("column \"{}\" of relation \"{}\" {what}", folded(name), stored.name)
    };
    match operation {
        AlterTableOperation::AddColumn {
            if_not_exists, column_def, column_position: None, ..
        } => {
            if find(columns, &column_def.name).is_some() {
                return skip(
                    session,
                    *if_not_exists,
                    about(&column_def.name, "already exists"),
                    "42701",
                );
            }
            columns.push(added(session, stored, column_def).await?);
        }
        AlterTableOperation::DropColumn { column_names, if_exists, drop_behavior, .. }
            if *drop_behavior != Some(DropBehavior::Cascade) =>
        {
            for name in column_names {
                let Some(place) = find(columns, name) else {
                    skip(session, *if_exists, about(name, "does not exist"), "42703")?;
                    continue;
                };
                if columns
                    .remove(place)
                    .filling
                    .0
                    .is_some_and(|old| stored.key.contains(&(old as usize)))
                {
                    return Err(unsupported(format!(
                        "dropping \"{}\", which is in the primary key,",
                        folded(name)
                    )));
                }
            }
        }
        AlterTableOperation::RenameColumn { old_column_name: old, new_column_name: new } => {
            match (find(columns, old), find(columns, new)) {
                (None, _) => return skip(session, false, about(old, "does not exist"), "42703"),
                (_, Some(_)) => return skip(session, false, about(new, "already exists"), "42701"),
                (Some(place), None) => columns[place].column.name = folded(new),
            }
        }
        other => return Err(unsupported(format!("ALTER TABLE … {other}"))),
    }
    Ok(())
}

async fn added(session: &Session, stored: &Stored, definition: &ColumnDef) -> Result<Definition> {
    let mut alone = with_columns(String::new(), std::slice::from_ref(definition), &[])?;
    let (column, default) = (alone.columns.remove(0), alone.defaults.remove(&0));
    if !alone.key.is_empty() {
        return Err(unsupported("adding a primary key"));
    }
    let sql_type: Type = column.r#type.parse()?;
    let value = old_rows_value(session, default.as_deref().unwrap_or("NULL"), &sql_type).await;
    let value = value.with_context(|| format!("the default of column \"{}\"", column.name))?;
    let is_not_null = !alone.not_null.is_empty();
    if is_not_null && value.is_none() {
        let any =
            sql::parse_query(&format!("SELECT 1 FROM {PUBLIC}.{} LIMIT 1", quoted(&stored.name)))?;
        if session.scope()?.query(any, &[]).await?.next(1).await?.is_some() {
            let message = format!(
                "column \"{}\" of relation \"{}\" contains null values",
                column.name, stored.name
            );
            return Err(Error::failed(message).with_sqlstate("23502"));
        }
    }
    Ok(Definition { column, is_not_null, default, filling: (None, value) })
}

/// All the old rows get one value, so a default that differs from row to row is refused.
async fn old_rows_value(
    session: &Session,
    default: &str,
    sql_type: &Type,
) -> Result<Option<String>> {
    let query = sql::parse_query(&format!("SELECT {default}"))?;
    let scope = session.scope()?;
    if scope.is_volatile(query.clone()).await? {
        return Err(unsupported("adding a column whose default differs from row to row"));
    }
    let Some(batch) = scope.query(query, &[]).await?.next(1).await? else { return Ok(None) };
    Ok(ColumnWriter::new(&noetl_types::cast(&batch.columns[0], sql_type)?)?.string(0))
}
