//! A reader's offset: how far each of its tables has got.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use noetl_connect::CapturedTable;
use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Database, KeyRange, Position, SourceColumn};

const VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage<P> {
    /// It must be copied from the start.
    Unread,
    /// These ranges are left. With `is_resumed`, the others came from an earlier snapshot.
    Copying {
        ranges: Vec<KeyRange>,
        is_resumed: bool,
    },
    /// Its rows may be from any time up to this position.
    CatchingUp {
        until: P,
        is_resumed: bool,
    },
    Following,
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct TableState<D: Database> {
    pub stage: Stage<D::Position>,
    /// It needs no transaction before this. Absent only before any table's copy has begun.
    pub position: Option<D::Position>,
    pub origin: Option<D::Origin>,
    /// As they were when it was copied.
    pub columns: Vec<SourceColumn>,
    /// It has been whole, so it may be seen.
    pub is_shown: bool,
    /// The identity of the reader whose slot still has its changes.
    pub former: Option<String>,
}

impl<D: Database> Default for TableState<D> {
    fn default() -> Self {
        let (stage, columns) = (Stage::Unread, Vec::new());
        Self { stage, position: None, origin: None, columns, is_shown: false, former: None }
    }
}

impl<D: Database> TableState<D> {
    pub(crate) fn is_copied(&self) -> bool {
        matches!(self.stage, Stage::CatchingUp { .. } | Stage::Following)
    }

    /// Whether its rows are those of the database's table at its position.
    pub(crate) fn is_consistent(&self) -> bool {
        match &self.stage {
            Stage::CatchingUp { until, .. } => {
                self.position.as_ref().is_some_and(|at| at.covers(until))
            }
            stage => *stage == Stage::Following,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound(serialize = "T: Serialize", deserialize = "T: Deserialize<'de>"))]
pub(crate) struct Offset<T> {
    pub version: u32,
    /// Rises with each offset.
    pub revision: u64,
    /// By [`CapturedTable::id`].
    pub tables: BTreeMap<u64, T>,
    /// The former readers that no table needs any more.
    pub obsolete: BTreeSet<String>,
}

pub(crate) fn unreadable() -> Error {
    Error::corrupt("a capture's checkpoint is damaged, or of an unknown version")
}

fn version_of(offset: &[u8]) -> Result<u32> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    serde_json::from_slice::<Versioned>(offset).map(|read| read.version).map_err(|_| unreadable())
}

impl<T: Serialize> Offset<T> {
    pub(crate) fn new(revision: u64, tables: BTreeMap<u64, T>, obsolete: BTreeSet<String>) -> Self {
        Self { version: VERSION, revision, tables, obsolete }
    }

    pub(crate) fn encode(&self) -> Result<Bytes> {
        serde_json::to_vec(self).map(Bytes::from).map_err(Error::internal)
    }
}

impl<D: Database> Offset<TableState<D>> {
    /// One of version 1 has no tables here, since it does not name them.
    pub(crate) fn decode(offset: Option<&[u8]>) -> Result<Self> {
        match offset
            .map(|offset| version_of(offset).map(|version| (offset, version)))
            .transpose()?
        {
            None | Some((_, 1)) => Ok(Self::new(0, BTreeMap::new(), BTreeSet::new())),
            Some((offset, VERSION)) => serde_json::from_slice(offset).map_err(|_| unreadable()),
            Some(_) => Err(unreadable()),
        }
    }

    /// The state of a table, which may still be in the offset of its former reader.
    pub(crate) fn take(&mut self, table: &CapturedTable) -> Result<TableState<D>> {
        if let Some(state) = self.tables.remove(&table.id) {
            return Ok(state);
        }
        let Some(former) = &table.former_reader else { return Ok(TableState::default()) };
        let state = match former.offset.as_deref() {
            Some(offset) if version_of(offset)? == 1 => D::import(offset)?,
            offset => Self::decode(offset)?.tables.remove(&table.id).unwrap_or_default(),
        };
        if former.identity == table.environment.identity {
            return Ok(state);
        }
        if !state.is_copied() {
            self.obsolete.insert(former.identity.clone());
            return Ok(TableState::default());
        }
        Ok(TableState { former: Some(former.identity.clone()), ..state })
    }
}

/// The transactions that none of these tables needs.
pub(crate) fn floor<'a, D: Database>(
    tables: impl Iterator<Item = &'a TableState<D>>,
) -> Option<D::Position> {
    tables.filter_map(|table| table.position.clone()).reduce(|all, own| all.common(&own))
}
