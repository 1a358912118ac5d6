//! The task that holds a capture's connection: first the snapshot, then the stream.

use std::time::Duration;

use bytes::BufMut;
use noetl_connect::Piece;
use noetl_core::{Error, Result};
use noetl_types::calendar::MICROS_TO_2000;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use super::{
    RESUME_VERSION, Resume,
    pgoutput::Assembler,
    slot::{Slot, Table, parse_lsn},
};
use crate::{
    query::fill,
    rows::{Cutter, Operation},
    wire::{Connection, Reader},
};

/// How often the server is asked for its position, while catching up and after.
const EAGER_STATUS: Duration = Duration::from_millis(50);
const IDLE_STATUS: Duration = Duration::from_secs(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A long snapshot is not a runaway query, and it must not leave out rows that the stream will bring.
const SESSION: &str = "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; \
    SET row_security = off";

pub(super) struct Follower {
    pub(super) connection: Connection,
    pub(super) slot: Slot,
    /// The server is asked for its position every second, so this much silence means that it is gone.
    pub(super) read_timeout: Duration,
    pub(super) durable_lsn: watch::Receiver<u64>,
    pub(super) sender: mpsc::Sender<Result<Piece>>,
}

impl Follower {
    pub(super) async fn run(mut self, table: Table, resume: Option<Resume>) {
        let sender = self.sender.clone();
        let followed = async {
            let assembler = tokio::select! {
                started = self.start(&table, resume) => started?,
                () = sender.closed() => return Ok(()),
            };
            self.follow(assembler).await
        };
        if let Err(error) = followed.await {
            _ = sender.send(Err(error)).await;
        }
    }

    async fn start(&mut self, table: &Table, resume: Option<Resume>) -> Result<Assembler> {
        self.connection.run(SESSION).await?;
        let goal_lsn =
            parse_lsn(self.connection.run("SELECT pg_current_wal_flush_lsn()").await?.value(0))?;
        let step = &self.slot.step;
        let resume = match resume {
            Some(resume @ Resume { lsn: Some(lsn), .. }) => {
                self.slot.reclaim(&mut self.connection, table, lsn).await?;
                tracing::info!(step, table = %table.name, "a capture resumes from its checkpoint");
                resume
            }
            Some(_) => {
                tracing::warn!(step, table = %table.name, "a snapshot was cut short, and begins again");
                self.snapshot(table, true).await?
            }
            None => {
                tracing::info!(step, table = %table.name, "a snapshot begins");
                self.snapshot(table, false).await?
            }
        };
        self.slot.start(&mut self.connection, resume.lsn.unwrap_or(0)).await?;
        Ok(Assembler::new(resume, goal_lsn))
    }

    async fn snapshot(&mut self, table: &Table, is_repeat: bool) -> Result<Resume> {
        let began = Instant::now();
        let lsn = self.slot.create(&mut self.connection, table).await?;
        let key = if table.whole_rows && table.key.is_empty() {
            table.fields.iter().map(|field| field.name.clone()).collect()
        } else {
            table.key.clone()
        };
        let fields = table.fields.clone();
        let mut resume =
            Resume { version: RESUME_VERSION, lsn: None, table_oid: table.oid, fields, key };
        let mut cutter = Cutter::default();
        if is_repeat {
            cutter.push(Operation::Truncate, &[]);
        }
        self.connection.send_query(&format!("{}; COMMIT", table.select()))?;
        while resume.lsn.is_none() {
            resume.lsn = (!fill(&mut self.connection, &mut cutter).await?).then_some(lsn);
            let piece =
                Piece::Data { chunk: cutter.cut()?, offset: resume.encode()?, boundary: true };
            self.sender.send(Ok(piece)).await.map_err(Error::cancelled)?;
        }
        let (step, seconds) = (&self.slot.step, began.elapsed().as_secs());
        tracing::info!(step, table = %table.name, seconds, "a snapshot has ended; changes follow");
        Ok(resume)
    }

    /// Reads only while no piece is waiting, and keeps the server informed all along.
    async fn follow(&mut self, mut assembler: Assembler) -> Result<()> {
        let (mut status_due, mut last_message) = (Instant::now(), Instant::now());
        let sender = self.sender.clone();
        loop {
            let waiting = !assembler.ready.is_empty();
            tokio::select! {
                permit = sender.reserve(), if waiting => {
                    if let (Ok(permit), Some(piece)) = (permit, assembler.ready.pop_front()) {
                        permit.send(Ok(piece));
                    }
                    last_message = Instant::now();
                }
                message = self.connection.receive(), if !waiting => {
                    let mut next = Some(message?);
                    while let Some(message) = next {
                        self.accept(message.tag, Reader(&message.body), &mut assembler)?;
                        next = self.connection.buffered()?;
                    }
                    assembler.settle()?;
                    last_message = Instant::now();
                }
                Ok(()) = self.durable_lsn.changed() => self.report(false).await?,
                () = sleep_until(status_due) => {
                    if !waiting && last_message.elapsed() > self.read_timeout {
                        return Err(Error::unavailable("the replication stream has gone silent"));
                    }
                    self.report(!waiting).await?;
                    status_due = Instant::now() + if assembler.is_caught_up() { IDLE_STATUS } else { EAGER_STATUS };
                }
                () = sender.closed() => break,
            }
        }
        // Closing with input unread could reset the connection before the last report is taken.
        self.report(false).await?;
        self.connection.send(b'c', &[]);
        _ = tokio::time::timeout(CLOSE_TIMEOUT, self.connection.finish()).await;
        Ok(())
    }

    fn accept(&mut self, tag: u8, mut body: Reader, assembler: &mut Assembler) -> Result<()> {
        match tag {
            b'd' => {}
            b'c' | b'C' => {
                return Err(Error::unavailable("the server ended the replication stream"));
            }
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

    /// A position of 0, before the first checkpoint, leaves the slot where it is.
    async fn report(&mut self, wants_reply: bool) -> Result<()> {
        let durable_lsn = *self.durable_lsn.borrow_and_update();
        let mut status = vec![b'r'];
        (0..3).for_each(|_| status.put_u64(durable_lsn));
        status.put_i64(noetl_core::now_micros() - MICROS_TO_2000);
        status.push(wants_reply.into());
        self.connection.send(b'd', &status);
        self.connection.flush().await
    }
}
