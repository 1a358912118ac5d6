//! Weighted rows by key and time. A stored key is `vnode | key | time | row`, with the latest time
//! first, and its value is the row's weight. A *group* is the `vnode | key` that starts it.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, BooleanArray};
use noetl_codec::{KeyCodec, RowCodec, Rows};
use noetl_core::{Epoch, Error, Result, Vnode};
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{Change, OperatorContext};

use crate::{
    input_types, pick,
    state::{SCAN_ENTRIES, ValueReader, put_int},
};

/// Most scans end within a few rows, so they start small.
const FIRST_SCAN_ENTRIES: usize = 8;
/// What an entry takes in memory, beside its row.
const ENTRY_BYTES: usize = 96;

/// By time and row, the weights. The latest time is last.
pub(super) type Entries = BTreeMap<(i64, Vec<u8>), i64>;
pub(super) type Groups = BTreeMap<Vec<u8>, Entries>;

/// Bytes that sort as the times do.
pub(super) fn time_bytes(time: i64) -> [u8; 8] {
    (time ^ i64::MIN).to_be_bytes()
}

pub(super) fn add_weight<K: Ord>(weights: &mut BTreeMap<K, i64>, key: K, weight: i64) {
    use std::collections::btree_map::Entry;
    match weights.entry(key) {
        Entry::Occupied(own) if *own.get() == -weight => _ = own.remove(),
        entry => *entry.or_default() += weight,
    }
}

/// Adds to stored weights, and deletes the entries that come to none.
pub(super) async fn add_weights(
    table: &StateTable,
    epoch: Epoch,
    keys: &Rows,
    weights: &[i64],
) -> Result<()> {
    let (mut batch, mut value) = (WriteBatch::default(), Vec::new());
    for ((key, weight), stored) in keys.iter().zip(weights).zip(table.get_many(keys).await?) {
        match weight + stored.map_or(Ok(0), |stored| ValueReader::new(&stored).int())? {
            0 => batch.delete(key),
            total => {
                value.clear();
                put_int(&mut value, total);
                batch.put(key, &value);
            }
        }
    }
    table.write_and_spill(epoch, batch).await
}

/// The rows that have no NULL in these columns, and the others.
pub(super) fn split_nulls(change: Change, columns: &[u32]) -> Result<(Change, Change)> {
    let columns = change.pick(columns);
    if columns.iter().all(|column| column.null_count() == 0) {
        return Ok((change.clone(), change.slice(0, 0)));
    }
    let is_whole = |row| Some(columns.iter().all(|column: &ArrayRef| column.is_valid(row)));
    let whole: BooleanArray = (0..change.rows).map(is_whole).collect();
    Ok((change.filter(&whole)?, change.filter(&arrow::compute::not(&whole)?)?))
}

/// Encodes each row's group.
pub(super) struct Grouper {
    columns: Vec<u32>,
    codec: KeyCodec,
    vnode_count: u16,
}

impl Grouper {
    pub(super) fn new(context: &OperatorContext, input: usize, columns: &[u32]) -> Result<Self> {
        let codec = KeyCodec::new(&pick(&input_types(context, input)?, columns));
        Ok(Self { columns: columns.to_vec(), codec, vnode_count: context.vnode_count })
    }

    pub(super) fn groups(&self, change: &Change) -> Result<Rows> {
        let (columns, mut vnodes, mut groups) =
            (change.pick(&self.columns), vec![0; change.rows], Rows::default());
        if !columns.is_empty() {
            noetl_codec::vnodes(&columns, change.rows, self.vnode_count, &mut vnodes)?;
        }
        self.codec.encode_with_vnodes(&columns, &vnodes, &mut groups).map(|()| groups)
    }
}

pub(super) struct Timeline {
    pub table: StateTable,
    grouper: Grouper,
    pub codec: RowCodec,
    /// The changes that are not stored yet.
    pending: Groups,
    pending_bytes: usize,
}

fn stored_key(group: &[u8], time: i64, row: &[u8]) -> Vec<u8> {
    [group, &time_bytes(!time), row].concat()
}

