//! DuckDB, loaded at run time, for the result store's DuckDB tier and the `duckdb` connector.

mod api;

use std::path::Path;

use noetl_core::{Error, Result, Settings};
use serde_json::{Value, json};

pub use api::{Connection, Parameter, Rows, Statement};

const MAX_ROWS: usize = 1_000_000;

/// Runs a script, in memory if there is no database. If its last statement is a query, the answer is
/// an array with an object for each row, and else `{"rows_changed": n}`.
pub async fn query(
    settings: &Settings,
    database: Option<&Path>,
    sql: &str,
    file_access: bool,
) -> Result<Value> {
    let (settings, database, sql) =
        (settings.clone(), database.map(Path::to_owned), sql.to_owned());
    tokio::task::spawn_blocking(move || {
        let connection = Connection::open(&settings, database.as_deref(), file_access)?;
        let (earlier, last) = split_last(&connection, &sql);
        connection.run_script(earlier)?;
        let as_json = format!(
            "SELECT to_json(noetl_row)::VARCHAR FROM query('{}') noetl_row LIMIT {}",
            last.replace('\'', "''"),
            MAX_ROWS + 1
        );
        let Ok(query) = connection.prepare(&as_json) else {
            // Not a query, or a wrong one: running it as it is gives DuckDB's own answer.
            return Ok(json!({"rows_changed": connection.run_script(last)?.rows_changed()}));
        };
        let rows = query.run(&[])?.strings();
        if rows.len() > MAX_ROWS {
            return Err(Error::exhausted(format!("DuckDB: the query has over {MAX_ROWS} rows")));
        }
        let unreadable =
            |_| Error::failed("DuckDB: a row has a NaN or an infinity, which JSON lacks");
        rows.iter().map(|row| serde_json::from_slice::<Value>(row).map_err(unreadable)).collect()
    })
    .await?
}

/// Cuts before the last statement. DuckDB's parser says which semicolon is the right one.
fn split_last<'a>(connection: &Connection, sql: &'a str) -> (&'a str, &'a str) {
    let statements = connection.count_statements(sql);
    let cuts = sql.rmatch_indices(';').map(|(at, _)| sql.split_at(at + 1));
    let mut cuts = cuts.take_while(|_| statements > 1).filter(|(earlier, last)| {
        connection.count_statements(last) == 1
            // A statement added here must count, or the cut is inside a comment.
            && connection.count_statements(&format!("{earlier} SELECT 1")) == statements
    });
    cuts.next().unwrap_or(("", sql))
}
