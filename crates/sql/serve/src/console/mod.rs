//! The console's assets, and its routes.

mod control;
mod overview;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Query, State},
    http::header,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use noetl_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{http::error_response, server::ServerState};

/// Each file of the folder `console`, with its name.
macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files! {
    "index.html" "console.css" "graph.css" "icon.svg" "api.js" "chart.js" "cluster.js" "dom.js" "format.js"
    "graph.js" "health.js" "lineage.js" "login.js" "main.js" "pipelines.js" "samples.js"
    "sidebar.js" "sql.js" "step.js"
};

/// The page runs only its own scripts, and reaches only this server.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn assets() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, body)| {
        let (path, content_type) = match name.rsplit('.').next() {
            Some("html") => ("/".to_owned(), "text/html; charset=utf-8"),
            Some("css") => (format!("/console/{name}"), "text/css; charset=utf-8"),
            Some("svg") => (format!("/console/{name}"), "image/svg+xml"),
            _ => (format!("/console/{name}"), "text/javascript; charset=utf-8"),
        };
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(&path, get((headers, body)))
    })
}

pub(crate) fn routes() -> Router<Arc<ServerState>> {
    type Server = State<Arc<ServerState>>;
    Router::new()
        .route(
            "/api/overview",
            get(async |State(server): Server| answer(overview::overview(&server).await)),
        )
        .route(
            "/api/plan",
            get(async |State(server): Server, Query(name)| answer(plan(&server, &name).await)),
        )
        .route(
            "/api/control",
            post(async |State(server): Server, Json(action)| {
                answer(control::perform(server.engine.client(), action).await.map(|()| json!({})))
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

async fn plan(server: &ServerState, name: &StepName) -> Result<Value> {
    let committed = server.engine.committed();
    let pipeline = committed.pipelines.iter().find(|pipeline| pipeline.name == name.pipeline);
    let found = pipeline.and_then(|pipeline| Some((pipeline, pipeline.step(&name.step)?)));
    let (pipeline, step) = found.ok_or_else(|| {
        Error::not_found(format!("there is no step `{}.{}`", name.pipeline, name.step))
    })?;
    let places = server.engine.places(pipeline).await?;
    let plan = noetl_plan::explain(std::slice::from_ref(step), &pipeline.steps, &places);
    Ok(json!({"query": step.query, "plan": plan, "place": places.get(&step.name)}))
}
