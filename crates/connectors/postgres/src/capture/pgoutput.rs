//! Reads a slot's stream, in the messages of the `pgoutput` plug-in.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use async_trait::async_trait;
use bytes::BufMut;
use noetl_connect::Operation;
use noetl_core::{Error, Result};
use noetl_database::{Assembler, Followed, Log, rows::Cell};
use noetl_types::calendar::MICROS_TO_2000;
use serde::{Deserialize, Serialize};

use super::{Postgres, slot::Slot};
use crate::{
    names::{list, literal, quote},
    wire::{Connection, Field, Message, Reader},
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const RESTORED: &str = "the server was restored to an earlier point";

/// The last transaction that changed a table. A server that was restored from a backup, and has
/// since written past the checkpoint, gives itself away by having other ones there.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct LastChange {
    commit_lsn: u64,
    /// Absent if there has been none since `commit_lsn`.
    commit_micros: Option<u64>,
}

impl LastChange {
    pub(super) fn before(lsn: u64) -> Self {
        Self { commit_lsn: lsn, commit_micros: None }
    }
}

pub(super) struct Stream {
    connection: Connection,
    /// By OID, the assembler's tables that are copies of it.
    tables: HashMap<u32, Vec<usize>>,
    /// The id of the open transaction, and the transaction.
    transaction: (u32, LastChange),
    /// The table that the last message described. Its partition may follow.
    described: Option<u32>,
    /// The tables whose last change the server has yet to send again, with its position.
    expected: Vec<(usize, u64)>,
    /// The tables have every transaction before this. The slot stays until the server has shown as much.
    from: u64,
    confirmed: u64,
    received: u64,
    is_restored: bool,
}

impl Stream {
    pub(super) async fn start(
        mut connection: Connection,
        slot: &Slot,
        publications: BTreeSet<String>,
        from: u64,
        followed: &[Followed<'_, Postgres>],
    ) -> Result<Self> {
        let confirmed = slot.confirmed(&mut connection).await?.unwrap_or(from);
        let changes = followed.iter().map(|table| (table.index, table.origin.last_change));
        // A publication cannot be read from before it was made, which may differ among them.
        let earliest = changes
            .clone()
            .map(|(_, last)| last.commit_lsn)
            .min()
            .filter(|_| publications.len() == 1);
        let start = earliest.unwrap_or(from).clamp(confirmed.min(from), from);
        let expected =
            changes.filter(|(_, last)| last.commit_micros.is_some() && last.commit_lsn >= start);
        let mut tables = HashMap::<_, Vec<_>>::new();
        followed
            .iter()
            .for_each(|table| tables.entry(table.origin.oid).or_default().push(table.index));
        connection.send_query(&format!(
            "START_REPLICATION SLOT {} LOGICAL {:X}/{:X} (proto_version '1', publication_names {})",
            quote(&slot.name),
            start >> 32,
            start as u32,
            literal(list(publications.iter().map(|name| quote(name))))
        ))?;
        while connection.receive().await?.tag != b'W' {}
        Ok(Self {
            connection,
            tables,
            transaction: (0, LastChange::before(0)),
            described: None,
            expected: expected.map(|(table, last)| (table, last.commit_lsn)).collect(),
            from,
            confirmed,
            received: 0,
            is_restored: false,
        })
    }

    fn accept(&mut self, message: &Message, to: &mut Assembler<Postgres>) -> Result<()> {
        let mut body = Reader(&message.body);
        match message.tag {
            b'd' => {}
            b'c' | b'C' => {
                return Err(Error::unavailable("the server ended the replication stream"));
            }
            _ => return Ok(()),
        }
        if let (b'k', sent_lsn) = (body.u8()?, body.u64()?) {
            self.pass(sent_lsn, to);
            to.reach(&sent_lsn);
            return Ok(());
        }
        let (_wal_end, _sent_at, kind) = (body.u64()?, body.u64()?, body.u8()?);
        let described = self.described.take_if(|_| kind != b'Y');
        match kind {
            b'B' => {
                let (commit_lsn, commit_micros, id) =
                    (body.u64()?, Some(body.u64()?), body.i32()? as u32);
                self.transaction = (id, LastChange { commit_lsn, commit_micros });
                to.begin(commit_lsn + 1);
            }
            b'C' => {
                let (_flags, _commit_lsn, end_lsn) = (body.u8()?, body.u64()?, body.u64()?);
                self.pass(end_lsn, to);
                to.commit(&end_lsn);
            }
            b'R' => self.relation(body, described, to)?,
            b'T' => {
                let (count, _options) = (body.i32()?, body.u8()?);
                for _ in 0..count {
                    self.change(body.i32()? as u32, &[(Operation::Truncate, &[])], to);
                }
            }
            b'I' | b'U' | b'D' => self.row(kind, body, to)?,
            _ => {}
        }
        Ok(())
    }

    /// The server has sent every transaction before this.
    fn pass(&mut self, lsn: u64, to: &mut Assembler<Postgres>) {
        self.received = self.received.max(lsn);
        if self.expected.iter().any(|(_, commit_lsn)| *commit_lsn < lsn) {
            self.restored(to);
        }
    }

    fn restored(&mut self, to: &mut Assembler<Postgres>) {
        (self.is_restored, self.expected) = (true, Vec::new());
        self.tables.values().flatten().for_each(|table| to.rewritten(*table, RESTORED));
    }

    /// A partition is described after its table, but its changes come in the shape of the table.
    fn relation(
        &mut self,
        mut message: Reader,
        parent: Option<u32>,
        to: &mut Assembler<Postgres>,
    ) -> Result<()> {
        let (oid, _schema, _name) = (message.i32()? as u32, message.string()?, message.string()?);
        let Some(tables) = self.tables.get(&oid) else {
            for table in parent.and_then(|parent| self.tables.get(&parent)).into_iter().flatten() {
                let is_new = to.wants(*table);
                let origin = to
                    .origin_mut(*table)
                    .filter(|origin| is_new && !origin.shows(self.transaction));
                if origin
                    .and_then(|origin| origin.baseline.as_mut())
                    .is_some_and(|own| own.note_written(oid))
                {
                    to.audit_again();
                }
            }
            return Ok(());
        };
        let (identity, count) = (message.u8()?, message.u16()?);
        let (mut columns, mut key) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (in_key, name) = (message.u8()? == 1, message.string()?);
            key.extend(in_key.then(|| name.clone()));
            columns.push(
                Field { name, oid: message.i32()? as u32, typmod: message.i32()? }.source_column(),
            );
        }
        // The server describes a table again after each change to it, before any further row.
        to.suspect();
        self.described = Some(oid);
        tables
            .iter()
            .try_for_each(|table| to.describe(*table, &columns, (identity != b'f').then_some(&key)))
    }

