//! Finds the rows that a table refuses, by applying halves of a batch under savepoints.

use noetl_connect::{NoRefusals, Refusals, is_refusal};
use noetl_core::{Error, Result};
use noetl_types::row_text;

use super::load::Load;
use crate::wire::Connection;

/// Applies every row that the table takes, and returns whether all were new. With `optimistic`,
/// the first try expects them to be.
pub(super) async fn apply_accepted(
    connection: &mut Connection,
    load: &Load<'_>,
    mut optimistic: bool,
    refusals: &mut dyn Refusals,
) -> Result<bool> {
    let (all, table) = (load.rows(), &load.to.table);
    let (mut parts, mut all_new) = (vec![&all[..]], true);
    while let Some(rows) = parts.pop() {
        let was_optimistic = std::mem::take(&mut optimistic);
        connection.run("SAVEPOINT part").await?;
        let error = match load.apply(connection, rows, was_optimistic).await {
            Ok(new) => {
                all_new &= new;
                connection.run("RELEASE part").await?;
                continue;
            }
            Err(error) if is_refusal(&error) => error,
            Err(error) => return Err(error.context(format!("table {table}"))),
        };
        connection.recover("ROLLBACK TO part; RELEASE part").await?;
        match rows {
            _ if was_optimistic => parts.push(rows),
            [row] => {
                let what =
                    if load.batch.weights[*row] < 0 { "to delete the row" } else { "the row" };
                let text = row_text(load.batch.rows.columns(), *row);
                let error = error.context(format!("table {table} refused {what} {text}"));
                refusals.refuse(load.batch, *row, error)?;
            }
            _ => {
                let (first, second) = rows.split_at(rows.len().div_ceil(2));
                parts.extend([second, first]);
            }
        }
    }
    Ok(all_new)
}

/// Names the row behind a refusal, by looking for it in a transaction that is never committed.
pub(super) async fn name_refused_row(
    connection: &mut Connection,
    load: &Load<'_>,
    error: Error,
) -> Error {
    let search = async {
        connection.recover("ROLLBACK; BEGIN; SET CONSTRAINTS ALL IMMEDIATE").await?;
        apply_accepted(connection, load, false, &mut NoRefusals).await
    };
    let named = if is_refusal(&error) { search.await.err().filter(is_refusal) } else { None };
    named.unwrap_or_else(|| error.context(format!("table {}", load.to.table)))
}
