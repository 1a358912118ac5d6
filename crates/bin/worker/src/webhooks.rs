//! `POST /api/ingest/<playbook>/<step>`. Any worker takes it, and passes it to the one that runs the
//! source. The source checks who sent it, so the route needs no API token.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{HttpBody, to_bytes},
    extract::{Path, Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use noetl_connect::{MAX_PUSHED_BYTES, Pushed, Refusal, SourceConfig};
use noetl_pb::{PushRequest, PushResponse, webhooks_client::WebhooksClient, webhooks_server};
use serde_json::json;
use tokio::{sync::Semaphore, time::timeout};

use crate::{service::Service, state::WorkerState};

/// For a body to arrive, and then for its rows to be durable.
const PATIENCE: Duration = Duration::from_secs(30);
/// For the bodies of all the requests that are under way.
const BUFFERED_BYTES: usize = 2 * MAX_PUSHED_BYTES;

#[derive(Clone)]
struct Front {
    role: Arc<WorkerState>,
    room: Arc<Semaphore>,
}

pub(crate) fn routes(role: Arc<WorkerState>) -> Router {
    let front = Front { role, room: Arc::new(Semaphore::new(BUFFERED_BYTES)) };
    Router::new().route("/api/ingest/{playbook}/{step}", post(ingest)).with_state(front)
}

async fn ingest(
    State(front): State<Front>,
    Path((playbook, step)): Path<(String, String)>,
    request: Request,
) -> Response {
    let taken = timeout(PATIENCE, take(&front, &playbook, &step, request)).await;
    let overdue =
        |_| Err(Refusal::new(503, "the rows were not confirmed in time; send them again"));
    let Err(Refusal { status, message }) = taken.unwrap_or_else(overdue) else {
        return Json(json!({"durable": true})).into_response();
    };
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = (status, Json(json!({"error": {"message": message}}))).into_response();
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    response
}

async fn take(front: &Front, playbook: &str, step: &str, request: Request) -> Result<(), Refusal> {
    let role = &front.role;
    let (node, owner) = find(role, playbook, step)?;
    let (parts, body) = request.into_parts();
    let too_large = || {
        Refusal::new(
            413,
            format!("the body is over {} MB, or was cut short", MAX_PUSHED_BYTES >> 20),
        )
    };
    let length = body.size_hint().upper().unwrap_or(MAX_PUSHED_BYTES as u64);
    let length = u32::try_from(length)
        .ok()
        .filter(|own| *own as usize <= MAX_PUSHED_BYTES)
        .ok_or_else(too_large)?;
    let mut room = front
        .room
        .try_acquire_many(length)
        .map_err(|_| Refusal::new(429, "too many requests are under way"))?;
    let body = to_bytes(body, length as usize).await.map_err(|_| too_large())?;
    drop(room.split(length as usize - body.len()));
    let headers = parts.headers.iter().map(|(name, value)| {
        (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
    });
    let request = PushRequest { node, headers: headers.collect(), body };
    let Some(address) = owner else { return receive(role, request).await };

    let unavailable = || {
        Refusal::new(503, "the worker that runs the webhook did not answer; send the rows again")
    };
    let mut client = WebhooksClient::new(role.peers.channel(&address).map_err(|_| unavailable())?);
    match client.push(request).await.map_err(|_| unavailable())?.into_inner() {
        PushResponse { status: 200, .. } => Ok(()),
        PushResponse { status, message } => Err(Refusal { status: status as u16, message }),
    }
}

/// The webhook's Read, and the address of the worker that runs it, unless that is this one.
fn find(role: &WorkerState, playbook: &str, step: &str) -> Result<(u64, Option<String>), Refusal> {
    let view = role.committed();
    let found = view.pipelines.iter().find_map(|pipeline| {
        // One that SQL made has a pipeline of its own, and is its first step.
        let step = match &pipeline.connector {
            Some(object) => pipeline
                .steps
                .first()
                .filter(|_| pipeline.schema() == playbook && object.name == step),
            None => pipeline.step(step).filter(|_| pipeline.name == playbook),
        }?;
        let tool = SourceConfig::of_step(step).ok()??.tool(&role.host).ok()?;
        tool.capabilities().pushed.then_some((pipeline.id, step.stream.as_ref()?.node))
    });
    let (pipeline, node) = found.ok_or_else(|| Refusal::new(404, "there is no such webhook"))?;
    let placement = view.progress.get(&pipeline).and_then(|progress| progress.placement.as_ref());
    let owner = placement.and_then(|placement| placement.slots.first()).ok_or_else(not_running)?;
    Ok((node, (owner.worker != *role.id.borrow()).then(|| owner.address.clone())))
}

fn not_running() -> Refusal {
    Refusal::new(503, "the webhook is not running")
}

async fn receive(
    role: &WorkerState,
    PushRequest { node, headers, body }: PushRequest,
) -> Result<(), Refusal> {
    role.receivers.get(node).ok_or_else(not_running)?.receive(Pushed { headers, body }).await
}

#[tonic::async_trait]
impl webhooks_server::Webhooks for Service {
    async fn push(
        &self,
        request: tonic::Request<PushRequest>,
    ) -> Result<tonic::Response<PushResponse>, tonic::Status> {
        let Refusal { status, message } =
            receive(&self.0, request.into_inner()).await.err().unwrap_or(Refusal::new(200, ""));
        Ok(tonic::Response::new(PushResponse { status: status.into(), message }))
    }
}
