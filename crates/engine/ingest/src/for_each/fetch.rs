//! One parent's read, from the source or from a recording.

use std::sync::Arc;

use futures::StreamExt;
use noetl_connect::{Chunk, Variables};
use noetl_core::{Error, MB, Result};

use super::recording_key;
use crate::{
    FanOut,
    recording::Recordings,
    splits::{self, Offsets},
};

/// A parent's read is held in memory until it is whole.
const MAX_READ_MB: u64 = 256;

#[derive(Clone)]
pub(super) enum Fetcher {
    Live(FanOut),
    Replay(Arc<Recordings>),
}

impl Fetcher {
    pub(super) async fn fetch(&self, key: &[u8], variables: &Variables) -> Result<Vec<Chunk>> {
        match self {
            Self::Live(fan_out) => read_whole(fan_out, variables).await,
            Self::Replay(recordings) => recordings
                .get(&recording_key(recordings, key))
                .await?
                .ok_or_else(|| Error::failed("the last execution recorded no read")),
        }
    }
}

async fn read_whole(fan_out: &FanOut, variables: &Variables) -> Result<Vec<Chunk>> {
    let _permit = fan_out.permits.acquire().await.map_err(Error::internal)?;
    let mut pieces =
        splits::read_in_turn(fan_out.source.clone(), variables.clone(), Offsets::new());
    let mut chunks = Vec::new();
    let mut bytes = 0;
    while let Some(piece) = pieces.next().await {
        let chunk = piece?.piece.chunk;
        bytes += chunk.data.len() as u64;
        chunks.push(chunk);
        if bytes > MAX_READ_MB * MB {
            return Err(Error::exhausted(format!("one `for_each` read is over {MAX_READ_MB} MB")));
        }
    }
    Ok(chunks)
}
