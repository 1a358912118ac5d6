//! The task that holds a capture's connection, and follows the stream of changes.

use std::time::Duration;

use bytes::BufMut;
use noetl_connect::Piece;
use noetl_core::{Error, Result};
use noetl_types::calendar::MICROS_TO_2000;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};

use super::{
    Resume,
    audit::{Finding, audit},
    pgoutput::Assembler,
    slot::{Slot, parse_lsn},
};
use crate::{
    names::TableName,
    wire::{Connection, Reader, Target},
};

/// How often the server is asked for its position, while catching up and after.
const EAGER_STATUS: Duration = Duration::from_millis(50);
const IDLE_STATUS: Duration = Duration::from_secs(1);
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A capture that waits for a checkpoint connects again after this long anyway.
const LONGEST_ABSENCE: Duration = Duration::from_secs(60);

pub(super) struct Follower {
    pub(super) target: Target,
    pub(super) table: TableName,
    pub(super) slot: Slot,
    /// How long the pipeline may make no progress before the connection is closed.
    pub(super) stall_limit: Duration,
    pub(super) durable_lsn: watch::Receiver<u64>,
    /// Where the slot starts, if this task made it. An earlier position is a former slot's.
    pub(super) slot_start_lsn: u64,
    pub(super) sender: mpsc::Sender<Result<Piece>>,
}

/// Why a replication connection is closed.
enum Ending {
    Unwanted,
    /// The pipeline is paused or held back. A server cannot shut down while a reader has not
    /// confirmed all that it was sent.
    Stalled,
}

impl Follower {
    pub(super) async fn run(mut self, connection: Connection, resume: Option<Resume>) {
        if let Err(error) = self.capture(connection, resume).await {
            _ = self.sender.send(Err(error)).await;
        }
    }

    async fn capture(&mut self, mut connection: Connection, resume: Option<Resume>) -> Result<()> {
        let sender = self.sender.clone();
        // Before the audit, which then sees every change to the catalog that precedes it.
        let goal_lsn =
            parse_lsn(connection.run("SELECT pg_current_wal_flush_lsn()").await?.value(0))?;
        let mut assembler = tokio::select! {
            resume = self.begin(&mut connection, resume) => Assembler::new(resume?, goal_lsn),
            () = sender.closed() => return Ok(()),
        };
        loop {
            self.slot.start(&mut connection, assembler.start()).await?;
            let ending = self.follow(&mut connection, &mut assembler).await?;
            self.close(connection).await?;
            if let Ending::Unwanted = ending {
                return Ok(());
            }
            tracing::info!(
                step = self.slot.step,
                "a capture is held back, and disconnects meanwhile"
            );
            tokio::select! {
                () = self.until_progress(&mut assembler) => {}
                () = sender.closed() => return Ok(()),
            }
            connection = self.target.connect_for_replication().await?;
            self.slot.reclaim(&mut connection, &self.table, assembler.lsn()).await?;
        }
    }

