//! Finds the rows that a table refuses, by applying halves of a batch under savepoints.

use noetl_connect::{Refusals, is_refusal};
use noetl_core::{Error, Result};
use noetl_types::row_text;

use super::load::Load;
use crate::wire::Connection;

/// Applies every row that the table takes.
pub(super) async fn apply_accepted(
    connection: &mut Connection,
    load: &Load<'_>,
    refusals: &mut dyn Refusals,
) -> Result<()> {
    let table = &load.to.table;
    let mut refuse = |row: usize, error: Error| {
        let what = if load.batch.weights[row] < 0 { "to delete the row" } else { "the row" };
        let text = row_text(load.batch.rows.columns(), row).replace('\0', "\\u0000");
        refusals.refuse(
            load.batch,
            row,
            error.context(format!("table {table} refused {what} {text}")),
        )
    };
    let all = load.rows();
    let mut parts = vec![&all[..]];
    while let Some(rows) = parts.pop() {
        connection.run("SAVEPOINT part").await?;
        let error = match load.apply(connection, rows).await {
            Ok(()) => {
                connection.run("RELEASE part").await?;
                continue;
            }
            Err(error) if is_refusal(&error) => error,
            Err(error) => return Err(error.context(format!("table {table}"))),
        };
        connection.recover("ROLLBACK TO part; RELEASE part").await?;
        match rows {
            [row] => refuse(*row, load.unstorable(*row).unwrap_or(error))?,
            _ => {
                let (first, second) = rows.split_at(rows.len().div_ceil(2));
                parts.extend([second, first]);
            }
        }
    }
    Ok(())
}
