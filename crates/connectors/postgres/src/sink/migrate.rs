//! A change of a sink's columns or key: trying it beforehand, and making it together with its rows.

use futures::TryStreamExt;
use noetl_connect::{Mode, SinkBatch, SinkBatches, SinkSetup};
use noetl_core::{Epoch, Result};

use super::{
    TableSink,
    alter::{Alteration, check_rights},
    destination::{Destination, column_names, find, key_names},
    load::Load,
};
use crate::wire::Connection;

impl TableSink {
    /// A sink that is behind may alter the table while the next edit is tried. They take turns, so
    /// that neither plans from columns that the other is changing.
    async fn lock_definition(&self, connection: &mut Connection) -> Result<()> {
        let name = crate::names::literal(format!("noetl {}", self.table));
        connection
            .run(&format!("SELECT pg_advisory_xact_lock(hashtextextended({name}, 0))"))
            .await
            .map(drop)
    }

    /// Makes every change to the table but for its rows, in a transaction that is never committed.
    pub(super) async fn try_change(
        &self,
        connection: &mut Connection,
        previous: Option<&SinkSetup>,
    ) -> Result<()> {
        let Self { table, setup, .. } = self;
        // The table's readers queue behind a lock that is waited for.
        connection.run("BEGIN; SET LOCAL lock_timeout = '5s'").await?;
        self.lock_definition(connection).await?;
        let progress = Destination::create_missing(connection, table, setup, self.owned).await?;
        if let Some(previous) = previous.filter(|previous| *previous != setup) {
            let alteration = Alteration::plan(connection, table, previous, setup).await?;
            alteration.apply(connection, table, false).await?;
        }
        let destination = Destination::find(connection, table, setup, progress).await?;
        check_rights(connection, &destination, previous.is_some()).await?;
        connection.run("ROLLBACK").await.map(drop)
    }

    /// In the range's transaction. It also says whether the epoch is new to the target, which is
    /// otherwise left alone.
    pub(super) async fn begin_migration(
        &self,
        connection: &mut Connection,
        epoch: Epoch,
        previous: &SinkSetup,
        mut removed: SinkBatches,
    ) -> Result<(Destination, bool)> {
        let Self { table, setup, .. } = self;
        let mut own = self.connect().await?;
        own.run("BEGIN").await?;
        let progress = Destination::create_missing(&mut own, table, setup, self.owned).await?;
        own.run("COMMIT").await?;
        self.lock_definition(connection).await?;
        if !self.claim(connection, &progress, epoch).await? {
            return Ok((Destination::find(connection, table, setup, progress).await?, false));
        }
        if let Some((old, columns)) = removable(&column_names(connection, table).await?, previous) {
            let old = std::sync::Arc::new(
                Destination::find(connection, table, &old, progress.clone()).await?,
            );
            while let Some(SinkBatch { rows, weights, .. }) = removed.try_next().await? {
                let batch = SinkBatch::new(rows.project(&columns)?, weights);
                let load = Load::new(&old, &batch, epoch)?;
                load.apply(connection, &load.rows()).await?;
            }
            connection.run(&format!("DROP TABLE IF EXISTS pg_temp.{}", old.stage)).await?;
        }
        let alteration = Alteration::plan(connection, table, previous, setup).await?;
        alteration.apply(connection, table, true).await?;
        let destination = Destination::find(connection, table, setup, progress).await?;
        Ok((destination, true))
    }
}

/// The setup for deleting old rows, and the positions of its columns among the old ones. The table
/// may have lost some already. `None` if it has lost part of the key, so that no row can be found.
fn removable(present: &[String], previous: &SinkSetup) -> Option<(SinkSetup, Vec<usize>)> {
    let is_present = |name: &str| find(present, name).is_ok();
    let (columns, key): (Vec<usize>, _) = match (previous.mode, &previous.key) {
        (Mode::Upsert, Some(key)) if !key.is_empty() => {
            key_names(previous).all(is_present).then_some(())?;
            (
                key.iter().map(|column| *column as usize).collect(),
                Some((0..key.len() as u32).collect()),
            )
        }
        (_, key) => {
            let all = 0..previous.columns.len();
            let columns = all.filter(|column| is_present(&previous.columns[*column].name));
            (columns.collect(), key.clone().filter(|_| previous.mode == Mode::Upsert))
        }
    };
    let named = columns.iter().map(|column| previous.columns[*column].clone()).collect();
    (!columns.is_empty()).then(|| (SinkSetup { columns: named, key, ..previous.clone() }, columns))
}
