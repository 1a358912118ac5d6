//! A source that plays back what a Read of the live pipeline recorded, all passes as one read.

use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use noetl_connect::{Discovered, Piece, Pieces, Source, Split, Variables};
use noetl_core::{Error, Result, table_id};
use noetl_pb::Recording;
use noetl_state::StateTable;

use super::{CHECKPOINT_KEY, CHECKPOINT_SLOT, Checkpoint};
use crate::{Ingest, chunks, recording::Recordings};

/// Each pass counts its positions from 0, so the pass goes in the bits above these.
const POSITION_BITS: u32 = 40;

struct Replay {
    recordings: Arc<Recordings>,
    checkpoint: StateTable,
    execution: u64,
}

pub(super) fn source(ingest: &Ingest, of: &Recording) -> Result<Arc<dyn Source>> {
    Ok(Arc::new(Replay {
        recordings: Arc::new(Recordings::committed(ingest, of)?),
        checkpoint: (ingest.snapshots)(of.pipeline)?.table(table_id(of.node, CHECKPOINT_SLOT)),
        execution: of.execution,
    }))
}

#[async_trait]
impl Source for Replay {
    async fn discover(&self, _variables: &Variables) -> Result<Discovered> {
        Ok(Discovered::default())
    }

    async fn open(&self, _: &Variables, _: &Split, offset: Option<Bytes>) -> Result<Pieces> {
        let live: Checkpoint =
            chunks::stored(self.checkpoint.get(CHECKPOINT_KEY).await?.unwrap_or_default())?;
        if live.execution != self.execution || !live.fetched {
            return Err(Error::failed(format!(
                "execution {} did not finish reading this source, so it cannot be replayed",
                self.execution
            )));
        }
        let recordings = self.recordings.clone();
        let prefix = recordings.key(0, &[]);
        let from = offset.map_or_else(|| prefix.clone(), |last| [&last[..], &[0]].concat());
        let mut cursor = recordings.index.scan(&from, Some(&recordings.key(0, &[u8::MAX; 5])));
        Ok(Box::pin(try_stream! {
            while let Some(entries) = cursor.next(256).await? {
                for index in 0..entries.keys.len() {
                    let key = Bytes::copy_from_slice(entries.keys.get(index));
                    let pass = key[prefix.len()..].first_chunk().map_or(0, |p| u32::from_be_bytes(*p));
                    let place = Bytes::copy_from_slice(entries.values.get(index));
                    for mut chunk in recordings.load(place).await? {
                        chunk.position += i64::from(pass) << POSITION_BITS;
                        yield Piece { chunk, offset: key.clone() };
                    }
                }
            }
        }))
    }
}
