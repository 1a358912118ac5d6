//! A table to be captured, and whether it can be without losing changes or harming its writers.

use noetl_core::{Error, Result};

use crate::{
    names::{TableName, list, quote},
    wire::{Connection, Field},
};

/// From this version on, a replica identity may not have a generated column that is unpublished.
const STRICT_GENERATED_SINCE: u32 = 180_000;

pub(super) struct Table {
    pub(super) name: TableName,
    pub(super) oid: u32,
    pub(super) partitioned: bool,
    /// Without generated columns, which the server does not publish.
    pub(super) fields: Vec<Field>,
    pub(super) key: Vec<String>,
    /// It has `REPLICA IDENTITY FULL`, and so has each partition.
    pub(super) whole_rows: bool,
}

/// The table itself, or one that inherits from it or holds its rows as a partition.
struct Member {
    name: String,
    is_root: bool,
    is_logged: bool,
    is_full: bool,
    /// The columns of its identity index, or else of its primary key.
    key: Vec<String>,
}

/// SQL that defines `tree`: a table and all below it, each with the newest transaction that made it
/// part of the table. Unlike `pg_partition_tree`, it waits for no lock.
pub(super) fn with_tree(oid: u32) -> String {
    format!(
        "WITH RECURSIVE tree (member, attached) AS (SELECT {oid}::oid, NULL::xid UNION ALL \
         SELECT inhrelid, CASE WHEN age(attached) < age(i.xmin) THEN attached ELSE i.xmin END \
         FROM tree JOIN pg_inherits i ON inhparent = member)"
    )
}

/// The table first.
async fn members(connection: &mut Connection, oid: u32) -> Result<Vec<Member>> {
    let sql = format!(
        "{} SELECT c.oid::regclass, c.oid = {oid}, relkind IN ('r', 'p') AND relpersistence = 'p', \
         relreplident = 'f', (SELECT json_agg(attname ORDER BY attnum) FROM pg_index \
           JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1]) \
           WHERE indrelid = c.oid AND indimmediate AND CASE relreplident WHEN 'i' THEN indisreplident \
           WHEN 'n' THEN false ELSE indisprimary END) \
         FROM tree JOIN pg_class c ON c.oid = member WHERE c.oid = {oid} OR relkind <> 'p' ORDER BY 2 DESC, 1",
        with_tree(oid)
    );
    let member = |row: Vec<Option<String>>| {
        let is_true = |column: usize| row[column].as_deref() == Some("t");
        let key = serde_json::from_str(row[4].as_deref().unwrap_or("[]")).map_err(Error::failed)?;
        let name = row[0].clone().unwrap_or_default();
        Ok(Member { name, is_root: is_true(1), is_logged: is_true(2), is_full: is_true(3), key })
    };
    connection.run(&sql).await?.rows.into_iter().map(member).collect()
}

pub(super) fn is_subset(some: &[String], all: &[String]) -> bool {
    some.iter().all(|column| all.contains(column))
}

pub(super) fn is_same_key(a: &[String], b: &[String]) -> bool {
    a.len() == b.len() && is_subset(a, b)
}

impl Member {
    /// Why its changes cannot be captured as those of a table with this key.
    fn refusal(&self, key: &[String], partitioned: bool) -> Option<String> {
        let name = &self.name;
        Some(match () {
            () if !self.is_root && !partitioned => format!(
                "{name} inherits from it, and the rows there would be missing; capture each table \
                 that has rows by itself"
            ),
            () if !self.is_logged => {
                format!("its partition {name} is unlogged or foreign, and publishes no changes")
            }
            () if self.is_full => return None,
            () if self.key.is_empty() => format!(
                "with no replica identity, publishing {name} would make its updates and deletes \
                 fail; give it a primary key, or run ALTER TABLE {name} REPLICA IDENTITY FULL"
            ),
            () if !is_same_key(&self.key, key) => format!(
                "the deletes of its partition {name} do not carry the table's key; run ALTER TABLE \
                 {name} REPLICA IDENTITY FULL"
            ),
            () => return None,
        })
    }
}

impl Table {
    /// Refuses a table that cannot be captured, before anything is made for it.
    pub(super) async fn describe(connection: &mut Connection, name: &TableName) -> Result<Self> {
        let refuse = |why: &str| Err(Error::failed(format!("cannot capture table {name}: {why}")));
        let sql = format!(
            "SELECT relkind, relpersistence, current_setting('wal_level'), oid, \
             current_setting('server_version_num')::int >= {STRICT_GENERATED_SINCE} \
             FROM pg_class WHERE oid = {}",
            name.oid()
        );
        let about = connection.run(&sql).await?;
        match [0, 1, 2].map(|column| about.value(column).unwrap_or_default()) {
            ["", ..] => return refuse("it does not exist"),
            ["r" | "p", "p", "logical"] => {}
            ["r" | "p", "p", _] => return refuse("the server needs wal_level = logical"),
            _ => return refuse("it is not an ordinary, logged table"),
        }
        let oid = about.value(3).unwrap_or_default().parse().map_err(Error::failed)?;
        let partitioned = about.value(0) == Some("p");
        let members = members(connection, oid).await?;
        let Some(key) = members.first().map(|root| root.key.clone()) else {
            return refuse("it does not exist");
        };
        if let Some(why) = members.iter().find_map(|member| member.refusal(&key, partitioned)) {
            return refuse(&why);
        }

        let (fields, generated) = columns(connection, oid).await?;
        if let Some(column) = generated.iter().find(|column| key.contains(column)) {
            return refuse(&format!(
                "its key has the generated column `{column}`, which PostgreSQL does not publish; \
                 make another unique index its replica identity"
            ));
        }
        let is_strict = about.value(4) == Some("t") && members.iter().any(|member| member.is_full);
        if let Some(column) = generated.first().filter(|_| is_strict) {
            return refuse(&format!(
                "with REPLICA IDENTITY FULL and the generated column `{column}`, publishing it would \
                 make its updates and deletes fail; make a unique index its replica identity"
            ));
        }
        let whole_rows = members.iter().all(|member| member.is_full);
        Ok(Self { name: name.clone(), oid, partitioned, fields, key, whole_rows })
    }

    /// With its partitions.
    pub(super) fn source(&self) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, self.name)
    }

    pub(super) fn select(&self) -> String {
        let columns = list(self.fields.iter().map(|field| quote(&field.name)));
        format!("SELECT {columns} FROM {}", self.source())
    }
}

/// The columns that are published, and the names of those that are generated.
async fn columns(connection: &mut Connection, oid: u32) -> Result<(Vec<Field>, Vec<String>)> {
    let sql = format!(
        "SELECT attname, atttypid, atttypmod, attgenerated <> '' FROM pg_attribute \
         WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
    );
    let (mut fields, mut generated) = (Vec::new(), Vec::new());
    for row in connection.run(&sql).await?.rows {
        let [Some(name), Some(oid), Some(typmod), Some(is_generated)] = &row[..] else { continue };
        if is_generated == "t" {
            generated.push(name.clone());
            continue;
        }
        let (oid, typmod) =
            (oid.parse().map_err(Error::failed)?, typmod.parse().map_err(Error::failed)?);
        fields.push(Field { name: name.clone(), oid, typmod });
    }
    Ok((fields, generated))
}
