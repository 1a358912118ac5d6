//! Answers health checks while the worker waits for meta or the object store, so that Kubernetes
//! does not take it for hung.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use axum::{Router, http::StatusCode};
use noetl_core::Result;
use noetl_net::Security;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// A usual start is over by then. Requests that come during one wait, and are not refused.
const ANSWER_AFTER: Duration = Duration::from_secs(2);

/// Serves until it is dropped, and leaves the listener open for the worker's own routes.
pub(crate) async fn answer_while_starting(
    listener: Option<&TcpListener>,
    security: Security,
) -> Result<()> {
    let Some(listener) = listener else { return Ok(()) };
    tokio::time::sleep(ANSWER_AFTER).await;
    let listener = TcpListener::from_std(listener.as_fd().try_clone_to_owned()?.into())?;
    let starting = async || (StatusCode::SERVICE_UNAVAILABLE, "the worker is starting\n");
    let (public, ready) = (Router::new().fallback(starting), Arc::new(|| false));
    let stop = CancellationToken::new();
    noetl_net::serve_http(listener, Router::new(), public, security, ready, stop).await
}
