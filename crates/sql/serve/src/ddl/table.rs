//! CREATE TABLE, also with AS, and the forms of TRUNCATE that are more than one write.

use std::{collections::BTreeMap, ops::ControlFlow};

use datafusion::sql::sqlparser::ast::{
    self, CreateTable, CreateTableOptions, SqlOption, Truncate, TruncateIdentityOption,
    visit_relations,
};
use noetl_core::{Context, Error, Result};
use noetl_pb::{CatalogObject, Column, ObjectKind, Uniqueness};
use noetl_types::Type;

use super::{catalog, columns::Definition, create_object, free_name, index, new_name};
use crate::{
    NewTable, sequences,
    session::{Outcome, Session},
    sql::{self, Name, Parameter, constant, folded, last_part, quoted, unsupported},
    write::{self, Write},
};

/// Whether it makes more than one object, or fills the table.
pub(super) fn has_steps(statement: &CreateTable) -> bool {
    let definition = Definition::new("", &statement.columns, &statement.constraints);
    statement.query.is_some()
        || definition.is_ok_and(|own| !own.uniques.is_empty() || !own.sequences.is_empty())
}

pub(super) async fn create(
    session: &mut Session,
    statement: &CreateTable,
    append_only: bool,
    is_filled: bool,
    parameters: &[Parameter],
) -> Result<Outcome> {
    let done = Outcome::Done(
        if statement.query.is_some() { "CREATE TABLE AS" } else { "CREATE TABLE" }.into(),
    );
    let Some(name) =
        new_name(session, &statement.name, statement.temporary, statement.if_not_exists)?
    else {
        return Ok(done);
    };
    let refused = [
        (statement.or_replace, "CREATE OR REPLACE TABLE"),
        (statement.external || statement.location.is_some(), "an external table"),
        (statement.like.is_some() || statement.inherits.is_some(), "LIKE or INHERITS"),
        (statement.partition_by.is_some() || statement.partition_of.is_some(), "partitioning"),
        (
            statement.on_commit.is_some_and(|action| action != ast::OnCommit::PreserveRows),
            "ON COMMIT",
        ),
        (statement.columns.is_empty() && statement.query.is_none(), "a table with no columns"),
        (!statement.columns.is_empty() && statement.query.is_some(), "a list of columns before AS"),
    ];
    if let Some((_, what)) = refused.iter().find(|check| check.0) {
        return Err(unsupported(what));
    }
    let mut definition =
        Definition::new(&last_part(&statement.name), &statement.columns, &statement.constraints)?;
    if let Some(query) = &statement.query {
        let types = Vec::from_iter(parameters.iter().map(|parameter| parameter.sql_type.clone()));
        for column in session.scope()?.describe(query.clone(), &types).await? {
            definition.add_typed(column.name, &column.sql_type)?;
        }
    }
    definition.table.append_only = append_only;
    read_options(session, &statement.table_options, &mut definition.table)?;
    let id = store(session, name.clone(), definition).await?;
    match statement.query.as_ref().filter(|_| is_filled) {
        Some(query) => {
            write::run(
                session,
                "",
                Write::Fill(
                    &Name { schema: Some(noetl_catalog::by_id(id)), relation: name },
                    query,
                ),
                parameters,
            )
            .await
        }
        None => Ok(done),
    }
}

async fn store(session: &mut Session, name: String, definition: Definition) -> Result<u64> {
    let Definition { mut table, uniques, sequences, .. } = definition;
    check_expressions(session, &table).await?;
    for (column, sequence) in sequences {
        let own_name = free_name(
            &*catalog(session)?,
            format!("{name}_{}_seq", table.columns[column as usize].name),
        );
        let object = CatalogObject {
            kind: ObjectKind::Sequence.into(),
            sequence: Some(sequence),
            ..CatalogObject::default()
        };
        let id = create_object(session, own_name, object).await?;
        table.rules.sequences.entry(column).and_modify(|own| own.sequence = id);
    }
    let numbering = Vec::from_iter(table.rules.sequences.values().map(|own| own.sequence));
    table.name = session.first_name(&name);
    let id = session.server.engine.create_table(table, session.variables.current_user()).await?;
    session.created(id, name).await?;
    for sequence in numbering {
        session
            .alter(move |edit| edit.update(sequence, |sequence| sequence.depends_on = vec![id]))
            .await?;
    }
    for (given, columns) in uniques {
        index::add(session, id, given, &columns, Uniqueness::Constraint).await?;
    }
    Ok(id)
}

