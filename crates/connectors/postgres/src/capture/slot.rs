//! A replication slot, which makes the server keep its WAL for a capture.

use std::time::Duration;

use noetl_connect::Backlog;
use noetl_core::{Error, Result};
use tokio::time::{Instant, sleep};

use crate::{names::literal, wire::Connection};

/// From this version on, a slot can be copied to standbys, and so outlast a failover.
const FAILOVER_SINCE: u32 = 170_000;
/// A transaction that commits without waiting for the disk is there within 0.6 s by default.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);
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

/// Where the WAL on the server's disk ends.
pub(super) async fn flushed(connection: &mut Connection) -> Result<u64> {
    parse_lsn(connection.run("SELECT pg_current_wal_flush_lsn()").await?.value(0))
}

/// The end of the WAL, which may not be on disk yet.
#[derive(Clone, Copy)]
pub(super) struct Inserted {
    pub(super) lsn: u64,
    at: Instant,
}

impl Inserted {
    pub(super) async fn now(connection: &mut Connection) -> Result<Self> {
        let lsn = parse_lsn(connection.run("SELECT pg_current_wal_insert_lsn()").await?.value(0))?;
        Ok(Self { lsn, at: Instant::now() })
    }

    /// A position that the stream can reach, past every transaction that had committed by then.
    pub(super) async fn flushed(self, connection: &mut Connection) -> Result<u64> {
        loop {
            let flushed = flushed(connection).await?;
            if flushed >= self.lsn || self.at.elapsed() > FLUSH_PATIENCE {
                return Ok(flushed.min(self.lsn));
            }
            sleep(TAKE_OVER_PAUSE).await;
        }
    }
}

pub(super) struct Slot {
    pub(super) name: String,
    /// NoETL makes and drops it.
    pub(super) is_own: bool,
}

impl Slot {
    fn row(&self) -> String {
        format!("FROM pg_replication_slots WHERE slot_name = {}", literal(&self.name))
    }

    /// Ends the reader that an earlier deployment of this source left on the slot.
    async fn take_over(&self, connection: &mut Connection) -> Result<()> {
        for pause in 0..TAKE_OVER_PAUSES {
            if pause == GRACE_PAUSES {
                tracing::info!(slot = self.name, "ending the slot's earlier reader");
            }
            // A DBA's slot may be in use by another program.
            let ask = match pause < GRACE_PAUSES {
                true => "active_pid",
                false if self.is_own => "pg_terminate_backend(active_pid)",
                false => {
                    "(SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                          WHERE pid = active_pid AND application_name = current_setting('application_name'))"
                }
            };
            if connection
                .run(&format!("SELECT {ask} {} AND active", self.row()))
                .await?
                .rows
                .is_empty()
            {
                return Ok(());
            }
            sleep(TAKE_OVER_PAUSE).await;
        }
        Err(Error::unavailable(format!("replication slot {} is still in use", self.name)))
    }

    /// Leaves a DBA's slot alone.
    pub(super) async fn remove(&self, connection: &mut Connection) -> Result<()> {
        if !self.is_own {
            return Ok(());
        }
        self.take_over(connection).await?;
        let drop_slot = format!("SELECT pg_drop_replication_slot(slot_name) {}", self.row());
        if !connection.run(&drop_slot).await?.rows.is_empty() {
            tracing::info!(slot = self.name, "dropped a replication slot");
        }
        Ok(())
    }

    /// The position that its reader has confirmed, or else why it cannot be read.
    pub(super) async fn confirmed(
        &self,
        connection: &mut Connection,
    ) -> Result<Result<u64, &'static str>> {
        // Servers before 17 do not say why a slot is invalid.
        let sql = format!(
            "SELECT confirmed_flush_lsn, plugin = 'pgoutput' AND database = current_database(), \
             restart_lsn IS NULL OR wal_status = 'lost' \
             OR to_jsonb(pg_replication_slots) ->> 'invalidation_reason' IS NOT NULL {}",
            self.row()
        );
        let slot = connection.run(&sql).await?;
        Ok(match () {
            () if slot.rows.is_empty() => Err("is gone"),
            () if slot.value(1) != Some("t") => Err("is not a pgoutput slot of this database"),
            () if slot.value(2) == Some("t") || slot.value(0).is_none() => {
                Err("has lost the WAL that it needs")
            }
            () => Ok(parse_lsn(slot.value(0))?),
        })
    }

    pub(super) fn creation(&self, more: &str) -> String {
        format!(
            "SELECT pg_create_logical_replication_slot({}, 'pgoutput'{more})",
            literal(&self.name)
        )
    }

    /// Makes the slot, unless it is there and can be read.
    pub(super) async fn prepare(&self, connection: &mut Connection) -> Result<()> {
        let Err(fault) = self.confirmed(connection).await? else { return Ok(()) };
        if !self.is_own {
            let (name, creation) = (&self.name, self.creation(""));
            return Err(Error::failed(format!(
                "replication slot {name} {fault}; have a DBA run: {creation}"
            )));
        }
        self.remove(connection).await?;
        let can_fail_over = connection.server_version >= FAILOVER_SINCE;
        connection
            .run(&self.creation(if can_fail_over { ", failover => true" } else { "" }))
            .await?;
        tracing::info!(slot = self.name, "created a replication slot");
        Ok(())
    }

    /// Makes sure that the server still has every change after a position.
    pub(super) async fn claim(&self, connection: &mut Connection, lsn: u64) -> Result<()> {
        self.take_over(connection).await?;
        let fault = match self.confirmed(connection).await? {
            Err(fault) => fault,
            Ok(confirmed) if confirmed > lsn => "was moved past the last checkpoint",
            Ok(_) if flushed(connection).await? < lsn => {
                // It might look sound again once the server had written past the checkpoint.
                self.remove(connection).await?;
                "is on a server that was restored to an earlier point"
            }
            Ok(_) => return Ok(()),
        };
        Err(Error::failed(format!(
            "replication slot {} {fault}, so changes may be missing; run with --fresh to copy the tables again",
            self.name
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
}
