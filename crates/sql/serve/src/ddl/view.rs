//! CREATE VIEW, plain or materialized.

use datafusion::sql::sqlparser::ast::{CreateTableOptions, CreateView, Query};
use noetl_catalog::{Catalog, Edit, PUBLIC, TEMPORARY, describe, is_plain_view};
use noetl_core::{Error, Result};
use noetl_pb::{Binding, CatalogObject, HistoryRequest, ObjectColumn, ObjectKind};

use super::{
    catalog, committed_name, create_object, keep_if, name_for, new_name, own_limit,
    until_existing_is_filled, until_filled,
};
use crate::{
    NewView,
    session::Session,
    sql::{self, Name, folded, quoted, unsupported},
};

pub(super) async fn create(
    session: &mut Session,
    view: &CreateView,
    query: &str,
) -> Result<&'static str> {
    if view.temporary && view.materialized || view.options != CreateTableOptions::None {
        return Err(unsupported("WITH on a view, or TEMPORARY on a materialized one,"));
    }
    if view.or_replace && view.if_not_exists {
        return Err(
            Error::invalid("OR REPLACE cannot go with IF NOT EXISTS").with_sqlstate("42601")
        );
    }
    let (tag, name) = (
        if view.materialized { "CREATE MATERIALIZED VIEW" } else { "CREATE VIEW" },
        Name::of(&view.name)?,
    );
    let columns: Vec<_> = view.columns.iter().map(|c| quoted(&folded(&c.name))).collect();
    let query = match columns.join(", ") {
        list if list.is_empty() => query.to_owned(),
        _ if noetl_plan::strip_emit(&mut noetl_plan::tokenize(query)?) => {
            return Err(unsupported(
                "a list of columns with EMIT ON WINDOW CLOSE (name them with AS)",
            ));
        }
        list => format!("SELECT * FROM ({query}) AS {} ({list})", quoted(&name.relation)),
    };
    let name = name_for(session, name, view.temporary)?;
    let old = catalog(session)?.in_schema(PUBLIC, &name).filter(|_| view.or_replace).cloned();
    if old.is_none() && new_name(session, &view.name, view.temporary, view.if_not_exists)?.is_none()
    {
        return until_existing_is_filled(session, &view.name).await.map(|()| tag);
    }
    old.iter().try_for_each(|old| catalog(session)?.check_owner(&session.variables.role, old))?;
    let bindings = bindings(session, &name, &view.query)?;
    match view.materialized {
        true => materialize(session, name, old, &query, &bindings).await?,
        false => create_plain(session, name, old, query, bindings).await?,
    }
    if view.materialized
        && view.query.order_by.is_some()
        && view.query.limit_clause.is_none()
        && view.query.fetch.is_none()
    {
        session.notices.push(
            "a materialized view keeps its rows in no order: sort them when you read it".into(),
        );
    }
    Ok(tag)
}

/// What the names in the definition of the object `name` mean.
pub(super) fn bindings(session: &Session, name: &str, query: &Query) -> Result<Vec<Binding>> {
    let scope = session.scope()?;
    let bindings = scope.expand(&mut query.clone())?;
    let mut inputs =
        bindings.iter().filter_map(|binding| scope.catalog.objects.get(binding.object));
    match inputs.find(|input| input.name.starts_with(TEMPORARY) && !name.starts_with(TEMPORARY)) {
        Some(_) => Err(unsupported("a lasting view or function of a temporary table")),
        None => Ok(bindings),
    }
}

async fn materialize(
    session: &mut Session,
    name: String,
    old: Option<CatalogObject>,
    query: &str,
    bindings: &[Binding],
) -> Result<()> {
    let (engine, began) = (session.server.engine.clone(), noetl_core::now_micros());
    let new = NewView { name: "", query, bindings, locale: session.variables.locale };
    if let Some(old) = old {
        session.before_irreversible("CREATE OR REPLACE MATERIALIZED VIEW", Some(old.id)).await?;
        noetl_catalog::check_not_failed(&old)?;
        until_filled(session, old.id).await?;
        let name = &committed_name(session, old.id)?;
        let notices = own_limit(session).run(engine.replace_view(NewView { name, ..new })).await?;
        session.notices.extend(notices);
        return Ok(());
    }
    let first_name = &session.first_name(&name);
    let id = engine
        .create_view(NewView { name: first_name, ..new }, session.variables.current_user())
        .await?;
    keep_if(session, id, until_filled(session, id)).await?;
    session.created(id, name).await?;
    let errors = engine
        .client()
        .history(HistoryRequest {})
        .await
        .map(|history| history.errors)
        .unwrap_or_default();
    if let Some(error) = errors.iter().find(|error| {
        error.pipeline == PUBLIC && error.step == *first_name && error.at_micros >= began
    }) {
        session.warnings.push(format!(
            "the view has NULL where an expression fails, as noetl.errors lists: {}",
            error.message
        ));
    }
    Ok(())
}

