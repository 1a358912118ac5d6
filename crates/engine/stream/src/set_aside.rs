//! The rows that a node could not take.
//!
//! Under `on_error: continue` each is kept in the node's state, so it is checkpointed with the
//! rest, and stays until it is retracted or mended. Under `on_error: fail` it fails its epoch at
//! the barrier, unless it has been retracted or mended by then.

use std::{collections::HashMap, sync::Arc};

use arrow::array::ArrayRef;
use noetl_codec::Rows;
use noetl_core::{Error, MB, Result, table_id};
use noetl_pb::{Barrier, Node, SetAsideRow};
use noetl_state::{Snapshot, StateTable, WriteBatch};
use noetl_types::ColumnWriter;
use parking_lot::Mutex;
use prost::Message;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::{OperatorContext, Signals};

/// The node may use this table too, but no key of its own starts with [`PREFIX`].
const SLOT: u8 = 3;
/// No vnode has this number.
pub const PREFIX: [u8; 2] = [0xFF; 2];
const VERSION: u8 = 1;
/// Past this many bytes of rows in an epoch, an actor asks for a barrier, or under `fail` stops.
const EPOCH_BYTES: usize = 16 * MB as usize;
const SCAN_ENTRIES: usize = 1024;

/// The prefix, the version, and a hash of what identifies the row.
type Key = [u8; 19];

pub struct BadRow<'a> {
    /// Tells it from the node's other rows.
    pub id: &'a [u8],
    /// Its key as JSON, or empty.
    pub key: String,
    pub whole: String,
    /// A short form, for messages.
    pub text: &'a str,
    pub copies: i64,
}

/// One node's rows, as one of its actors changes them.
#[derive(Clone)]
pub struct SetAside {
    node: Arc<Node>,
    table: StateTable,
    signals: Signals,
    /// One actor removes the rows of earlier reads for all.
    is_first_actor: bool,
}

/// What an actor's operators have set aside or taken back since the last barrier, by node.
#[derive(Clone, Default)]
pub struct Unsaved(Arc<Mutex<HashMap<u64, Changes>>>);

struct Changes {
    table: StateTable,
    rows: HashMap<Key, RowChange>,
    bytes: usize,
    /// Nothing that is stored counts any longer.
    cleared: bool,
    /// The current read, if each read replaces the rows of the last. Else 0.
    read: u64,
    /// The last read that was seen to be complete, and the last whose predecessors were removed.
    completed_read: u64,
    cleaned_read: u64,
}

#[derive(Default)]
struct RowChange {
    /// What is stored no longer counts.
    mended: bool,
    copies: i64,
    row: Option<SetAsideRow>,
    /// Under `fail`: the error, after its place in the epoch.
    failure: Option<(usize, Error)>,
}

impl Changes {
    fn key(&self, id: &[u8]) -> Key {
        let mut key = [VERSION; 19];
        key[..2].copy_from_slice(&PREFIX);
        key[3..].copy_from_slice(&xxh3_128_with_seed(id, self.read).to_be_bytes());
        key
    }
}

impl SetAside {
    pub fn new(context: &OperatorContext) -> Self {
        Self {
            node: context.node.clone(),
            table: context.table(SLOT),
            signals: context.signals.clone(),
            is_first_actor: context.vnodes.first() == Some(&0),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Changes) -> T) -> T {
        let mut unsaved = self.signals.set_aside.0.lock();
        change(unsaved.entry(self.node.id).or_insert_with(|| Changes {
            table: self.table.clone(),
            rows: HashMap::new(),
            bytes: 0,
            cleared: false,
            read: 0,
            completed_read: 0,
            cleaned_read: 0,
        }))
    }

    /// Under `fail`, the error should name the row.
    pub fn add(&self, bad: BadRow<'_>, error: Error) -> Result<()> {
        let BadRow { id, key, whole, text, copies } = bad;
        let (step, goes_on) = (&self.signals.step_name(&self.node), self.node.continue_on_error);
        if goes_on {
            self.signals.row_error(&self.node, &error, text);
        }
        let is_full = self.change(|changes| {
            changes.bytes += size_of::<RowChange>() + whole.len() + error.message().len();
            let (place, read) = (changes.bytes, changes.read);
            let change = changes.rows.entry(changes.key(id)).or_default();
            change.copies += copies;
            if goes_on {
                let (step, message) = (step.clone(), error.message().to_owned());
                let row =
                    SetAsideRow { step, key, row: whole, message, read, ..Default::default() };
                change.row = Some(row);
            } else {
                change.failure.get_or_insert((place, error.clone().in_step(step)));
            }
            changes.bytes > EPOCH_BYTES
        });
        if is_full && !goes_on {
            return Err(error);
        }
        if is_full || !goes_on {
            self.signals.request_barrier();
        }
        Ok(())
    }

    /// Copies of a row that was added have been retracted.
    pub fn retract(&self, id: &[u8], copies: i64) {
        self.change(|changes| changes.rows.entry(changes.key(id)).or_default().copies -= copies);
    }

    /// If not, [`Self::mend`] has nothing to do.
    pub fn may_have_rows(&self) -> bool {
        !self.table.is_empty() || self.change(|changes| !changes.rows.is_empty())
    }

