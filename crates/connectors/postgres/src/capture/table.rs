//! A table to be captured, and whether it can be without losing changes or harming its writers.

use noetl_connect::Obstacle;
use noetl_core::{Error, Result};
use noetl_database::{Description, SourceColumn, is_same_key};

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
    is_logical: bool,
    /// The fields as a query shows them, where a domain has the type that it is made from.
    base_types: Vec<Field>,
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

impl Member {
    /// Why its changes cannot be captured as those of a table with this key.
    fn refusal(&self, key: &[String], partitioned: bool) -> Option<Obstacle> {
        let name = &self.name;
        let full = format!("ALTER TABLE {name} REPLICA IDENTITY FULL;");
        Some(match () {
            () if !self.is_root && !partitioned => unmendable(format!(
                "{name} inherits from it, and the rows there would be missing; capture each table \
                 that has rows by itself"
            )),
            () if !self.is_logged => unmendable(format!(
                "its partition {name} is unlogged or foreign, and publishes no changes"
            )),
            () if self.is_full => return None,
            () if self.key.is_empty() => Obstacle::new(
                format!(
                    "with no replica identity, publishing {name} would make its updates and deletes \
                     fail, unless it is given a primary key"
                ),
                full,
            ),
            () if !is_same_key(&self.key, key) => Obstacle::new(
                format!("the deletes of its partition {name} do not carry the table's key"),
                full,
            ),
            () => return None,
        })
    }
}

fn unmendable(problem: String) -> Obstacle {
    Obstacle { problem, statement: None }
}

fn refused(name: &TableName, why: &str) -> Error {
    Error::failed(format!("cannot capture table {name}: {why}"))
}

impl Table {
    /// Refuses a table that cannot be captured, before anything is made for it.
    pub(super) async fn describe(connection: &mut Connection, name: &TableName) -> Result<Self> {
        let (table, refusals) = Self::inspect(connection, name).await?;
        match refusals.into_iter().next() {
            _ if !table.is_logical => Err(refused(name, "the server needs wal_level = logical")),
            Some(Obstacle { problem, statement: Some(sql) }) => {
                Err(refused(name, &format!("{problem}; run {sql}")))
            }
            Some(Obstacle { problem, .. }) => Err(refused(name, &problem)),
            None => Ok(table),
        }
    }

    /// The table, and all about it that keeps it from being captured.
    pub(super) async fn inspect(
        connection: &mut Connection,
        name: &TableName,
    ) -> Result<(Self, Vec<Obstacle>)> {
        let sql = format!(
            "SELECT relkind, relpersistence, current_setting('wal_level'), oid FROM pg_class WHERE oid = {}",
            name.oid()
        );
        let about = connection.run(&sql).await?;
        match [0, 1].map(|column| about.value(column).unwrap_or_default()) {
            ["", _] => return Err(refused(name, "it does not exist")),
            ["r" | "p", "p"] => {}
            _ => return Err(refused(name, "it is not an ordinary, logged table")),
        }
        let oid = about.value(3).unwrap_or_default().parse().map_err(Error::failed)?;
        let (partitioned, is_logical) =
            (about.value(0) == Some("p"), about.value(2) == Some("logical"));
        let members = members(connection, oid).await?;
        let key = members.first().ok_or_else(|| refused(name, "it does not exist"))?.key.clone();
        let mut refusals: Vec<_> =
            members.iter().filter_map(|member| member.refusal(&key, partitioned)).collect();

        let Columns { fields, base_types, generated } = columns(connection, oid).await?;
        if let Some(column) = generated.iter().find(|column| key.contains(column)) {
            refusals.push(unmendable(format!(
                "its key has the generated column `{column}`, which PostgreSQL does not publish; \
                 make another unique index its replica identity"
            )));
        }
        let is_strict = connection.server_version >= STRICT_GENERATED_SINCE
            && members.iter().any(|member| member.is_full);
        if let Some(column) = generated.first().filter(|_| is_strict) {
            refusals.push(unmendable(format!(
                "with REPLICA IDENTITY FULL and the generated column `{column}`, publishing it would \
                 make its updates and deletes fail; make a unique index its replica identity"
            )));
        }
        let whole_rows = members.iter().all(|member| member.is_full);
        Ok((
            Self {
                name: name.clone(),
                oid,
                partitioned,
                fields,
                key,
                whole_rows,
                is_logical,
                base_types,
            },
            refusals,
        ))
    }

    pub(super) fn description(&self) -> Description {
        let column = |(field, base): (&Field, &Field)| {
            (
                SourceColumn { is_padded: base.is_padded(), ..field.source_column() },
                base.column().r#type,
            )
        };
        let columns = self.fields.iter().zip(&self.base_types).map(column).collect();
        Description { columns, key: self.key.clone(), whole_rows: self.whole_rows }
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

#[derive(Default)]
struct Columns {
    /// Those that are published.
    fields: Vec<Field>,
    base_types: Vec<Field>,
    generated: Vec<String>,
}

async fn columns(connection: &mut Connection, oid: u32) -> Result<Columns> {
    let sql = format!(
        "WITH RECURSIVE typed AS (SELECT attnum, attname, attgenerated, atttypid, atttypmod, \
           atttypid AS base, atttypmod AS modifier FROM pg_attribute \
           WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped \
           UNION ALL SELECT attnum, attname, attgenerated, atttypid, atttypmod, typbasetype, typtypmod \
           FROM typed JOIN pg_type t ON t.oid = base AND typtype = 'd') \
         SELECT attname, attgenerated <> '', atttypid, atttypmod, base, modifier FROM typed \
         JOIN pg_type t ON t.oid = base AND typtype <> 'd' ORDER BY attnum"
    );
    let mut columns = Columns::default();
    for row in connection.run(&sql).await?.rows {
        let text = |column: usize| row[column].clone().unwrap_or_default();
        let field = |first: usize| -> Result<Field> {
            let (oid, typmod) = (text(first).parse(), text(first + 1).parse());
            Ok(Field {
                name: text(0),
                oid: oid.map_err(Error::failed)?,
                typmod: typmod.map_err(Error::failed)?,
            })
        };
        if text(1) == "t" {
            columns.generated.push(text(0));
        } else {
            columns.fields.push(field(2)?);
            columns.base_types.push(field(4)?);
        }
    }
    Ok(columns)
}
