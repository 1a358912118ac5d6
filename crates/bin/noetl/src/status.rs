//! `noetl status`: the same sections as tables or as JSON lines.

use clap::{Args, ValueEnum};
use indicatif::HumanBytes;
use noetl_core::Result;
use noetl_pb::{
    CatalogObject, ClusterStatus, Execution, ExecutionRequest, ListExecutionsRequest,
    ListObjectsRequest, ListPipelinesRequest, ListStepsRequest, ListVersionsRequest, ObjectState,
    Pipeline, PipelineStatus, ProcessVersion, StatusRequest, StepHealth, StepKind, StepStatus,
};
use serde_json::{Value, json};

use crate::{
    engine::{Engine, Needs, Target},
    errors::Counts,
    execution::{conclude, status_word, summary, with_plain_steps},
    output::{data, table},
    progress,
};

const SHOWN_ENDED_EXECUTIONS: usize = 10;
const SHOWN_COMPACTIONS: usize = 5;

#[derive(Args)]
pub(crate) struct StatusCommand {
    /// Show this execution, step by step
    id: Option<u64>,
    /// How to print it
    #[arg(long, value_enum, default_value = "table")]
    format: Layout,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    Table,
    /// One object a line, with its `kind`
    Json,
}

/// A kind of thing, and an object for each. Those of one kind have the same fields.
type Section = (&'static str, Vec<Value>);

pub(crate) async fn run(command: StatusCommand, target: &Target) -> Result<()> {
    if let Some(id) = command.id {
        let found = target.with(Needs::Catalog, async |engine| {
            Ok(with_plain_steps(engine, engine.client.get(ExecutionRequest { id }).await?).await)
        });
        return one_execution(&found.await?, command.format, !target.is_embedded());
    }
    let mut sections = target.with(Needs::Catalog, gather).await?;
    sections.retain(|(_, rows)| !rows.is_empty());
    if command.format == Layout::Table {
        let tables: Vec<_> = sections.iter().map(draw).collect();
        return data(if tables.is_empty() {
            "nothing has run here yet".into()
        } else {
            tables.join("\n\n")
        });
    }
    for (kind, rows) in sections {
        for mut row in rows {
            row["kind"] = kind.into();
            data(row)?;
        }
    }
    Ok(())
}

fn one_execution(execution: &Execution, layout: Layout, live: bool) -> Result<()> {
    let status = status_word(execution, live);
    if layout == Layout::Json {
        let mut summary = summary(execution, status, &Counts::new());
        summary["error"] = execution.failure.as_ref().map(|f| f.message.as_str()).into();
        return data(summary);
    }
    let Execution { playbook, id, .. } = execution;
    data(format_args!("{playbook}: execution {id} {status}{}", progress::steps(execution)))?;
    execution.notices.iter().try_for_each(|notice| data(format_args!("note: {notice}")))?;
    conclude(execution).map(drop).or_else(data)
}

async fn gather(engine: &Engine) -> Result<Vec<Section>> {
    let (status, executions, catalog, objects, steps) = tokio::try_join!(
        engine.client.status(StatusRequest {}),
        engine.client.list(ListExecutionsRequest {}),
        engine.client.list_pipelines(ListPipelinesRequest {}),
        engine.client.list_objects(ListObjectsRequest {}),
        engine.client.list_steps(ListStepsRequest {}),
    )?;
    // With no server, nothing runs while this command has the directory.
    let live = !engine.is_embedded();
    let (ended, unfinished): (Vec<_>, Vec<_>) =
        executions.executions.iter().partition(|execution| execution.status().is_final());
    let shown = unfinished.into_iter().chain(ended.into_iter().take(SHOWN_ENDED_EXECUTIONS));
    let mut sections = vec![
        ("execution", shown.map(|shown| execution(shown, live)).collect()),
        ("pipeline", status.pipelines.iter().map(|shown| pipeline(shown, live)).collect()),
        ("object", objects.objects.iter().filter_map(unless_live).collect()),
        ("source", steps.steps.iter().filter_map(source).collect()),
        ("sink", sinks(&status, &catalog.pipelines, &steps.steps)),
    ];
    if live {
        sections.push(("step", steps.steps.iter().map(step).collect()));
        let versions = engine.client.list_versions(ListVersionsRequest {}).await?;
        sections.extend(cluster(&status, versions.feature_level));
        sections.push(("version", versions.processes.iter().map(version).collect()));
    }
    Ok(sections)
}

fn execution(execution: &Execution, live: bool) -> Value {
    let started = std::time::UNIX_EPOCH
        + std::time::Duration::from_micros(execution.started_micros.unsigned_abs());
    json!({
        "id": execution.id,
        "playbook": execution.playbook,
        "status": status_word(execution, live),
        "started": humantime::format_rfc3339_seconds(started).to_string(),
        "seconds": (progress::seconds(execution) * 100.0).round() / 100.0,
        "error": execution.failure.as_ref().and_then(|failure| failure.message.lines().next()),
        "step": execution.failure.as_ref().map(|failure| &failure.step).filter(|step| !step.is_empty()),
    })
}

fn pipeline(status: &PipelineStatus, live: bool) -> Value {
    let progress = status.progress.clone().unwrap_or_default();
    let runs = progress.tree.unwrap_or_default().runs;
    let mut latencies = status.barrier_micros.clone();
    latencies.sort_unstable();
    let millis = |percent: usize| {
        let micros = latencies.get(latencies.len() * percent / 100)?;
        Some(f64::from(micros / 100) / 10.0)
    };
    let held = Some(status.throttled.clone()).filter(|reason| live && !reason.is_empty());
    json!({
        "name": status.name,
        "epoch": progress.epoch,
        "actors": progress.placement.map_or(0, |placement| placement.slots.len()),
        "barrier_p50_ms": millis(50),
        "barrier_p99_ms": millis(99),
        "runs": runs.len(),
        "state_bytes": runs.iter().map(|run| run.bytes).sum::<u64>(),
        "held_back": progress.failure.map(|failure| format!("failed: {}", failure.message)).or(held),
    })
}

/// An object that cannot be read or is not being kept current, with the reason.
fn unless_live(object: &CatalogObject) -> Option<Value> {
    let last_error = Some(&object.last_error).filter(|error| !error.is_empty());
    (object.state() != ObjectState::Live || last_error.is_some()).then(|| {
        json!({
            "name": format!("{}.{}", object.schema, object.name),
            "state": noetl_catalog::state_word(object.state()),
            "error": object.failure.as_ref().map(|failure| &failure.message).or(last_error),
        })
    })
}

fn seconds(micros: u64) -> f64 {
    (micros / 10_000) as f64 / 100.0
}

fn last_error(health: &StepHealth) -> Option<&str> {
    health.last_error.lines().next()
}

fn source(step: &StepStatus) -> Option<Value> {
    let health = step.health.as_ref().filter(|_| step.kind() == StepKind::Source)?;
    Some(json!({
        "name": format!("{}.{}", step.pipeline, step.name),
        "state": health.state().word(),
        "position": Some(&health.position).filter(|position| !position.is_empty()),
        "lag_seconds": seconds(health.lag_micros),
        "lag_bytes": health.lag_bytes,
        "retained_bytes": health.retained_bytes,
        "last_error": last_error(health),
    }))
}

fn step(step: &StepStatus) -> Value {
    json!({
        "name": format!("{}.{}", step.pipeline, step.name),
        "type": step.kind().word(),
        "rows_in": step.rows_in,
        "rows_out": step.rows_out,
        "state_bytes": step.state_bytes,
        "cpu_seconds": seconds(step.cpu_micros),
    })
}

fn sinks(status: &ClusterStatus, catalog: &[Pipeline], known: &[StepStatus]) -> Vec<Value> {
    let log = |node| status.pipelines.iter().find_map(|p| p.progress.as_ref()?.logs.get(&node));
    let steps = catalog.iter().flat_map(|p| p.steps.iter().map(move |step| (&p.name, step)));
    let steps = steps.filter(|(_, step)| noetl_pipeline::tap::subscription(step).is_none());
    let sinks = steps.filter_map(|(pipeline, step)| {
        let log = log(step.sink.as_ref()?.node)?;
        let own = known.iter().find(|own| own.pipeline == *pipeline && own.name == step.name);
        let health = own.and_then(|own| own.health.as_ref());
        Some(json!({
            "name": format!("{pipeline}.{}", step.name),
            "state": health.map(|health| health.state().word()),
            "written_epoch": log.written_epoch,
            "delivered_epoch": log.read_epoch,
            "lag_bytes": log.backlog_bytes,
            "lag_seconds": health.map(|health| seconds(health.lag_micros)),
            "last_error": health.and_then(last_error),
        }))
    });
    sinks.collect()
}

fn version(own: &ProcessVersion) -> Value {
    json!({"process": own.process, "release": own.release, "feature_level": own.feature_level})
}

fn cluster(status: &ClusterStatus, feature_level: u32) -> [Section; 5] {
    let members = status.members.iter().map(|member| {
        let role = if member.leader { "leader" } else { "follower" };
        json!({"id": member.id, "address": member.address, "role": role, "log_index": member.log_index})
    });
    let (mut workers, mut caches) = (Vec::new(), Vec::new());
    for worker in &status.workers {
        let info = worker.worker.clone().unwrap_or_default();
        let heartbeat = worker.last_heartbeat.clone().unwrap_or_default();
        let shares = status.pipelines.iter().filter_map(|pipeline| {
            let slots = pipeline.progress.as_ref()?.placement.as_ref()?.slots.iter();
            Some(slots.filter(|slot| slot.worker == info.id).map(|s| s.vnodes.len()).sum::<usize>())
        });
        workers.push(json!({
            "name": info.name, "id": info.id, "address": info.address, "slots": info.parallelism,
            "vnodes": shares.max().unwrap_or(0), "memory_bytes": heartbeat.state_memory_bytes,
        }));
        caches.extend(heartbeat.pools.iter().map(|pool| {
            json!({
                "worker": info.name, "pool": pool.pool, "used_bytes": pool.live_bytes,
                "capacity_bytes": pool.capacity_bytes, "hits": pool.hits, "misses": pool.misses,
                "evictions": pool.evictions, "unspilled_bytes": pool.spill_backlog_bytes,
            })
        }));
    }
    let compactions = status.compactions.iter().take(SHOWN_COMPACTIONS).map(|task| {
        json!({
            "reason": task.reason, "level": task.target_level,
            "input_bytes": task.input_bytes, "output_bytes": task.output_bytes,
        })
    });
    let compactors = Some(status.compactors.join(", ")).filter(|names| !names.is_empty());
    let compactors = compactors.unwrap_or_else(|| "none: start noetl-compactor".to_owned());
    let whole = json!({
        "id": status.cluster_id, "vnodes": status.vnode_count, "compactors": compactors,
        "feature_level": feature_level,
    });
    [
        ("cluster", vec![whole]),
        ("member", members.collect()),
        ("worker", workers),
        ("cache", caches),
        ("compaction", compactions.collect()),
    ]
}

fn draw((kind, rows): &Section) -> String {
    let rows: Vec<_> = rows.iter().filter_map(Value::as_object).collect();
    let filled = |field: &&String| rows.iter().any(|row| !row[*field].is_null());
    let fields: Vec<_> =
        rows.iter().take(1).flat_map(|first| first.keys()).filter(filled).collect();
    let titles: Vec<_> =
        fields.iter().map(|f| f.trim_end_matches("_bytes").replace('_', " ")).collect();
    let numeric = fields.iter().map(|field| rows.iter().any(|row| row[*field].is_number()));
    let cells = rows.iter().map(|row| {
        let cell = |field: &&String| match &row[*field] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            size if field.ends_with("_bytes") => HumanBytes(size.as_u64().unwrap_or(0)).to_string(),
            other => other.to_string(),
        };
        fields.iter().map(cell).collect()
    });
    let heading = if *kind == "cluster" { kind.to_string() } else { format!("{kind}s") };
    format!(
        "{}\n{}",
        heading.to_uppercase(),
        table(titles.iter().map(String::as_str).zip(numeric), cells)
    )
}
