//! Finds or creates the table that a sink writes, and the one that holds its progress.

use noetl_connect::{Delivery, Mode, SinkSetup};
use noetl_core::{Error, Result};

use super::constraints::Constraints;
use crate::{
    names::{TableName, check_length, derived, list, literal, quote},
    wire::Connection,
};

/// One row for each `exactly_once` sink, in its table's schema.
const PROGRESS_TABLE: &str = "noetl_sink_progress";
pub(super) const PROGRESS_VERSION: u32 = 1;
/// Marks the tables of `storage: db`, the only ones that are ever emptied or dropped.
pub(super) const OWNED_COMMENT: &str = "Kept by NoETL for a table with storage: db";
/// Marks the other tables that a sink made, whose columns and key follow the sink's.
pub(super) const MADE_COMMENT: &str = "Made by a NoETL sink";
/// Sinks that start together take turns, since `IF NOT EXISTS` does not cover a race.
const CREATION_LOCK: i64 = 0x6e6f_6574_6c00;
const NULLS_NOT_DISTINCT_SINCE: u32 = 150_000;

/// How rows are matched with those in the table.
pub(super) enum Matching {
    /// Never. Says whether the table has `_op` and `_epoch`.
    Append { op: bool, epoch: bool },
    /// By these columns. `enforced` says that the table refuses a second row with a key.
    Key { columns: Vec<usize>, enforced: bool },
    /// By all their values. A delete takes one of several equal rows.
    EqualRows,
}

impl Matching {
    /// Of a text for `_op` and one for `_epoch`, those that the table has, each after a separator.
    pub(super) fn labels(&self, texts: [String; 2], separator: &str) -> String {
        let Self::Append { op, epoch } = *self else { return String::new() };
        let present = texts.into_iter().zip([op, epoch]).filter(|(_, is_present)| *is_present);
        present.map(|(text, _)| format!("{separator}{text}")).collect()
    }
}

pub(super) struct Destination {
    pub(super) table: TableName,
    pub(super) progress: TableName,
    /// A temporary table with the same columns.
    pub(super) stage: String,
    /// The table's names for the sink's columns, quoted.
    pub(super) columns: Vec<String>,
    pub(super) matching: Matching,
    pub(super) constraints: Constraints,
    /// Row-level security applies to the role, so `COPY` cannot write the table.
    pub(super) has_policies: bool,
}

pub(super) async fn column_names(
    connection: &mut Connection,
    table: &TableName,
) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped",
        table.oid()
    );
    Ok(connection.run(&sql).await?.rows.into_iter().flatten().flatten().collect())
}

pub(super) async fn holds(connection: &mut Connection, condition: &str) -> Result<bool> {
    Ok(connection.run(&format!("SELECT {condition}")).await?.value(0) == Some("t"))
}

pub(super) fn progress_table(of: &TableName) -> TableName {
    TableName { name: PROGRESS_TABLE.to_owned(), ..of.clone() }
}

pub(super) async fn exists(connection: &mut Connection, table: &TableName) -> Result<bool> {
    holds(connection, &format!("{} IS NOT NULL", table.oid())).await
}

impl Destination {
    pub(super) fn key(&self) -> &[usize] {
        if let Matching::Key { columns, .. } = &self.matching { columns } else { &[] }
    }

    pub(super) async fn prepare(
        connection: &mut Connection,
        table: &TableName,
        setup: &SinkSetup,
        owned: bool,
    ) -> Result<Self> {
        connection.run("BEGIN").await?;
        let progress = Self::create_missing(connection, table, setup, owned).await?;
        let destination = Self::find(connection, table, setup, progress).await?;
        connection.run("COMMIT").await.map(|_| destination)
    }

    /// Inside a transaction. Returns the name of the progress table.
    pub(super) async fn create_missing(
        connection: &mut Connection,
        table: &TableName,
        setup: &SinkSetup,
        owned: bool,
    ) -> Result<TableName> {
        connection.run(&format!("SELECT pg_advisory_xact_lock({CREATION_LOCK})")).await?;
        if let Some(schema) = &table.schema
            && holds(connection, &format!("to_regnamespace({}) IS NULL", literal(quote(schema))))
                .await?
        {
            connection.run(&format!("CREATE SCHEMA {}", quote(schema))).await?;
        }
        let progress = progress_table(table);
        if setup.delivery == Delivery::ExactlyOnce {
            prepare_progress(connection, &progress).await?;
        }
        if owned {
            take_over(connection, table, &progress, setup).await?;
        }
        if !exists(connection, table).await? {
            create(connection, table, setup).await?;
            let comment = literal(if owned { OWNED_COMMENT } else { MADE_COMMENT });
            connection.run(&format!("COMMENT ON TABLE {table} IS {comment}")).await?;
        }
        Ok(progress)
    }

