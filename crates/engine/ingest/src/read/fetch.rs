//! Reads a source ahead on a task of its own, so that it never delays a barrier.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use async_stream::stream;
use futures::StreamExt;
use noetl_connect::{Piece, Source};
use noetl_core::{Error, MB, Result};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Health,
    splits::{SplitPiece, SplitPieces},
};

const READ_AHEAD_PIECES: usize = 2;
/// The most changes that [`as_one_transaction`] holds in memory.
const JOINED_BYTES: usize = 32 * MB as usize;
/// A source's backlog is asked for after this many barrier intervals, within these bounds.
const BACKLOG_BARRIERS: u32 = 10;
const BACKLOG_INTERVALS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Fetch {
    pieces: mpsc::Receiver<Result<Option<SplitPiece>>>,
    _task: AbortOnDropHandle<()>,
}

impl Fetch {
    pub(super) fn start(mut fetched: SplitPieces, pause: Duration) -> Self {
        let (sender, pieces) = mpsc::channel(READ_AHEAD_PIECES);
        let task = tokio::spawn(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let read = async {
                while let Some(piece) = fetched.next().await {
                    // The receiver goes only together with this task.
                    let _ = sender.send(Ok(Some(piece?))).await;
                }
                Ok(None)
            };
            let _ = sender.send(read.await).await;
        });
        Self { pieces, _task: AbortOnDropHandle::new(task) }
    }

    /// `None` at the end of the read.
    pub(super) fn poll_next(&mut self, context: &mut Context) -> Poll<Result<Option<SplitPiece>>> {
        let stopped = || Err(Error::internal("the source's reader stopped"));
        self.pieces.poll_recv(context).map(|next| next.unwrap_or_else(stopped))
    }
}

/// Puts the changes that were waiting when a source was opened into one epoch. A row that stopped
/// the last execution then meets the change that has mended it since, and does no harm.
pub(super) fn as_one_transaction(mut pieces: SplitPieces) -> SplitPieces {
    Box::pin(stream! {
        let (mut held, mut bytes, mut end) = (Vec::new(), 0, None);
        while bytes < JOINED_BYTES {
            match pieces.next().await {
                Some(Ok(piece)) if matches!(piece.piece, Piece::Data { .. }) => {
                    if let Piece::Data { chunk, offset, .. } = &piece.piece {
                        bytes += chunk.data.len() + chunk.context.len() + offset.len();
                    }
                    held.push(piece);
                }
                None => break,
                other => {
                    end = other;
                    break;
                }
            }
        }
        let is_boundary = |held: &SplitPiece| matches!(held.piece, Piece::Data { boundary: true, .. });
        let last_boundary = held.iter().rposition(is_boundary);
        if matches!(end, Some(Err(_))) {
            // Half a transaction would have to be undone.
            held.truncate(last_boundary.map_or(0, |last| last + 1));
        }
        for (index, mut piece) in held.into_iter().enumerate() {
            if let Piece::Data { boundary, .. } = &mut piece.piece {
                *boundary = Some(index) == last_boundary;
            }
            yield Ok(piece);
        }
        if let Some(end) = end {
            yield end;
        }
        while let Some(piece) = pieces.next().await {
            yield piece;
        }
    })
}

/// Keeps asking an endless source's server how far behind the source is.
pub(super) fn watch_backlog(
    source: Arc<dyn Source>,
    health: Health,
    barrier_interval: Duration,
) -> AbortOnDropHandle<()> {
    let [shortest, longest] = BACKLOG_INTERVALS;
    let interval = (barrier_interval * BACKLOG_BARRIERS).clamp(shortest, longest);
    AbortOnDropHandle::new(tokio::spawn(async move {
        // A short run is over before it is first asked.
        sleep(interval.min(2 * shortest)).await;
        loop {
            // If the server is down, the read reports that.
            if let Ok(Ok(Some(backlog))) = timeout(BACKLOG_TIMEOUT, source.backlog()).await {
                health.set_backlog(backlog);
            }
            sleep(interval).await;
        }
    }))
}