    fn row(&mut self, kind: u8, mut message: Reader, to: &mut Assembler<Postgres>) -> Result<()> {
        let (oid, part) = (message.i32()? as u32, message.u8()?);
        let first = tuple(&mut message)?;
        match (kind, part) {
            (b'D', _) => self.change(oid, &[(Operation::Delete, &first)], to),
            (_, b'N') => self.change(oid, &[(Operation::Upsert, &first)], to),
            _ => {
                message.u8()?;
                let mut new = tuple(&mut message)?;
                for (new, old) in new.iter_mut().zip(&first) {
                    if let (Cell::Unchanged, Cell::Text(_)) = (&new, old) {
                        *new = *old;
                    }
                }
                self.change(oid, &[(Operation::Move, &first), (Operation::Upsert, &new)], to);
            }
        }
        Ok(())
    }

    fn change(&mut self, oid: u32, rows: &[(Operation, &[Cell])], to: &mut Assembler<Postgres>) {
        let (own, mut is_foreign) = (self.transaction.1, false);
        for table in self.tables.get(&oid).into_iter().flatten() {
            let is_new = to.wants(*table);
            let Some(origin) =
                to.origin_mut(*table).filter(|origin| !origin.shows(self.transaction))
            else {
                continue;
            };
            is_foreign |= !is_new
                && own != origin.last_change
                && own.commit_lsn >= origin.last_change.commit_lsn;
            if !self.expected.is_empty() {
                self.expected.retain(|expected| *expected != (*table, own.commit_lsn));
            }
            if is_new {
                origin.last_change = own;
                to.change(*table, rows);
            }
        }
        if is_foreign {
            self.restored(to);
        }
    }

    fn send_status(&mut self, written: u64, flushed: u64, wants_reply: bool) {
        let mut status = vec![b'r'];
        [written, flushed, flushed].into_iter().for_each(|lsn| status.put_u64(lsn));
        status.put_i64(noetl_core::now_micros() - MICROS_TO_2000);
        status.push(wants_reply.into());
        self.connection.send(b'd', &status);
    }
}

#[async_trait]
impl Log<Postgres> for Stream {
    async fn receive(&mut self, to: &mut Assembler<Postgres>) -> Result<()> {
        let mut next = Some(self.connection.receive().await?);
        while let Some(message) = next {
            self.accept(&message, to)?;
            next = if to.is_full() { None } else { self.connection.buffered()? };
        }
        Ok(())
    }

    /// A position of 0 leaves the slot where it is.
    async fn report(&mut self, durable: Option<&u64>, is_held: bool) -> Result<()> {
        let is_checked = self.received >= self.from && !self.is_restored;
        let durable =
            durable.copied().filter(|lsn| is_checked && *lsn >= self.confirmed).unwrap_or(0);
        self.send_status(durable, durable, !is_held);
        if is_held {
            // With no flushed position, a server that shuts down waits only for the written one.
            self.send_status(self.received, 0, true);
        }
        self.connection.flush().await
    }

    /// Closing with input unread could reset the connection before the last report is taken.
    async fn close(mut self: Box<Self>) {
        self.connection.send(b'c', &[]);
        _ = tokio::time::timeout(CLOSE_TIMEOUT, self.connection.finish()).await;
    }
}

impl super::Origin {
    fn shows(&self, (id, transaction): (u32, LastChange)) -> bool {
        self.visible.as_ref().is_some_and(|visible| visible.shows(id, transaction.commit_lsn))
    }
}

fn tuple<'a>(message: &mut Reader<'a>) -> Result<Vec<Cell<'a>>> {
    let count = message.u16()?;
    let cell = |_| match message.u8()? {
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unchanged),
        _ => {
            let length = message.i32()?;
            message.bytes(length as usize).map(Cell::Text)
        }
    };
    (0..count).map(cell).collect()
}
