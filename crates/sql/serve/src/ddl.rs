//! CREATE, ALTER and DROP. This checks the statement, and the engine changes the pipeline.

mod alter;
mod connector;
mod index;

use std::{collections::BTreeMap, time::Duration};

use datafusion::sql::sqlparser::ast::{
    ColumnDef, ColumnOption, CreateTable, CreateTableOptions, CreateView, Expr, ObjectName,
    ObjectType, SqlOption, TableConstraint,
};
use noetl_catalog::PUBLIC;
use noetl_core::{Context, Error, Result};
use noetl_proto::{Column, ObjectKind};
use noetl_types::Type;

pub(crate) use self::{alter::alter_table, connector::create_connector, index::create_index};
use crate::{
    NewTable, NewView,
    query::Limit,
    session::{Outcome, Session},
    sql::{self, Name, constant, folded, quoted, unsupported},
};

/// As in PostgreSQL.
const MAX_COLUMNS: usize = 1600;
const NO_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

fn name_in_public(name: &ObjectName) -> Result<String> {
    let Name { schema, relation } = Name::of(name)?;
    let Some(schema) = schema.filter(|schema| schema != PUBLIC) else { return Ok(relation) };
    let message = format!("cannot create in schema \"{schema}\": SQL creates only in {PUBLIC}");
    Err(Error::invalid(message).with_sqlstate("3F000"))
}

/// The name for a new relation, or `None` if it exists and the statement allows that.
fn new_name(
    session: &mut Session,
    name: &ObjectName,
    if_not_exists: bool,
) -> Result<Option<String>> {
    let relation = name_in_public(name)?;
    if session.server.engine.committed().catalog.in_schema(PUBLIC, &relation).is_none() {
        return Ok(Some(relation));
    }
    let message = format!("relation \"{relation}\" already exists");
    skip(session, if_not_exists, message, "42P07").map(|()| None)
}

/// A notice if the statement says IF EXISTS or IF NOT EXISTS, and else an error.
fn skip(session: &mut Session, allowed: bool, message: String, sqlstate: &str) -> Result<()> {
    if !allowed {
        return Err(Error::invalid(message).with_sqlstate(sqlstate));
    }
    session.notices.push(message + ", skipping");
    Ok(())
}

pub(crate) async fn create_table(
    session: &mut Session,
    statement: &CreateTable,
    append_only: bool,
) -> Result<Outcome> {
    if let Some(name) = new_name(session, &statement.name, statement.if_not_exists)? {
        let table = definition(name, statement, append_only)?;
        for (&column, default) in &table.defaults {
            let column = &table.columns[column as usize];
            let checked = check_default(session, default, &column.r#type.parse()?).await;
            checked.with_context(|| format!("the default of column \"{}\"", column.name))?;
        }
        session.server.engine.create_table(table, &session.variables.user).await?;
    }
    Ok(Outcome::Done("CREATE TABLE".into()))
}

async fn check_default(session: &Session, default: &str, sql_type: &Type) -> Result<()> {
    let query = sql::parse_query(&format!("SELECT {default}"))?;
    if let Some(batch) = session.scope()?.query(query, &[]).await?.next(1).await? {
        noetl_types::cast(&batch.columns[0], sql_type)?;
    }
    Ok(())
}

fn definition(name: String, statement: &CreateTable, append_only: bool) -> Result<NewTable> {
    let refused = [
        (
            statement.query.is_some(),
            "CREATE TABLE AS (use a materialized view, or INSERT … SELECT)",
        ),
        (statement.temporary, "a temporary table"),
        (statement.or_replace, "CREATE OR REPLACE TABLE"),
        (statement.external || statement.location.is_some(), "an external table"),
        (statement.like.is_some() || statement.inherits.is_some(), "LIKE or INHERITS"),
        (statement.partition_by.is_some() || statement.partition_of.is_some(), "partitioning"),
        (statement.columns.is_empty(), "a table with no columns"),
    ];
    if let Some((_, what)) = refused.iter().find(|check| check.0) {
        return Err(unsupported(what));
    }
    let append_only = append_only || append_only_option(&statement.table_options)?;
    Ok(NewTable { append_only, ..with_columns(name, &statement.columns, &statement.constraints)? })
}

fn with_columns(
    name: String,
    columns: &[ColumnDef],
    constraints: &[TableConstraint],
) -> Result<NewTable> {
    if columns.len() > MAX_COLUMNS {
        return Err(unsupported(format!("a table of more than {MAX_COLUMNS} columns")));
    }
    let mut table = NewTable {
        name,
        columns: Vec::new(),
        key: Vec::new(),
        not_null: Vec::new(),
        defaults: BTreeMap::new(),
        append_only: false,
    };
    let mut keys = Vec::new();
    for (index, column) in (0..).zip(columns) {
        let (name, type_name) = (folded(&column.name), column.data_type.to_string());
        if table.columns.iter().any(|earlier| earlier.name == name) {
            let message = format!("column \"{name}\" is named more than once");
            return Err(Error::invalid(message).with_sqlstate("42701"));
        }
        if type_name.to_ascii_lowercase().contains("serial") {
            return Err(unsupported(format!("column \"{name}\": {type_name}")));
        }
        for option in &column.options {
            match &option.option {
                ColumnOption::Null => {}
                ColumnOption::NotNull => table.not_null.push(index),
                ColumnOption::PrimaryKey(_) => keys.push(vec![index]),
                ColumnOption::Default(default) => {
                    table.defaults.insert(index, sql::expression_text(default));
                }
                other => return Err(unsupported(format!("column \"{name}\": {other}"))),
            }
        }
        let sql_type: Type = type_name.parse::<Type>().context(format!("column \"{name}\""))?;
        table.columns.push(Column::new(name, sql_type));
    }
    for constraint in constraints {
        let TableConstraint::PrimaryKey(key) = constraint else {
            return Err(unsupported(constraint));
        };
        keys.push(key_columns(key.columns.iter().map(|part| &part.column.expr), &table.columns)?);
    }
    if keys.len() > 1 {
        return Err(Error::invalid("a table has at most one primary key").with_sqlstate("42P16"));
    }
    table.key = keys.pop().unwrap_or_default();
    Ok(table)
}

fn key_columns<'a>(parts: impl Iterator<Item = &'a Expr>, columns: &[Column]) -> Result<Vec<u32>> {
    let mut key = Vec::new();
    for part in parts {
        let named =
            |column: &Column| matches!(part, Expr::Identifier(n) if folded(n) == column.name);
        match columns.iter().position(named).map(|index| index as u32) {
            Some(index) if !key.contains(&index) => key.push(index),
            _ => {
                let message = format!("primary key: {part} is not a column, or is named twice");
                return Err(Error::invalid(message).with_sqlstate("42703"));
            }
        }
    }
    Ok(key)
}

