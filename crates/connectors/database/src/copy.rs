//! Copies tables from one snapshot, several ranges at a time, on a task of its own.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use noetl_connect::Chunk;
use noetl_core::{Error, Result};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{Copied, CopyRequest, Database, KeyRange};

/// The most ranges that are read at once, each on a connection of its own.
pub const COPY_CONNECTIONS: usize = 4;

pub(crate) enum CopyEvent<D: Database> {
    /// With an answer to each request, in turn.
    Begun(D::Position, Vec<Copied<D>>),
    /// Each with the place of its table among the requests.
    Rows(usize, Chunk),
    RangeDone(usize, KeyRange),
    Ended(D::Position),
}

pub(crate) struct Copy<D: Database> {
    /// For each request, the place of its table in the assembler.
    pub tables: Vec<usize>,
    pub began: Instant,
    events: mpsc::Receiver<Result<CopyEvent<D>>>,
    _task: AbortOnDropHandle<()>,
}

impl<D: Database> Copy<D> {
    /// A request that is resumed comes with the ranges that are left.
    pub(crate) fn start(
        database: Arc<D>,
        tables: Vec<usize>,
        requests: Vec<(CopyRequest<D>, Vec<KeyRange>)>,
    ) -> Self {
        let (sender, events) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let outcome = run(&*database, requests, &sender).await;
            _ = sender.send(outcome.map(CopyEvent::Ended)).await;
        });
        Self { tables, began: Instant::now(), events, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) async fn next(&mut self) -> Result<CopyEvent<D>> {
        self.events.recv().await.unwrap_or_else(|| Err(Error::internal("a copy has stopped")))
    }
}

async fn run<D: Database>(
    database: &D,
    requests: Vec<(CopyRequest<D>, Vec<KeyRange>)>,
    sender: &mpsc::Sender<Result<CopyEvent<D>>>,
) -> Result<D::Position> {
    let send = async |event| sender.send(Ok(event)).await.map_err(|_| Error::cancelled("unwanted"));
    let (requests, left): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
    let (snapshot, tables) = database.snapshot(requests).await?;
    let mut ranges = Vec::new();
    for (index, (table, left)) in tables.iter().zip(left).enumerate() {
        ranges.extend(table.ranges.iter().cloned().chain(left).map(|range| (index, range)));
    }
    send(CopyEvent::Begun(snapshot.start(), tables)).await?;
    let read = |(table, range): (usize, KeyRange)| {
        let rows = snapshot.clone().read(table, range.clone());
        let rows = rows.map_ok(move |chunk| CopyEvent::Rows(table, chunk));
        rows.chain(stream::iter([Ok(CopyEvent::RangeDone(table, range))])).boxed()
    };
    let mut events = stream::iter(ranges.into_iter().map(read).collect::<Vec<_>>())
        .flatten_unordered(COPY_CONNECTIONS);
    while let Some(event) = events.try_next().await? {
        send(event).await?;
    }
    snapshot.end().await
}