    pub(super) async fn find(
        connection: &mut Connection,
        table: &TableName,
        setup: &SinkSetup,
        progress: TableName,
    ) -> Result<Self> {
        let present = column_names(connection, table).await?;
        let names = setup.columns.iter().map(|column| find(&present, &column.name));
        let names = names.collect::<Result<Vec<_>>>()?;
        let has_label = |label| present.iter().any(|name| name == label) && !names.contains(&label);
        let matching = match (setup.mode, &setup.key) {
            (Mode::Append, _) => {
                Matching::Append { op: has_label("_op"), epoch: has_label("_epoch") }
            }
            (_, Some(key)) => {
                let columns: Vec<_> = key.iter().map(|column| *column as usize).collect();
                let enforced =
                    is_unique(connection, table, columns.iter().map(|c| names[*c])).await?;
                Matching::Key { columns, enforced }
            }
            (_, None) => Matching::EqualRows,
        };
        let key: Vec<_> =
            setup.key.iter().flatten().map(|column| names[*column as usize]).collect();
        Ok(Self {
            table: table.clone(),
            progress,
            stage: derived("noetl_stage", &format!("{} {:?}", setup.incarnation, setup.columns)),
            columns: names.into_iter().map(quote).collect(),
            matching,
            constraints: Constraints::of(connection, table, &key).await?,
            has_policies: holds(connection, &format!("row_security_active({})", table.oid()))
                .await?,
        })
    }
}

async fn prepare_progress(connection: &mut Connection, progress: &TableName) -> Result<()> {
    if !exists(connection, progress).await? {
        let columns = "sink text PRIMARY KEY, epoch bigint NOT NULL, version integer NOT NULL";
        return connection.run(&format!("CREATE TABLE {progress} ({columns})")).await.map(drop);
    }
    let has_version = column_names(connection, progress).await?.contains(&"version".to_owned());
    let known = format!("NOT EXISTS (SELECT FROM {progress} WHERE version <> {PROGRESS_VERSION})");
    if has_version && holds(connection, &known).await? {
        return Ok(());
    }
    Err(Error::corrupt(format!("{progress} has a format that this version cannot read")))
}

/// By its exact name, or else in any case.
pub(super) fn find<'a>(present: &'a [String], name: &str) -> Result<&'a str> {
    let loosely = || present.iter().find(|present| present.eq_ignore_ascii_case(name));
    present.iter().find(|present| *present == name).or_else(loosely).map(String::as_str).ok_or_else(
        || {
            Error::failed(format!(
                "it has no column `{name}`, only `{}`; add the column, or leave it out with a view",
                present.join("`, `")
            ))
        },
    )
}

async fn create(connection: &mut Connection, table: &TableName, setup: &SinkSetup) -> Result<()> {
    setup.columns.iter().try_for_each(|column| check_length(&column.name))?;
    let types = noetl_types::types(&setup.columns)?;
    let columns = setup.columns.iter().zip(types);
    let mut parts: Vec<_> =
        columns.map(|(column, ty)| format!("{} {ty}", quote(&column.name))).collect();
    match (setup.mode, &setup.key) {
        (Mode::Append, _) => {
            let labels = [("_op", "text"), ("_epoch", "bigint")].into_iter();
            let labels =
                labels.filter(|label| setup.columns.iter().all(|column| column.name != label.0));
            parts.extend(labels.map(|(name, ty)| format!("{name} {ty} NOT NULL")));
        }
        (_, Some(key)) if !key.is_empty() => parts.push(unique_key(connection, setup).await?),
        _ => {}
    }
    // Its key may be NULL, so it cannot be the identity that a publication of the table would need.
    let create = format!(
        "CREATE TABLE {table} ({}); ALTER TABLE {table} REPLICA IDENTITY FULL",
        list(parts)
    );
    connection.run(&create).await.map(drop)
}

/// The constraint for a sink's key. It is not a primary key, since NULL is a `GROUP BY` key like any
/// other.
pub(super) async fn unique_key(connection: &mut Connection, setup: &SinkSetup) -> Result<String> {
    let modern =
        format!("current_setting('server_version_num')::int >= {NULLS_NOT_DISTINCT_SINCE}");
    let nulls = if holds(connection, &modern).await? { " NULLS NOT DISTINCT" } else { "" };
    Ok(format!("UNIQUE{nulls} ({})", list(key_names(setup).map(quote))))
}

pub(super) fn key_names(setup: &SinkSetup) -> impl Iterator<Item = &str> {
    setup.key.iter().flatten().map(|column| setup.columns[*column as usize].name.as_str())
}

/// Whether a unique index on some of these columns is checked at once for every row.
async fn is_unique<'a>(
    connection: &mut Connection,
    table: &TableName,
    key: impl Iterator<Item = &'a str>,
) -> Result<bool> {
    let sql = format!(
        "EXISTS (SELECT FROM pg_index WHERE indrelid = {} AND indisunique AND indimmediate \
         AND indisvalid AND indpred IS NULL AND indkey::int2[] <@ ARRAY(SELECT attnum \
         FROM pg_attribute WHERE attrelid = indrelid AND attname = ANY (ARRAY[{}]::name[])))",
        table.oid(),
        list(key.map(literal))
    );
    holds(connection, &sql).await
}

/// A new incarnation sends every row again, so what an earlier one left has to go.
async fn take_over(
    connection: &mut Connection,
    table: &TableName,
    progress: &TableName,
    setup: &SinkSetup,
) -> Result<()> {
    let sink = literal(&setup.incarnation);
    let claim = format!(
        "INSERT INTO {progress} (sink, epoch, version) VALUES ({sink}, 0, {PROGRESS_VERSION}) \
         ON CONFLICT DO NOTHING"
    );
    if connection.run(&claim).await?.count() != Some(1) || !exists(connection, table).await? {
        return Ok(());
    }
    let ours = format!("obj_description({}, 'pg_class') = {}", table.oid(), literal(OWNED_COMMENT));
    if !holds(connection, &ours).await? {
        return Err(Error::failed("it exists and was not made by NoETL; rename it, or the step"));
    }
    connection.run(&format!("DROP TABLE {table}")).await.map(drop)
}
