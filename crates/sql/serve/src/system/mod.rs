//! The schemas that describe the system: `noetl`, `pg_catalog` and `information_schema`. Their
//! tables are made when a query names them.

mod call;
mod classes;
mod control;
mod functions;
mod information_schema;
mod pg_catalog;
mod pg_types;
mod references;
mod steps;
mod tables;
mod udf;

use std::{fmt::Display, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{Field, Schema},
};
use datafusion::{catalog::TableProvider, datasource::MemTable, logical_expr::ScalarUDF};
use noetl_core::Result;
use noetl_types::{ColumnBuilder, Type};

use self::classes::System;
pub(crate) use self::{
    classes::oid_of,
    functions::is_function,
    tables::{wire_oid, wire_type},
};
use crate::{
    query::{self, Scope},
    sql::Name,
};

const PG_CATALOG: &str = "pg_catalog";
const INFORMATION_SCHEMA: &str = "information_schema";

pub(crate) fn is_schema(name: &str) -> bool {
    [PG_CATALOG, INFORMATION_SCHEMA, control::SCHEMA].contains(&name)
}

/// Whether a name belongs to one of these schemas, whatever users have made.
pub(crate) fn claims(name: &Name) -> bool {
    tables::find(name).is_some() || control::claims(name)
}

/// One query's use of the system's tables and functions.
pub(crate) struct Access<'a> {
    scope: &'a Scope<'a>,
    uses: references::Uses,
    /// Made when it is first needed.
    system: Option<Arc<System>>,
}

impl<'a> Access<'a> {
    /// Respells what the query says in the catalogs' own types, such as `regclass`.
    pub(crate) fn new(scope: &'a Scope<'a>, query: &mut noetl_plan::Query) -> Result<Self> {
        Ok(Self { scope, uses: references::respell(query)?, system: None })
    }

    fn system(&mut self) -> Result<Arc<System>> {
        let system =
            self.system.take().map_or_else(|| System::new(self.scope).map(Arc::new), Ok)?;
        Ok(self.system.insert(system).clone())
    }

    /// Those that the query calls.
    pub(crate) fn functions(&mut self) -> Result<Vec<Arc<ScalarUDF>>> {
        let names = std::mem::take(&mut self.uses.functions);
        names
            .iter()
            .filter_map(|name| self.system().map(|system| udf::named(name, system)).transpose())
            .collect()
    }

    pub(crate) async fn table(&mut self, name: &Name) -> Result<Option<Arc<dyn TableProvider>>> {
        if control::claims(name) {
            return control::table(self.scope, &name.relation).await.map(Some);
        }
        let Some(table) = tables::find(name) else { return Ok(None) };
        let system = self.system()?;
        let rows = match table.schema {
            INFORMATION_SCHEMA => information_schema::rows(&system, table.name),
            _ => pg_catalog::rows(&system, table.name),
        };
        table.build(rows, self.uses.has_tableoid).map(Some)
    }
}

/// Values in PostgreSQL's text form.
type Row = Vec<Option<String>>;

/// Stands for NULL in a `row`.
const NULL: &str = "\0";

fn row(values: &[&dyn Display]) -> Row {
    values.iter().map(|value| Some(value.to_string()).filter(|text| text != NULL)).collect()
}

/// Makes a table. `columns` lists `name type` for each value of a row, and after those
/// `name type = value` for each column that is the same in all rows.
fn build(columns: &str, rows: impl IntoIterator<Item = Row>) -> Result<Arc<dyn TableProvider>> {
    let rows = Vec::from_iter(rows);
    let (mut fields, mut arrays) = (Vec::new(), Vec::new());
    for (position, column) in columns.split(',').enumerate() {
        let (column, fixed) = column.split_once('=').unwrap_or((column, "null"));
        let (name, sql_type) = column.trim().split_once(' ').unwrap_or((column.trim(), "text"));
        let (sql_type, fixed): (Type, _) =
            (sql_type.parse()?, Some(fixed.trim()).filter(|v| *v != "null"));
        let mut builder = ColumnBuilder::new(&sql_type, rows.len());
        for row in &rows {
            match row.get(position).map_or(fixed, Option::as_deref) {
                Some(text) => builder.push_text(&text.replace('\0', ""))?,
                None => builder.push_null(),
            }
        }
        fields.push(Field::new(name, sql_type.arrow(), true));
        arrays.push(builder.finish());
    }
    let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?;
    Ok(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]]).map_err(query::error)?))
}
