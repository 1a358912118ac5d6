//! Sources, sinks and tables with a connector that were made over SQL.
//!
//! Each is a small playbook with a pipeline of its own, so that its trouble stops nothing else. Its
//! statement plans it. From then on meta keeps it leased to a worker, whose driver runs its
//! passes as under `--follow`.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use noetl_catalog::{connector_pipeline, describe};
use noetl_connect::Host;
use noetl_core::{Error, Result, now_micros};
use noetl_pb::{
    ConnectorObject, DriveRequest, Execution, ListStepsRequest, ObjectState, PLAN_FORMAT_VERSION,
    Pipeline, StepHealth, StepState, SubmitRequest,
};
use noetl_pipeline::{Compiled, Inputs, Run, Surroundings, needs_discovery};
use noetl_playbook::{Diagnostics, Playbook, Step};
use noetl_serve::Committed;

use super::{
    Driver, DriverState, Link,
    discover::{self, Columns},
    reshape::is_outdated,
    sink, with_retries,
};
use crate::{catalog, state::WorkerState};

/// The wait after a failure is as long as the failures have lasted, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const HEALTH_CHECKS: Duration = Duration::from_millis(250);
/// With their pauses, these take over ten seconds.
const FAILURES_AT_START: u32 = 8;

fn load(host: &Host, pipeline: u64, object: &ConnectorObject) -> Result<(Playbook, Run)> {
    let name = connector_pipeline(&object.name);
    let execution = Execution::id_for_connector(pipeline);
    let run = Run { execution, base_dir: object.base_dir.clone().into(), follow: true };
    Ok((noetl_playbook::of_connector(&name, object, &host.connectors)?, run))
}

pub(super) fn compile(
    playbook: &Playbook,
    run: &Run,
    discovered: &Columns,
    surroundings: Surroundings<'_>,
    block: u64,
) -> Result<Compiled> {
    let inputs = Inputs {
        playbook,
        run,
        discovered,
        previous: None,
        replaced: None,
        occupied: &HashSet::new(),
        replay_of: None,
        surroundings: Some(surroundings),
        block,
    };
    let mut diagnostics = Diagnostics::without_lines("CREATE");
    let compiled = noetl_pipeline::compile(&inputs, &mut diagnostics)?;
    diagnostics.into_result().map(|()| compiled)
}

/// Checks the source or the target, and returns the pipeline with the notices for the user.
pub(crate) async fn plan(
    role: &WorkerState,
    mut object: ConnectorObject,
) -> Result<(Pipeline, Vec<String>)> {
    if role.host.any_file {
        object.base_dir = std::env::current_dir()?.display().to_string();
    }
    let block = catalog::reserve_block(role).await?;
    let (playbook, run) = load(&role.host, block, &object)?;
    let view = role.latest().await?;
    let mut discovered = Columns::new();
    if let Some(step) = playbook.steps.iter().find(|step| step.source().is_some()) {
        discovered = check_source(&role.host, &view, &playbook, &run, step).await?;
    }
    let surroundings = Surroundings { catalog: &view.catalog, pipelines: &view.pipelines };
    let compiled = compile(&playbook, &run, &discovered, surroundings, block)?;
    if !compiled.undiscovered.is_empty() {
        return Err(Error::failed(format!(
            "the source of \"{}\" has no rows to infer columns from; list the columns, with any \
             that `incremental` names",
            object.name
        )));
    }
    for (step, planned) in playbook.steps.iter().zip(&compiled.steps) {
        let environment = super::environment(&role.host, &playbook, &run, &step.name);
        sink::check_target(&role.host, step, planned, &environment).await?;
    }
    let pipeline = Pipeline {
        id: block,
        name: playbook.name,
        revision: 0,
        steps: compiled.steps,
        format_version: PLAN_FORMAT_VERSION,
        is_playbook: true,
        connector: Some(object),
        preparation: None,
        parallelism: 0,
    };
    Ok((pipeline, compiled.notices))
}

