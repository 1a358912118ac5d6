//! The publication that says which tables' changes a slot gives.

use std::time::Duration;

use noetl_core::{Error, Result};

use super::{Postgres, Published, slot::Inserted, table::Table};
use crate::{
    names::{list, literal, quote},
    wire::Connection,
};

const WAIT_PAUSE: Duration = Duration::from_millis(20);
/// A wait for other transactions is logged after this many pauses.
const SILENT_PAUSES: u32 = 250;

/// A publication's version, which changes with anything that could leave out a change of the table.
/// It is `None` unless the publication has every change, under the table's own name.
pub(super) async fn version(
    connection: &mut Connection,
    name: &str,
    table: &Table,
) -> Result<Option<String>> {
    let oid = table.oid;
    let schemas = match connection.server_version >= 150_000 {
        true => "pg_publication_namespace",
        false => "(SELECT 0::oid AS pnpubid, 0::oid AS pnnspid, NULL::xid AS xmin)",
    };
    // Row filters and column lists are read through JSON, since servers before 15 have neither.
    let sql = format!(
        "WITH RECURSIVE line (member) AS (SELECT {oid}::oid UNION ALL \
           SELECT inhparent FROM line JOIN pg_inherits ON inhrelid = member \
           JOIN pg_class c ON c.oid = member AND relispartition) \
         SELECT member = {oid}, pubviaroot, concat_ws(' ', p.xmin, r.xmin, n.xmin), \
           pubinsert AND pubupdate AND pubdelete AND pubtruncate \
           AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL \
         FROM pg_publication p CROSS JOIN line JOIN pg_class c ON c.oid = member \
         LEFT JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = member \
         LEFT JOIN {schemas} n ON pnpubid = p.oid AND pnnspid = relnamespace \
         WHERE pubname = {} AND (puballtables OR prrelid IS NOT NULL OR pnnspid IS NOT NULL) ORDER BY 1",
        literal(name)
    );
    let found = connection.run(&sql).await?;
    let [is_itself, via_root, is_whole] = [0, 1, 3].map(|column| found.value(column) == Some("t"));
    let has_own_name = if via_root { is_itself } else { !table.partitioned };
    Ok(found.value(2).filter(|_| is_whole && has_own_name).map(str::to_owned))
}

/// What would make a publication that has, or lacks, the table give all its changes.
pub(super) async fn statements(
    connection: &mut Connection,
    name: &str,
    table: &Table,
) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot, puballtables, \
         EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = {}) \
         FROM pg_publication p WHERE pubname = {}",
        table.oid,
        literal(name)
    );
    let (found, name, source) = (connection.run(&sql).await?, quote(name), table.source());
    if found.rows.is_empty() {
        return Ok(vec![format!(
            "CREATE PUBLICATION {name} FOR TABLE {source} WITH (publish_via_partition_root)"
        )]);
    }
    let [publishes_all, via_root, has_all, has_it] =
        [0, 1, 2, 3].map(|column| found.value(column) == Some("t"));
    let lacks_option = !publishes_all || table.partitioned && !via_root;
    let clauses = [
        (!publishes_all, "SET (publish = 'insert, update, delete, truncate')".to_owned()),
        (table.partitioned && !via_root, "SET (publish_via_partition_root)".to_owned()),
        (has_it && !lacks_option, format!("DROP TABLE {source}")),
        (!(has_all || has_it && lacks_option), format!("ADD TABLE {source}")),
    ];
    let needed = clauses.into_iter().filter(|(is_needed, _)| *is_needed);
    Ok(needed.map(|(_, clause)| format!("ALTER PUBLICATION {name} {clause}")).collect())
}

/// Has the slot give the tables' changes, and returns the position from which it gives them all.
pub(super) async fn prepare(
    database: &Postgres,
    connection: &mut Connection,
    tables: &[&Published],
) -> Result<u64> {
    let own = format!("BEGIN; SELECT FROM pg_publication WHERE pubname = '{}'", database.own_name);
    let is_new = connection.run(&own).await?.rows.is_empty();
    for published in tables {
        let (table, name) = (
            Table::describe(connection, &published.name).await?,
            database.publication(published, None),
        );
        if version(connection, &name, &table).await?.is_some() {
            continue;
        }
        let statements = statements(connection, &name, &table).await?.join("; ");
        if published.publication.is_some() {
            return Err(Error::failed(format!(
                "publication {name} does not have every change to {published}; have a DBA run: {statements}"
            )));
        }
        connection.run(&statements).await?;
    }
    connection.run("COMMIT").await?;
    let slot = database.slot(None);
    let prepared = slot.prepare(connection).await;
    if prepared.is_err() && is_new {
        // The first error is the one to report, and a publication is of no use without its slot.
        let undo = format!("DROP PUBLICATION IF EXISTS {}", database.own_name);
        _ = async { database.connect().await?.run(&undo).await }.await;
    }
    prepared?;
    // Those may have changed a table before it was published.
    await_transactions(connection).await?;
    Inserted::now(connection).await?.flushed(connection).await
}

/// Waits for the transactions that are writing in this database now.
pub(super) async fn await_transactions(connection: &mut Connection) -> Result<()> {
    let running = "SELECT xid FROM (SELECT backend_xid FROM pg_stat_activity WHERE datname = current_database() \
        UNION ALL SELECT transaction FROM pg_prepared_xacts WHERE database = current_database()) running (xid)";
    let mut left: Vec<_> =
        connection.run(running).await?.rows.into_iter().flatten().flatten().collect();
    for pause in 0.. {
        if left.is_empty() {
            break;
        }
        if pause == SILENT_PAUSES {
            tracing::warn!(
                transactions = left.join(", "),
                "a snapshot waits for open transactions to end"
            );
        }
        tokio::time::sleep(WAIT_PAUSE).await;
        let now: Vec<_> =
            connection.run(running).await?.rows.into_iter().flatten().flatten().collect();
        left.retain(|xid| now.contains(xid));
    }
    Ok(())
}

/// Takes out of NoETL's own publication every table but those with these OIDs, which are SQL.
pub(super) async fn retain(connection: &mut Connection, name: &str, oids: &[String]) -> Result<()> {
    let sql = format!(
        "SELECT prrelid::regclass FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid \
         WHERE pubname = '{name}' AND array_position(ARRAY[{}]::oid[], prrelid) IS NULL",
        oids.join(", ")
    );
    let others = connection.run(&sql).await?.rows.into_iter().flatten().flatten();
    match list(others.map(|table| format!("ONLY {table}"))).as_str() {
        "" => Ok(()),
        others => {
            connection.run(&format!("ALTER PUBLICATION {name} DROP TABLE {others}")).await.map(drop)
        }
    }
}
