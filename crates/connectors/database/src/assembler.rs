//! Gathers the rows of copies and of the log for each table, and says where a checkpoint may fall.

use std::collections::BTreeSet;

use noetl_connect::{CaptureProgress, CapturedTable, Changes, Chunk, Operation};
use noetl_core::Result;

use crate::{
    Database, Position, SourceColumn, Stage, TableState,
    audit::{find, is_same_key},
    rows::{CHUNK_BYTES, Cell, Cutter},
    state::{self, Offset},
};

/// Whole transactions are handed on once there are this many bytes of them, or no more have come.
const BATCH_BYTES: usize = 256 << 10;
/// The changes that were waiting when a reader was opened go into one epoch, up to this many bytes.
/// A row that stopped the last execution then meets the change that has mended it since.
const JOINED_BYTES: usize = 32 << 20;

pub(crate) struct Table<D: Database> {
    pub captured: CapturedTable,
    pub options: D::Table,
    pub state: TableState<D>,
    /// The open log gives its changes.
    pub is_followed: bool,
    pub is_outdated: bool,
    cutter: Cutter,
    /// Why the rows that the log has now would not fit the copied ones.
    misfit: Option<String>,
    /// How many changes of the open transaction it has taken, and how many of those a new connection
    /// has yet to repeat.
    taken: u64,
    repeats: u64,
}

impl<D: Database> Table<D> {
    pub(crate) fn new(captured: CapturedTable, state: TableState<D>) -> Result<Self> {
        let options = D::table(&captured).map_err(|error| error.in_step(&captured.step))?;
        let cutter = Cutter::default();
        Ok(Self {
            captured,
            options,
            state,
            is_followed: false,
            is_outdated: false,
            cutter,
            misfit: None,
            taken: 0,
            repeats: 0,
        })
    }

    pub(crate) fn copy_again(&mut self, reason: &str) {
        if self.state.stage != Stage::Unread {
            let (step, name) = (&self.captured.step, &self.options);
            tracing::warn!(step, "table {name} is copied again, because {reason}");
        }
        (self.state.stage, self.is_followed) = (Stage::Unread, false);
    }
}

pub struct Assembler<D: Database> {
    pub(crate) tables: Vec<Table<D>>,
    pub(crate) obsolete: BTreeSet<String>,
    pub(crate) revision: u64,
    /// Where the log ended when the reader was opened.
    pub(crate) goal: Option<D::Position>,
    /// The open log has given every transaction before this.
    pub(crate) reached: Option<D::Position>,
    /// The live tables wait for a new plan.
    pub(crate) is_blocked: bool,
    /// The catalog may have changed, and must be audited before any more is handed on.
    pub(crate) is_suspect: bool,
    /// That audit is due even if the catalog looks the same.
    pub(crate) is_forced: bool,
    /// There is something to hand on.
    pub(crate) is_dirty: bool,
    /// Part of a transaction has been handed on, so no barrier can pass until its end is.
    is_holding: bool,
    transaction: Option<D::Position>,
    /// Some table has taken a change of that transaction.
    has_changes: bool,
    chunks: Vec<Chunk>,
    bytes: usize,
    /// How many more bytes may join the first epoch.
    joinable: usize,
}

impl<D: Database> Assembler<D> {
    /// A transaction begins. This position covers it, and no later one.
    pub fn begin(&mut self, transaction: D::Position) {
        self.transaction = Some(transaction);
    }

    pub fn commit(&mut self, position: &D::Position) {
        (self.transaction, self.is_dirty) = (None, true);
        if std::mem::take(&mut self.has_changes) {
            self.tables.iter_mut().for_each(|table| table.taken = 0);
        }
        self.reach(position);
    }

    /// The server has sent every transaction before this.
    pub fn reach(&mut self, position: &D::Position) {
        if self.transaction.is_none()
            && !self.reached.as_ref().is_some_and(|at| at.covers(position))
        {
            self.reached.get_or_insert_with(|| position.clone()).merge(position);
            self.is_dirty = true;
        }
    }

    /// Whether the open transaction is new to a table.
    pub fn wants(&self, table: usize) -> bool {
        let table = &self.tables[table];
        let both = table.state.position.as_ref().zip(self.transaction.as_ref());
        table.is_followed
            && both.is_some_and(|(position, transaction)| !position.covers(transaction))
    }

    pub fn origin_mut(&mut self, table: usize) -> Option<&mut D::Origin> {
        let table = &mut self.tables[table];
        table.state.origin.as_mut().filter(|_| table.is_followed)
    }

