//! The views of `information_schema` that describe relations.

use noetl_types::Type;

use super::{
    NULL, Row,
    pg_catalog::{Class, attributes, namespaces},
    row,
};
use crate::query::Scope;

/// A view's columns and rows.
pub(super) fn table(
    scope: &Scope,
    classes: &[Class],
    name: &str,
) -> Option<(&'static str, Vec<Row>)> {
    let database = &scope.variables.database;
    let keyed = || classes.iter().filter(|class| class.has_key());
    Some(match name {
        "schemata" => (
            "catalog_name, schema_name, schema_owner",
            (namespaces(&scope.catalog)
                .iter()
                .map(|n| row(&[database, &n.1, &scope.variables.user])))
            .collect(),
        ),
        "tables" => (
            "table_catalog, table_schema, table_name, table_type",
            (classes.iter())
                .map(|c| {
                    let kind = match c.kind {
                        'r' => "BASE TABLE",
                        'm' => "MATERIALIZED VIEW",
                        _ => "VIEW",
                    };
                    row(&[database, &c.schema, &c.name, &kind])
                })
                .collect(),
        ),
        "columns" => (
            "table_catalog, table_schema, table_name, column_name, ordinal_position int, \
             column_default, is_nullable, data_type, numeric_precision int, numeric_scale int, \
             character_maximum_length int",
            (attributes(classes))
                .map(|(c, number, a)| {
                    let nullable = if a.not_null { "NO" } else { "YES" };
                    let default = a.default.as_deref().unwrap_or(NULL);
                    let mut row =
                        row(&[database, &c.schema, &c.name, &a.name, &number, &default, &nullable]);
                    row.extend(standard_type(&a.sql_type));
                    row
                })
                .collect(),
        ),
        "table_constraints" => (
            "constraint_catalog, constraint_schema, constraint_name, table_catalog, table_schema, \
             table_name, constraint_type text = PRIMARY KEY",
            (keyed()
                .map(|c| row(&[database, &c.schema, &c.key_name(), database, &c.schema, &c.name])))
            .collect(),
        ),
        "key_column_usage" => (
            "constraint_catalog, constraint_schema, constraint_name, table_catalog, table_schema, \
             table_name, column_name, ordinal_position int",
            (keyed().flat_map(|c| (1..).zip(&c.key).map(move |(number, &k)| (c, number, k))))
                .map(|(c, number, k)| {
                    let (schema, column) = (&c.schema, &c.columns[k].name);
                    row(&[
                        database,
                        schema,
                        &c.key_name(),
                        database,
                        schema,
                        &c.name,
                        column,
                        &number,
                    ])
                })
                .collect(),
        ),
        _ => return None,
    })
}

/// A type's name in the SQL standard, with its precision and scale if it has them.
fn standard_type(sql_type: &Type) -> Row {
    match sql_type {
        Type::Decimal { precision, scale } => row(&[&"numeric", precision, scale]),
        Type::Array(_) => row(&[&"ARRAY"]),
        other => row(&[other]),
    }
}
