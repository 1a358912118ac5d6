//! What a capture needs of the server: a publication and a replication slot.

use std::time::Duration;

use noetl_connect::{Backlog, Environment};
use noetl_core::{Error, Result};

use super::table::Table;
use crate::{
    names::{TableName, derived},
    wire::Connection,
};

const TAKE_OVER_PAUSE: Duration = Duration::from_millis(50);
/// How many pauses an earlier reader gets to leave by itself, and then to be ended.
const GRACE_PAUSES: usize = 10;
const TAKE_OVER_PAUSES: usize = 200;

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
        table: &TableName,
        lsn: u64,
    ) -> Result<()> {
        self.take_over(connection).await?;
        let positions = "confirmed_flush_lsn, restart_lsn, pg_current_wal_flush_lsn()";
        let slot = connection.run(&format!("SELECT {positions} {}", self.row())).await?;
        let fault = match () {
            () if slot.rows.is_empty() => "is gone",
            () if slot.value(1).is_none() => "has lost the WAL that it needs",
            () if parse_lsn(slot.value(0))? > lsn => "was moved past the last checkpoint",
            () if parse_lsn(slot.value(2))? < lsn => {
                // It would look sound again once the server had written past the checkpoint.
                self.remove(connection).await?;
                "is on a server that was restored to an earlier point, and has been dropped"
            }
            () => return Ok(()),
        };
        Err(self.fault(table, fault))
    }

    pub(super) fn fault(&self, table: &TableName, fault: &str) -> Error {
        Error::failed(format!(
            "replication slot {} {fault}, so changes to {table} may be missing; run with --fresh to \
             copy the table again",
            self.name
        ))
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
