//! The HTTP client under S3 and GCS, which sends a request again when no answer comes.
//!
//! A client cannot tell a lost request from a slow one, so a short timeout would break large
//! transfers on slow links. The first request is therefore left running beside a second, and the
//! first answer wins. Every request that the library makes may be repeated: a create-only `PUT`
//! then reports that its object exists, as it does after the library's own retries.

use std::{
    io,
    pin::Pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::{Fuse, FusedFuture, FutureExt};
use http::{HeaderMap, Method, StatusCode};
use http_body::{Body, Frame, SizeHint};
use noetl_core::{KB, MB};
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
        HttpResponseBody, HttpService, ReqwestConnector,
    },
};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

/// The wait before a request is sent again, on top of the time that its body should take.
const RESEND_AFTER: Duration = Duration::from_secs(3);
/// A request fails after this long, plus the time that its body takes at the slowest rate.
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);
const SLOWEST_BYTES_PER_SECOND: u64 = 32 * KB;
/// Assumed until an upload has been timed.
const FIRST_BYTES_PER_SECOND: u64 = 8 * MB;
/// The time of a smaller upload says more about latency than about the link's rate.
const TIMED_UPLOAD_BYTES: u64 = MB;
/// A download that is silent for this long fails, and the library asks for the rest.
const DOWNLOAD_SILENCE: Duration = Duration::from_secs(8);

/// Every request gets these headers.
#[derive(Debug)]
pub(crate) struct ResendingConnector(pub HeaderMap);

impl HttpConnector for ResendingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options = options.clone().with_timeout_disabled().with_default_headers(self.0.clone());
        Ok(ResendingClient::around(ReqwestConnector::default().connect(&options)?))
    }
}

#[derive(Debug)]
pub(crate) struct ResendingClient {
    client: HttpClient,
    /// The rate of the last large upload.
    bytes_per_second: AtomicU64,
}

type Answer = Result<HttpResponse, HttpError>;

impl ResendingClient {
    pub(crate) fn around(client: HttpClient) -> HttpClient {
        HttpClient::new(Self { client, bytes_per_second: FIRST_BYTES_PER_SECOND.into() })
    }

    async fn attempt(&self, request: HttpRequest) -> Answer {
        let (bytes, started) = (request.body().content_length() as u64, Instant::now());
        // S3 may be silent for long in its answer to a copy, or to the end of a multipart upload.
        let silence =
            if request.method() == Method::GET { DOWNLOAD_SILENCE } else { GIVE_UP_AFTER };
        let response = self.client.execute(request).await?;
        if bytes >= TIMED_UPLOAD_BYTES && response.status().is_success() {
            let rate = (bytes as f64 / started.elapsed().as_secs_f64()) as u64;
            self.bytes_per_second.store(rate.max(SLOWEST_BYTES_PER_SECOND), Relaxed);
        }
        Ok(response.map(|body| HttpResponseBody::new(TimedBody { body, silence, timer: None })))
    }
}

#[async_trait]
impl HttpService for ResendingClient {
    async fn call(&self, request: HttpRequest) -> Answer {
        let (bytes, started) = (request.body().content_length() as f64, Instant::now());
        let time_at = |rate: u64| Duration::from_secs_f64(bytes / rate as f64);
        let deadline = started + GIVE_UP_AFTER + time_at(SLOWEST_BYTES_PER_SECOND);
        let mut wait = RESEND_AFTER + 2 * time_at(self.bytes_per_second.load(Relaxed));
        let mut resend_at = started + wait;

        let mut first = Box::pin(self.attempt(request.clone()).fuse());
        let mut latest = Box::pin(Fuse::terminated());
        loop {
            let answer = tokio::select! {
                answer = &mut first => answer,
                answer = &mut latest => answer,
                () = sleep_until(resend_at.min(deadline)) => {
                    let seconds = started.elapsed().as_secs();
                    if resend_at >= deadline {
                        return Err(timed_out(format!("no answer in {seconds} s")));
                    }
                    // Not the query, which may hold a signature.
                    let (method, path) = (request.method(), request.uri().path());
                    tracing::warn!(
                        "the object store has not answered {method} {path} in {seconds} s; \
                         sending it again"
                    );
                    latest.set(self.attempt(request.clone()).fuse());
                    wait *= 2;
                    resend_at += wait;
                    continue;
                }
            };
            if (first.is_terminated() && latest.is_terminated()) || is_final(&request, &answer) {
                return answer;
            }
        }
    }
}

/// Whether an answer stands although another copy of the request is still running. That copy may be
/// the cause of a conflict, or have completed a multipart upload that this one no longer finds.
fn is_final(request: &HttpRequest, answer: &Answer) -> bool {
    let Ok(status) = answer.as_ref().map(HttpResponse::status) else { return false };
    let may_be_caused_by_copy = status == StatusCode::CONFLICT
        || status == StatusCode::NOT_FOUND && request.method() == Method::POST;
    !status.is_server_error() && !may_be_caused_by_copy
}

fn timed_out(message: String) -> HttpError {
    HttpError::new(HttpErrorKind::Timeout, io::Error::new(io::ErrorKind::TimedOut, message))
}

/// A response body that fails when it has been waited on for too long without a byte arriving.
struct TimedBody {
    body: HttpResponseBody,
    silence: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) {
            self.timer = None;
            return Poll::Ready(frame);
        }
        let silence = self.silence;
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(silence))).poll_unpin(context));
        let message = format!("the object store's answer has stalled for {} s", silence.as_secs());
        tracing::warn!("{message}");
        Poll::Ready(Some(Err(timed_out(message))))
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