async fn create_plain(
    session: &mut Session,
    name: String,
    old: Option<CatalogObject>,
    query: String,
    bindings: Vec<Binding>,
) -> Result<()> {
    let mut columns: Vec<ObjectColumn> = Vec::new();
    for (id, output) in (1..).zip(session.scope()?.describe(sql::parse_query(&query)?, &[]).await?)
    {
        if columns.iter().any(|earlier| earlier.name == output.name) {
            return Err(Error::invalid(format!(
                "column \"{}\" is named more than once",
                output.name
            ))
            .with_sqlstate("42701"));
        }
        columns.push(ObjectColumn {
            id,
            name: output.name,
            r#type: output.sql_type.to_string(),
            comment: String::new(),
        });
    }
    let keeps = |old: &CatalogObject| {
        old.columns
            .iter()
            .map(|c| &c.name)
            .eq(columns.iter().map(|c| &c.name).take(old.columns.len()))
    };
    match &old {
        Some(old) if !is_plain_view(old) => return Err(super::of_another_kind("DROP", old)),
        Some(old) if !keeps(old) => {
            return Err(Error::invalid("OR REPLACE can only add columns at the end of a view")
                .with_sqlstate("42P16"));
        }
        _ => {}
    }
    let object = CatalogObject {
        kind: ObjectKind::View.into(),
        last_column_id: columns.len() as u32,
        columns,
        query,
        bindings,
        ..Default::default()
    };
    define(session, name, old, object).await
}

/// Stores a plain view or a function, or puts it in place of the `old` one.
pub(super) async fn define(
    session: &mut Session,
    name: String,
    old: Option<CatalogObject>,
    mut new: CatalogObject,
) -> Result<()> {
    new.depends_on = Vec::from_iter(std::collections::BTreeSet::from_iter(
        new.bindings.iter().map(|name| name.object),
    ));
    let Some(old) = old else { return create_object(session, name, new).await.map(drop) };
    let replace = move |edit: &mut Edit<'_>| {
        check_replaceable(edit.catalog(), &old, &new)?;
        edit.update(old.id, |object| {
            let CatalogObject {
                columns,
                last_column_id,
                query,
                bindings,
                depends_on,
                function,
                ..
            } = new.clone();
            *object = CatalogObject {
                columns,
                last_column_id,
                query,
                bindings,
                depends_on,
                function,
                ..object.clone()
            };
        })
    };
    session.alter(replace).await
}

fn check_replaceable(catalog: &Catalog, old: &CatalogObject, new: &CatalogObject) -> Result<()> {
    let readers = catalog.with_dependents([old.id]);
    if new.depends_on.iter().any(|input| readers.contains(input)) {
        return Err(Error::invalid(format!("the {} cannot use itself", describe(old)))
            .with_sqlstate("42P17"));
    }
    // Its plan holds the old definition.
    match readers.iter().filter_map(|id| catalog.get(*id)).find(|reader| reader.pipeline != 0) {
        Some(reader) => {
            let message = format!(
                "cannot replace the {}, because the {} uses it; drop that first",
                describe(old),
                describe(reader)
            );
            Err(Error::invalid(message).with_sqlstate("2BP01"))
        }
        None => Ok(()),
    }
}

pub(super) fn explain(session: &Session, query: &str) -> Result<String> {
    let mut tokens = noetl_plan::tokenize(query)?;
    noetl_plan::strip_emit(&mut tokens);
    let parsed = noetl_plan::parser(tokens).parse_query().map_err(noetl_plan::parser_error)?;
    let bindings = &bindings(session, TEMPORARY, &parsed)?;
    session.server.engine.explain_view(NewView {
        name: "",
        query,
        bindings,
        locale: session.variables.locale,
    })
}
