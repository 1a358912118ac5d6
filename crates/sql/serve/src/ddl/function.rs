//! CREATE FUNCTION … LANGUAGE sql.

use datafusion::sql::sqlparser::ast::DataType;
use noetl_catalog::{PUBLIC, function_name};
use noetl_core::{Context, Error, Result};
use noetl_pb::{CatalogObject, Function, ObjectColumn, ObjectKind};
use noetl_types::Type;

use super::{catalog, name_for, view};
use crate::{
    session::Session,
    sql::{self, CreateFunction, Name, quoted},
    system,
};

fn type_name(data_type: &DataType) -> Result<String> {
    Ok(data_type.to_string().parse::<Type>()?.to_string())
}

fn columns(list: &[(String, DataType)]) -> Result<Vec<ObjectColumn>> {
    let column = |(id, (name, data_type)): (u32, &(String, DataType))| {
        Ok(ObjectColumn {
            id,
            name: name.clone(),
            r#type: type_name(data_type)?,
            comment: String::new(),
        })
    };
    (1..).zip(list).map(column).collect()
}

pub(super) async fn create(session: &mut Session, statement: &CreateFunction) -> Result<()> {
    let (Name { schema, relation: bare }, planner) =
        (Name::of(&statement.name)?, session.server.planner());
    let name = name_for(session, Name { schema, relation: function_name(&bare) }, false)?;
    let catalog = catalog(session)?;
    let old = catalog.in_schema(PUBLIC, &name).cloned();
    let is_built_in = planner.scalar_functions().contains_key(&bare)
        || planner.aggregate_functions().contains_key(&bare)
        || system::is_function(&bare);
    if is_built_in || old.is_some() && !statement.or_replace {
        return Err(Error::invalid(format!(
            "function \"{bare}\" already exists, and no two can share a name"
        ))
        .with_sqlstate("42723"));
    }
    old.iter().try_for_each(|old| catalog.check_owner(&session.variables.role, old))?;
    let result = statement.result.as_ref().map(type_name).transpose()?.unwrap_or_default();
    let function = Function {
        parameters: columns(&statement.parameters)?,
        result,
        is_strict: statement.is_strict,
    };
    let nulls = vec!["NULL"; function.parameters.len()].join(", ");
    let body = sql::parse_query(&statement.body).context("a function's body must be one query")?;
    let object = CatalogObject {
        kind: ObjectKind::Function.into(),
        columns: columns(&statement.columns)?,
        query: statement.body.clone(),
        bindings: view::bindings(session, &name, &body)?,
        function: Some(function),
        ..CatalogObject::default()
    };
    view::define(session, name.clone(), old, object).await?;
    let call = sql::parse_query(&format!(
        "SELECT * FROM {PUBLIC}.{}({nulls})",
        quoted(name.trim_end_matches("()"))
    ))?;
    session.scope()?.describe(call, &[]).await.map(drop)
}
