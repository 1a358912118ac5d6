//! The `noetl` schema: objects, executions, their history, and who runs what.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use noetl_core::Result;
use noetl_pb::{CatalogObject, HistoryRequest, ListExecutionsRequest, ListSchedulesRequest};
use serde_json::{Value, json};

use super::{NULL, Row, build, row, steps};
use crate::{Committed, query::Scope, sql::Name};

pub(super) const SCHEMA: &str = "noetl";

/// Each table with its columns. One with no type is text.
pub(super) const TABLES: &[(&str, &str)] = &[
    ("schedules", "playbook, cron, timezone, next_run_at timestamptz, last_execution_id bigint"),
    (
        "execution",
        "execution_id bigint, playbook, status, started_at timestamptz, ended_at timestamptz, \
         epoch bigint, error, error_step, cache_hits bigint, cache_misses bigint",
    ),
    (
        "command",
        "command_id bigint, execution_id bigint, step, actor int, worker_id bigint, vnodes, status, \
         issued_at timestamptz, ended_at timestamptz",
    ),
    (
        "event",
        "event_id bigint, execution_id bigint, event_type, step, created_at timestamptz, payload jsonb",
    ),
    (
        "errors",
        "pipeline, step, execution_id bigint, epoch bigint, created_at timestamptz, message, row_text",
    ),
    ("workers", "worker_id bigint, name, address, parallelism int"),
    (
        "actors",
        "pipeline, generation bigint, actor int, worker_id bigint, worker, vnode_count int, vnodes int[]",
    ),
    (
        "objects",
        "object_id bigint, schema_name, name, kind, owner, state, error, depends_on bigint[], \
         columns jsonb",
    ),
    ("steps", steps::STEPS),
    ("sources", steps::SOURCES),
    ("sinks", steps::SINKS),
    ("set_aside", steps::SET_ASIDE),
];

pub(super) fn claims(name: &Name) -> bool {
    name.schema.as_deref() == Some(SCHEMA) && TABLES.iter().any(|table| table.0 == name.relation)
}

pub(super) async fn table(scope: &Scope<'_>, name: &str) -> Result<Arc<dyn TableProvider>> {
    let (client, objects) = (scope.server.engine.client(), &scope.catalog.objects);
    // The others show rows, errors and addresses from every pipeline.
    if name != "objects" {
        objects.check_superuser(&scope.variables.role, &format!("read {SCHEMA}.{name}"))?;
    }
    let rows: Vec<Row> = match name {
        "workers" => (scope.committed.workers.iter())
            .map(|w| row(&[&w.id, &w.name, &w.address, &w.parallelism]))
            .collect(),
        "actors" => actors(&scope.committed),
        "objects" => objects
            .objects()
            .filter(|own| own.role.is_none())
            .map(|own| object(objects, own, &scope.variables.role))
            .collect(),
        "schedules" => (client.list_schedules(ListSchedulesRequest {}).await?.schedules.iter())
            .map(|s| {
                row(&[
                    &s.playbook,
                    &s.cron,
                    &s.timezone,
                    &time(s.next_run_micros),
                    &s.last_execution,
                ])
            })
            .collect(),
        "steps" | "sources" | "sinks" | "set_aside" => steps::rows(scope, name).await?,
        "execution" => {
            client.list(ListExecutionsRequest {}).await?.executions.iter().map(execution).collect()
        }
        _ => history(name, &client.history(HistoryRequest {}).await?),
    };
    build(TABLES.iter().find(|table| table.0 == name).map_or("", |table| table.1), rows)
}

fn object(catalog: &noetl_catalog::Catalog, object: &CatalogObject, role: &str) -> Row {
    let (schema, name) = catalog.name_of(object);
    let error = object
        .failure
        .as_ref()
        .map_or(unless_empty(&object.last_error), |failure| &failure.message);
    let columns =
        object.columns.iter().map(|c| json!({"id": c.id, "name": c.name, "type": c.r#type}));
    let depends_on: Vec<_> = object.depends_on.iter().map(u64::to_string).collect();
    row(&[
        &object.id,
        &unless_empty(schema),
        &name,
        &noetl_catalog::kind_word(object.kind()),
        &object.owner,
        &noetl_catalog::state_word(object.state()),
        &if catalog.owns(role, object) { error } else { NULL },
        &format!("{{{}}}", depends_on.join(",")),
        &Value::from_iter(columns),
    ])
}

fn execution(e: &noetl_pb::Execution) -> Row {
    let failure = e.failure.clone().unwrap_or_default();
    row(&[
        &e.id,
        &e.playbook,
        &e.status().word(),
        &time(Some(e.started_micros)),
        &time(e.ended_micros),
        &e.epoch,
        &unless_empty(&failure.message),
        &unless_empty(&failure.step),
        &e.cache_hits,
        &e.cache_misses,
    ])
}

fn history(table: &str, history: &noetl_pb::HistoryResponse) -> Vec<Row> {
    let command = |c: &noetl_pb::Command| {
        let (issued, ended) = (time(Some(c.issued_micros)), time(c.ended_micros));
        row(&[
            &c.id,
            &c.execution,
            &c.step,
            &c.actor,
            &c.worker,
            &c.vnodes,
            &c.status,
            &issued,
            &ended,
        ])
    };
    let event = |e: &noetl_pb::Event| {
        let (step, payload) = (unless_empty(&e.step), unless_empty(&e.payload_json));
        row(&[&e.id, &e.execution, &e.r#type, &step, &time(Some(e.at_micros)), &payload])
    };
    let error = |e: &noetl_pb::RowError| {
        let execution = if e.execution == 0 { NULL.to_owned() } else { e.execution.to_string() };
        row(&[
            &e.pipeline,
            &e.step,
            &execution,
            &e.epoch,
            &time(Some(e.at_micros)),
            &e.message,
            &e.row,
        ])
    };
    match table {
        "command" => history.commands.iter().map(command).collect(),
        "event" => history.events.iter().map(event).collect(),
        _ => history.errors.iter().map(error).collect(),
    }
}

fn actors(committed: &Committed) -> Vec<Row> {
    let mut rows = Vec::new();
    for pipeline in committed.pipelines.iter() {
        let progress = committed.progress.get(&pipeline.id);
        let Some(placement) = progress.and_then(|p| p.placement.as_ref()) else { continue };
        for (actor, slot) in placement.slots.iter().enumerate() {
            let worker = committed.workers.iter().find(|worker| worker.id == slot.worker);
            let vnodes: Vec<_> = slot.vnodes.iter().map(u32::to_string).collect();
            rows.push(row(&[
                &pipeline.name,
                &placement.generation,
                &actor,
                &slot.worker,
                &worker.map_or(NULL, |worker| &worker.name),
                &vnodes.len(),
                &format!("{{{}}}", vnodes.join(",")),
            ]));
        }
    }
    rows
}

pub(super) fn time(micros: Option<i64>) -> String {
    let time = micros.and_then(chrono::DateTime::from_timestamp_micros);
    time.map_or_else(|| NULL.to_owned(), |time| time.to_rfc3339())
}

pub(super) fn unless_empty(text: &str) -> &str {
    if text.is_empty() { NULL } else { text }
}
