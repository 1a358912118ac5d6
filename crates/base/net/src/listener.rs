//! The accept loop under both the gRPC and the HTTP server.

use std::{sync::Arc, time::Duration};

use axum::{Router, body::Body};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken};
use tower::ServiceExt;

use crate::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES};

/// A connection past this many is closed at once.
const MAX_CONNECTIONS: usize = 4096;
const MAX_STREAMS_PER_CONNECTION: u32 = 65_536;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// How long calls in progress get to finish at shutdown.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// Added to each request.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    /// It showed a certificate that the cluster's authority signed.
    pub(crate) certified: bool,
}

#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) router: Router,
    pub(crate) tls: Option<Arc<ServerConfig>>,
    /// Browsers speak no HTTP/2 in the clear, so this keeps web pages away from a loopback port.
    pub(crate) http2_only: bool,
}

impl Server {
    pub(crate) async fn serve(self, listener: TcpListener, stop: CancellationToken) {
        let mut connections = JoinSet::new();
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((_, from)) if connections.len() >= MAX_CONNECTIONS => {
                    tracing::warn!(%from, "refused a connection: {MAX_CONNECTIONS} are open");
                }
                Ok((socket, _)) => {
                    connections.spawn(self.clone().handshake(socket, stop.clone()));
                }
                Err(error) => {
                    // Usually out of file descriptors, which an immediate retry would be too.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(listener);
        let _ = timeout(DRAIN_TIMEOUT, connections.join_all()).await;
    }

    async fn handshake(self, socket: TcpStream, stop: CancellationToken) {
        let _ = socket.set_nodelay(true);
        let (stream, certified) = match self.tls.clone().map(TlsAcceptor::from) {
            None => (Either::Left(socket), false),
            Some(tls) => match timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await {
                Ok(Ok(stream)) => {
                    let certified = stream.get_ref().1.peer_certificates().is_some();
                    (Either::Right(stream), certified)
                }
                Ok(Err(error)) => return tracing::debug!(%error, "a TLS handshake failed"),
                Err(_) => return,
            },
        };
        self.serve_connection(stream, Peer { certified }, stop).await;
    }

    async fn serve_connection(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
        stop: CancellationToken,
    ) {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .max_pending_accept_reset_streams(MAX_STREAMS_PER_CONNECTION as usize)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if self.http2_only {
            builder = builder.http2_only();
        }
        let service = self.router.map_request(move |mut request: http::Request<_>| {
            request.extensions_mut().insert(peer);
            request.map(Body::new)
        });
        let connection =
            builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
        tokio::pin!(connection);
        if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}
