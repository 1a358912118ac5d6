//! CREATE, ALTER, DROP and GRANT. This checks the statement, and the engine changes the catalog.

mod alter;
mod columns;
mod connector;
mod drop;
mod function;
mod index;
mod objects;
mod roles;
mod table;
mod view;

use std::time::Duration;

use datafusion::sql::sqlparser::ast::{self, ObjectName};
use noetl_catalog::{Catalog, PUBLIC, TEMPORARY, describe, function_name, kind_word, stored_name};
use noetl_core::{Context, Error, Result};
use noetl_pb::{CatalogObject, ObjectKind};

use crate::{
    query::{self, Limit},
    session::{Outcome, Session},
    sql::{Ddl, Kind, Name, Parameter, Statement, unsupported},
};

const NO_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

pub(crate) async fn run(
    session: &mut Session,
    statement: &Statement,
    parameters: &[Parameter],
) -> Result<Outcome> {
    let has_steps = match &statement.kind {
        Kind::CreateTable { table, .. } => table::has_steps(table),
        Kind::Ddl(ddl) => matches!(**ddl, Ddl::CreateFunction(_)),
        Kind::Other(tree) => matches!(**tree, ast::Statement::Truncate(_)),
        _ => false,
    };
    if !has_steps || session.transaction.is_some() {
        return dispatch(session, statement, parameters).await;
    }
    session.begin_implicit();
    let outcome = dispatch(session, statement, parameters).await;
    match outcome {
        Ok(_) => session.commit_implicit().await?,
        Err(_) => session.fail().await,
    }
    outcome
}

async fn dispatch(
    session: &mut Session,
    statement: &Statement,
    parameters: &[Parameter],
) -> Result<Outcome> {
    let refused = || {
        unsupported(format!(
            "`{}`",
            Vec::from_iter(statement.text.split_whitespace().take(2)).join(" ")
        ))
    };
    let tag = match &statement.kind {
        Kind::CreateView { query, explain: true, .. } => {
            return Ok(Outcome::Rows(query::plan_rows(&view::explain(session, query)?)));
        }
        Kind::CreateView { view, query, .. } => {
            Box::pin(view::create(session, view, query)).await?
        }
        Kind::CreateTable { table, append_only, is_filled } => {
            return Box::pin(table::create(session, table, *append_only, *is_filled, parameters))
                .await;
        }
        Kind::CreateConnector(create) => Box::pin(connector::create(session, create)).await?,
        Kind::Other(tree) => match &**tree {
            ast::Statement::AlterTable(table) => {
                Box::pin(alter::alter_table(session, table)).await.map(|()| "ALTER TABLE")?
            }
            ast::Statement::CreateIndex(index) => {
                Box::pin(index::create(session, index)).await.map(|()| "CREATE INDEX")?
            }
            ast::Statement::Truncate(truncate) => {
                Box::pin(table::truncate(session, truncate)).await.map(|()| "TRUNCATE TABLE")?
            }
            _ => return Err(refused()),
        },
        Kind::Ddl(ddl) => return Box::pin(run_own(session, ddl)).await.map(Outcome::Done),
        _ => return Err(refused()),
    };
    Ok(Outcome::Done(tag.into()))
}

/// Returns the command's tag.
async fn run_own(session: &mut Session, ddl: &Ddl) -> Result<String> {
    let (done, verb, kind) = match ddl {
        Ddl::CreateSchema { name, if_not_exists, owner } => (
            objects::create_schema(session, name, *if_not_exists, owner.as_deref()).await,
            "CREATE",
            ObjectKind::Schema,
        ),
        Ddl::CreateSequence { name, if_not_exists, sql_type, options } => (
            objects::create_sequence(session, name, *if_not_exists, sql_type.as_ref(), options)
                .await,
            "CREATE",
            ObjectKind::Sequence,
        ),
        Ddl::CreateFunction(function) => {
            (function::create(session, function).await, "CREATE", ObjectKind::Function)
        }
        Ddl::Alter { kind, name, if_exists, change } => {
            (objects::alter(session, *kind, name, *if_exists, change).await, "ALTER", *kind)
        }
        Ddl::Drop { kind, names, if_exists, cascade } => {
            (drop::drop(session, *kind, names, *if_exists, *cascade).await, "DROP", *kind)
        }
        Ddl::Role { name, is_new, options } => (
            roles::define(session, name, *is_new, options).await,
            if *is_new { "CREATE" } else { "ALTER" },
            ObjectKind::Role,
        ),
        Ddl::Comment { kind, name, text } => {
            return objects::comment(session, *kind, name, text).await.map(|()| "COMMENT".into());
        }
        Ddl::Grant(grant) => {
            return roles::grant(session, grant)
                .await
                .map(|()| if grant.grants { "GRANT" } else { "REVOKE" }.into());
        }
    };
    done.map(|()| format!("{verb} {}", kind_word(kind).to_uppercase()))
}

