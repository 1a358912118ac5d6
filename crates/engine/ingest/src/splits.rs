//! Reads all the splits of a source as one stream.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_stream::try_stream;
use bytes::Bytes;
use futures::{TryStreamExt, stream::BoxStream};
use noetl_connect::{Piece, Source, Split, Variables};
use noetl_core::{Error, Result};

/// Each has an offset in the source's checkpoint, which is one record.
const MAX_SPLITS: usize = 10_000;

/// By the split's id.
pub(crate) type Offsets = BTreeMap<String, Bytes>;

pub(crate) struct SplitPiece {
    pub split: Split,
    pub piece: Piece,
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

/// A split that was finished is opened at its end, and gives nothing.
pub(crate) fn read_in_turn(
    source: Arc<dyn Source>,
    variables: Variables,
    mut offsets: Offsets,
) -> SplitPieces {
    Box::pin(try_stream! {
        for split in list(&*source, &variables).await? {
            let mut pieces = source.open(&variables, &split, offsets.remove(&split.id)).await?;
            while let Some(piece) = pieces.try_next().await? {
                yield SplitPiece { split: split.clone(), piece };
            }
        }
    })
}

/// The same for a source whose inputs are read by [`FetchInputs`](crate::inputs::FetchInputs).
pub(crate) fn share_inputs(
    source: Arc<dyn Source>,
    variables: Variables,
    mut offsets: Offsets,
) -> SplitPieces {
    Box::pin(try_stream! {
        let mut shares = source.share_inputs(&variables, offsets.remove("")).await?;
        while let Some(piece) = shares.try_next().await? {
            yield SplitPiece { split: Split::default(), piece };
        }
    })
}