/// It is asked even if its columns are listed, which shows a wrong address or credential at once.
async fn check_source(
    host: &Host,
    view: &Committed,
    playbook: &Playbook,
    run: &Run,
    step: &Step,
) -> Result<Columns> {
    let is_needed = needs_discovery(playbook, step);
    let found = match step.upstream().first() {
        // A stream may have nothing to sample, and the statement waits for it to open.
        None if !is_needed && step.source().is_some_and(|source| source.is_stream()) => None,
        None => {
            Some(with_retries(&step.name, || discover::ask(host, playbook, run, step, None)).await?)
        }
        // The statement waits for these reads anyway, and each may cost.
        Some(_) if !is_needed => None,
        Some(parent) => {
            let parents = discover::sample_rows(view, &playbook.name, parent).await?;
            discover::ask_about(host, playbook, run, step, &parents).await?
        }
    };
    let found = found.filter(|found| is_needed && !found.columns.is_empty());
    Ok(HashMap::from_iter(found.map(|found| (step.name.clone(), found))))
}

/// Resolves if an object's source or sink fails for good, or for too long, which its driver would
/// go on retrying. The statement that makes the object fails instead.
pub(crate) async fn first_failure(role: &WorkerState, id: u64) -> Error {
    let view = role.committed();
    let object = view.catalog.get(id);
    let pipeline = object.and_then(|own| view.pipelines.iter().find(|p| p.id == own.pipeline));
    let Some((object, pipeline)) = object.zip(pipeline.filter(|own| own.connector.is_some()))
    else {
        drop(view);
        return std::future::pending().await;
    };
    let (described, pipeline) = (describe(object), pipeline.name.clone());
    drop(view);
    loop {
        tokio::time::sleep(HEALTH_CHECKS).await;
        let steps = role.client.list_steps(ListStepsRequest {}).await.unwrap_or_default().steps;
        let own = steps.into_iter().filter(|step| step.pipeline == pipeline);
        let has_failed = |health: &StepHealth| {
            health.state() == StepState::Failed || health.failures > FAILURES_AT_START
        };
        if let Some(health) = own.filter_map(|step| step.health).find(has_failed) {
            return Error::failed(format!(
                "the {described} could not start: {}",
                health.last_error
            ));
        }
    }
}

/// Runs until there is nothing left to do, which is only so for a source that is read once.
pub(super) async fn drive(link: &Link, execution: &Execution) -> Result<()> {
    if let Some(first_failure) = execution.ended_micros {
        let lasted = u64::try_from(now_micros() - first_failure).unwrap_or(0);
        tokio::time::sleep(Duration::from_micros(lasted).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
            .await;
    }
    loop {
        let view = link.role.latest().await?;
        let find =
            |view: &Committed| view.pipelines.iter().position(|own| own.id == execution.pipeline);
        let is_due = |view: &Committed| {
            find(view).is_some_and(|at| is_outdated(&view.pipelines[at], &view.pipelines))
        };
        let Some(at) = find(&view) else { return Ok(()) };
        let mut driver = driver(link.clone(), &view.pipelines[at], &execution.driver_state)?;
        if is_due(&view) {
            Box::pin(driver.reshape(view)).await?;
            continue;
        }
        let is_live = (view.catalog.objects())
            .any(|own| own.pipeline == execution.pipeline && own.state() == ObjectState::Live);
        let is_reading =
            view.progress.get(&execution.pipeline).is_some_and(|p| !p.reads.is_empty());
        drop(view);
        if is_live && !driver.has_endless_input() {
            return Ok(());
        }
        if !is_reading {
            let start_reads = driver.read_nodes(|_| true)?;
            driver.save(DriveRequest { start_reads, ..DriveRequest::default() }).await?;
        }
        tokio::select! {
            ended = Box::pin(driver.run_following_schemas()) => return ended,
            _ = link.role.until(is_due) => {}
        }
    }
}

/// `state` is what its last driver has saved.
pub(super) fn driver(link: Link, pipeline: &Pipeline, state: &[u8]) -> Result<Driver> {
    let object = pipeline.connector.as_ref();
    let object = object.ok_or_else(|| Error::internal("the pipeline has no connector"))?;
    let (playbook, run) = load(&link.role.host, pipeline.id, object)?;
    Ok(Driver {
        link,
        name: playbook.name.clone(),
        request: SubmitRequest { follow: true, ..SubmitRequest::default() },
        diagnostics: Diagnostics::without_lines(&playbook.name),
        state: DriverState { planned: true, ..DriverState::decode(state)? },
        playbook,
        last_playbook: None,
        run,
    })
}
