//! What a capture needs of the server: a fit table, a publication and a replication slot.

use std::time::Duration;

use noetl_connect::{Backlog, Environment};
use noetl_core::{Error, Result};

use crate::{
    names::{TableName, derived, list, quote},
    wire::{Connection, Field},
};

const TAKE_OVER_PAUSE: Duration = Duration::from_millis(50);
/// How many pauses an earlier reader gets to leave by itself, and then to be ended.
const GRACE_PAUSES: usize = 10;
const TAKE_OVER_PAUSES: usize = 200;

pub(super) struct Table {
    pub(super) name: TableName,
    pub(super) oid: u32,
    partitioned: bool,
    /// Without generated columns, which the server does not publish.
    pub(super) fields: Vec<Field>,
    pub(super) key: Vec<String>,
    /// `REPLICA IDENTITY FULL`.
    pub(super) whole_rows: bool,
}

impl Table {
    /// Refuses a table that cannot be captured, before anything is made for it.
    pub(super) async fn describe(connection: &mut Connection, name: TableName) -> Result<Self> {
        let sql = format!(
            "SELECT relkind, relreplident, relpersistence, current_setting('wal_level'), oid \
             FROM pg_class WHERE oid = {}",
            name.oid()
        );
        let about = connection.run(&sql).await?;
        let refusal = match [0, 2, 3].map(|column| about.value(column).unwrap_or_default()) {
            ["", ..] => Some("it does not exist"),
            ["r" | "p", "p", "logical"] => None,
            ["r" | "p", "p", _] => Some("the server needs wal_level = logical"),
            _ => Some("it is not an ordinary, logged table"),
        };
        if let Some(refusal) = refusal {
            return Err(Error::failed(format!("cannot capture table {name}: {refusal}")));
        }
        let sql = format!(
            "SELECT attname, atttypid, atttypmod, attnum = ANY (indkey) FROM pg_attribute \
             JOIN pg_class c ON c.oid = attrelid LEFT JOIN pg_index ON indrelid = attrelid \
             AND indimmediate AND CASE relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false \
             ELSE indisprimary END WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped \
             AND attgenerated = '' ORDER BY attnum",
            name.oid()
        );
        let (mut fields, mut key) = (Vec::new(), Vec::new());
        for row in connection.run(&sql).await?.rows {
            let [Some(name), Some(oid), Some(typmod), in_key] = row.as_slice() else { continue };
            key.extend((in_key.as_deref() == Some("t")).then(|| name.clone()));
            let (oid, typmod) =
                (oid.parse().map_err(Error::failed)?, typmod.parse().map_err(Error::failed)?);
            fields.push(Field { name: name.clone(), oid, typmod });
        }
        let whole_rows = about.value(1) == Some("f");
        if key.is_empty() && !whole_rows {
            return Err(Error::failed(format!(
                "cannot capture table {name}: with no replica identity, publishing it would make its \
                 updates and deletes fail; give it a primary key, or REPLICA IDENTITY FULL"
            )));
        }
        let oid = about.value(4).unwrap_or_default().parse().map_err(Error::failed)?;
        Ok(Self { oid, partitioned: about.value(0) == Some("p"), name, fields, key, whole_rows })
    }

    /// With its partitions, but not with tables that inherit from it.
    fn source(&self) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, self.name)
    }

    pub(super) fn select(&self) -> String {
        format!(
            "SELECT {} FROM {}",
            list(self.fields.iter().map(|f| quote(&f.name))),
            self.source()
        )
    }
}

pub(super) fn parse_lsn(text: Option<&str>) -> Result<u64> {
    let half = |half| u64::from_str_radix(half, 16).ok();
    let lsn = text
        .and_then(|text| text.split_once('/'))
        .and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
    lsn.ok_or_else(|| Error::failed("the server gave no WAL position"))
}

/// A slot, and a publication of the same name.
pub(super) struct Slot {
    pub(super) name: String,
    /// The source's, for the log.
    pub(super) step: String,
}

impl Slot {
    pub(super) fn of(environment: &Environment) -> Self {
        Self { name: derived("noetl", &environment.identity), step: environment.step.clone() }
    }

    fn row(&self) -> String {
        format!("FROM pg_replication_slots WHERE slot_name = '{}'", self.name)
    }

