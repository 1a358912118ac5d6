//! Turns the messages of the `pgoutput` plug-in into pieces that end where transactions do.

use std::collections::VecDeque;

use noetl_connect::Piece;
use noetl_core::Result;

use super::{Resume, audit::changed_key, table::is_same_key};
use crate::{
    rows::{Cell, Cutter, Operation},
    wire::{Field, Reader},
};

pub(super) struct Assembler {
    pub(super) ready: VecDeque<Piece>,
    cutter: Cutter,
    pub(super) resume: Resume,
    /// Where the WAL ended when the read was opened.
    goal_lsn: u64,
    announced_lsn: Option<u64>,
    in_transaction: bool,
    /// Part of a transaction is out, and no barrier can pass until its end is.
    holding: bool,
    /// The position of the last piece.
    emitted_lsn: u64,
    /// How many changes of the open transaction have been taken, and how many of those a new
    /// connection has yet to repeat.
    taken_changes: u64,
    repeats: u64,
    described: bool,
}

impl Assembler {
    pub(super) fn new(resume: Resume, goal_lsn: u64) -> Self {
        let mut cutter = Cutter::default();
        cutter.fields = resume.fields.clone();
        Self {
            ready: VecDeque::new(),
            cutter,
            resume,
            goal_lsn,
            announced_lsn: None,
            in_transaction: false,
            holding: false,
            emitted_lsn: 0,
            taken_changes: 0,
            repeats: 0,
            described: false,
        }
    }

    /// Every transaction that ends at or before this is taken.
    pub(super) fn lsn(&self) -> u64 {
        self.resume.lsn.unwrap_or(0)
    }

    /// Where a new connection starts. It sends an open transaction again from its beginning.
    pub(super) fn start(&mut self) -> u64 {
        self.repeats = self.taken_changes;
        self.lsn()
    }

    /// Whether the pipeline has whole transactions past this position, and needs no more for now.
    pub(super) fn awaits_checkpoint(&self, durable_lsn: u64) -> bool {
        !self.in_transaction && self.emitted_lsn > durable_lsn
    }

    /// Whether the server has described the table since the last call.
    pub(super) fn take_described(&mut self) -> bool {
        std::mem::take(&mut self.described)
    }

    pub(super) fn is_caught_up(&self) -> bool {
        self.announced_lsn.is_some()
    }

    fn cut(&mut self) -> Result<()> {
        if !self.cutter.is_empty() || self.holding && !self.in_transaction {
            let (chunk, resume) = (self.cutter.cut()?, self.resume.encode()?);
            self.ready.push_back(Piece::Data {
                chunk,
                offset: resume,
                boundary: !self.in_transaction,
            });
            (self.holding, self.emitted_lsn) = (self.in_transaction, self.lsn());
        }
        Ok(())
    }

    /// Hands on the whole transactions gathered so far. Called when the server has no more for now.
    pub(super) fn settle(&mut self) -> Result<()> {
        if self.in_transaction {
            return Ok(());
        }
        self.cut()?;
        if self.resume.lsn >= Some(self.goal_lsn) && self.resume.lsn > self.announced_lsn {
            (self.announced_lsn, self.emitted_lsn) = (self.resume.lsn, self.lsn());
            self.ready.push_back(Piece::CaughtUp { offset: self.resume.encode()? });
        }
        Ok(())
    }

    /// The server has sent every transaction that ends before this.
    pub(super) fn reach(&mut self, lsn: u64) {
        if !self.in_transaction {
            self.resume.lsn = self.resume.lsn.max(Some(lsn));
        }
    }

    pub(super) fn accept(&mut self, mut message: Reader) -> Result<()> {
        match message.u8()? {
            b'B' => self.in_transaction = true,
            b'C' => {
                let (_flags, _commit_lsn, end_lsn) =
                    (message.u8()?, message.u64()?, message.u64()?);
                (self.in_transaction, self.taken_changes) = (false, 0);
                self.reach(end_lsn);
                if self.holding || !self.is_caught_up() && end_lsn >= self.goal_lsn {
                    self.settle()?;
                }
            }
            b'R' => self.relation(message)?,
            b'T' | b'I' | b'U' | b'D' if self.repeats > 0 => self.repeats -= 1,
            kind @ (b'T' | b'I' | b'U' | b'D') => self.change(kind, message)?,
            _ => {}
        }
        if self.cutter.is_full() { self.cut() } else { Ok(()) }
    }

    /// Partitions are described too, but their changes come in the shape of the table.
    fn relation(&mut self, mut message: Reader) -> Result<()> {
        let (oid, _schema, _name) = (message.i32()? as u32, message.string()?, message.string()?);
        if oid != self.resume.table_oid {
            return Ok(());
        }
        let (identity, count) = (message.u8()?, message.u16()?);
        let (mut fields, mut key) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (in_key, name) = (message.u8()? == 1, message.string()?);
            key.extend(in_key.then(|| name.clone()));
            fields.push(Field { name, oid: message.i32()? as u32, typmod: message.i32()? });
        }
        if identity != b'f' && !is_same_key(&self.resume.key, &key) {
            return Err(changed_key());
        }
        self.described = true;
        if fields != self.cutter.fields {
            self.cut()?;
            self.cutter.altered = altered(&self.resume.fields, &fields);
            self.cutter.fields = fields;
        }
        Ok(())
    }

    fn change(&mut self, kind: u8, mut message: Reader) -> Result<()> {
        self.taken_changes += 1;
        if kind == b'T' {
            self.cutter.push(Operation::Truncate, &[]);
            return Ok(());
        }
        let (_table, part) = (message.i32()?, message.u8()?);
        let first = tuple(&mut message)?;
        match (kind, part) {
            (b'D', _) => self.cutter.push(Operation::Delete, &first),
            (_, b'N') => self.cutter.push(Operation::Upsert, &first),
            _ => {
                message.u8()?;
                let mut new = tuple(&mut message)?;
                for (new, old) in new.iter_mut().zip(&first) {
                    if let (Cell::Unchanged, Cell::Text(_)) = (&new, old) {
                        *new = *old;
                    }
                }
                self.cutter.push(Operation::Move, &first);
                self.cutter.push(Operation::Upsert, &new);
            }
        }
        Ok(())
    }
}

/// The columns that were added since a capture began, or given a type that it cannot follow.
pub(super) fn altered(then: &[Field], now: &[Field]) -> Vec<String> {
    let altered = now.iter().filter(|now| !then.iter().any(|then| follows(then, now)));
    altered.map(|field| field.name.clone()).collect()
}

/// Whether the rows copied under one definition of a column still hold under another.
fn follows(then: &Field, now: &Field) -> bool {
    const TEXT_OIDS: [u32; 2] = [25, 1043];
    const INTEGER_OIDS: [u32; 3] = [21, 23, 20];
    let both_in = |oids: &[u32]| oids.contains(&then.oid) && oids.contains(&now.oid);
    then == now || then.name == now.name && (both_in(&TEXT_OIDS) || both_in(&INTEGER_OIDS))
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