/// Reads `WITH (append_only = true)`.
fn append_only_option(options: &CreateTableOptions) -> Result<bool> {
    let value = match options {
        CreateTableOptions::None => return Ok(false),
        CreateTableOptions::With(options) => match &options[..] {
            [SqlOption::KeyValue { key, value }] if folded(key) == "append_only" => {
                constant(value, &Type::Bool, &[]).flatten()
            }
            _ => None,
        },
        _ => None,
    };
    match value.as_deref() {
        Some("t" | "true") => Ok(true),
        Some("f" | "false") => Ok(false),
        _ => Err(unsupported(options)),
    }
}

pub(crate) async fn create_view(
    session: &mut Session,
    view: &CreateView,
    query: &str,
) -> Result<Outcome> {
    if !view.materialized {
        return Err(unsupported("a view that is not MATERIALIZED"));
    }
    if view.temporary || view.options != CreateTableOptions::None {
        return Err(unsupported("TEMPORARY or WITH on a view"));
    }
    if view.or_replace && view.if_not_exists {
        return Err(
            Error::invalid("OR REPLACE cannot go with IF NOT EXISTS").with_sqlstate("42601")
        );
    }
    let name = name_in_public(&view.name)?;
    let columns: Vec<_> = view.columns.iter().map(|c| quoted(&folded(&c.name))).collect();
    let query = match columns.join(", ") {
        list if list.is_empty() => query.to_owned(),
        _ if noetl_plan::strip_emit(&mut noetl_plan::tokenize(query)?) => {
            return Err(unsupported(
                "a list of columns with EMIT ON WINDOW CLOSE (name them with AS)",
            ));
        }
        list => format!("SELECT * FROM ({query}) AS {} ({list})", quoted(&name)),
    };
    let (engine, search_path) =
        (session.server.engine.clone(), session.variables.search_path.clone());
    let new = NewView { name: &name, query: &query, search_path: &search_path };
    if view.or_replace && engine.committed().catalog.in_schema(PUBLIC, &name).is_some() {
        until_existing_is_filled(session, &view.name).await?;
        let notices = own_limit(session).run(engine.replace_view(new)).await?;
        session.notices.extend(notices);
    } else if new_name(session, &view.name, view.if_not_exists)?.is_some() {
        let id = engine.create_view(new, &session.variables.user).await?;
        fill_or_drop(session, id).await?;
    } else {
        until_existing_is_filled(session, &view.name).await?;
    }
    Ok(Outcome::Done("CREATE MATERIALIZED VIEW".into()))
}

