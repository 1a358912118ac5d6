//! `CREATE SOURCE`, `CREATE SINK` and `CREATE TABLE … WITH (connector …)`. This turns the statement
//! into columns and options, and the engine checks those as it does a playbook's.

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, DataType, Expr, Ident, ObjectName, TableConstraint, UnaryOperator,
};
use noetl_core::{Error, Result};
use noetl_pb::{ConnectorObject, ConnectorOption, StepKind};
use noetl_types::{ColumnWriter, Locale};
use serde_json::{Value, json};

use super::{
    catalog, columns::Definition, committed_name, keep_if, new_name, own_limit,
    until_existing_is_filled, until_filled,
};
use crate::{
    session::Session,
    sql::{self, CreateConnector, Name, folded, unsupported},
};

pub(super) async fn create(
    session: &mut Session,
    statement: &CreateConnector,
) -> Result<&'static str> {
    let tag = match statement.kind {
        StepKind::Source => "CREATE SOURCE",
        StepKind::Sink => "CREATE SINK",
        _ => "CREATE TABLE",
    };
    session.commit_implicit().await?;
    let Some(name) = new_name(session, &statement.name, false, statement.if_not_exists)? else {
        return until_existing_is_filled(session, &statement.name).await.map(|()| tag);
    };
    if name != Name::of(&statement.name)?.relation {
        return Err(unsupported("a connector in a schema other than public"));
    }
    let object = definition(session, name, statement).await?;
    check_role(session, &object)?;
    session.before_irreversible(&format!("{tag} with a connector"), None).await?;
    let engine = session.server.engine.clone();
    // A connector reads and writes times in UTC, whoever made it.
    let (plan, notices) =
        own_limit(session).run(Locale::default().scope(engine.plan_connector(object))).await?;
    session.notices.extend(notices);
    let id = engine.create_connector(plan, session.variables.current_user()).await?;
    keep_if(session, id, until_filled(session, id)).await.map(|()| tag)
}

/// A role reaches outside only through the credentials that it was granted.
fn check_role(session: &Session, object: &ConnectorObject) -> Result<()> {
    let (catalog, role) = (catalog(session)?, &session.variables.role);
    if catalog.is_superuser(role) {
        return Ok(());
    }
    let is_local = |ConnectorOption { key, value_json }: &ConnectorOption| {
        let has_template = value_json.contains("{{") || value_json.contains("{%");
        has_template
            || key.ends_with("file")
            || key == "connector" && ["\"file\"", "\"duckdb\""].contains(&value_json.as_str())
    };
    if object.options.iter().any(is_local)
        || object.options.iter().all(|option| option.key != "auth")
    {
        return catalog.check_superuser(
            role,
            "use a connector with no `auth`, with a template, or with the server's files",
        );
    }
    let mut credentials = object
        .options
        .iter()
        .filter(|option| option.key.ends_with("auth") || option.value_json.contains("auth\":"));
    credentials
        .try_for_each(|option| catalog.check_credential(role, option.value_json.trim_matches('"')))
}

async fn definition(
    session: &Session,
    name: String,
    statement: &CreateConnector,
) -> Result<ConnectorObject> {
    let Definition { table, uniques, .. } = Definition::new(&name, &statement.columns, &[])?;
    if !uniques.is_empty() || !table.rules.checks.is_empty() || !table.rules.sequences.is_empty() {
        return Err(unsupported("UNIQUE, CHECK or a numbered column with a connector"));
    }
    let checked = table.not_null.iter().find(|column| !table.key.contains(column));
    if let Some(column) = checked.or(table.defaults.keys().next()) {
        let name = &table.columns[*column as usize].name;
        return Err(unsupported(format!(
            "column \"{name}\": NOT NULL or DEFAULT with a connector"
        )));
    }
    let mut options = Vec::new();
    let mut add = |key: &str, value: Value| {
        options.push(ConnectorOption { key: key.to_owned(), value_json: value.to_string() });
    };
    if let Some(column) = table.key.first() {
        add("primary_key", json!([table.columns[*column as usize].name]));
    }
    for constraint in &statement.constraints {
        add("primary_key", key_names(constraint)?);
    }
    if statement.append_only {
        add("append_only", true.into());
    }
    for (column, expression) in &statement.watermarks {
        add("watermark.column", folded(column).into());
        add("watermark.delay", delay_seconds(session, column, expression).await?.into());
    }
    for (path, expression) in &statement.options {
        let (key, mut value) = option(path, expression)?;
        if let Some(parent) = value.as_str().filter(|_| key == "for_each") {
            value = qualified(session, &sql::parse_name(parent)?)?.into();
        }
        add(&key, value);
    }
    let upstream = statement.from.as_ref().map(|from| qualified(session, from)).transpose()?;
    Ok(ConnectorObject {
        name,
        kind: statement.kind.into(),
        columns: table.columns,
        upstream: upstream.unwrap_or_default(),
        options,
        base_dir: String::new(),
    })
}