    /// Ends the reader that an earlier deployment of this source left on the slot.
    async fn take_over(&self, connection: &mut Connection) -> Result<()> {
        for pause in 0..TAKE_OVER_PAUSES {
            if pause == GRACE_PAUSES {
                tracing::info!(
                    step = self.step,
                    slot = self.name,
                    "ending the slot's earlier reader"
                );
            }
            let ask = if pause < GRACE_PAUSES {
                "active_pid"
            } else {
                "pg_terminate_backend(active_pid)"
            };
            if connection
                .run(&format!("SELECT {ask} {} AND active", self.row()))
                .await?
                .rows
                .is_empty()
            {
                return Ok(());
            }
            tokio::time::sleep(TAKE_OVER_PAUSE).await;
        }
        Err(Error::unavailable(format!("replication slot {} is still in use", self.name)))
    }

    pub(super) async fn remove(&self, connection: &mut Connection) -> Result<()> {
        self.take_over(connection).await?;
        let drop_slot = format!("SELECT pg_drop_replication_slot(slot_name) {}", self.row());
        if !connection.run(&drop_slot).await?.rows.is_empty() {
            tracing::info!(step = self.step, slot = self.name, "dropped a replication slot");
        }
        connection.run(&format!("DROP PUBLICATION IF EXISTS {}", self.name)).await.map(drop)
    }

    /// Leaves a transaction open that sees the table as of the position returned.
    pub(super) async fn create(&self, connection: &mut Connection, table: &Table) -> Result<u64> {
        self.remove(connection).await?;
        let options = if table.partitioned { "WITH (publish_via_partition_root)" } else { "" };
        connection
            .run(&format!(
                "CREATE PUBLICATION {} FOR TABLE {} {options}",
                self.name,
                table.source()
            ))
            .await?;
        connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
        let create = format!("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput USE_SNAPSHOT", self.name);
        match connection.run(&create).await {
            Ok(created) => {
                tracing::info!(step = self.step, slot = self.name, "created a replication slot");
                parse_lsn(created.value(1))
            }
            Err(error) => {
                let undo = format!("ROLLBACK; DROP PUBLICATION {}", self.name);
                // The first error is the one to report, and the next attempt also removes it.
                _ = connection.recover(&undo).await;
                Err(error)
            }
        }
    }

    /// Makes sure that the server still has every change after a position.
    pub(super) async fn reclaim(
        &self,
        connection: &mut Connection,
        table: &Table,
        lsn: u64,
    ) -> Result<()> {
        self.take_over(connection).await?;
        let sql = format!(
            "SELECT confirmed_flush_lsn, restart_lsn, EXISTS (SELECT FROM pg_publication_rel \
             JOIN pg_publication p ON p.oid = prpubid WHERE pubname = slot_name AND prrelid = {}) {}",
            table.name.oid(),
            self.row()
        );
        let slot = connection.run(&sql).await?;
        let fault = match () {
            () if slot.rows.is_empty() => "is gone",
            () if slot.value(1).is_none() => "has lost the WAL that it needs",
            () if parse_lsn(slot.value(0))? > lsn => "was moved past the last checkpoint",
            () if slot.value(2) != Some("t") => {
                "no longer has the table, which may have been made again"
            }
            () => return Ok(()),
        };
        Err(Error::failed(format!(
            "replication slot {} {fault}, so changes to {} may be missing; run with --fresh to copy \
             the table again",
            self.name, table.name
        )))
    }

    /// `None` if there is no slot, or it keeps no WAL.
    pub(super) async fn backlog(&self, connection: &mut Connection) -> Result<Option<Backlog>> {
        let sql = format!(
            "SELECT restart_lsn, confirmed_flush_lsn, pg_current_wal_flush_lsn() {} \
             AND restart_lsn IS NOT NULL AND confirmed_flush_lsn IS NOT NULL",
            self.row()
        );
        let slot = connection.run(&sql).await?;
        let Some(position) = slot.value(1) else { return Ok(None) };
        Ok(Some(Backlog {
            position: position.to_owned(),
            retained_from: parse_lsn(slot.value(0))?,
            acknowledged: parse_lsn(slot.value(1))?,
            end: parse_lsn(slot.value(2))?,
        }))
    }

    pub(super) async fn start(&self, connection: &mut Connection, lsn: u64) -> Result<()> {
        connection.send_query(&format!(
            "START_REPLICATION SLOT {0} LOGICAL {1:X}/{2:X} (proto_version '1', publication_names '{0}')",
            self.name,
            lsn >> 32,
            lsn as u32
        ))?;
        while connection.receive().await?.tag != b'W' {}
        Ok(())
    }
}
