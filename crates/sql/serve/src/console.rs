//! The console's assets, and the JSON that it draws from.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Query, State},
    http::header,
    response::{IntoResponse, Response},
    routing::get,
};
use noetl_core::{Error, Result};
use noetl_proto::{
    ClusterStatus, Execution, Failure, ListExecutionsRequest, Pipeline, PipelineStatus, PoolStats,
    Progress, StatusRequest, Step, StepKind, WorkerStatus,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{http::error_response, server::ServerState};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("../console/index.html")),
    ("/console/console.css", "text/css; charset=utf-8", include_str!("../console/console.css")),
    ("/console/icon.svg", "image/svg+xml", include_str!("../console/icon.svg")),
    ("/console/api.js", SCRIPT, include_str!("../console/api.js")),
    ("/console/cluster.js", SCRIPT, include_str!("../console/cluster.js")),
    ("/console/dom.js", SCRIPT, include_str!("../console/dom.js")),
    ("/console/format.js", SCRIPT, include_str!("../console/format.js")),
    ("/console/graph.js", SCRIPT, include_str!("../console/graph.js")),
    ("/console/main.js", SCRIPT, include_str!("../console/main.js")),
    ("/console/pipelines.js", SCRIPT, include_str!("../console/pipelines.js")),
];

/// The page runs only its own scripts, and reaches only this server.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The page asks again soon, so it is better told at once that meta is away.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_EXECUTIONS: usize = 200;

pub(crate) fn assets() -> Router {
    ASSETS.into_iter().fold(Router::new(), |router, (path, content_type, body)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, body)))
    })
}

pub(crate) fn routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route(
            "/api/overview",
            get(async |State(server): State<Arc<ServerState>>| answer(overview(&server).await)),
        )
        .route(
            "/api/plan",
            get(async |State(server): State<Arc<ServerState>>, Query(name)| {
                answer(plan(&server, &name))
            }),
        )
}

fn answer(result: Result<Value>) -> Response {
    result.map_or_else(|error| error_response(&error), |value| Json(value).into_response())
}

#[derive(Deserialize)]
struct StepName {
    pipeline: String,
    step: String,
}

fn plan(server: &ServerState, name: &StepName) -> Result<Value> {
    let committed = server.engine.committed();
    let pipeline = committed.pipelines.iter().find(|pipeline| pipeline.name == name.pipeline);
    let step = pipeline.and_then(|pipeline| pipeline.step(&name.step)).ok_or_else(|| {
        Error::not_found(format!("there is no step `{}.{}`", name.pipeline, name.step))
    })?;
    Ok(json!({"query": step.query, "plan": noetl_plan::explain_steps(std::slice::from_ref(step))}))
}

async fn overview(server: &ServerState) -> Result<Value> {
    let client = server.engine.client().with_patience(PATIENCE);
    let (status, listed) =
        tokio::try_join!(client.status(StatusRequest {}), client.list(ListExecutionsRequest {}))?;
    let committed = server.engine.committed();
    let pipelines = committed.pipelines.iter().filter_map(|definition| {
        let status = status.pipelines.iter().find(|status| status.id == definition.id)?;
        let latest = listed.executions.iter().find(|execution| execution.pipeline == definition.id);
        Some(pipeline(definition, status, latest))
    });
    Ok(json!({
        "now_micros": noetl_core::now_micros(),
        "pipelines": Value::from_iter(pipelines),
        "executions": Value::from_iter(listed.executions.iter().take(MAX_EXECUTIONS).map(execution)),
        "cluster": cluster(&status),
    }))
}

fn failure(failure: Option<&Failure>) -> Value {
    failure.map_or(Value::Null, |failure| json!({"step": failure.step, "message": failure.message}))
}

fn execution(execution: &Execution) -> Value {
    json!({
        "id": execution.id,
        "playbook": execution.playbook,
        "status": execution.status().word(),
        "started_micros": execution.started_micros,
        "ended_micros": execution.ended_micros,
        "failure": failure(execution.failure.as_ref()),
        "notices": execution.notices,
    })
}

