//! Says what running a playbook would change, and leaves its pipeline as it is.

use std::sync::Arc;

use futures::TryStreamExt;
use noetl_connect::row_to_json;
use noetl_core::{Error, Result};
use noetl_pb::{
    DiffRequest, DiffResponse, DriverLease, Execution, ListExecutionsRequest, Pipeline,
    Preparation, Relation, RowsDiff, StepDiff, StepKind,
};
use noetl_pipeline::{
    Compiled,
    prepare::{Planner, Version},
};
use noetl_playbook::{Playbook, Step};
use noetl_serve::Committed;
use noetl_tables::RelationReader;

use super::{Driver, Link, reshape::check_sql_sinks};
use crate::{
    catalog::{self, preparation::Pending},
    state::{WorkerState, snapshot_of},
};

/// Of the added rows, and of the removed ones.
const SAMPLE_ROWS: usize = 5;

pub(crate) async fn diff(role: &Arc<WorkerState>, request: DiffRequest) -> Result<DiffResponse> {
    let link = Link { role: role.clone(), lease: DriverLease::default() };
    let mut driver = Driver::new(link, Execution { request: request.run, ..Execution::default() })?;
    (driver.name, driver.run.follow) = (driver.playbook.name.clone(), false);
    if !driver.diagnostics.is_empty() {
        driver.validate()?;
    }
    let view = role.latest().await?;
    driver.find_last_playbook().await?;
    let columns = driver.ask_sources(&view).await?;
    let compiled =
        driver.compile_change(&view, &columns, catalog::reserve_block(role).await?).await?;
    let live = driver.pipeline(&view).cloned();
    let mut response = DiffResponse {
        steps: actions(&driver.playbook, &compiled, live.as_ref(), driver.last_playbook.as_ref()),
        notices: compiled.notices.clone(),
    };
    let slots = driver.playbook.parallelism;
    if live.as_ref().is_some_and(|live| live.parallelism != slots.unwrap_or(0)) {
        let slots = slots.map_or("the default".to_owned(), |slots| slots.to_string());
        response.notices.push(format!("`parallelism` becomes {slots}, which rebuilds nothing"));
    }
    match live {
        Some(live) => driver.try_change(view, live, compiled, request.rows, &mut response).await?,
        None if request.rows => {
            response
                .notices
                .push("the playbook has never run, so all its rows would be new".into());
        }
        None => {}
    }
    Ok(response)
}

/// `last` is the playbook that made the live plan, if that is known.
fn actions(
    playbook: &Playbook,
    compiled: &Compiled,
    live: Option<&Pipeline>,
    last: Option<&Playbook>,
) -> Vec<StepDiff> {
    let entry = |step: &str, action: &str, reason: String| StepDiff {
        step: step.to_owned(),
        action: action.to_owned(),
        reason,
        rows: None,
    };
    let action = |step: &Step| {
        let before = last.and_then(|last| last.step(&step.name));
        let is_edited = before.is_some_and(|before| !before.says_the_same(step));
        let is_rebuilt = |name: &&String| compiled.rebuilt.contains(*name);
        if live.is_none_or(|live| live.step(&step.name).is_none()) {
            return entry(&step.name, "add", String::new());
        } else if !compiled.rebuilt.contains(&step.name) {
            return entry(&step.name, if is_edited { "retune" } else { "keep" }, String::new());
        }
        let mut readers = playbook.consumers(&step.name).map(|reader| &reader.name);
        let reason = match (step.upstream().iter().find(is_rebuilt), readers.find(is_rebuilt)) {
            _ if is_edited => "it was edited".to_owned(),
            (Some(upstream), _) => format!("it reads `{upstream}`"),
            (None, Some(reader)) if step.source().is_some() => {
                format!("`{reader}` needs all its rows")
            }
            _ => "its columns, or what its readers need, changed".to_owned(),
        };
        entry(&step.name, "rebuild", reason)
    };
    let is_dropped = |step: &&noetl_pb::Step| {
        let is_mirror =
            step.upstream.iter().any(|of| noetl_pipeline::db_mirror_name(of) == step.name);
        step.kind() != StepKind::Tap && !is_mirror && playbook.step(&step.name).is_none()
    };
    let dropped = live.iter().flat_map(|live| &live.steps).filter(is_dropped);
    let dropped = dropped.map(|step| entry(&step.name, "drop", String::new()));
    playbook.steps.iter().map(action).chain(dropped).collect()
}