    /// The columns of a table's next changes, and the key that its deletes carry unless they have
    /// whole rows. A column whose `family` is empty is taken to be as it was.
    pub fn describe(
        &mut self,
        table: usize,
        columns: &[SourceColumn],
        key: Option<&[String]>,
    ) -> Result<()> {
        let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        if self.tables[table].cutter.columns != names {
            self.cut_table(table)?;
            self.tables[table].cutter.columns = names;
        }
        let Table { captured, state, misfit, cutter, .. } = &mut self.tables[table];
        let padded = state.columns.iter().filter(|column| column.is_padded);
        cutter.padded = padded.map(|column| column.name.clone()).collect();
        let differs = |name: &&String| match (find(&state.columns, name), find(columns, name)) {
            (Some(then), Some(now)) => !now.family.is_empty() && now.family != then.family,
            _ => true,
        };
        let is_other = |key| captured.needs_whole_rows || !is_same_key(key, &captured.planned.key);
        *misfit = match captured.columns.iter().find(differs) {
            Some(column) => Some(format!("its column `{column}` changed")),
            None => key.is_some_and(is_other).then(|| "its key or replica identity changed".into()),
        };
        Ok(())
    }

    /// A change of the open transaction. An update that may change the key is a `Move` of the old
    /// row, and then an `Upsert` of the new.
    pub fn change(&mut self, index: usize, rows: &[(Operation, &[Cell])]) {
        if !self.wants(index) {
            return;
        }
        let table = &mut self.tables[index];
        if table.repeats > 0 {
            table.repeats -= 1;
            return;
        }
        (table.taken, self.has_changes) = (table.taken + 1, true);
        let lacks_values = rows.last().is_some_and(|(_, cells)| cells.contains(&Cell::Unchanged));
        // Rows from a later snapshot may have moved on already, and taken their values with them.
        let may_be_gone =
            lacks_values && matches!(table.state.stage, Stage::CatchingUp { is_resumed: true, .. });
        let moved =
            (may_be_gone && rows.len() > 1).then(|| "a key changed while it was copied".into());
        if let Some(reason) = table.misfit.clone().or(moved) {
            return self.rewritten(index, &reason);
        }
        let before = table.cutter.bytes();
        for (operation, cells) in rows {
            table.cutter.push(if may_be_gone { Operation::Patch } else { *operation }, cells);
        }
        self.bytes += table.cutter.bytes() - before;
    }

    /// A table's rows have changed in a way that the log does not show.
    pub fn rewritten(&mut self, table: usize, reason: &str) {
        if self.tables[table].is_followed {
            self.tables[table].copy_again(reason);
            self.audit_again();
        }
    }

    /// Something in an origin has changed, which the next audit must look at.
    pub fn audit_again(&mut self) {
        (self.is_suspect, self.is_forced) = (true, true);
    }

    /// The catalog may have changed.
    pub fn suspect(&mut self) {
        self.is_suspect = true;
    }

    /// Whether the log should give no more for now.
    pub fn is_full(&self) -> bool {
        let is_due = self.is_dirty && (self.is_holding || self.bytes >= BATCH_BYTES);
        self.is_suspect || self.bytes >= CHUNK_BYTES || is_due && self.can_checkpoint()
    }

