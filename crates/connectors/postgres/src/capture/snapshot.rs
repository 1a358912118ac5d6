//! Where a capture starts: at its checkpoint, or with a copy of the table.

use noetl_connect::Piece;
use noetl_core::{Error, Result};
use tokio::time::Instant;

use super::{
    RESUME_VERSION, Resume,
    audit::{Baseline, Finding, audit},
    pgoutput::altered,
    stream::Follower,
    table::Table,
};
use crate::{
    query::fill,
    rows::{Cutter, Operation},
    wire::Connection,
};

/// A long snapshot is not a runaway query, and it must not leave out rows that the stream will bring.
const SESSION: &str = "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; \
    SET row_security = off";

/// The rows that a copy replaces.
enum Replaced {
    Nothing,
    UnfinishedCopy,
    /// Those of a capture at this checkpoint, which stay until the copy is whole.
    Rows(Resume),
}

impl Follower {
    /// The position that the stream starts from, with every row before it sent.
    pub(super) async fn begin(
        &mut self,
        connection: &mut Connection,
        resume: Option<Resume>,
    ) -> Result<Resume> {
        connection.run(SESSION).await?;
        let (step, name) = (&self.slot.step, &self.table);
        let is_first = resume.is_none();
        let Some(resume @ Resume { lsn: Some(lsn), .. }) = resume else {
            let table = Table::describe(connection, name).await?;
            if is_first {
                tracing::info!(step, table = %name, "a snapshot begins");
                return self.snapshot(connection, &table, Replaced::Nothing).await;
            }
            tracing::warn!(step, table = %name, "a snapshot was cut short, and begins again");
            return self.snapshot(connection, &table, Replaced::UnfinishedCopy).await;
        };
        match audit(connection, name, &self.slot, &resume).await? {
            (_, Finding::Sound(baseline)) => {
                self.slot.reclaim(connection, name, lsn).await?;
                tracing::info!(step, table = %name, "a capture resumes from its checkpoint");
                Ok(Resume { baseline: Some(baseline), ..resume })
            }
            (table, Finding::Rewritten(reason)) => {
                tracing::warn!(step, "table {name} is copied again, because {reason}");
                self.snapshot(connection, &table, Replaced::Rows(resume)).await
            }
        }
    }

    async fn snapshot(
        &mut self,
        connection: &mut Connection,
        table: &Table,
        replaced: Replaced,
    ) -> Result<Resume> {
        let began = Instant::now();
        let lsn = self.slot.create(connection, table).await?;
        self.slot_start_lsn = lsn;
        let baseline = Some(Baseline::read(connection, table.oid, &self.slot).await?);
        let mut cutter = Cutter::default();
        if !matches!(replaced, Replaced::Nothing) {
            cutter.push(Operation::Truncate, &[]);
        }
        let shows_at_once = !matches!(replaced, Replaced::Rows(_));
        let (fields, key, has_key) = match replaced {
            Replaced::Rows(Resume { fields, key, has_key, .. }) => (fields, key, has_key),
            _ if table.key.is_empty() => {
                let names = table.fields.iter().map(|field| field.name.clone());
                (table.fields.clone(), names.collect(), false)
            }
            _ => (table.fields.clone(), table.key.clone(), true),
        };
        cutter.altered = altered(&fields, &table.fields);
        let (version, table_oid) = (RESUME_VERSION, table.oid);
        let mut resume = Resume { version, lsn: None, table_oid, fields, key, has_key, baseline };
        connection.send_query(&format!("{}; COMMIT", table.select()))?;
        while resume.lsn.is_none() {
            resume.lsn = (!fill(connection, &mut cutter).await?).then_some(lsn);
            let boundary = shows_at_once || resume.lsn.is_some();
            let piece = Piece::Data { chunk: cutter.cut()?, offset: resume.encode()?, boundary };
            self.sender.send(Ok(piece)).await.map_err(Error::cancelled)?;
        }
        let (step, seconds) = (&self.slot.step, began.elapsed().as_secs());
        tracing::info!(step, table = %table.name, seconds, "a snapshot has ended; changes follow");
        Ok(resume)
    }
}