fn pipeline(pipeline: &Pipeline, status: &PipelineStatus, latest: Option<&Execution>) -> Value {
    let nothing = Progress::default();
    let progress = status.progress.as_ref().unwrap_or(&nothing);
    let state = match (latest, &progress.failure, &progress.placement) {
        (Some(execution), ..) => execution.status().word(),
        (None, Some(_), _) => "failed",
        (None, None, Some(_)) => "running",
        (None, None, None) => "starting",
    };
    let steps = pipeline.steps.iter().filter(|step| step.kind() != StepKind::Tap);
    let slots = progress.placement.iter().flat_map(|placement| &placement.slots);
    let mut levels = BTreeMap::<u32, (u64, u64)>::new();
    for run in progress.tree.iter().flat_map(|tree| &tree.runs) {
        let (runs, bytes) = levels.entry(run.level).or_default();
        (*runs, *bytes) = (*runs + 1, *bytes + run.bytes);
    }
    let level = |(level, (runs, bytes))| json!({"level": level, "runs": runs, "bytes": bytes});
    json!({
        "name": pipeline.name,
        "state": state,
        "epoch": progress.epoch,
        "failure": failure(progress.failure.as_ref().or(latest.and_then(|e| e.failure.as_ref()))),
        "throttled": status.throttled,
        "barrier_micros": status.barrier_micros,
        "steps": Value::from_iter(steps.map(|one| step(one, status, progress, latest))),
        "slots": Value::from_iter(slots.map(|s| json!({"worker": s.worker, "vnodes": s.vnodes}))),
        "levels": Value::from_iter(levels.into_iter().map(level)),
    })
}

fn step(
    step: &Step,
    status: &PipelineStatus,
    progress: &Progress,
    latest: Option<&Execution>,
) -> Value {
    let emitted =
        |nodes: &[u64]| nodes.iter().filter_map(|node| progress.rows.get(node)).sum::<u64>();
    let counted = latest.and_then(|e| e.steps.iter().find(|counted| counted.name == step.name));
    let pressures = step.nodes.iter().filter_map(|node| status.back_pressure.get(&node.id));
    let log = step.sink.as_ref().and_then(|sink| progress.logs.get(&sink.node));
    json!({
        "name": step.name,
        "kind": match step.kind() {
            StepKind::Source => "source",
            StepKind::Table => "table",
            StepKind::View => "view",
            StepKind::Sink | StepKind::Tap => "sink",
        },
        "upstream": step.upstream,
        "stored": step.relation.as_ref().is_some_and(|rows| rows.indexed_columns == 0) && matches!(step.kind(), StepKind::Table | StepKind::View),
        "rows_in": counted.map_or_else(|| emitted(&step.rows_in_nodes), |counted| counted.rows_in),
        "rows_out": counted.map_or_else(|| emitted(&step.rows_out_nodes), |counted| counted.rows_out),
        "back_pressure": pressures.copied().fold(0.0, f32::max),
        "lag_bytes": log.map(|log| log.backlog_bytes),
    })
}

fn cluster(status: &ClusterStatus) -> Value {
    let members = status.members.iter().map(|member| {
        json!({"id": member.id, "address": member.address, "leader": member.leader, "log_index": member.log_index})
    });
    let compactions = status.compactions.iter().map(|done| {
        json!({
            "reason": done.reason,
            "ended_micros": done.ended_micros,
            "input_bytes": done.input_bytes,
            "output_bytes": done.output_bytes,
            "target_level": done.target_level,
        })
    });
    json!({
        "vnode_count": status.vnode_count,
        "members": Value::from_iter(members),
        "workers": Value::from_iter(status.workers.iter().map(worker)),
        "compactors": status.compactors,
        "compactions": Value::from_iter(compactions),
    })
}

fn worker(status: &WorkerStatus) -> Value {
    let info = status.worker.clone().unwrap_or_default();
    let heartbeat = status.last_heartbeat.clone().unwrap_or_default();
    let pool = |pool: &PoolStats| {
        json!({
            "name": pool.pool,
            "capacity_bytes": pool.capacity_bytes,
            "live_bytes": pool.live_bytes,
            "hits": pool.hits,
            "misses": pool.misses,
            "evictions": pool.evictions,
            "spill_backlog_bytes": pool.spill_backlog_bytes,
            "files_at_level": pool.files_at_level,
        })
    };
    json!({
        "id": info.id,
        "name": info.name,
        "address": info.address,
        "parallelism": info.parallelism,
        "state_memory_bytes": heartbeat.state_memory_bytes,
        "pools": Value::from_iter(heartbeat.pools.iter().map(pool)),
    })
}
