//! The task of an open reader: it audits the tables, has them copied, and follows the log.

use std::{collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use noetl_connect::{Changes, Operation};
use noetl_core::{Error, ErrorKind, Result};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use crate::{
    Assembler, Copied, CopyRequest, Database, Finding, Followed, Log, Position, Stage,
    assembler::Table,
    audit::Verdict,
    copy::{Copy, CopyEvent},
    reader::Durable,
    rows::Cutter,
};

/// How often the server is asked for its position, while catching up and after.
const EAGER_STATUS: Duration = Duration::from_millis(50);
const IDLE_STATUS: Duration = Duration::from_secs(1);
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
/// A reader that waits for a checkpoint connects again after this long anyway.
const LONGEST_ABSENCE: Duration = Duration::from_secs(60);

pub(crate) struct Session<D: Database> {
    database: Arc<D>,
    assembler: Assembler<D>,
    sender: mpsc::Sender<Result<Changes>>,
    durable: watch::Receiver<Durable<D::Position>>,
    /// How long the pipeline may make no progress before the log is closed.
    stall_limit: Duration,
    /// With the former reader whose it is, if any.
    log: Option<(Box<dyn Log<D>>, Option<String>)>,
    copy: Option<Copy<D>>,
    /// From here on this reader's log has the changes of the tables that had another.
    adoption: Option<D::Position>,
    catalog_version: Option<String>,
    /// The revision of the last offset that it has sent.
    sent: u64,
    last_progress: Instant,
    last_message: Instant,
    /// When the log was closed because the pipeline is paused or held back.
    stalled: Option<Instant>,
}

impl<D: Database> Session<D> {
    pub(crate) fn new(
        database: D,
        assembler: Assembler<D>,
        stall_limit: Duration,
        durable: watch::Receiver<Durable<D::Position>>,
        sender: mpsc::Sender<Result<Changes>>,
    ) -> Self {
        Self {
            database: Arc::new(database),
            assembler,
            sender,
            durable,
            stall_limit,
            log: None,
            copy: None,
            adoption: None,
            catalog_version: None,
            sent: 0,
            last_progress: Instant::now(),
            last_message: Instant::now(),
            stalled: None,
        }
    }

    pub(crate) async fn run(mut self) {
        let sender = self.sender.clone();
        tokio::select! {
            Err(error) = self.capture() => drop(sender.send(Err(error)).await),
            () = sender.closed() => drop(self.close_log().await),
        }
    }

    async fn capture(&mut self) -> Result<()> {
        // Before the first audit, which then sees every change to the catalog that precedes it.
        self.assembler.goal = Some(self.database.end().await?);
        self.audit().await?;
        self.claim().await?;
        let tables = self.assembler.tables.iter();
        let kept: Vec<_> =
            tables.map(|table| (&table.options, table.state.origin.as_ref())).collect();
        self.database.retain(&kept).await?;
        self.assembler.is_dirty |= self.assembler.tables.is_empty();

        let (sender, mut status_due) = (self.sender.clone(), Instant::now());
        let mut audit_due = Instant::now() + AUDIT_INTERVAL;
        loop {
            if self.assembler.is_suspect || Instant::now() >= audit_due {
                self.audit().await?;
                (audit_due, self.last_message) = (Instant::now() + AUDIT_INTERVAL, Instant::now());
            }
            self.start_copy();
            self.arrange_log().await?;
            let (has_output, has_room) = (self.assembler.has_output(), !self.assembler.is_full());
            let (log, copy, assembler) = (&mut self.log, &mut self.copy, &mut self.assembler);
            let receive = async {
                match log {
                    Some((log, _)) => log.receive(assembler).await,
                    None => pending().await,
                }
            };
            let copied = async {
                match copy {
                    Some(copy) => copy.next().await,
                    None => pending().await,
                }
            };
            let input = async {
                tokio::select! {
                    received = receive => received.map(|()| None),
                    event = copied => event.map(Some),
                }
            };
            tokio::select! {
                biased;
                () = sleep_until(status_due) => {
                    self.watch_log(has_room).await?;
                    let is_behind = !self.assembler.has_reached_goal()
                        || !self.assembler.select(|t| matches!(t.state.stage, Stage::CatchingUp { .. })).is_empty();
                    status_due = Instant::now() + if is_behind { EAGER_STATUS } else { IDLE_STATUS };
                }
                Ok(()) = self.durable.changed() => {
                    (self.last_progress, self.stalled) = (Instant::now(), None);
                    let released = self.durable.borrow().released.clone();
                    self.assembler.obsolete.retain(|former| !released.contains(former));
                    self.report().await?;
                }
                Ok(permit) = sender.reserve(), if has_output => {
                    permit.send(Ok(self.assembler.take_output()?));
                    (self.sent, self.stalled) = (self.assembler.revision, None);
                    (self.last_progress, self.last_message) = (Instant::now(), Instant::now());
                }
                input = input, if has_room => match input? {
                    Some(event) => {
                        self.take_copied(event).await?;
                        status_due = status_due.min(Instant::now() + EAGER_STATUS);
                    }
                    None => self.last_message = Instant::now(),
                },
            }
        }
    }

    fn is_preparing(&self) -> bool {
        self.assembler.tables.iter().any(|table| table.captured.is_candidate)
    }

    /// Stops the live tables, since one of them cannot go on. Candidates may be about to mend that.
    fn block(&mut self, is_first: bool) -> Result<()> {
        if !is_first && !self.assembler.is_blocked {
            return Err(Error::unavailable(
                "a captured table has changed, so its reader starts again",
            ));
        }
        self.assembler.is_dirty |= !self.assembler.is_blocked;
        self.assembler.is_blocked = true;
        Ok(())
    }

    /// Compares each table with what it was, unless the catalog is as at the last audit.
    async fn audit(&mut self) -> Result<()> {
        let is_read = |index: &usize| self.assembler.tables[*index].captured.is_read;
        let read: Vec<usize> = (0..self.assembler.tables.len()).filter(is_read).collect();
        let tables: Vec<_> =
            read.iter().map(|index| &self.assembler.tables[*index].options).collect();
        let version = self.database.catalog_version(&tables).await?;
        let (is_first, is_new) =
            (self.catalog_version.is_none(), self.catalog_version.as_ref() != Some(&version));
        let is_forced = std::mem::take(&mut self.assembler.is_forced);
        self.assembler.is_suspect = false;
        if !is_new && !is_forced {
            return Ok(());
        }
        let (is_preparing, mut must_block) = (self.is_preparing(), false);
        for index in read {
            let table = &mut self.assembler.tables[index];
            let (was_outdated, was_copying) =
                (table.is_outdated, matches!(table.state.stage, Stage::Copying { .. }));
            let origin = table.state.origin.as_mut().filter(|_| table.state.stage != Stage::Unread);
            let found =
                self.database.audit(&table.options, origin, table.state.former.as_deref()).await;
            match found.and_then(|(description, finding)| table.judge(&description, finding)) {
                Ok(Verdict::GoesOn) => {}
                Ok(Verdict::Waits) if table.captured.is_candidate => {
                    let message =
                        format!("the columns of {} changed while it was copied", table.options);
                    return Err(Error::failed(message)
                        .with_sqlstate("40001")
                        .in_step(&table.captured.step));
                }
                Ok(Verdict::Waits) => must_block = true,
                Err(error)
                    if is_preparing && !table.captured.is_candidate && !error.is_transient() =>
                {
                    must_block = true;
                }
                Err(error) => return Err(error.in_step(&table.captured.step)),
            }
            let table = &self.assembler.tables[index];
            // The running copy is of the table as it was.
            self.copy.take_if(|_| was_copying && table.state.stage == Stage::Unread);
            self.assembler.is_dirty |= table.is_outdated != was_outdated;
        }
        self.catalog_version = Some(version);
        match must_block {
            true => self.block(is_first),
            false if self.assembler.is_blocked && !is_preparing => Err(Error::unavailable(
                "a captured table is as it was again, so its reader starts again",
            )),
            false => Ok(()),
        }
    }

    /// Makes sure that the server still has the changes that each table needs.
    async fn claim(&mut self) -> Result<()> {
        let has_begun = |table: &Table<D>| table.state.stage != Stage::Unread;
        let group = |table: &Table<D>| (table.captured.is_candidate, table.state.former.clone());
        let tables = self.assembler.select(has_begun);
        let groups: BTreeSet<_> =
            tables.iter().map(|index| group(&self.assembler.tables[*index])).collect();
        for own in groups {
            let tables = self.assembler.select(|table| has_begun(table) && group(table) == own);
            let Some(position) = self.assembler.floor(&tables) else { continue };
            let Err(error) = self.database.claim(&position, own.1.as_deref()).await else {
                continue;
            };
            let is_unseen =
                tables.iter().all(|index| !self.assembler.tables[*index].state.is_shown);
            match () {
                () if error.kind() != ErrorKind::Failed => return Err(error),
                () if is_unseen || own.0 => {
                    tables.iter().for_each(|index| {
                        self.assembler.tables[*index].copy_again("the log was lost")
                    });
                }
                () if self.is_preparing() => self.block(true)?,
                () => return Err(error.in_step(&self.assembler.tables[tables[0]].captured.step)),
            }
        }
        Ok(())
    }

    fn start_copy(&mut self) {
        let tables = self.assembler.select(|table| !table.state.is_copied());
        if self.copy.is_some() || tables.is_empty() {
            return;
        }
        let request = |index: &usize| {
            let table = &mut self.assembler.tables[*index];
            if table.captured.counts_rows {
                table.copy_again("its copy was cut short, and it has no key to resume by");
            }
            let (resumed, left) = match &mut table.state.stage {
                Stage::Copying { ranges, is_resumed } => {
                    let (step, name, ranges_left) =
                        (&table.captured.step, &table.options, ranges.len());
                    tracing::info!(step, table = %name, ranges_left, "a snapshot resumes");
                    *is_resumed = true;
                    (table.state.origin.clone(), ranges.clone())
                }
                _ => {
                    tracing::info!(step = table.captured.step, table = %table.options, "a snapshot begins");
                    (None, Vec::new())
                }
            };
            let (table, must_be_exact) = (table.options.clone(), table.captured.counts_rows);
            (CopyRequest { table, must_be_exact, resumed }, left)
        };
        let requests = tables.iter().map(request).collect();
        self.copy = Some(Copy::start(self.database.clone(), tables, requests));
    }

    async fn take_copied(&mut self, event: CopyEvent<D>) -> Result<()> {
        let Some(copy) = &self.copy else { return Ok(()) };
        let assembler = &mut self.assembler;
        match event {
            CopyEvent::Begun(start, copied) => {
                for (index, copied) in copy.tables.iter().zip(copied) {
                    let step = assembler.tables[*index].captured.step.clone();
                    begin_table(assembler, *index, &start, copied)
                        .map_err(|error| error.in_step(&step))?;
                }
            }
            CopyEvent::Rows(table, chunk) => assembler.add_copied(copy.tables[table], chunk)?,
            CopyEvent::RangeDone(table, done) => {
                if let Stage::Copying { ranges, .. } =
                    &mut assembler.tables[copy.tables[table]].state.stage
                {
                    ranges.retain(|range| *range != done);
                }
            }
            CopyEvent::Ended(until) => {
                for index in &copy.tables {
                    let Table { state, captured, options, .. } = &mut assembler.tables[*index];
                    if let Stage::Copying { is_resumed, .. } = state.stage {
                        state.stage = Stage::CatchingUp { until: until.clone(), is_resumed };
                    }
                    let (step, seconds) = (&captured.step, copy.began.elapsed().as_secs());
                    tracing::info!(step, table = %options, seconds, "a snapshot has ended; changes follow");
                }
                self.copy = None;
                assembler.audit_again();
            }
        }
        assembler.is_dirty = true;
        Ok(())
    }

    /// Has the log give the changes of every table that has been copied. Those that had another
    /// reader first take all that only that one's log has.
    async fn arrange_log(&mut self) -> Result<()> {
        if self.stalled.is_some_and(|since| since.elapsed() < LONGEST_ABSENCE) {
            return Ok(());
        }
        if self.assembler.in_transaction() {
            let followed = self.assembler.select(|table| table.is_followed);
            match self.log {
                Some(_) => return Ok(()),
                None if followed.is_empty() => self.assembler.forget_transaction(),
                None => return self.open_log(followed).await,
            }
        }
        self.adopt().await?;
        let copied = self.assembler.select(|table| table.state.is_copied());
        let former =
            copied.iter().find_map(|index| self.assembler.tables[*index].state.former.clone());
        let wanted =
            self.assembler.select(|table| table.state.is_copied() && table.state.former == former);
        let is_open = self.log.as_ref().is_some_and(|(_, own)| *own == former)
            && !wanted.is_empty()
            && wanted.iter().all(|index| self.assembler.tables[*index].is_followed);
        if is_open {
            return Ok(());
        }
        self.close_log().await?;
        self.assembler.advance();
        self.assembler.reached = None;
        for (index, table) in self.assembler.tables.iter_mut().enumerate() {
            table.is_followed = wanted.contains(&index);
        }
        self.open_log(wanted).await
    }

    /// Moves to this reader's log the tables that no longer need their former one's.
    async fn adopt(&mut self) -> Result<()> {
        let tables = self.assembler.select(|table| table.state.former.is_some());
        if tables.is_empty() {
            return Ok(());
        }
        if self.adoption.is_none() {
            let options: Vec<_> =
                tables.iter().map(|index| &self.assembler.tables[*index].options).collect();
            self.adoption = Some(self.database.adopt(&options).await?);
        }
        self.assembler.advance();
        for index in tables {
            let Table { state, is_followed, .. } = &mut self.assembler.tables[index];
            let both = state.position.as_ref().zip(self.adoption.as_ref());
            if !state.is_copied() || both.is_some_and(|(own, adoption)| own.covers(adoption)) {
                state
                    .origin
                    .iter_mut()
                    .zip(&state.position)
                    .for_each(|(origin, at)| D::adopted(origin, at));
                self.assembler.obsolete.extend(state.former.take());
                *is_followed = false;
                self.assembler.audit_again();
            }
        }
        Ok(())
    }

    async fn open_log(&mut self, tables: Vec<usize>) -> Result<()> {
        self.assembler.reconnect();
        let Some(from) = self.assembler.floor(&tables) else { return Ok(()) };
        let followed = tables.iter().filter_map(|index| {
            let Table { options, state, .. } = &self.assembler.tables[*index];
            Some(Followed { index: *index, table: options, origin: state.origin.as_ref()? })
        });
        let former = self.assembler.tables[tables[0]].state.former.clone();
        self.database.claim(&from, former.as_deref()).await?;
        let log =
            self.database.follow(&from, &followed.collect::<Vec<_>>(), former.as_deref()).await?;
        (self.log, self.stalled) = (Some((log, former)), None);
        (self.last_message, self.last_progress) = (Instant::now(), Instant::now());
        self.report().await
    }

    async fn close_log(&mut self) -> Result<()> {
        self.report().await?;
        if let Some((log, _)) = self.log.take() {
            log.close().await;
        }
        Ok(())
    }

    async fn report(&mut self) -> Result<()> {
        let Some((log, former)) = &mut self.log else { return Ok(()) };
        let durable = self.durable.borrow().position.clone().filter(|_| former.is_none());
        let is_held = self.assembler.tables.iter().any(|table| !table.is_followed);
        log.report(durable.as_ref(), is_held).await
    }

    /// Keeps the server informed, and lets go of it while the pipeline takes nothing: a server cannot
    /// shut down while a reader has not confirmed all that it was sent.
    async fn watch_log(&mut self, is_receiving: bool) -> Result<()> {
        if self.log.is_none() {
            return Ok(());
        }
        let awaits_checkpoint =
            !self.assembler.in_transaction() && self.sent > self.durable.borrow().revision;
        if !awaits_checkpoint && !self.assembler.has_output() {
            self.last_progress = Instant::now();
        }
        if self.last_progress.elapsed() > self.stall_limit {
            tracing::info!("a capture is held back, and disconnects meanwhile");
            self.stalled = Some(Instant::now());
            return self.close_log().await;
        }
        if is_receiving && self.last_message.elapsed() > self.database.silence_limit() {
            return Err(Error::unavailable("the replication stream has gone silent"));
        }
        self.report().await
    }
}

/// Empties a table for the rows of a new snapshot, unless it resumes an earlier one.
fn begin_table<D: Database>(
    assembler: &mut Assembler<D>,
    index: usize,
    start: &D::Position,
    copied: Copied<D>,
) -> Result<()> {
    let table = &mut assembler.tables[index];
    if table.state.stage != Stage::Unread {
        return Ok(());
    }
    if let Verdict::Waits = table.judge(&copied.description, Finding::Nothing)? {
        return Err(Error::unavailable(format!(
            "the columns of {} have just changed",
            table.options
        )));
    }
    let had_rows = table.state.origin.replace(copied.origin).is_some()
        || table.captured.former_reader.is_some();
    table.state.stage = Stage::Copying { ranges: copied.ranges, is_resumed: false };
    (table.state.position, table.state.columns) =
        (Some(start.clone()), copied.description.source_columns());
    // An append-only table takes the rows that it has once more, and refuses any that differ.
    if !had_rows || table.captured.append_only && !table.captured.counts_rows {
        return Ok(());
    }
    let mut cutter = Cutter::new(table.captured.columns.clone());
    cutter.push(Operation::Truncate, &[]);
    assembler.add_copied(index, cutter.cut()?)
}
