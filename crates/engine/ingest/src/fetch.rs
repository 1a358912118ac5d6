//! Reads a source ahead on a task of its own, so that it never delays a barrier.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use noetl_connect::Source;
use noetl_core::{Error, Result};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::Health;

const READ_AHEAD_PIECES: usize = 2;
/// A source's backlog is asked for after this many barrier intervals, within these bounds.
const BACKLOG_BARRIERS: u32 = 10;
const BACKLOG_INTERVALS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Fetch<T> {
    pieces: mpsc::Receiver<Result<Option<T>>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + 'static> Fetch<T> {
    pub(crate) fn start(mut fetched: BoxStream<'static, Result<T>>, pause: Duration) -> Self {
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
    pub(crate) fn poll_next(&mut self, context: &mut Context) -> Poll<Result<Option<T>>> {
        let stopped = || Err(Error::internal("the source's reader stopped"));
        self.pieces.poll_recv(context).map(|next| next.unwrap_or_else(stopped))
    }
}

/// Keeps asking an endless source's server how far behind the source is.
pub(crate) fn watch_backlog(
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