/// The catalog as the session sees it.
fn catalog(session: &Session) -> Result<std::sync::Arc<Catalog>> {
    Ok(session.scope()?.catalog.objects.clone())
}

/// The [`stored_name`] for a new object, if the session may create it there.
fn name_for(session: &Session, name: Name, is_temporary: bool) -> Result<String> {
    let (catalog, variables) = (catalog(session)?, &session.variables);
    let first_own = || {
        variables.search_path[1..].iter().find(|schema| {
            *schema == PUBLIC || catalog.schema(schema).is_some_and(|own| own.pipeline == 0)
        })
    };
    let schema = match name.schema.as_deref() {
        Some("pg_temp") | None if is_temporary || name.schema.is_some() => {
            &variables.temporary_schema
        }
        Some(schema) if is_temporary && schema != variables.temporary_schema => {
            return Err(unsupported("a temporary object in another schema"));
        }
        Some(schema) => schema,
        None => first_own().map_or(PUBLIC, String::as_str),
    };
    let is_own = schema == variables.temporary_schema;
    if !is_own && (!catalog.is_sql_schema(schema) || schema.starts_with(TEMPORARY)) {
        let why = if catalog.schema(schema).is_some() {
            "it is a playbook's"
        } else {
            "it does not exist"
        };
        return Err(Error::invalid(format!("cannot create in schema \"{schema}\": {why}"))
            .with_sqlstate("3F000"));
    }
    match catalog.schema(if is_own { PUBLIC } else { schema }) {
        Some(found) => catalog.check_privilege(&variables.role, found, "CREATE")?,
        None => catalog.check_superuser(&variables.role, "create here")?,
    }
    let stored = stored_name(schema, &name.relation);
    let reads_as_qualified = schema == PUBLIC
        && stored
            .split_once('.')
            .is_some_and(|parts| parts.0 != PUBLIC && catalog.is_sql_schema(parts.0));
    if reads_as_qualified || is_own && name.relation.starts_with('#') || name.relation.is_empty() {
        return Err(Error::invalid(format!("\"{}\" cannot be a name here", name.relation))
            .with_sqlstate("42602"));
    }
    Ok(stored)
}

/// The name for a new relation, or `None` if it exists and the statement allows that.
fn new_name(
    session: &mut Session,
    name: &ObjectName,
    is_temporary: bool,
    if_not_exists: bool,
) -> Result<Option<String>> {
    let name = Name::of(name)?;
    let stored = name_for(session, name.clone(), is_temporary)?;
    if catalog(session)?.in_schema(PUBLIC, &stored).is_none() {
        return Ok(Some(stored));
    }
    skip(session, if_not_exists, format!("relation \"{}\" already exists", name.relation), "42P07")
        .map(|()| None)
}

/// The stem, with a number after it if that is taken.
fn free_name(catalog: &Catalog, stem: String) -> String {
    let numbered = (1..).map(|number| format!("{stem}{number}"));
    [stem.clone()]
        .into_iter()
        .chain(numbered)
        .find(|name| catalog.in_schema(PUBLIC, name).is_none())
        .unwrap_or_default()
}

/// A notice if the statement says IF EXISTS or IF NOT EXISTS, and else an error.
fn skip(session: &mut Session, allowed: bool, message: String, sqlstate: &str) -> Result<()> {
    if !allowed {
        return Err(Error::invalid(message).with_sqlstate(sqlstate));
    }
    session.notices.push(message + ", skipping");
    Ok(())
}