    /// Removes the rows with these ids, where there are any.
    pub async fn mend<'a>(&self, ids: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let keys: Vec<Key> = self.change(|changes| ids.map(|id| changes.key(id)).collect());
        let stored = self.table.get_many(&keys.iter().map(|key| &key[..]).collect()).await?;
        self.change(|changes| {
            for (key, stored) in keys.into_iter().zip(stored) {
                if stored.is_some() || changes.rows.contains_key(&key) {
                    changes.rows.insert(key, RowChange { mended: true, ..RowChange::default() });
                }
            }
        });
        Ok(())
    }

    /// Removes every row. Only for a node with one actor.
    pub fn clear(&self) {
        self.change(|changes| (changes.rows, changes.cleared) = (HashMap::new(), true));
    }

    /// For a node whose every read brings all the rows again; call it at each barrier. Rows that are
    /// added from now on belong to `read`, and once that is complete, those of earlier ones go.
    pub fn follow_read(&self, read: u64, is_complete: bool) {
        self.change(|changes| {
            changes.read = read;
            if is_complete && self.is_first_actor {
                changes.completed_read = read;
            }
        });
    }
}

impl Unsaved {
    /// Ends the epoch, once the barrier has passed every operator of the actor.
    pub async fn save(&self, barrier: &Barrier) -> Result<()> {
        let mut work = Vec::new();
        for changes in self.0.lock().values_mut() {
            let read = changes.completed_read;
            let cleans = std::mem::replace(&mut changes.cleaned_read, read) != read;
            changes.bytes = 0;
            let cleared = std::mem::take(&mut changes.cleared);
            if cleans || cleared || !changes.rows.is_empty() {
                let rows = std::mem::take(&mut changes.rows);
                work.push((changes.table.clone(), rows, cleared, cleans.then_some(read)));
            }
        }
        let rows = work.iter().flat_map(|(_, rows, ..)| rows.values());
        let failures = rows.filter(|row| row.copies > 0).filter_map(|row| row.failure.as_ref());
        if let Some((_, error)) = failures.min_by_key(|(place, _)| *place) {
            return Err(error.clone());
        }
        for (table, rows, cleared, completed_read) in work {
            if cleared {
                remove(&table, |_| true, barrier).await?;
            }
            write(&table, rows, barrier).await?;
            if let Some(read) = completed_read {
                remove(&table, |row| row.read != read, barrier).await?;
            }
        }
        Ok(())
    }
}

async fn write(table: &StateTable, rows: HashMap<Key, RowChange>, barrier: &Barrier) -> Result<()> {
    let rows = Vec::from_iter(rows);
    let keys: Rows = rows.iter().map(|(key, _)| &key[..]).collect();
    let mut batch = WriteBatch::default();
    for ((key, change), stored) in rows.into_iter().zip(table.get_many(&keys).await?) {
        let was_stored = stored.is_some();
        let stored = stored.filter(|_| !change.mended).map(|row| decode(&key, &row)).transpose()?;
        let copies = stored.as_ref().map_or(0, |row| row.copies) + change.copies;
        let (epoch, at_micros) = (barrier.epoch, barrier.time_micros);
        let added = change.row.map(|row| SetAsideRow { epoch, at_micros, ..row });
        match added.or(stored).filter(|_| copies > 0) {
            Some(row) => batch.put(&key, &SetAsideRow { copies, ..row }.encode_to_vec()),
            None if was_stored => batch.delete(&key),
            None => {}
        }
    }
    table.write(barrier.epoch, batch);
    Ok(())
}

async fn remove(
    table: &StateTable,
    goes: impl Fn(&SetAsideRow) -> bool,
    barrier: &Barrier,
) -> Result<()> {
    let mut batch = WriteBatch::default();
    scan(table, |key, row| {
        if goes(&row) {
            batch.delete(key);
        }
    })
    .await?;
    table.write(barrier.epoch, batch);
    Ok(())
}

async fn scan(table: &StateTable, mut visit: impl FnMut(&[u8], SetAsideRow)) -> Result<()> {
    if table.is_empty() {
        return Ok(());
    }
    let mut cursor = table.scan(&PREFIX, None);
    while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
        for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
            visit(key, decode(key, value)?);
        }
    }
    Ok(())
}

fn decode(key: &[u8], value: &[u8]) -> Result<SetAsideRow> {
    let row = SetAsideRow::decode(value).ok().filter(|_| key.get(2) == Some(&VERSION));
    row.ok_or_else(|| {
        Error::corrupt("a row that was set aside is damaged, or of an unknown version")
    })
}

/// Visits the rows that a node has committed.
pub async fn read(
    snapshot: &Snapshot,
    node: u64,
    mut visit: impl FnMut(SetAsideRow),
) -> Result<()> {
    scan(&snapshot.table(table_id(node, SLOT)), |_, row| visit(row)).await
}

/// One row as a JSON object, with every value whole.
pub fn row_json<'a>(columns: impl Iterator<Item = (&'a str, &'a ArrayRef)>, row: usize) -> String {
    let mut json = vec![b'{'];
    for (name, array) in columns {
        if json.len() > 1 {
            json.push(b',');
        }
        json.extend(serde_json::Value::from(name).to_string().bytes().chain([b':']));
        match ColumnWriter::new(array.as_ref()) {
            Ok(writer) if !writer.is_null(row) => writer.json(row, &mut json),
            _ => json.extend(b"null"),
        }
    }
    json.push(b'}');
    String::from_utf8_lossy(&json).into_owned()
}
