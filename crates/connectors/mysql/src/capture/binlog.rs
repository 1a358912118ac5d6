//! Follows the binary log, as a replica does.

use std::collections::{BTreeSet, HashMap};

use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use mysql_async::{
    BinlogStream, BinlogStreamRequest, Conn,
    binlog::events::{Event, EventData, RowsEventData},
    prelude::Queryable,
};
use mysql_common::io::ParseBuf;
use noetl_connect::Operation;
use noetl_core::{Error, Result};
use noetl_database::{Assembler, Followed, Log, Position};

use super::{
    Gtids, Mysql, RECOVERY,
    image::Layout,
    statement::{Effect, Statement},
    table::Table,
};
use crate::{server::failure, types::TextRow};

/// The types of events that the library does not read.
const XA_PREPARE: u8 = 38;
const MARIADB_GTID: u8 = 162;
const MARIADB_COMPRESSED: std::ops::RangeInclusive<u8> = 165..=171;
/// Flags of a MariaDB GTID: the transaction is one statement, or the first half of an XA one.
const STANDALONE: u8 = 1;
const PREPARED_XA: u8 = 64;
/// The server cannot send the log from that position.
const UNSERVABLE: u16 = 1236;
/// The most table ids, and prepared transactions, that are remembered.
const MOST_REMEMBERED: usize = 4096;

/// Asks for the transactions that are not in `from`, with a heartbeat each second.
pub(super) async fn request(mut connection: Conn, from: &Gtids) -> Result<BinlogStream> {
    // A server disconnects a replica when another comes with the same id.
    let request = BinlogStreamRequest::new(rand::random_range(1 << 30..u32::MAX));
    let heartbeat =
        "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000";
    connection.query_drop(heartbeat).await.map_err(failure)?;
    let request = if super::is_mariadb(&mut connection).await? {
        let state = "SET @mariadb_slave_capability = 4, @slave_connect_state = ?";
        connection.exec_drop(state, (from.connect_state(),)).await.map_err(failure)?;
        request
    } else {
        request.with_gtid().with_gtid_set(from.sids()?)
    };
    connection.get_binlog_stream(request).await.map_err(failure)
}

#[derive(Default)]
struct Transaction {
    id: Gtids,
    /// It ends with its first statement.
    is_standalone: bool,
    /// Its rows are logged before it is known whether they will be committed.
    is_xa: bool,
    xid: String,
    /// The followed tables that it has rows of.
    touched: BTreeSet<usize>,
}

pub(super) struct Binlog {
    events: BinlogStream,
    /// Each with its index in the assembler.
    tables: Vec<(usize, Table)>,
    reached: Gtids,
    is_started: bool,
    transaction: Transaction,
    /// By the id that the log gives a table: the places in `tables` that are it, and its layout.
    mapped: HashMap<u64, (Vec<usize>, Option<Layout>)>,
    /// By XID, the tables that each prepared transaction has touched.
    prepared: HashMap<String, BTreeSet<usize>>,
    rows: [TextRow; 2],
}

fn unfollowable(what: &str) -> Error {
    Error::failed(format!("the binary log has {what}; {RECOVERY}"))
}

