//! Builds a key's index after a large first load, which is several times faster than adding to it
//! row by row. Only a table that a sink made is altered.

use noetl_core::Result;

use super::destination::{MADE_COMMENT, OWNED_COMMENT};
use crate::{
    names::{TableName, literal},
    wire::Connection,
};

/// A load is large once it has had this many rows.
pub(super) const LARGE_LOAD_ROWS: usize = 100_000;

/// Drops the table's unique key, and returns the statement that adds it again in this transaction.
/// `None` if someone has changed the index, or is using the table.
pub(super) async fn drop_key(
    connection: &mut Connection,
    table: &TableName,
) -> Result<Option<String>> {
    let sql = format!(
        "SELECT quote_ident(conname), pg_get_constraintdef(k.oid) FROM pg_constraint k \
         JOIN pg_class c ON c.oid = conindid JOIN pg_index ON indexrelid = conindid \
         WHERE conrelid = {} AND contype = 'u' AND obj_description(conrelid, 'pg_class') IN ({}, {}) \
         AND reloptions IS NULL AND reltablespace = 0 AND NOT indisreplident AND NOT indisclustered \
         AND pg_has_role(relowner, 'USAGE') ORDER BY k.oid LIMIT 1",
        table.oid(),
        literal(MADE_COMMENT),
        literal(OWNED_COMMENT)
    );
    let found = connection.run(&sql).await?;
    let Some((name, definition)) = found.value(0).zip(found.value(1)) else { return Ok(None) };
    let drop = format!(
        "SAVEPOINT key; LOCK TABLE {table} NOWAIT; ALTER TABLE {table} DROP CONSTRAINT {name}; RELEASE key"
    );
    match connection.run(&drop).await {
        Ok(_) => Ok(Some(format!("ALTER TABLE {table} ADD CONSTRAINT {name} {definition}"))),
        Err(error) if error.sqlstate().is_some() => {
            connection.recover("ROLLBACK TO key").await.map(|_| None)
        }
        Err(error) => Err(error),
    }
}
