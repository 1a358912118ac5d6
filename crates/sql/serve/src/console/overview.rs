//! The JSON that the console draws from each second. `console/types.d.ts` describes it.

use std::{collections::BTreeMap, time::Duration};

use noetl_core::{Result, table_id};
use noetl_pb::{
    CANDIDATE_SUFFIX, ClusterStatus, Execution, ExecutionStatus, Failure, ListExecutionsRequest,
    ListSchedulesRequest, ListStepsRequest, ObjectState, Pipeline, PipelineStatus, PoolStats,
    Progress, Schedule, StatusRequest, Step, StepKind, StepStatus, WorkerStatus,
};
use serde_json::{Value, json};

use crate::{Committed, server::ServerState};

/// The page asks again soon, so it is better told at once that meta is away.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_EXECUTIONS: usize = 200;

pub(super) async fn overview(server: &ServerState) -> Result<Value> {
    let client = server.engine.client().with_patience(PATIENCE);
    let (status, listed, steps, schedules) = tokio::try_join!(
        client.status(StatusRequest {}),
        client.list(ListExecutionsRequest {}),
        client.list_steps(ListStepsRequest {}),
        client.list_schedules(ListSchedulesRequest {}),
    )?;
    let committed = server.engine.committed();
    let known = steps.steps.iter().map(|step| ((&*step.pipeline, &*step.name), step)).collect();
    let pipelines = committed.pipelines.iter().filter_map(|definition| {
        let status = status.pipelines.iter().find(|status| status.id == definition.id)?;
        let progress = status.progress.as_ref()?;
        let shown = Shown { committed: &committed, definition, status, progress, known: &known };
        Some(shown.pipeline(&listed.executions))
    });
    Ok(json!({
        "now_micros": noetl_core::now_micros(),
        "pipelines": Value::from_iter(pipelines),
        "executions": Value::from_iter(listed.executions.iter().take(MAX_EXECUTIONS).map(execution)),
        "schedules": Value::from_iter(schedules.schedules.iter().map(schedule)),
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

fn schedule(schedule: &Schedule) -> Value {
    let Schedule { playbook, cron, timezone, next_run_micros, last_execution } = schedule;
    json!({
        "playbook": playbook,
        "cron": cron,
        "timezone": timezone,
        "next_run_micros": next_run_micros,
        "last_execution": last_execution,
    })
}

/// One pipeline, with what meta says of it.
struct Shown<'a> {
    committed: &'a Committed,
    definition: &'a Pipeline,
    status: &'a PipelineStatus,
    progress: &'a Progress,
    /// By pipeline and step.
    known: &'a BTreeMap<(&'a str, &'a str), &'a StepStatus>,
}

impl Shown<'_> {
    /// `executions` come newest first.
    fn pipeline(&self, executions: &[Execution]) -> Value {
        let Self { definition, status, progress, .. } = self;
        // One that failed before it was planned has the name, and no pipeline.
        let mut own = executions.iter().filter(|execution| execution.playbook == definition.name);
        let (newest, unfinished) = (own.clone().next(), own.rfind(|own| !own.status().is_final()));
        let state = match (unfinished.or(newest), &progress.failure, &progress.placement) {
            (_, Some(_), _) => "failed",
            (Some(execution), ..) => execution.status().word(),
            (None, None, Some(_)) => "running",
            (None, None, None) => "starting",
        };
        let failed = newest.filter(|execution| execution.status() == ExecutionStatus::Failed);
        let failed = failed.and_then(|execution| execution.failure.as_ref());
        let (failed_run, failed_change) =
            if unfinished.is_some() { (None, failed) } else { (failed, None) };
        let steps = definition.steps.iter().filter(|step| step.kind() != StepKind::Tap);
        let slots = progress.placement.iter().flat_map(|placement| &placement.slots);
        let mut levels = BTreeMap::<u32, (u64, u64)>::new();
        for run in progress.tree.iter().flat_map(|tree| &tree.runs) {
            let (runs, bytes) = levels.entry(run.level).or_default();
            (*runs, *bytes) = (*runs + 1, *bytes + run.bytes);
        }
        let level = |(level, (runs, bytes))| json!({"level": level, "runs": runs, "bytes": bytes});
        json!({
            "name": definition.name,
            "schema": definition.schema(),
            "state": state,
            "revision": definition.revision,
            "epoch": progress.epoch,
            "execution": unfinished.map(|execution| execution.id),
            "failure": failure(progress.failure.as_ref().or(failed_run)),
            "failed_change": failure(failed_change),
            "throttled": status.throttled,
            "barrier_micros": status.barrier_micros,
            "steps": Value::from_iter(steps.filter_map(|step| self.step(step))),
            "filling": Value::from_iter(self.filling()),
            "slots": Value::from_iter(slots.map(|s| json!({"worker": s.worker, "vnodes": s.vnodes}))),
            "levels": Value::from_iter(levels.into_iter().map(level)),
        })
    }

    fn step(&self, step: &Step) -> Option<Value> {
        let known = self.known.get(&(&*self.definition.name, &*step.name))?;
        let health = known.health.clone().unwrap_or_default();
        let pressures =
            step.nodes.iter().filter_map(|node| self.status.back_pressure.get(&node.id));
        let upstream = step.upstream.iter().filter_map(|name| self.find(name));
        let upstream = upstream.map(|(pipeline, step)| [&pipeline.name, &step.name]);
        let has_rows = step.relation.as_ref().is_some_and(|rows| rows.indexed_columns == 0);
        let is_playbooks = self.definition.is_playbook && self.definition.connector.is_none();
        Some(json!({
            "name": step.name,
            "kind": step.kind().word(),
            "upstream": Vec::from_iter(upstream),
            "stored": has_rows && matches!(step.kind(), StepKind::Table | StepKind::View),
            "refreshable": is_playbooks && step.kind() == StepKind::Table && !step.upstream.is_empty(),
            "state": health.state().word(),
            "last_error": health.last_error,
            "last_error_micros": health.last_error_micros,
            "rows_in": known.rows_in,
            "rows_out": known.rows_out,
            "back_pressure": pressures.copied().fold(0.0, f32::max),
            "lag_micros": health.lag_micros,
            "lag_bytes": health.lag_bytes,
            "state_bytes": known.state_bytes,
            "cpu_micros": known.cpu_micros,
        }))
    }

    /// The step that an upstream's name means, in this pipeline or another.
    fn find(&self, name: &str) -> Option<(&Pipeline, &Step)> {
        let own = self.definition.step(name).map(|step| (self.definition, step));
        own.or_else(|| {
            self.committed.pipelines.iter().find_map(|other| {
                let within =
                    |schema: &str| other.step(name.strip_prefix(schema)?.strip_prefix('.')?);
                Some((other, within(&other.name).or_else(|| within(other.schema()))?))
            })
        })
    }

    /// The steps of a change that is being prepared, and the views that are being filled.
    fn filling(&self) -> impl Iterator<Item = Value> {
        let is_creating = |step: &&Step| {
            let object = self.committed.catalog.in_schema(self.definition.schema(), &step.name);
            step.kind() == StepKind::View
                && object.is_some_and(|own| own.state() == ObjectState::Creating)
        };
        let is_candidate = |step: &&Step| {
            let mut candidates = self.definition.candidates().iter();
            candidates.any(|own| own.name.strip_suffix(CANDIDATE_SUFFIX) == Some(&step.name))
        };
        let next = self.definition.preparation.iter().flat_map(|preparation| &preparation.steps);
        let steps =
            self.definition.steps.iter().filter(is_creating).chain(next.filter(is_candidate));
        steps.filter(|step| matches!(step.kind(), StepKind::Table | StepKind::View)).map(|step| {
            let read = step.rows_in_nodes.iter().filter_map(|node| self.progress.rows.get(node));
            json!({"name": step.name, "rows": read.sum::<u64>(), "expected_rows": self.stored_input(step)})
        })
    }

    /// About how many rows a step has to read, if they are all stored in this pipeline already.
    fn stored_input(&self, step: &Step) -> Option<u64> {
        let tables =
            self.progress.tree.iter().flat_map(|tree| &tree.runs).flat_map(|run| &run.tables);
        let rows = step.upstream.iter().map(|name| {
            let live = self.definition.steps.iter().find(|live| live.name == *name)?;
            let id = table_id(live.relation.as_ref()?.node, 0);
            let own = tables.clone().filter(|table| table.table == id);
            Some(own.map(|table| table.entries.saturating_sub(table.tombstones)).sum::<u64>())
        });
        rows.sum::<Option<u64>>().filter(|rows| *rows > 0)
    }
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