/// The relation that a name means now, as `schema.name`.
fn qualified(session: &Session, name: &ObjectName) -> Result<String> {
    let scope = session.scope()?;
    let object = scope.readable(&Name::of(name)?)?;
    noetl_catalog::check_not_failed(object)?;
    if object.name.starts_with(noetl_catalog::TEMPORARY)
        || committed_name(session, object.id)? != object.name
    {
        return Err(unsupported(
            "a connector on a relation that is temporary, or not yet committed,",
        ));
    }
    let (schema, name) = scope.catalog.objects.name_of(object);
    Ok(format!("{schema}.{name}"))
}

/// They are not looked up here, since the columns may be inferred.
fn key_names(constraint: &TableConstraint) -> Result<Value> {
    let TableConstraint::PrimaryKey(key) = constraint else { return Err(unsupported(constraint)) };
    let name = |part: &Expr| match part {
        Expr::Identifier(name) => Ok(folded(name)),
        _ => Err(Error::invalid(format!("primary key: {part} is not a column"))),
    };
    key.columns.iter().map(|part| name(&part.column.expr)).collect()
}

async fn delay_seconds(session: &Session, column: &Ident, expression: &Expr) -> Result<String> {
    let is_column =
        |expr: &Expr| matches!(expr, Expr::Identifier(n) if folded(n) == folded(column));
    let interval = match expression {
        only if is_column(only) => return Ok("0".into()),
        Expr::BinaryOp { left, op: BinaryOperator::Minus, right }
            if is_column(left) && matches!(**right, Expr::Interval(_)) =>
        {
            sql::expression_text(right)
        }
        _ => {
            return Err(Error::invalid(format!(
                "WATERMARK FOR {column} must be AS {column}, or AS {column} - INTERVAL '…'"
            )));
        }
    };
    let query = sql::parse_query(&format!("SELECT extract(epoch FROM {interval})"))?;
    let batch = session.scope()?.query(query, &[]).await?.next(1).await?;
    let batch = batch.ok_or_else(|| Error::internal("a constant query gave no row"))?;
    Ok(ColumnWriter::new(batch.columns[0].as_ref())?.string(0).unwrap_or_default())
}

fn option(path: &[Ident], expression: &Expr) -> Result<(String, Value)> {
    let path: Vec<String> = path.iter().map(folded).collect();
    let value = constant(expression).ok_or_else(|| {
        Error::invalid(format!(
            "WITH: `{}` must be a string, a number, a boolean, an ARRAY or valid '…'::jsonb",
            path.join(".")
        ))
    })?;
    // A dot inside a quoted part is no step of the path, so from there on the parts go in the value.
    let plain = path.iter().position(|part| part.contains('.')).unwrap_or(path.len()).max(1);
    let value = path[plain..].iter().rfold(value, |value, part| json!({ part: value }));
    Ok((path[..plain].join("."), value))
}

fn constant(expression: &Expr) -> Option<Value> {
    match expression {
        Expr::Value(literal) => match &literal.value {
            ast::Value::Boolean(value) => Some((*value).into()),
            ast::Value::Number(digits, _) => Some(number(digits)),
            other => other.clone().into_string().map(Value::from),
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if constant(expr)?.is_number() => {
            Some(number(&format!("-{expr}")))
        }
        Expr::Identifier(word) => Some(folded(word).into()),
        Expr::Nested(inner) => constant(inner),
        Expr::Array(ast::Array { elem: items, .. }) | Expr::Tuple(items) => {
            items.iter().map(constant).collect()
        }
        Expr::Cast { expr, data_type: DataType::JSON | DataType::JSONB, .. } => {
            serde_json::from_str(constant(expr)?.as_str()?).ok()
        }
        _ => None,
    }
}

/// One that JSON would round or respell stays text.
fn number(digits: &str) -> Value {
    let exact = digits.parse::<serde_json::Number>().ok().filter(|n| n.to_string() == digits);
    exact.map_or_else(|| digits.into(), Value::Number)
}