impl Driver {
    /// Makes the checks that a run would, and with `rows`, fills the new relations and compares them.
    async fn try_change(
        &self,
        view: Arc<Committed>,
        mut live: Pipeline,
        compiled: Compiled,
        rows: bool,
        response: &mut DiffResponse,
    ) -> Result<()> {
        let role = &self.link.role;
        let id = catalog::reserve_block(role).await?;
        let progress = view.progress.get(&live.id).cloned().unwrap_or_default();
        self.update_stored(&mut live);
        let mut planner = Planner::new(&live, &progress, Preparation::default(), id);
        planner.add_steps(Version { steps: compiled.steps, rebuilt: compiled.rebuilt.clone() })?;
        planner.add_taps(&view.pipelines)?;
        response.notices.append(&mut planner.notices);
        self.check_targets(&live, &planner.preparation, &compiled.rebuilt).await?;
        check_sql_sinks(role, &view, live.id, planner.preparation.clone()).await?;
        if !rows {
            return Ok(());
        }
        self.check_runs(&live).await?;
        drop(view);

        let changed =
            response.steps.iter_mut().filter(|step| !["keep", "retune"].contains(&&*step.action));
        let compared: Vec<_> = changed.map(|step| (planner.compare(&step.step), step)).collect();
        let (pending, preparation) =
            (Pending { pipeline: live.id, id, driver: None }, planner.preparation);
        let compare = async {
            pending.begin(role, |_| Ok((preparation.clone(), ()))).await?;
            let view = pending.until_filled(role).await?;
            for (relations, step) in compared {
                for relation in relations {
                    count(&view, live.id, &relation, step.rows.get_or_insert_default()).await?;
                }
            }
            Ok(())
        };
        let outcome = pending.scope(role, compare).await;
        // What the sources recorded belongs to no execution.
        outcome.and(role.results.end_workflow(&[self.run.execution]).await.map(drop))
    }

    /// A pipeline whose execution was interrupted stands still until that is resumed.
    async fn check_runs(&self, live: &Pipeline) -> Result<()> {
        let executions = self.link.role.client.list(ListExecutionsRequest {}).await?.executions;
        let is_stopped = |own: &&Execution| {
            let is_paused = own.status() == noetl_pb::ExecutionStatus::Paused;
            own.playbook == live.name
                && !own.status().is_final()
                && (own.driver_worker == 0 || is_paused)
        };
        match executions.iter().find(is_stopped) {
            Some(Execution { id, .. }) => Err(Error::failed(format!(
                "--rows needs the pipeline to run, but execution {id} is stopped: resume or cancel it"
            ))),
            None => Ok(()),
        }
    }
}

/// Adds up the rows that a Difference holds.
async fn count(
    view: &Committed,
    pipeline: u64,
    relation: &Relation,
    total: &mut RowsDiff,
) -> Result<()> {
    let columns = relation.layout.as_ref().map_or(&[][..], |layout| &layout.columns);
    let reader = RelationReader::new(snapshot_of(view, pipeline)?, relation, view.vnode_count)?;
    let (mut changes, mut sampled) = (reader.changes(), [0, 0]);
    while let Some(change) = changes.try_next().await? {
        for row in 0..change.rows {
            let (sum, sampled, op) = match change.weight(row) {
                1.. => (&mut total.added, &mut sampled[0], "insert"),
                _ => (&mut total.removed, &mut sampled[1], "delete"),
            };
            *sum = sum.saturating_add(change.weight(row).unsigned_abs());
            if *sampled < SAMPLE_ROWS {
                *sampled += 1;
                let mut object = row_to_json(columns, &change.columns, row)?;
                object.insert("_op".to_owned(), op.into());
                total.sample.push(serde_json::Value::from(object).to_string());
            }
        }
    }
    Ok(())
}