    pub(crate) fn new(tables: Vec<Table<D>>, revision: u64, obsolete: BTreeSet<String>) -> Self {
        let resumes = tables.iter().any(|table| table.captured.is_read && table.state.is_shown);
        let only_resumes = resumes && tables.iter().all(|table| table.state.is_copied());
        Self {
            tables,
            obsolete,
            revision,
            goal: None,
            reached: None,
            is_blocked: false,
            is_suspect: true,
            is_dirty: false,
            is_holding: false,
            transaction: None,
            is_forced: false,
            has_changes: false,
            chunks: Vec::new(),
            bytes: 0,
            joinable: if only_resumes { JOINED_BYTES } else { 0 },
        }
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// No table wants the rest of the open transaction.
    pub(crate) fn forget_transaction(&mut self) {
        self.transaction = None;
        self.tables.iter_mut().for_each(|table| table.taken = 0);
    }

    pub(crate) fn is_read(&self, table: &Table<D>) -> bool {
        table.captured.is_read && (table.captured.is_candidate || !self.is_blocked)
    }

    /// The places of the tables that are read and pass a test.
    pub(crate) fn select(&self, test: impl Fn(&Table<D>) -> bool) -> Vec<usize> {
        let passes =
            |index: &usize| self.is_read(&self.tables[*index]) && test(&self.tables[*index]);
        (0..self.tables.len()).filter(passes).collect()
    }

    pub(crate) fn floor(&self, tables: &[usize]) -> Option<D::Position> {
        state::floor(tables.iter().map(|index| &self.tables[*index].state))
    }

    /// A new connection sends an open transaction again from its beginning.
    pub(crate) fn reconnect(&mut self) {
        self.advance();
        self.tables.iter_mut().for_each(|table| table.repeats = table.taken);
    }

    /// Moves the followed tables up to the log.
    pub(crate) fn advance(&mut self) {
        let Some(reached) = &self.reached else { return };
        let followed = self.tables.iter_mut().filter(|table| table.is_followed);
        followed
            .filter_map(|table| table.state.position.as_mut())
            .for_each(|own| own.merge(reached));
    }

    fn cut_table(&mut self, index: usize) -> Result<()> {
        let table = &mut self.tables[index];
        if !table.cutter.is_empty() {
            self.chunks.push(Chunk { position: table.captured.id as i64, ..table.cutter.cut()? });
        }
        Ok(())
    }

    pub(crate) fn add_copied(&mut self, index: usize, chunk: Chunk) -> Result<()> {
        self.cut_table(index)?;
        (self.bytes, self.is_dirty) = (self.bytes + chunk.data.len(), true);
        self.chunks.push(Chunk { position: self.tables[index].captured.id as i64, ..chunk });
        Ok(())
    }

    /// Whether these tables show one state of the database, as far as the log has got.
    fn are_level<'a>(&self, tables: impl Iterator<Item = &'a Table<D>>) -> bool {
        let mut first = None;
        tables.filter(|table| self.is_read(table)).all(|table| {
            let mut position = table.state.position.clone();
            if let Some((own, reached)) =
                position.as_mut().zip(self.reached.as_ref()).filter(|_| table.is_followed)
            {
                own.merge(reached);
            }
            let is_consistent = match &table.state.stage {
                Stage::CatchingUp { until, .. } => {
                    position.as_ref().is_some_and(|at| at.covers(until))
                }
                stage => *stage == Stage::Following,
            };
            is_consistent
                && table.state.former.is_none()
                && *first.get_or_insert(position.clone()) == position
        })
    }

    pub(crate) fn has_reached_goal(&self) -> bool {
        self.reached
            .as_ref()
            .zip(self.goal.as_ref())
            .is_some_and(|(reached, goal)| reached.covers(goal))
    }

    fn can_checkpoint(&self) -> bool {
        self.transaction.is_none()
            && (self.joinable <= self.bytes || self.is_blocked || self.has_reached_goal())
            && self.are_level(self.tables.iter().filter(|table| table.state.is_shown))
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.is_suspect && (self.bytes >= CHUNK_BYTES || self.is_dirty && self.can_checkpoint())
    }

    pub(crate) fn take_output(&mut self) -> Result<Changes> {
        (0..self.tables.len()).try_for_each(|table| self.cut_table(table))?;
        self.is_holding = !self.can_checkpoint();
        self.joinable = if self.is_holding { self.joinable.saturating_sub(self.bytes) } else { 0 };
        (self.bytes, self.is_dirty) = (0, self.is_holding);
        let progress = (!self.is_holding).then(|| self.progress()).transpose()?;
        Ok(Changes { chunks: std::mem::take(&mut self.chunks), progress })
    }

    fn progress(&mut self) -> Result<CaptureProgress> {
        self.advance();
        // New tables are shown together, and only as of the same transaction as the others.
        let is_ready = |table: &&Table<D>| table.state.is_shown || table.state.is_consistent();
        if self.are_level(self.tables.iter().filter(is_ready)) {
            for index in self.select(|table| table.state.is_consistent()) {
                let state = &mut self.tables[index].state;
                (state.stage, state.is_shown) = (Stage::Following, true);
            }
        }
        self.revision += 1;
        let states = self.tables.iter().map(|table| (table.captured.id, &table.state));
        let ids = |test: fn(&&Table<D>) -> bool| {
            self.tables.iter().filter(test).map(|t| t.captured.id).collect()
        };
        let is_behind = |table: &Table<D>| {
            table.state.stage != Stage::Following && !table.captured.is_candidate
        };
        let shown =
            || self.tables.iter().filter(|own| own.state.is_shown && own.state.former.is_none());
        let floor = state::floor(shown().map(|table| &table.state));
        Ok(CaptureProgress {
            ahead: shown()
                .filter(|own| own.state.position != floor)
                .map(|own| own.captured.id)
                .collect(),
            offset: Offset::new(self.revision, states.collect(), self.obsolete.clone()).encode()?,
            whole: ids(|table| table.state.is_shown),
            outdated: ids(|table| table.is_outdated),
            caught_up: !self.is_blocked
                && self.select(is_behind).is_empty()
                && (self.has_reached_goal() || self.tables.is_empty()),
        })
    }
}
