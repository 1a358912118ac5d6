//! The schemas that describe the system: `noetl`, `pg_catalog` and `information_schema`. Their
//! tables are made when a query names them.

mod control;
mod information_schema;
mod pg_catalog;
mod planner;
mod respell;
mod steps;

use std::{fmt::Display, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{Field, Schema},
};
use datafusion::{catalog::TableProvider, datasource::MemTable};
use noetl_core::Result;
use noetl_types::{ColumnBuilder, Type};
pub(crate) use planner::{base_planner, planner, reads_pg_catalog};
pub(crate) use respell::rewrite;

use crate::{
    query::{self, Scope},
    sql::Name,
};

/// Whether a name belongs to one of these schemas, whatever users have made.
pub(crate) fn claims(name: &Name) -> bool {
    pg_catalog::claims(name) || control::claims(name)
}

pub(crate) async fn table(
    scope: &Scope<'_>,
    name: &Name,
) -> Result<Option<Arc<dyn TableProvider>>> {
    if control::claims(name) {
        control::table(scope, &name.relation).await.map(Some)
    } else if pg_catalog::claims(name) {
        pg_catalog::table(scope, name)
    } else {
        Ok(None)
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
