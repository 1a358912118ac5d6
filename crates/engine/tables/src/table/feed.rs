//! Reads the control columns that follow a table's own columns.

use arrow::{
    array::{Array, ArrayRef, AsArray, BinaryArray},
    datatypes::{Int16Type, Int64Type},
};
use noetl_connect::Operation;
use noetl_core::{Error, Result};
use noetl_pb::table::Feed;

use crate::layout::{RelationCodec, RowOrigin};

const UPSERT: i16 = Operation::Upsert as i16;
const DELETE: i16 = Operation::Delete as i16;
const TRUNCATE: i16 = Operation::Truncate as i16;
const MOVE: i16 = Operation::Move as i16;
const PATCH: i16 = Operation::Patch as i16;

pub(super) enum Action<'a> {
    /// `unchanged` has a bit set for each column that keeps its stored value.
    Upsert { origin: RowOrigin, unchanged: Option<&'a [u8]> },
    /// With `moves`, the next row takes its unchanged columns from this one.
    Delete { moves: bool },
}

pub(super) enum Control<'a> {
    Positions { read: u64, positions: &'a [i64] },
    Operations { operations: &'a [i16], unchanged: Option<&'a BinaryArray> },
}

impl<'a> Control<'a> {
    pub(super) fn new(feed: Feed, read: u64, columns: &'a [ArrayRef]) -> Result<Self> {
        let operations =
            |column: &'a ArrayRef| Some(&column.as_primitive_opt::<Int16Type>()?.values()[..]);
        let control = || {
            Some(match (feed, columns) {
                (Feed::Reads, [positions]) => Self::Positions {
                    read,
                    positions: positions.as_primitive_opt::<Int64Type>()?.values(),
                },
                (Feed::Writes, [op]) => {
                    Self::Operations { operations: operations(op)?, unchanged: None }
                }
                (Feed::Cdc, [unchanged, op]) => Self::Operations {
                    operations: operations(op)?,
                    unchanged: Some(unchanged.as_binary_opt()?),
                },
                _ => return None,
            })
        };
        control().ok_or_else(|| Error::internal("a table's input lacks its control columns"))
    }

    /// The last row that truncates the table.
    pub(super) fn last_truncate(&self) -> Option<usize> {
        let Self::Operations { operations, .. } = self else { return None };
        operations.iter().rposition(|operation| *operation == TRUNCATE)
    }

    pub(super) fn is_patch(&self, row: usize) -> bool {
        matches!(self, Self::Operations { operations, .. } if operations[row] == PATCH)
    }

    #[inline]
    pub(super) fn action(&self, row: usize) -> Result<Action<'a>> {
        match *self {
            Self::Positions { read, positions } => Ok(Action::Upsert {
                origin: RowOrigin { read, position: positions[row] },
                unchanged: None,
            }),
            Self::Operations { operations, unchanged } => match operations[row] {
                UPSERT | PATCH => {
                    let unchanged = unchanged.filter(|u| u.is_valid(row)).map(|u| u.value(row));
                    Ok(Action::Upsert { origin: RowOrigin::default(), unchanged })
                }
                operation @ (DELETE | MOVE) => Ok(Action::Delete { moves: operation == MOVE }),
                other => Err(Error::internal(format!("{other} is not an operation on a row"))),
            },
        }
    }
}

/// A new row's columns, with those that `unchanged` marks taken from the old row.
pub(super) fn keep_unchanged(
    codec: &RelationCodec,
    unchanged: &[u8],
    mut old: &[u8],
    mut new: &[u8],
) -> Result<Vec<u8>> {
    let mut merged = Vec::new();
    for (index, column) in codec.rest.iter().enumerate() {
        let before = codec.rest_codec.take_column(index, &mut old)?;
        let after = codec.rest_codec.take_column(index, &mut new)?;
        let keep = unchanged.get(column / 8).is_some_and(|bits| bits >> (column % 8) & 1 == 1);
        merged.extend_from_slice(if keep { before } else { after });
    }
    Ok(merged)
}
