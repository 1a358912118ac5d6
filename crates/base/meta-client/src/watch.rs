//! The streaming calls. A watch carries on at the new leader when the old one is lost.

use std::time::Duration;

use async_stream::try_stream;
use futures::{future::BoxFuture, stream::BoxStream};
use noetl_core::{Error, Result};
use noetl_pb::{
    Execution, ExecutionRequest, ExportRequest, View, ViewDelta, WatchViewDeltasRequest,
    WatchViewRequest,
};
use tonic::Streaming;

use crate::Client;

/// Prevents a busy loop if a stream breaks as soon as it opens.
const REOPEN_DELAY: Duration = Duration::from_millis(10);

type OpenStream<M, T> = for<'a> fn(&'a Client, M) -> BoxFuture<'a, Result<Streaming<T>>>;

impl Client {
    /// Streams the cluster's committed [`View`], now and after each change. The stream ends only
    /// after an error, such as finding no leader.
    pub async fn watch_view(
        &self,
        request: WatchViewRequest,
    ) -> Result<BoxStream<'static, Result<View>>> {
        self.follow(request, |client, request| Box::pin(client.open_views(request)), |_| false)
            .await
    }

    /// Like [`Self::watch_view`], with only what has changed. It starts from nothing again whenever
    /// it moves to a new leader.
    pub async fn watch_view_deltas(
        &self,
        request: WatchViewDeltasRequest,
    ) -> Result<BoxStream<'static, Result<ViewDelta>>> {
        let open: OpenStream<_, _> = |client, request| Box::pin(client.open_view_deltas(request));
        self.follow(request, open, |_| false).await
    }

    /// Streams an execution, now and after each change, until its status is final.
    pub async fn watch(
        &self,
        request: ExecutionRequest,
    ) -> Result<BoxStream<'static, Result<Execution>>> {
        let open: OpenStream<_, _> = |client, request| Box::pin(client.open_execution(request));
        self.follow(request, open, |execution: &Execution| execution.status().is_final()).await
    }

    /// Meta's whole state, for a backup.
    pub async fn export(&self) -> Result<Vec<u8>> {
        let mut pieces = self.open_export(ExportRequest {}).await?;
        let mut image = Vec::new();
        while let Some(piece) = pieces.message().await? {
            image.extend_from_slice(&piece.data);
        }
        Ok(image)
    }

    async fn follow<M: Clone + Send + 'static, T: Send + 'static>(
        &self,
        request: M,
        open: OpenStream<M, T>,
        is_last: fn(&T) -> bool,
    ) -> Result<BoxStream<'static, Result<T>>> {
        let client = self.clone();
        let mut stream = open(self, request.clone()).await?;
        let mut leader = self.connections.leader.subscribe();
        Ok(Box::pin(try_stream! {
            loop {
                let next = tokio::select! {
                    next = stream.message() => next.map_err(Error::from),
                    _ = leader.changed() => Ok(None),
                };
                match next {
                    Ok(Some(message)) => {
                        let last = is_last(&message);
                        yield message;
                        if last {
                            break;
                        }
                    }
                    Err(error) if !error.is_transient() => Err(error)?,
                    _ => {
                        tokio::time::sleep(REOPEN_DELAY).await;
                        stream = open(&client, request.clone()).await?;
                        leader.mark_unchanged();
                    }
                }
            }
        }))
    }
}
