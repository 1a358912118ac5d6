//! The `/api/result` routes. An error is `{"detail": "…"}`.

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, Path, Query, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{delete, get, put},
};
use futures::{StreamExt, TryStreamExt};
use noetl_core::{Error, ErrorKind, MB};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    OpenedResult, PutOptions, ResultStore, Scope, Tier, envelope::JSON, legacy, parse_ttl,
    payload::once,
};

const MAX_BODY_BYTES: usize = 64 * MB as usize;

type HttpResult<T = Json<Value>> = Result<T, HttpError>;

impl ResultStore {
    pub fn http_routes(&self) -> Router {
        Router::new()
            .route("/api/result/resolve", get(resolve))
            .route("/api/result/stats", get(stats))
            .route("/api/result/{execution}", put(put_result).delete(end_execution))
            .route("/api/result/{execution}/list", get(list))
            .route("/api/result/{execution}/{step}", get(latest))
            .route("/api/result/{execution}/step/{step}", delete(end_step))
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(self.clone())
    }
}

#[derive(Deserialize)]
struct PutBody<'a> {
    name: String,
    #[serde(borrow)]
    data: &'a RawValue,
    scope: Option<String>,
    store: Option<String>,
    /// Text such as `1h`, or seconds.
    ttl: Option<Value>,
    source_step: Option<String>,
    access_pattern: Option<String>,
    durable: Option<bool>,
}

async fn put_result(
    State(store): State<ResultStore>,
    Path(execution): Path<String>,
    body: Bytes,
) -> HttpResult {
    let put: PutBody = serde_json::from_slice(&body)
        .map_err(|error| Error::invalid(format!("the request's body: {error}")))?;
    let ttl =
        put.ttl.map(|ttl| parse_ttl(&ttl.as_str().map_or_else(|| ttl.to_string(), str::to_owned)));
    let tier = put.store.filter(|tier| tier != "auto").map(|tier| Tier::parse(&tier, &put.name));
    let options = PutOptions {
        execution,
        name: put.name,
        step: put.source_step,
        scope: Some(put.scope.map_or(Ok(Scope::Execution), |scope| scope.parse())?),
        tier: tier.transpose()?,
        queryable: put.access_pattern.as_deref() == Some("query"),
        ttl: ttl.transpose()?.flatten(),
        durable: put.durable.unwrap_or(false),
        content_type: Some(JSON.to_owned()),
        size_hint: None,
    };
    let stored = store.put(options, body.slice_ref(put.data.get().as_bytes())).await?;
    Ok(Json(json!({
        "ref": stored.uri, "store": stored.store, "scope": stored.scope,
        "expires_at": stored.expires_at, "bytes": stored.meta.bytes, "sha256": stored.meta.sha256,
    })))
}

#[derive(Deserialize)]
struct RefQuery {
    #[serde(rename = "ref", default)]
    reference: String,
    resolve: Option<bool>,
}

async fn resolve(
    State(store): State<ResultStore>,
    Query(lookup): Query<RefQuery>,
) -> HttpResult<Response> {
    send(store.open_result(&lookup.reference).await?).await
}

async fn latest(
    State(store): State<ResultStore>,
    Path((execution, step)): Path<(String, String)>,
    Query(lookup): Query<RefQuery>,
) -> HttpResult<Response> {
    let envelope = store.latest(&execution, &step).await?.ok_or_else(|| {
        Error::not_found(format!("step `{step}` of execution {execution} has no result"))
    })?;
    match lookup.resolve {
        Some(false) => Ok(Json(envelope).into_response()),
        _ => send(store.open_result(&envelope.uri).await?).await,
    }
}

async fn send(OpenedResult { content_type, mut bytes }: OpenedResult) -> HttpResult<Response> {
    // Most failures show in the first chunk, so read that before the HTTP status is sent.
    let body = match bytes.try_next().await? {
        Some(first) => Body::from_stream(once(first).chain(bytes)),
        None => Body::empty(),
    };
    // Stop browsers from running stored HTML or scripts with this server's origin.
    let inert =
        [(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CONTENT_SECURITY_POLICY, "sandbox")];
    Ok(([(header::CONTENT_TYPE, content_type)], inert, body).into_response())
}

async fn list(State(store): State<ResultStore>, Path(execution): Path<String>) -> HttpResult {
    let refs: Vec<_> = store.list(Some(&execution))?.try_collect().await?;
    Ok(Json(json!({"execution_id": execution, "count": refs.len(), "refs": refs})))
}

async fn stats(State(store): State<ResultStore>) -> HttpResult {
    Ok(Json(stats_json(&store.stats().await?)))
}

async fn end_execution(
    State(store): State<ResultStore>,
    Path(execution): Path<String>,
) -> HttpResult {
    let deleted = store.end_execution(&execution).await?;
    Ok(Json(json!({"execution_id": execution, "deleted": deleted})))
}

async fn end_step(
    State(store): State<ResultStore>,
    Path((execution, step)): Path<(String, String)>,
) -> HttpResult {
    let deleted = store.end_step(&execution, &step).await?;
    Ok(Json(json!({"execution_id": execution, "step": step, "deleted": deleted})))
}

struct HttpError(Error);

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let status = match self.0.kind() {
            _ if self.0.message().starts_with(legacy::DEPRECATION) => StatusCode::GONE,
            ErrorKind::Invalid | ErrorKind::Failed => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Exhausted => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(json!({"detail": self.0.to_string()}))).into_response()
    }
}

/// The store's figures, as `/api/result/stats` and `noetl store stats` give them.
pub fn stats_json(stats: &noetl_pb::ResultStats) -> Value {
    let tiers = (stats.tiers.iter())
        .map(|(tier, usage)| (tier, json!({"results": usage.results, "bytes": usage.bytes})));
    let pools = stats.pools.iter().map(|pool| {
        let figures = json!({
            "capacity_bytes": pool.capacity_bytes, "live_bytes": pool.live_bytes,
            "disk_bytes": pool.disk_bytes, "entries": pool.entries, "hits": pool.hits,
            "misses": pool.misses, "evictions": pool.evictions,
            "spill_backlog_bytes": pool.spill_backlog_bytes, "files_at_level": pool.files_at_level,
            "tombstones": pool.tombstones, "pending_compaction_bytes": pool.pending_compaction_bytes,
        });
        (&pool.pool, figures)
    });
    json!({"tiers": Value::from_iter(tiers), "cache": Value::from_iter(pools)})
}
