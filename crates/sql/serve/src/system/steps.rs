//! The tables of the `noetl` schema that say how each step is doing.

use noetl_core::Result;
use noetl_pb::{ListStepsRequest, StepKind, StepStatus};

use super::{
    NULL, Row,
    control::{time, unless_empty},
    row,
};
use crate::{SetAsideRows, query::Scope};

pub(super) const STEPS: &str = "pipeline, step, kind, state, rows_in bigint, rows_out bigint, \
    rows_set_aside bigint, state_bytes bigint, cpu_seconds float8, last_error";
pub(super) const SINKS: &str = "pipeline, step, state, position, lag_seconds float8, \
    lag_bytes bigint, failures int, last_error, last_error_at timestamptz";
/// A sink's columns, and one more.
pub(super) const SOURCES: &str = "pipeline, step, state, position, lag_seconds float8, \
    lag_bytes bigint, failures int, last_error, last_error_at timestamptz, retained_bytes bigint";
pub(super) const SET_ASIDE: &str = "pipeline, step, row_key, row_data, message, copies bigint, epoch bigint, created_at timestamptz";

/// Of each step. The table is made in memory.
const LISTED_ROWS: usize = 10_000;

pub(super) async fn rows(scope: &Scope<'_>, table: &str) -> Result<Vec<Row>> {
    let engine = &scope.server.engine;
    if table == "set_aside" {
        let steps = engine.set_aside(&scope.committed, LISTED_ROWS).await?;
        return Ok(steps.iter().flat_map(set_aside).collect());
    }
    let steps = engine.client().list_steps(ListStepsRequest {}).await?.steps;
    let of_kind = |kind| steps.iter().filter(move |step| step.kind() == kind);
    Ok(match table {
        "sources" => of_kind(StepKind::Source).map(connector).collect(),
        "sinks" => of_kind(StepKind::Sink).map(connector).collect(),
        _ => {
            let counts = engine.set_aside(&scope.committed, 0).await?;
            steps.iter().map(|status| step(status, &counts)).collect()
        }
    })
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

fn step(step: &StepStatus, counts: &[SetAsideRows]) -> Row {
    let health = step.health.clone().unwrap_or_default();
    let own = counts.iter().find(|own| own.pipeline == step.pipeline && own.step == step.name);
    row(&[
        &step.pipeline,
        &step.name,
        &step.kind().word(),
        &health.state().word(),
        &step.rows_in,
        &step.rows_out,
        &own.map_or(0, |own| own.count),
        &step.state_bytes,
        &seconds(step.cpu_micros),
        &unless_empty(&health.last_error),
    ])
}

fn connector(step: &StepStatus) -> Row {
    let health = step.health.clone().unwrap_or_default();
    let bytes = |bytes: Option<u64>| bytes.map_or_else(|| NULL.to_owned(), |n| n.to_string());
    row(&[
        &step.pipeline,
        &step.name,
        &health.state().word(),
        &unless_empty(&health.position),
        &seconds(health.lag_micros),
        &bytes(health.lag_bytes),
        &health.failures.min(i32::MAX as u32),
        &unless_empty(&health.last_error),
        &time(health.last_error_micros),
        &bytes(health.retained_bytes),
    ])
}

fn set_aside(step: &SetAsideRows) -> impl Iterator<Item = Row> {
    step.rows.iter().map(|bad| {
        row(&[
            &step.pipeline,
            &step.step,
            &unless_empty(&bad.key),
            &bad.row,
            &bad.message,
            &bad.copies,
            &bad.epoch,
            &time(Some(bad.at_micros)),
        ])
    })
}
