//! The net effect of a table's uncommitted statements, as an index into their rows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, UInt32Array},
    compute::take_arrays,
};
use datafusion::execution::memory_pool::MemoryReservation;
use noetl_core::{Error, Result};

use super::{Changes, keys::Keys};
use crate::{
    catalog::{Stored, Unique},
    query::Batch,
    server::ServerState,
};

/// What an entry takes beside its key's own bytes.
const ENTRY_BYTES: usize = 96;
/// So many keys are indexed even when memory is full.
const UNCOUNTED_KEYS: usize = 10_000;

/// The numbers of a statement, of one of its written batches, and of a row.
type Place = (u32, u32, u32);
type Key = Box<[u8]>;

#[derive(Clone)]
pub(crate) struct Uncommitted {
    keys: Arc<Keys>,
    statements: Vec<Arc<Changes>>,
    /// The row that each key has now, unless it is deleted.
    last: HashMap<Key, Option<Place>>,
    uniques: Vec<ByValue>,
    memory: Arc<MemoryReservation>,
}

#[derive(Clone)]
struct ByValue {
    unique: Unique,
    values: Arc<Keys>,
    /// The keys of all the rows that have had each value.
    keys: HashMap<Key, Vec<Key>>,
}

impl Uncommitted {
    pub(super) fn new(
        server: &ServerState,
        stored: &Stored,
        statements: &[Arc<Changes>],
    ) -> Result<Self> {
        let by_value = |unique: &Unique| ByValue {
            unique: unique.clone(),
            values: Arc::new(Keys::of_columns(stored, &unique.columns)),
            keys: HashMap::new(),
        };
        let mut new = Self {
            keys: Arc::new(Keys::new(stored)),
            statements: Vec::new(),
            last: HashMap::new(),
            uniques: stored.uniques.iter().map(by_value).collect(),
            memory: Arc::new(server.reservation("uncommitted keys")),
        };
        new.extend(statements).map(|()| new)
    }

    /// How many statements it holds, unless the table has other unique indexes by now.
    pub(super) fn statements_for(&self, stored: &Stored) -> Option<usize> {
        self.uniques
            .iter()
            .map(|own| &own.unique)
            .eq(&stored.uniques)
            .then_some(self.statements.len())
    }

    pub(super) fn extend(&mut self, statements: &[Arc<Changes>]) -> Result<()> {
        for changes in statements {
            for batch in changes.deleted.batches() {
                let keys = self.counted_keys(&batch?)?;
                self.last.extend(keys.iter().map(|key| (key.into(), None)));
            }
            for (number, batch) in (0..).zip(changes.written.batches()) {
                let (batch, statement) = (batch?, self.statements.len() as u32);
                let keys = self.counted_keys(&batch)?;
                self.last.extend(
                    (0..)
                        .zip(keys.iter())
                        .map(|(row, key)| (key.into(), Some((statement, number, row)))),
                );
                for index in &mut self.uniques {
                    let values = index.values.of(&batch)?;
                    for (_, (value, key)) in values
                        .iter()
                        .zip(keys.iter())
                        .enumerate()
                        .filter(|(row, _)| !index.values.has_null(&batch, *row))
                    {
                        index.keys.entry(value.into()).or_default().push(key.into());
                    }
                }
            }
            self.statements.push(changes.clone());
        }
        Ok(())
    }

    fn counted_keys(&self, rows: &Batch) -> Result<noetl_codec::Rows> {
        let keys = self.keys.of(rows)?;
        let bytes = (keys.bytes().len() + rows.rows * ENTRY_BYTES) * (1 + 2 * self.uniques.len());
        if self.last.len() + rows.rows > UNCOUNTED_KEYS && self.memory.try_grow(bytes).is_err() {
            let message = "out of memory: the keys of uncommitted rows must fit, for the table to be read or to have a \
                           unique index checked; raise NOETL_MEMORY_LIMIT_MB, or commit more often";
            return Err(Error::exhausted(message).with_sqlstate("53200"));
        }
        Ok(keys)
    }

    /// All its rows that no later statement has replaced.
    pub(crate) fn rows(self: Arc<Self>) -> impl Iterator<Item = Result<Batch>> + Send {
        let statements = self.statements.clone().into_iter().zip(0..);
        let batches = statements.flat_map(|(changes, statement)| {
            (0..).map_while(move |number| {
                Some((statement, number, changes.written.get(number as usize)?))
            })
        });
        batches.map(move |(statement, number, batch)| {
            let (batch, mut rows) = (batch?, 0..);
            self.keys.retain(&batch, |key| {
                self.last.get(key) == Some(&rows.next().map(|row| (statement, number, row)))
            })
        })
    }

    pub(crate) fn with_keys(&self, columns: Vec<ArrayRef>) -> Vec<Result<Batch>> {
        let keys = self.keys.encode(&Batch { rows: columns[0].len(), columns });
        keys.map_or_else(|error| vec![Err(error)], |keys| self.rows_of(keys.iter()))
    }

    /// Its rows that have, or once had, these values in the columns of a unique index.
    pub(crate) fn with_values(&self, unique: &Unique, values: &Batch) -> Vec<Result<Batch>> {
        let Some(index) = self.uniques.iter().find(|own| own.unique == *unique) else {
            return Vec::new();
        };
        match index.values.encode(values) {
            Ok(values) => self.rows_of(
                values
                    .iter()
                    .filter_map(|value| index.keys.get(value))
                    .flatten()
                    .map(AsRef::as_ref),
            ),
            Err(error) => vec![Err(error)],
        }
    }

    fn rows_of<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Result<Batch>> {
        let mut batches: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
        for (statement, number, row) in keys.filter_map(|key| *self.last.get(key)?) {
            batches.entry((statement as usize, number as usize)).or_default().insert(row);
        }
        let pick = |((statement, number), rows): ((usize, usize), BTreeSet<u32>)| {
            let batch = self.statements[statement]
                .written
                .get(number)
                .ok_or_else(|| Error::internal("a batch is gone"))??;
            Ok(Batch {
                rows: rows.len(),
                columns: take_arrays(&batch.columns, &UInt32Array::from_iter_values(rows), None)?,
            })
        };
        batches.into_iter().map(pick).collect()
    }

    /// Takes committed rows as `width` columns and then the key, and answers without the key.
    pub(crate) fn without_replaced(&self, mut batch: Batch, width: usize) -> Result<Batch> {
        let key_columns = Batch { columns: batch.columns.split_off(width), rows: batch.rows };
        let keys = self.keys.encode(&key_columns)?;
        batch.filter(&keys.iter().map(|key| Some(!self.last.contains_key(key))).collect())
    }
}
