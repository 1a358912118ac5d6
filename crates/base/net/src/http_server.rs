//! The HTTP server: health checks, metrics, and the checks that keep other web sites out.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Router,
    extract::{DefaultBodyLimit, Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{HeaderValue, StatusCode, header, uri::Authority};
use noetl_core::{Result, metrics};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{MAX_MESSAGE_BYTES, Security, listener::Server};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The one route for roles, which checks their privileges.
const ROLE_ROUTE: &str = "/api/sql";

/// Says whether the process can do its job now.
pub type Ready = Arc<dyn Fn() -> bool + Send + Sync>;

/// Serves until `stop`. `public` is for what holds no data, such as the console's own files.
pub async fn serve_http(
    listener: TcpListener,
    guarded: Router,
    public: Router,
    security: Security,
    ready: Ready,
    stop: CancellationToken,
) -> Result<()> {
    let tls = security.tls.as_ref().and_then(|tls| Some(tls.server.as_ref()?.http.clone()));
    let metrics = || async { ([(header::CONTENT_TYPE, OPEN_METRICS)], metrics::render()) };
    let readiness = move || async move {
        if ready() {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    };
    let guarded = guarded
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(security, guard));
    let loopback = listener.local_addr()?.ip().is_loopback();
    let router = public
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(readiness))
        .merge(guarded)
        .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
        .layer(middleware::from_fn_with_state(loopback, check_host))
        .with_state(());
    Server { router, tls, http2_only: false }.serve(listener, stop).await;
    Ok(())
}

async fn guard(State(security): State<Security>, mut request: Request, next: Next) -> Response {
    if is_cross_site(&request) {
        return (StatusCode::FORBIDDEN, "requests from other sites are refused\n").into_response();
    }
    let Some(caller) = security.caller(request.headers()) else {
        let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
        let advice = "send NOETL_API_TOKEN as `Authorization: Bearer TOKEN`\n";
        return (StatusCode::UNAUTHORIZED, challenge, advice).into_response();
    };
    if !caller.is_administrator() && request.uri().path() != ROLE_ROUTE {
        return (
            StatusCode::FORBIDDEN,
            format!("this needs the API token: a role can use {ROLE_ROUTE}\n"),
        )
            .into_response();
    }
    request.extensions_mut().insert(caller);
    next.run(request).await
}

/// A foreign name that leads to loopback is a web page using DNS to reach this machine.
async fn check_host(State(loopback): State<bool>, request: Request, next: Next) -> Response {
    if loopback && !host(&request).is_none_or(names_loopback) {
        let advice = "this listener answers only to localhost and loopback addresses\n";
        return (StatusCode::FORBIDDEN, advice).into_response();
    }
    let mut response = next.run(request).await;
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::X_FRAME_OPTIONS, HeaderValue::from_static("DENY"));
    response
}

fn text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

fn host(request: &Request) -> Option<&str> {
    text(request, "host").or_else(|| request.uri().authority().map(Authority::as_str))
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

fn is_cross_site(request: &Request) -> bool {
    // The browser's own verdict survives a proxy that rewrites Host.
    if let Some(site) = text(request, "sec-fetch-site") {
        return !matches!(site, "same-origin" | "none");
    }
    text(request, "origin").is_some_and(|origin| {
        let authority = origin.split_once("://").map(|(_, authority)| authority);
        !authority.zip(host(request)).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
    })
}