/// `IF NOT EXISTS` promises a filled object, also when an earlier statement began it.
async fn until_existing_is_filled(session: &Session, name: &ObjectName) -> Result<()> {
    let engine = &session.server.engine;
    let catalog = engine.committed().catalog.clone();
    let Some(existing) = catalog.in_schema(PUBLIC, &Name::of(name)?.relation) else {
        return Ok(());
    };
    noetl_catalog::check_not_failed(existing)?;
    own_limit(session).run(engine.until_filled(existing.id)).await
}

async fn fill_or_drop(session: &Session, id: u64) -> Result<()> {
    let engine = &session.server.engine;
    let Err(error) = own_limit(session).run(engine.until_filled(id)).await else { return Ok(()) };
    engine.drop_objects(&[id], true).await.context(format!("{error}; dropping it"))?;
    Err(error)
}

/// Filling takes as long as the inputs are large, so only the session's own timeout ends it.
fn own_limit(session: &Session) -> Limit {
    Limit::new(session.variables.statement_timeout.unwrap_or(NO_TIMEOUT), session.cancel.clone())
}

pub(crate) fn explain_view(session: &Session, query: &str) -> Result<String> {
    let view = NewView { name: "", query, search_path: &session.variables.search_path };
    session.server.engine.explain_view(view)
}

pub(crate) fn dropped_kind(what: ObjectType) -> Result<ObjectKind> {
    match what {
        ObjectType::Schema => Ok(ObjectKind::Schema),
        ObjectType::Index => Ok(ObjectKind::Index),
        ObjectType::Table => Ok(ObjectKind::Table),
        ObjectType::MaterializedView => Ok(ObjectKind::MaterializedView),
        _ => Err(unsupported(format!("DROP {what}"))),
    }
}

pub(crate) async fn drop(
    session: &mut Session,
    kind: ObjectKind,
    names: &[ObjectName],
    if_exists: bool,
    cascade: bool,
) -> Result<Outcome> {
    let catalog = session.server.engine.committed().catalog.clone();
    let mut ids = Vec::new();
    for name in names {
        let (found, missing, sqlstate) = if kind == ObjectKind::Schema {
            let name = sql::last_part(name);
            if name == PUBLIC {
                return Err(unsupported("dropping schema public"));
            }
            (catalog.schema(&name), format!("schema \"{name}\""), "3F000")
        } else {
            let name = Name::of(name)?;
            let any = catalog.in_schema(name.schema.as_deref().unwrap_or(PUBLIC), &name.relation);
            if matches!(kind, ObjectKind::Source | ObjectKind::Sink | ObjectKind::Index) {
                (any, format!("{} \"{name}\"", noetl_catalog::kind_word(kind)), "42704")
            } else {
                let found = catalog.resolve((&name).into(), &session.variables.search_path)?;
                (
                    found.or(any.filter(|any| any.schema == PUBLIC)),
                    format!("relation \"{name}\""),
                    "42P01",
                )
            }
        };
        match found {
            Some(object) if object.kind() == kind => ids.push(object.id),
            Some(object) => {
                let other = noetl_catalog::kind_word(object.kind()).to_uppercase();
                let message = format!("\"{}\" is of another kind: use DROP {other}", object.name);
                return Err(Error::invalid(message).with_sqlstate("42809"));
            }
            None => skip(session, if_exists, missing + " does not exist", sqlstate)?,
        }
    }
    if !ids.is_empty() {
        let before = session.server.engine.committed();
        session.server.engine.drop_objects(&ids, cascade).await?;
        session.notices.extend(unwritten_changes(&before, &session.server.engine.committed()));
    }
    Ok(Outcome::Done(format!("DROP {}", noetl_catalog::kind_word(kind).to_uppercase())))
}

/// A notice for each sink with `roll` that was dropped while changes waited for their file.
fn unwritten_changes(before: &crate::Committed, after: &crate::Committed) -> Vec<String> {
    let is_kept = |id: u64| after.pipelines.iter().any(|own| own.id == id);
    let mut notices = Vec::new();
    for pipeline in before.pipelines.iter().filter(|own| !is_kept(own.id)) {
        let log = |node| before.progress.get(&pipeline.id)?.logs.get(&node);
        for step in &pipeline.steps {
            let rolling = step.sink.as_ref().filter(|feed| feed.waiting_bytes > 0);
            if rolling.and_then(|feed| log(feed.node)).is_some_and(|own| own.backlog_bytes > 0) {
                let name = &step.name;
                notices.push(format!(
                    "sink \"{name}\" had changes waiting for a file, which were not written"
                ));
            }
        }
    }
    notices
}
