//! The shapes of the tables of `pg_catalog` and `information_schema`, which `tables.txt` lists.

use std::sync::{Arc, LazyLock};

use datafusion::catalog::TableProvider;
use noetl_core::{Error, Result};
use noetl_types::Type;

use super::{NULL, PG_CATALOG, build};
use crate::sql::Name;

pub(super) struct Table {
    pub schema: &'static str,
    pub name: &'static str,
    pub oid: i64,
    columns: Vec<Column>,
}

struct Column {
    name: &'static str,
    /// As PostgreSQL has it.
    declared: &'static str,
    is_nullable: bool,
}

/// The values of some of a table's columns, by name.
pub(super) type NamedRow = Vec<(&'static str, String)>;

macro_rules! named_row {
    ($($name:ident = $value:expr),* $(,)?) => { vec![$((stringify!($name), $value.to_string())),*] };
}
pub(super) use named_row;

pub(super) static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
    let column = |text: &'static str| {
        let (name, declared) = text
            .trim_end_matches('?')
            .split_once(':')
            .unwrap_or((text.trim_end_matches('?'), "text"));
        Column { name, declared, is_nullable: text.ends_with('?') }
    };
    let table = |block: &'static str| {
        let mut words = block.split_whitespace();
        let ((schema, name), oid) = (words.next()?.split_once('.')?, words.next()?.parse().ok()?);
        Some(Table { schema, name, oid, columns: words.map(column).collect() })
    };
    include_str!("tables.txt").split("\n\n").filter_map(table).collect()
});

pub(super) fn find(name: &Name) -> Option<&'static Table> {
    let schema =
        name.schema.as_deref().or(name.relation.starts_with("pg_").then_some(PG_CATALOG))?;
    TABLES.iter().find(|table| table.schema == schema && table.name == name.relation)
}

/// The oid of a type that we keep as another, but that drivers must be told of.
pub(crate) fn wire_oid(declared: &str) -> Option<u32> {
    [("oid", 26), ("oid[]", 1028), ("char", 18)]
        .iter()
        .find(|known| known.0 == declared)
        .map(|known| known.1)
}

/// The same for a result that comes from a catalog's column, or is an array of its values.
pub(crate) fn wire_type(table: &str, column: &str, result: &Type) -> Option<u32> {
    let table = TABLES.iter().find(|own| own.name == table)?;
    match (table.declared(column)?.trim_end_matches("[]"), result.element()) {
        ("oid", Some(Type::Int8)) => wire_oid("oid[]"),
        ("oid", None) if *result == Type::Int8 => wire_oid("oid"),
        ("char", None) if *result == Type::Text => wire_oid("char"),
        _ => None,
    }
}

impl Table {
    pub(super) fn declared(&self, column: &str) -> Option<&'static str> {
        self.columns.iter().find(|own| own.name == column).map(|own| own.declared)
    }

    /// `tableoid` is a column only for a query that names it.
    pub(super) fn build(
        &self,
        rows: Vec<NamedRow>,
        has_tableoid: bool,
    ) -> Result<Arc<dyn TableProvider>> {
        let describe = |column: &Column| {
            let (own, empty) = match column.declared {
                "regproc" => ("int8", "0"),
                "int2vector" => ("int2[]", "{}"),
                "oidvector" => ("int8[]", "{}"),
                "bool" => ("bool", "f"),
                own @ ("text" | "char" | "bytea") => (own, ""),
                own if own.ends_with("[]") => (own, "{}"),
                own => (own, "0"),
            };
            (
                format!("{} {own}", column.name),
                Some(empty.to_owned()).filter(|_| !column.is_nullable),
            )
        };
        let (mut columns, empty): (Vec<_>, Vec<_>) = self.columns.iter().map(describe).unzip();
        columns.extend(has_tableoid.then(|| format!("tableoid int8 = {}", self.oid)));
        let fill = |values: NamedRow| {
            let mut row = empty.clone();
            for (name, value) in values {
                let place = self
                    .columns
                    .iter()
                    .position(|column| column.name == name.trim_start_matches("r#"));
                row[place.ok_or_else(|| {
                    Error::internal(format!("{} has no column {name}", self.name))
                })?] = Some(value).filter(|value| value != NULL);
            }
            Ok(row)
        };
        build(&columns.join(","), rows.into_iter().map(fill).collect::<Result<Vec<_>>>()?)
    }
}

/// An array's text.
pub(super) fn array<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let quoted = items
        .into_iter()
        .map(|item| format!("\"{}\"", item.to_string().replace('\\', "\\\\").replace('"', "\\\"")));
    format!("{{{}}}", Vec::from_iter(quoted).join(","))
}

pub(super) fn or_null(value: Option<impl ToString>) -> String {
    value.map_or_else(|| NULL.to_owned(), |value| value.to_string())
}