impl Timeline {
    /// For the rows of one input, in the state table of the same number.
    pub(super) fn new(context: &OperatorContext, input: usize, keys: &[u32]) -> Result<Self> {
        Ok(Self {
            table: context.table(input as u8),
            grouper: Grouper::new(context, input, keys)?,
            codec: RowCodec::new(&input_types(context, input)?),
            pending: Groups::new(),
            pending_bytes: 0,
        })
    }

    pub(super) fn add(&mut self, change: &Change, time_of: impl Fn(usize) -> i64) -> Result<()> {
        let encoder = self.codec.encoder(&change.columns)?;
        for (at, group) in self.grouper.groups(change)?.iter().enumerate() {
            let mut row = Vec::new();
            encoder.write(at, &mut row);
            self.pending_bytes += ENTRY_BYTES + group.len() + row.len();
            add_weight(
                self.pending.entry(group.to_vec()).or_default(),
                (time_of(at), row),
                change.weight(at),
            );
        }
        Ok(())
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.pending_bytes
    }

    /// The changes since the last call. The caller is to [`Self::store`] them.
    pub(super) fn take_pending(&mut self) -> Groups {
        self.pending_bytes = 0;
        self.pending.retain(|_, entries| !entries.is_empty());
        std::mem::take(&mut self.pending)
    }

    pub(super) async fn store(&self, epoch: Epoch, changes: &Groups) -> Result<()> {
        let (mut keys, mut weights) = (Rows::default(), Vec::new());
        for (group, entries) in changes {
            for ((time, row), weight) in entries {
                keys.push(&stored_key(group, *time, row));
                weights.push(*weight);
            }
        }
        add_weights(&self.table, epoch, &keys, &weights).await
    }

    /// The group and the row in each stored key.
    pub(super) fn split_keys<'a>(&self, keys: &'a Rows) -> Result<Vec<(&'a [u8], &'a [u8])>> {
        let mut rests: Vec<_> = keys.iter().map(|key| &key[size_of::<Vnode>()..]).collect();
        self.grouper.codec.decode(&mut rests)?;
        let split = |(key, rest): (&'a [u8], &'a [u8])| {
            (&key[..key.len() - rest.len()], &rest[size_of::<i64>()..])
        };
        Ok(keys.iter().zip(rests).map(split).collect())
    }

    pub(super) fn delete(group: &[u8], entries: &Entries, batch: &mut WriteBatch) {
        entries.keys().for_each(|(time, row)| batch.delete(&stored_key(group, *time, row)));
    }

    /// A group's stored rows from `latest` back, for as long as their times are wanted.
    pub(super) async fn load(
        &self,
        group: &[u8],
        latest: i64,
        mut is_wanted: impl FnMut(i64) -> bool,
    ) -> Result<Entries> {
        let (mut found, mut count) = (Entries::new(), FIRST_SCAN_ENTRIES);
        if self.table.is_empty() {
            return Ok(found);
        }
        let mut end = group.to_vec();
        while end.pop_if(|last| *last == u8::MAX).is_some() {}
        let end = end.last_mut().map(|last| *last += 1).map(|()| &end[..]);
        let mut cursor = self.table.scan(&stored_key(group, latest, &[]), end);
        while let Some(entries) = cursor.next(count).await? {
            for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                let rest = key[group.len()..].split_first_chunk();
                let (time, row) = rest.ok_or_else(|| Error::corrupt("a stored row has no time"))?;
                let time = !(i64::from_be_bytes(*time) ^ i64::MIN);
                if !is_wanted(time) {
                    return Ok(found);
                }
                found.insert((time, row.to_vec()), ValueReader::new(value).int()?);
            }
            count = SCAN_ENTRIES.min(count * 4);
        }
        Ok(found)
    }
}

pub(super) fn merged(stored: &Entries, changes: &Entries) -> Entries {
    let mut all = stored.clone();
    changes.iter().for_each(|(entry, weight)| add_weight(&mut all, entry.clone(), *weight));
    all
}
