//! The net effect of any number of changes, in bounded memory.
//!
//! Changes that do not fit go to a temporary file, in *parts* that can each be netted alone. The
//! result depends only on the changes, so a range that is repeated has the same rows in order.

use std::{
    fs::File,
    io::{Seek, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use arrow::array::{BooleanArray, UInt32Array};
use async_stream::try_stream;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::{Context, MB, Result};
use noetl_pb::Column;
use noetl_stream::Change;
use tokio::task::spawn_blocking;
use xxhash_rust::xxh3::xxh3_64;

use super::netting;
use crate::changelog::Changes;

/// The most that is netted at once, unless one part is larger. It does not follow the memory limit,
/// since a range that is repeated under another limit must keep its order.
pub(crate) const HELD_BYTES: usize = 16 * MB as usize;
const PARTS: usize = 256;

#[derive(Clone)]
pub(crate) enum NetChanges {
    Held(Change),
    Spilled(Arc<Spill>),
}

impl NetChanges {
    /// Rows with an equal `key` come in one change, and so do equal rows.
    pub(crate) async fn of(
        changes: Changes,
        columns: &[Column],
        key: Option<&[u32]>,
        folder: &Path,
    ) -> Result<Self> {
        Self::within(HELD_BYTES, changes, columns, key, folder).await
    }

    async fn within(
        limit: usize,
        mut changes: Changes,
        columns: &[Column],
        key: Option<&[u32]>,
        folder: &Path,
    ) -> Result<Self> {
        let (mut held, mut bytes, mut spill) = (Vec::new(), 0, None);
        while let Some(change) = changes.try_next().await? {
            bytes += change.memory_bytes();
            held.push(change);
            if bytes > limit {
                let started = spill.map_or_else(|| Spill::new(columns, key, folder), Ok)?;
                spill = Some(started.add(std::mem::take(&mut held)).await?);
                bytes = 0;
            }
        }
        match spill {
            None => netting::netted(held, columns).map(Self::Held),
            Some(spill) => Ok(Self::Spilled(Arc::new(spill.add(held).await?))),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Held(change) if change.rows == 0)
    }

    /// Retractions come first.
    pub(crate) fn changes(&self) -> Changes {
        self.map(Ok)
    }

    /// What `reduce` leaves of each netted part. It must keep retractions first.
    pub(crate) fn map(
        &self,
        reduce: impl Fn(Change) -> Result<Change> + Send + Sync + 'static,
    ) -> Changes {
        let spill = match self {
            Self::Held(change) => return stream::iter([reduce(change.clone())]).boxed(),
            Self::Spilled(spill) => spill.clone(),
        };
        Box::pin(try_stream! {
            if !spill.retracts {
                // There is nothing to net, so the rows keep the order in which they came.
                for index in 0..spill.pieces.len() {
                    yield reduce(spill.read(vec![index]).await?)?;
                }
                return;
            }
            for sign in [-1, 1] {
                for part in 0..PARTS {
                    let change = reduce(spill.read_part(part).await?)?;
                    let has_sign = (0..change.rows).map(|row| change.weight(row).signum() == sign);
                    yield change.filter(&BooleanArray::from(has_sign.collect::<Vec<_>>()))?;
                }
            }
        })
    }
}

pub(crate) struct Spill {
    file: File,
    columns: Vec<Column>,
    /// The columns whose hash picks a row's part.
    key: Vec<u32>,
    pieces: Vec<Piece>,
    /// Until a change has had weights, pieces are not split into parts.
    retracts: bool,
}

/// One encoded change in the file.
struct Piece {
    part: Option<usize>,
    offset: u64,
    bytes: usize,
}

impl Spill {
    fn new(columns: &[Column], key: Option<&[u32]>, folder: &Path) -> Result<Self> {
        Ok(Self {
            file: tempfile::tempfile_in(folder).context(folder.display())?,
            columns: columns.to_vec(),
            key: key.map_or_else(|| (0..columns.len() as u32).collect(), <[u32]>::to_vec),
            pieces: Vec::new(),
            retracts: false,
        })
    }

    async fn add(mut self, changes: Vec<Change>) -> Result<Self> {
        spawn_blocking(move || {
            let change = netting::joined(changes, &self.columns)?;
            if !self.retracts && change.weights.is_some() {
                self.retracts = true;
                for whole in std::mem::take(&mut self.pieces) {
                    self.write_parts(&self.decode(&whole)?)?;
                }
            }
            if self.retracts { self.write_parts(&change) } else { self.write(None, &change) }?;
            Ok(self)
        })
        .await?
    }

    fn write_parts(&mut self, change: &Change) -> Result<()> {
        let mut rows = vec![Vec::new(); PARTS];
        for (row, key) in (0..).zip(netting::keys(change, &self.columns, &self.key)?.iter()) {
            rows[xxh3_64(key) as usize % PARTS].push(row);
        }
        for (part, rows) in rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            self.write(Some(part), &change.take(&UInt32Array::from(rows))?)?;
        }
        Ok(())
    }

    fn write(&mut self, part: Option<usize>, change: &Change) -> Result<()> {
        let (offset, bytes) = (self.file.stream_position()?, change.encode()?);
        self.pieces.push(Piece { part, offset, bytes: bytes.len() });
        self.file.write_all(&bytes).context("a temporary file of changes")
    }

    fn decode(&self, piece: &Piece) -> Result<Change> {
        let mut bytes = vec![0; piece.bytes];
        self.file.read_exact_at(&mut bytes, piece.offset)?;
        Change::decode(bytes.into())
    }

    async fn read_part(self: &Arc<Self>, part: usize) -> Result<Change> {
        let pieces = (0..self.pieces.len()).filter(|index| self.pieces[*index].part == Some(part));
        self.read(pieces.collect()).await
    }

    async fn read(self: &Arc<Self>, pieces: Vec<usize>) -> Result<Change> {
        let spill = self.clone();
        spawn_blocking(move || {
            let changes = pieces.into_iter().map(|index| spill.decode(&spill.pieces[index]));
            netting::netted(changes.collect::<Result<_>>()?, &spill.columns)
        })
        .await?
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{AsArray, Int32Array, types::Int32Type};

    use super::*;

    async fn net(limit: usize, rows: &[(i32, i64)]) -> Vec<(i32, i64)> {
        let changes = rows.chunks(7).map(|rows| {
            let (values, weights): (Vec<_>, _) = rows.iter().copied().unzip();
            Ok(Change::weighted(vec![Arc::new(Int32Array::from(values))], weights))
        });
        let (changes, folder) = (stream::iter(changes.collect::<Vec<_>>()), std::env::temp_dir());
        let columns = [Column::new("n", "integer")];
        let net =
            NetChanges::within(limit, changes.boxed(), &columns, None, &folder).await.unwrap();
        assert_eq!(matches!(net, NetChanges::Spilled(_)), limit < HELD_BYTES);
        let changes: Vec<Change> = net.changes().try_collect().await.unwrap();
        let pairs = |change: &Change| {
            let values = change.columns[0].as_primitive::<Int32Type>();
            (0..change.rows).map(|row| (values.value(row), change.weight(row))).collect::<Vec<_>>()
        };
        changes.iter().flat_map(pairs).collect()
    }

    #[tokio::test]
    async fn changes_that_do_not_fit_net_as_those_that_do() {
        let inserts: Vec<_> = (0..500).map(|n| (n, 1)).collect();
        assert_eq!(net(100, &inserts).await, inserts);

        let retractions = (200..700).map(|n| (n, -1)).chain([(0, 3)]);
        let mixed: Vec<_> = inserts.into_iter().chain(retractions).collect();
        let (mut spilled, mut held) = (net(100, &mixed).await, net(HELD_BYTES, &mixed).await);
        assert!(spilled.is_sorted_by_key(|(_, weight)| weight.signum()));
        spilled.sort_unstable();
        held.sort_unstable();
        assert_eq!((spilled.len(), spilled[0]), (400, (0, 4)));
        assert_eq!(spilled, held);
    }
}
