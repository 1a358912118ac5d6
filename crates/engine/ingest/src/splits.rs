//! Reads all the splits of a source as one stream.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_stream::try_stream;
use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{BoxStream, FuturesUnordered},
};
use noetl_connect::{Piece, Pieces, Source, Split, Variables};
use noetl_core::{Error, Result};

/// Each has an offset in the source's checkpoint, which is one record.
const MAX_SPLITS: usize = 10_000;

/// By the split's id.
pub(crate) type Offsets = BTreeMap<String, Bytes>;

pub(crate) struct SplitPiece {
    pub split: Split,
    pub piece: Piece,
    /// Every split of an endless source has caught up.
    pub all_caught_up: bool,
}

pub(crate) type SplitPieces = BoxStream<'static, Result<SplitPiece>>;

async fn list(source: &dyn Source, variables: &Variables) -> Result<Vec<Split>> {
    let splits = source.splits(variables).await?;
    if splits.len() > MAX_SPLITS {
        return Err(Error::exhausted(format!("the source has over {MAX_SPLITS} splits")));
    }
    let mut seen = HashSet::new();
    match splits.iter().find(|split| !seen.insert(&split.id)) {
        Some(Split { id }) => Err(Error::failed(format!("the source lists split `{id}` twice"))),
        None => Ok(splits),
    }
}

/// For a bounded source. A split that was finished is opened at its end, and gives nothing.
pub(crate) fn read_in_turn(
    source: Arc<dyn Source>,
    variables: Variables,
    mut offsets: Offsets,
) -> SplitPieces {
    Box::pin(try_stream! {
        for split in list(&*source, &variables).await? {
            let mut pieces = source.open(&variables, &split, offsets.remove(&split.id)).await?;
            while let Some(piece) = pieces.try_next().await? {
                yield SplitPiece { split: split.clone(), piece, all_caught_up: false };
            }
        }
    })
}

/// For an endless source. No other split's piece comes in the middle of a transaction, so that a
/// barrier waits for one transaction at most.
pub(crate) fn read_side_by_side(
    source: Arc<dyn Source>,
    variables: Variables,
    mut offsets: Offsets,
) -> SplitPieces {
    Box::pin(try_stream! {
        let (mut waiting, mut behind) = (FuturesUnordered::new(), HashSet::new());
        for split in list(&*source, &variables).await? {
            let pieces = source.open(&variables, &split, offsets.remove(&split.id)).await?;
            behind.insert(split.clone());
            waiting.push(next_piece(split, pieces));
        }
        if behind.is_empty() {
            Err(Error::failed("the source lists no splits to follow"))?;
        }
        let mut in_transaction = None;
        while let Some(next) = match in_transaction.take() {
            Some((split, pieces)) => Some(next_piece(split, pieces).await),
            None => waiting.next().await,
        } {
            let (split, piece, pieces) = next?;
            match piece {
                Piece::Data { boundary: false, .. } => in_transaction = Some((split.clone(), pieces)),
                _ => waiting.push(next_piece(split.clone(), pieces)),
            }
            if matches!(piece, Piece::CaughtUp { .. }) {
                behind.remove(&split);
            }
            yield SplitPiece { split, piece, all_caught_up: behind.is_empty() };
        }
    })
}

async fn next_piece(split: Split, mut pieces: Pieces) -> Result<(Split, Piece, Pieces)> {
    let piece = pieces.try_next().await?;
    let piece = piece.ok_or_else(|| Error::unavailable("the source's stream ended"))?;
    Ok((split, piece, pieces))
}