/// Refuses a default or a CHECK that could never be computed.
pub(super) async fn check_expressions(session: &Session, table: &NewTable) -> Result<()> {
    let scope = session.scope()?;
    for (&column, default) in &table.defaults {
        let Column { name, r#type, .. } = &table.columns[column as usize];
        let check = async {
            let query = sql::parse_query(&format!("SELECT {default}"))?;
            // Trying such a default would use a sequence's value up.
            if !scope.is_volatile(query.clone()).await?
                && let Some(batch) = scope.query(query, &[]).await?.next(1).await?
            {
                noetl_types::cast(&batch.columns[0], &r#type.parse()?)?;
            }
            Ok::<_, Error>(())
        };
        check.await.with_context(|| format!("the default of column \"{name}\""))?;
    }
    let row = Vec::from_iter(
        table
            .columns
            .iter()
            .map(|column| format!("CAST(NULL AS {}) AS {}", column.r#type, quoted(&column.name))),
    );
    for (name, condition) in &table.rules.checks {
        if visit_relations(&sql::parse_expression(condition)?, |_| ControlFlow::Break(()))
            .is_break()
        {
            return Err(unsupported("a subquery in a CHECK"));
        }
        let query = sql::parse_query(&format!(
            "SELECT 1 FROM (SELECT {}) AS t WHERE NOT ({condition})",
            row.join(", ")
        ))?;
        scope.describe(query, &[]).await.with_context(|| format!("constraint \"{name}\""))?;
    }
    Ok(())
}

fn read_options(
    session: &mut Session,
    options: &CreateTableOptions,
    table: &mut NewTable,
) -> Result<()> {
    let options = match options {
        CreateTableOptions::None => return Ok(()),
        CreateTableOptions::With(options) => options,
        other => return Err(unsupported(other)),
    };
    for option in options {
        let SqlOption::KeyValue { key, value } = option else { return Err(unsupported(option)) };
        match (folded(key).as_str(), constant(value, &Type::Bool, &[]).flatten().as_deref()) {
            ("append_only", Some(on @ ("t" | "true" | "f" | "false"))) => {
                table.append_only |= on.starts_with('t')
            }
            ("on_conflict", Some(action @ ("error" | "replace"))) => {
                table.rules.refuses_duplicates = action == "error"
            }
            ("fillfactor", _) => session.notices.push("fillfactor has no effect in NoETL".into()),
            _ => return Err(unsupported(format!("WITH ({option})"))),
        }
    }
    Ok(())
}

pub(super) async fn truncate(session: &mut Session, statement: &Truncate) -> Result<()> {
    let mut numbering = BTreeMap::new();
    for table in &statement.table_names {
        write::run(session, "", Write::Truncate(&table.name), &[]).await?;
        let scope = session.scope()?;
        let parts = scope.catalog.objects.parts_of(scope.relation(&Name::of(&table.name)?)?.id);
        numbering.extend(
            parts.filter_map(|part| Some((part.id, (part.clone(), part.sequence.as_ref()?.start)))),
        );
    }
    if statement.identity != Some(TruncateIdentityOption::Restart) || numbering.is_empty() {
        return Ok(());
    }
    // After a rollback, new rows would get the numbers of the old ones.
    session.commit_implicit().await?;
    if session.transaction.is_some() {
        return Err(Error::invalid("RESTART IDENTITY cannot run inside a transaction block")
            .with_sqlstate("25001"));
    }
    for (sequence, start) in numbering.values() {
        sequences::set(&session.server, sequence, *start, false).await?;
    }
    Ok(())
}