/// The object that a statement names, which the session must own. Any relation passes for a table.
fn owned(
    session: &mut Session,
    kind: ObjectKind,
    name: &ObjectName,
    if_exists: bool,
) -> Result<Option<CatalogObject>> {
    let (catalog, path, mut name) =
        (catalog(session)?, &session.variables.search_path, Name::of(name)?);
    if kind == ObjectKind::Function {
        name.relation = function_name(&name.relation);
    }
    let any = || catalog.find((&name).into(), path, |found| found.schema == PUBLIC);
    let (found, word, sqlstate) = match kind {
        ObjectKind::Schema => (catalog.schema(&name.relation), "schema", "3F000"),
        ObjectKind::Role => {
            (catalog.in_schema(noetl_catalog::ROLES, &name.relation), "role", "42704")
        }
        ObjectKind::Table | ObjectKind::View | ObjectKind::MaterializedView => {
            (catalog.resolve((&name).into(), path)?.or_else(any), "relation", "42P01")
        }
        _ => (
            catalog.find((&name).into(), path, |_| true),
            kind_word(kind),
            if kind == ObjectKind::Function { "42883" } else { "42704" },
        ),
    };
    match found {
        Some(object) if kind != ObjectKind::Table && object.kind() != kind => {
            Err(of_another_kind("the word", object))
        }
        Some(object) => {
            catalog.check_owner(&session.variables.role, object).map(|()| Some(object.clone()))
        }
        None => skip(session, if_exists, format!("{word} \"{name}\" does not exist"), sqlstate)
            .map(|()| None),
    }
}

fn of_another_kind(verb: &str, object: &CatalogObject) -> Error {
    let message = format!(
        "the {} is of another kind: use {verb} {}",
        describe(object),
        kind_word(object.kind()).to_uppercase()
    );
    Error::invalid(message).with_sqlstate("42809")
}

/// Makes an object of `public` that has no plan, and returns its id.
async fn create_object(session: &mut Session, name: String, object: CatalogObject) -> Result<u64> {
    let owner = session.variables.current_user().to_owned();
    let object =
        CatalogObject { schema: PUBLIC.into(), name: session.first_name(&name), owner, ..object };
    let id = session.server.engine.edit(&|edit| edit.add(object.clone())).await?;
    session.created(id, name).await.map(|()| id)
}

/// Drops a new object again unless `check` passes.
async fn keep_if(
    session: &Session,
    id: u64,
    check: impl Future<Output = Result<()>>,
) -> Result<()> {
    let Err(error) = check.await else { return Ok(()) };
    let dropped = session.server.engine.edit(&|edit| edit.drop(&[id], true).map(|()| 0)).await;
    dropped.context(format!("{error}; dropping it"))?;
    Err(error)
}

async fn until_filled(session: &Session, id: u64) -> Result<()> {
    own_limit(session).run(session.server.engine.until_filled(id)).await
}

/// `IF NOT EXISTS` promises a filled object, also when an earlier statement began it.
async fn until_existing_is_filled(session: &Session, name: &ObjectName) -> Result<()> {
    let catalog = catalog(session)?;
    let Some(existing) = catalog.in_schema(PUBLIC, &name_for(session, Name::of(name)?, false)?)
    else {
        return Ok(());
    };
    noetl_catalog::check_not_failed(existing)?;
    until_filled(session, existing.id).await
}

/// Filling takes as long as the inputs are large, so only the session's own timeout ends it.
fn own_limit(session: &Session) -> Limit {
    Limit::new(session.variables.statement_timeout.unwrap_or(NO_TIMEOUT), session.cancel.clone())
}

/// The name that an object has outside the session's transaction.
fn committed_name(session: &Session, id: u64) -> Result<String> {
    let name = session.server.engine.committed().catalog.get(id).map(|object| object.name.clone());
    name.ok_or_else(|| Error::failed("the relation was dropped meanwhile").with_sqlstate("40001"))
}

/// Whether a query of our own has a row among the latest ones, with the transaction's own writes.
async fn finds_any(session: &Session, sql: &str) -> Result<bool> {
    let latest = query::Scope::new(&session.server, &session.variables, None, own_limit(session))?;
    let has_writes = session.transaction.as_ref().is_some_and(|own| !own.writes.is_empty());
    if has_writes { session.scope()?.exists(sql).await } else { latest.exists(sql).await }
}