    /// Reads only while no piece is waiting, and keeps the server informed all along.
    async fn follow(
        &mut self,
        connection: &mut Connection,
        assembler: &mut Assembler,
    ) -> Result<Ending> {
        // The server is asked for its position every second. While it decodes a large transaction,
        // it answers only every 30 s.
        let read_timeout = 2 * self.target.silence_limit();
        let [mut status_due, mut audit_due, mut last_message, mut last_progress] =
            [Instant::now(); 4];
        let (sender, mut auditor, start_lsn) = (self.sender.clone(), None, assembler.lsn());
        loop {
            // The server describes a table again after each change to it, before any further row.
            if assembler.take_described() || Instant::now() >= audit_due {
                self.audit(&mut auditor, assembler).await?;
                (audit_due, last_message) = (Instant::now() + AUDIT_INTERVAL, Instant::now());
            }
            let waiting = !assembler.ready.is_empty();
            if !waiting && !assembler.awaits_checkpoint(start_lsn.max(*self.durable_lsn.borrow())) {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.stall_limit {
                return Ok(Ending::Stalled);
            }
            tokio::select! {
                permit = sender.reserve(), if waiting => {
                    if let (Ok(permit), Some(piece)) = (permit, assembler.ready.pop_front()) {
                        permit.send(Ok(piece));
                    }
                    (last_message, last_progress) = (Instant::now(), Instant::now());
                }
                message = connection.receive(), if !waiting => {
                    let mut next = Some(message?);
                    while let Some(message) = next {
                        accept(message.tag, Reader(&message.body), assembler)?;
                        next = connection.buffered()?;
                    }
                    assembler.settle()?;
                    last_message = Instant::now();
                }
                Ok(()) = self.durable_lsn.changed() => {
                    self.report(connection, false).await?;
                    last_progress = Instant::now();
                }
                () = sleep_until(status_due) => {
                    if !waiting && last_message.elapsed() > read_timeout {
                        return Err(Error::unavailable("the replication stream has gone silent"));
                    }
                    self.report(connection, !waiting).await?;
                    status_due = Instant::now() + if assembler.is_caught_up() { IDLE_STATUS } else { EAGER_STATUS };
                }
                () = sender.closed() => return Ok(Ending::Unwanted),
            }
        }
    }

    /// A connection that streams takes no query, so `auditor` is a second one.
    async fn audit(
        &self,
        auditor: &mut Option<Connection>,
        assembler: &mut Assembler,
    ) -> Result<()> {
        let connection = match auditor {
            Some(connection) => connection,
            None => auditor.insert(self.target.connect().await?),
        };
        match audit(connection, &self.table, &self.slot, &assembler.resume).await?.1 {
            Finding::Sound(baseline) => assembler.resume.baseline = Some(baseline),
            // The engine then opens the capture again, which finds the same and makes the copy.
            Finding::Rewritten(reason) => {
                let table = &self.table;
                return Err(Error::unavailable(format!(
                    "table {table} must be copied again: {reason}"
                )));
            }
        }
        Ok(())
    }

    /// Hands on the pieces that are waiting, or else waits for a checkpoint.
    async fn until_progress(&mut self, assembler: &mut Assembler) {
        if assembler.ready.is_empty() {
            _ = timeout(LONGEST_ABSENCE, self.durable_lsn.changed()).await;
        }
        while let Some(piece) = assembler.ready.pop_front() {
            _ = self.sender.send(Ok(piece)).await;
        }
    }

    async fn close(&mut self, mut connection: Connection) -> Result<()> {
        // Closing with input unread could reset the connection before the last report is taken.
        self.report(&mut connection, false).await?;
        connection.send(b'c', &[]);
        _ = timeout(CLOSE_TIMEOUT, connection.finish()).await;
        Ok(())
    }

    /// A position of 0, before the first checkpoint, leaves the slot where it is.
    async fn report(&mut self, connection: &mut Connection, wants_reply: bool) -> Result<()> {
        let durable_lsn = *self.durable_lsn.borrow_and_update();
        let durable_lsn = if durable_lsn < self.slot_start_lsn { 0 } else { durable_lsn };
        let mut status = vec![b'r'];
        (0..3).for_each(|_| status.put_u64(durable_lsn));
        status.put_i64(noetl_core::now_micros() - MICROS_TO_2000);
        status.push(wants_reply.into());
        connection.send(b'd', &status);
        connection.flush().await
    }
}

fn accept(tag: u8, mut body: Reader, assembler: &mut Assembler) -> Result<()> {
    match tag {
        b'd' => {}
        b'c' | b'C' => return Err(Error::unavailable("the server ended the replication stream")),
        _ => return Ok(()),
    }
    match (body.u8()?, body.u64()?) {
        (b'k', sent_lsn) => assembler.reach(sent_lsn),
        _ => {
            let (_wal_end, _sent_at) = (body.u64()?, body.u64()?);
            assembler.accept(body)?;
        }
    }
    Ok(())
}