impl Binlog {
    pub(super) fn new(events: BinlogStream, from: &Gtids, tables: &[Followed<'_, Mysql>]) -> Self {
        Self {
            events,
            tables: tables.iter().map(|table| (table.index, table.origin.clone())).collect(),
            reached: from.clone(),
            is_started: false,
            transaction: Transaction::default(),
            mapped: HashMap::new(),
            prepared: HashMap::new(),
            rows: Default::default(),
        }
    }

    fn begin(&mut self, id: Gtids, flags: u8, to: &mut Assembler<Mysql>) {
        to.begin(id.clone());
        let (is_standalone, is_xa) = (flags & STANDALONE != 0, flags & PREPARED_XA != 0);
        self.transaction = Transaction { id, is_standalone, is_xa, ..Transaction::default() };
    }

    fn commit(&mut self, to: &mut Assembler<Mysql>) {
        self.reached.merge(&std::mem::take(&mut self.transaction).id);
        to.commit(&self.reached);
    }

    /// Has those of the tables that lack the open transaction copied again.
    fn rewritten(
        indexes: impl IntoIterator<Item = usize>,
        reason: &str,
        to: &mut Assembler<Mysql>,
    ) {
        for index in indexes {
            if to.wants(index) {
                to.rewritten(index, reason);
            }
        }
    }

    fn take(&mut self, event: &Event, to: &mut Assembler<Mysql>) -> Result<()> {
        match event.header().event_type_raw() {
            MARIADB_GTID => return self.take_mariadb_gtid(event, to),
            XA_PREPARE => {
                self.take_prepare(event.data().first() == Some(&1), to);
                return Ok(());
            }
            kind if MARIADB_COMPRESSED.contains(&kind) => {
                return Err(unfollowable("an event from while log_bin_compress was on"));
            }
            _ => {}
        }
        match event
            .read_data()
            .map_err(|error| unfollowable(&format!("a damaged event ({error})")))?
        {
            Some(EventData::GtidEvent(gtid)) => {
                let id = Gtids::mysql(gtid.sid(), gtid.tag().map(|tag| tag.as_str()), gtid.gno());
                self.begin(id, STANDALONE, to);
            }
            Some(EventData::AnonymousGtidEvent(_)) => {
                return Err(unfollowable("a transaction from while gtid_mode was off"));
            }
            Some(EventData::XidEvent(_)) => self.commit(to),
            Some(EventData::QueryEvent(query)) => {
                self.take_statement(&query.query(), &query.schema(), to)
            }
            Some(EventData::ExecuteLoadQueryEvent(load)) => {
                self.take_statement(&load.query(), &load.schema(), to)
            }
            Some(EventData::RowsEvent(rows)) => self.take_rows(&rows, to),
            // A server that has restarted uses its ids for other tables.
            Some(EventData::FormatDescriptionEvent(_)) => self.mapped.clear(),
            Some(EventData::IncidentEvent(_)) => {
                for (index, _) in &self.tables {
                    to.rewritten(*index, "the server says that its log has lost changes");
                }
                if self.transaction.is_standalone {
                    self.commit(to);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn take_mariadb_gtid(&mut self, event: &Event, to: &mut Assembler<Mysql>) -> Result<()> {
        let mut data = ParseBuf(event.data());
        let fields = (data.checked_eat_u64_le(), data.checked_eat_u32_le(), data.checked_eat_u8());
        let (Some(number), Some(domain), Some(flags)) = fields else {
            return Err(unfollowable("a damaged GTID"));
        };
        let id = Gtids::mariadb(domain, event.header().server_id(), number);
        if self.reached.covers(&id) {
            let id = id.connect_state();
            return Err(unfollowable(&format!(
                "{id} out of order, which gtid_strict_mode prevents"
            )));
        }
        self.begin(id, flags, to);
        Ok(())
    }

    fn take_prepare(&mut self, is_one_phase: bool, to: &mut Assembler<Mysql>) {
        let Transaction { xid, touched, .. } = &mut self.transaction;
        if is_one_phase {
            Self::rewritten(touched.clone(), "an XA transaction changed it", to);
        } else if self.prepared.len() < MOST_REMEMBERED {
            self.prepared.insert(std::mem::take(xid), std::mem::take(touched));
        }
        self.commit(to);
    }

    /// The server itself writes the statements that begin and end transactions, always alike.
    fn take_statement(&mut self, text: &str, schema: &str, to: &mut Assembler<Mysql>) {
        let open = &mut self.transaction;
        if text == "BEGIN" || text.starts_with("XA START") {
            (open.is_standalone, open.is_xa) = (false, text != "BEGIN");
        } else if let Some(xid) = text.strip_prefix("XA END ") {
            open.xid = xid.to_owned();
        } else if let Some(xid) = text.strip_prefix("XA COMMIT ") {
            let all = || self.tables.iter().map(|(index, _)| *index).collect();
            let touched = self.prepared.remove(xid).unwrap_or_else(all);
            Self::rewritten(touched, "an XA transaction may have changed it", to);
        } else if let Some(xid) = text.strip_prefix("XA ROLLBACK ") {
            self.prepared.remove(xid);
        } else if text.starts_with("ROLLBACK") {
            Self::rewritten(open.touched.clone(), "logged changes to it were rolled back", to);
        } else if text != "COMMIT" {
            // `CREATE TABLE … SELECT` is logged as this statement, and then its rows.
            open.is_standalone &= !text.ends_with(" START TRANSACTION");
            let statement = Statement::new(text, schema);
            for (index, table) in &self.tables {
                match statement.effect(&table.name) {
                    Effect::None => {}
                    Effect::Definition => to.audit_again(),
                    Effect::Rows if open.is_xa => drop(open.touched.insert(*index)),
                    Effect::Rows => {
                        Self::rewritten([*index], "a statement changed it and logged no rows", to);
                    }
                }
            }
        }
        if open.is_standalone || text == "COMMIT" || text == "ROLLBACK" {
            self.commit(to);
        }
    }

    fn take_rows(&mut self, event: &RowsEventData<'_>, to: &mut Assembler<Mysql>) {
        if self.mapped.len() >= MOST_REMEMBERED {
            self.mapped.clear();
        }
        let Some(map) = self.events.get_tme(event.table_id()) else { return };
        let (places, layout) = self.mapped.entry(event.table_id()).or_insert_with(|| {
            let is_it = |place: &usize| {
                let name = &self.tables[*place].1.name;
                name.schema == map.database_name() && name.name == map.table_name()
            };
            ((0..self.tables.len()).filter(is_it).collect(), Layout::of(map))
        });
        let is_partial = matches!(event, RowsEventData::PartialUpdateRowsEvent(_));
        for (index, table) in places.iter().map(|place| &self.tables[*place]) {
            self.transaction.touched.insert(*index);
            if self.transaction.is_xa || !to.wants(*index) {
                continue;
            }
            let layout = layout.as_ref().filter(|_| !is_partial);
            if layout.is_none_or(|layout| {
                pass_rows(event, layout, *index, table, &mut self.rows, to).is_err()
            }) {
                to.rewritten(*index, "its rows in the log lack columns, or have other ones");
            }
        }
    }
}

fn pass_rows(
    event: &RowsEventData<'_>,
    layout: &Layout,
    index: usize,
    table: &Table,
    [old, new]: &mut [TextRow; 2],
    to: &mut Assembler<Mysql>,
) -> std::io::Result<()> {
    let count = event.num_columns() as usize;
    let [before, after] =
        [event.columns_before_image(), event.columns_after_image()].map(|image| {
            image.map(|present| {
                present.iter_ones().take_while(|place| *place < count).collect::<Vec<_>>()
            })
        });
    let mut data = ParseBuf(event.rows_data());
    while !data.is_empty() {
        for (present, row) in [(&before, &mut *old), (&after, &mut *new)] {
            if let Some(present) = present {
                layout.read(&mut data, present, &table.columns, row)?;
            }
        }
        match (before.is_some(), after.is_some()) {
            (true, true) => to.change(
                index,
                &[(Operation::Move, &old.cells()), (Operation::Upsert, &new.cells())],
            ),
            (true, false) => to.change(index, &[(Operation::Delete, &old.cells())]),
            (false, _) => to.change(index, &[(Operation::Upsert, &new.cells())]),
        }
    }
    Ok(())
}

#[async_trait]
impl Log<Mysql> for Binlog {
    async fn receive(&mut self, to: &mut Assembler<Mysql>) -> Result<()> {
        if !std::mem::replace(&mut self.is_started, true) {
            for (index, table) in &self.tables {
                to.describe(*index, &table.description().source_columns(), None)?;
            }
            to.reach(&self.reached);
            return Ok(());
        }
        let mut next = Some(self.events.next().await);
        while let Some(event) = next {
            match event.ok_or_else(|| Error::unavailable("MySQL ended the binary log's stream"))? {
                Ok(event) => self.take(&event, to)?,
                Err(mysql_async::Error::Server(error)) if error.code == UNSERVABLE => {
                    return Err(Error::failed(format!("{}; {RECOVERY}", error.message)));
                }
                Err(error) => return Err(failure(error)),
            }
            next = if to.is_full() { None } else { self.events.next().now_or_never() };
        }
        Ok(())
    }

    async fn close(self: Box<Self>) {
        _ = self.events.close().await;
    }
}
