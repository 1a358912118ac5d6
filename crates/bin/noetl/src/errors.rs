//! `noetl errors`: the rows that a playbook's steps have set aside.

use std::{collections::BTreeMap, path::Path, time::Duration};

use arrow::{array::AsArray, datatypes::Int64Type};
use clap::Args;
use noetl_connect::SourceConfig;
use noetl_core::{Context, Error, Result};
use noetl_pb::{
    Execution, ExecutionRequest, ListExecutionsRequest, ListPipelinesRequest, LookupRequest,
    Pipeline, RetryRequest, StepKind, SubmitRequest,
};
use noetl_playbook::{OnError, Playbook};
use tokio::time::{Instant, sleep};

use crate::{
    Ending,
    engine::{Engine, Needs, Target},
    execution::{Watcher, conclude},
    output::say,
    rows::Format,
    sql::{self, literal},
};

/// How long a following execution gets to do a retry, before the command stops waiting for it.
const RETRY_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_CHECKS: Duration = Duration::from_millis(100);

/// By step; only those that have any.
pub(crate) type Counts = BTreeMap<String, u64>;

#[derive(Args)]
pub(crate) struct ErrorsCommand {
    /// The playbook's name, or its YAML file
    playbook: String,
    /// Only the rows of this step
    #[arg(long)]
    step: Option<String>,
    /// Send a sink's rows again and read a source again, then list what is left
    #[arg(long)]
    retry: bool,
    /// How to print rows
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

pub(crate) async fn run(command: ErrorsCommand, target: &Target) -> Result<Ending> {
    let mut watcher = Watcher::new(true);
    let engine = target.open(Needs::Worker).await?;
    let outcome = engine.supervise(async {
        let pipeline = find(&engine, &command).await?;
        let (name, step) = (&pipeline.name, command.step.as_deref());
        if command.retry
            && retry(&engine, &pipeline, step, &mut watcher).await? == Ending::Interrupted
        {
            return Ok(Ending::Interrupted);
        }
        let query = format!(
            "SELECT step, row_key AS key, row_data AS row, message AS cause, created_at \
             FROM noetl.set_aside WHERE {} ORDER BY step, epoch, row_key, row_data",
            condition(name, step)
        );
        let listed = sql::execute(&engine, query, command.format).await? as u64;
        let all: u64 = counts(&engine, name, step).await?.values().sum();
        if all > listed {
            say(format_args!(
                "{all} rows are set aside; equal ones are listed once, and at most 10,000 of a step"
            ));
        }
        Ok(Ending::Done)
    });
    let outcome = outcome.await;
    let closed = watcher.close(engine, "`noetl run`").await;
    outcome.and_then(|ending| closed.map(|()| ending))
}

fn parse(text: &str, file_name: &str) -> Playbook {
    noetl_playbook::parse(text, file_name, &noetl_connectors::builtin()).0
}

async fn find(engine: &Engine, command: &ErrorsCommand) -> Result<Pipeline> {
    let mut name = command.playbook.clone();
    if Path::new(&name).is_file() {
        name = parse(&std::fs::read_to_string(&name).context(&name)?, &name).name;
    }
    let pipelines = engine.client.list_pipelines(ListPipelinesRequest {}).await?.pipelines;
    let Some(pipeline) = pipelines.into_iter().find(|pipeline| pipeline.name == name) else {
        return Err(Error::not_found(format!("no playbook named `{name}` has run here")));
    };
    match command.step.as_ref().filter(|step| pipeline.step(step).is_none()) {
        Some(step) => Err(Error::invalid(format!("playbook `{name}` has no step `{step}`"))),
        None => Ok(pipeline),
    }
}

fn condition(pipeline: &str, step: Option<&str>) -> String {
    let step = step.map(|step| format!(" AND step = {}", literal(step)));
    format!("pipeline = {}{}", literal(pipeline), step.unwrap_or_default())
}

async fn counts(engine: &Engine, pipeline: &str, step: Option<&str>) -> Result<Counts> {
    let query = format!(
        "SELECT step, rows_set_aside FROM noetl.steps WHERE rows_set_aside > 0 AND {}",
        condition(pipeline, step)
    );
    let mut counts = Counts::new();
    for batch in sql::fetch(engine, query).await? {
        let steps = batch.column(0).as_string_opt::<i32>();
        let (steps, rows) = (steps.zip(batch.column(1).as_primitive_opt::<Int64Type>()))
            .ok_or_else(|| Error::internal("`noetl.steps` has columns of other types"))?;
        let steps = steps.iter().map(|step| step.unwrap_or_default().to_owned());
        counts.extend(steps.zip(rows.values().iter().map(|rows| rows.unsigned_abs())));
    }
    Ok(counts)
}

/// For the summary of an execution. It is empty if meta or the worker does not answer.
pub(crate) async fn counts_after(engine: &Engine, execution: &Execution) -> Counts {
    let found = engine.client.get(ExecutionRequest { id: execution.id }).await;
    let Ok(Execution { request: Some(request), .. }) = found else { return Counts::new() };
    let steps = parse(&request.playbook, &request.file_name).steps;
    if steps.iter().all(|step| step.on_error == OnError::Fail) {
        return Counts::new();
    }
    counts(engine, &execution.playbook, None).await.unwrap_or_default()
}

/// The playbook's unfinished execution or else its last, with its request.
async fn last_execution(engine: &Engine, pipeline: &Pipeline) -> Result<Option<Execution>> {
    let mut all = engine.client.list(ListExecutionsRequest {}).await?.executions;
    all.retain(|execution| execution.pipeline == pipeline.id);
    match all.iter().find(|execution| !execution.status().is_final()).or(all.first()) {
        Some(last) => engine.client.get(ExecutionRequest { id: last.id }).await.map(Some),
        None => Ok(None),
    }
}

async fn retry(
    engine: &Engine,
    pipeline: &Pipeline,
    step: Option<&str>,
    watcher: &mut Watcher,
) -> Result<Ending> {
    let name = &pipeline.name;
    let before = counts(engine, name, step).await?;
    let last = last_execution(engine, pipeline).await?;
    // What to submit, unless the steps are running already.
    let run = last.as_ref().and_then(|last| {
        last.request.clone().filter(|request| last.status().is_final() || !request.follow)
    });
    let (mut asked, mut reads_again) = (Vec::new(), false);
    for step in before.keys().filter_map(|step| pipeline.step(step)) {
        let source = SourceConfig::of_step(step)?.map(|config| config.step);
        let tool = source.as_ref().map(|s| noetl_connectors::builtin().sources.tool(&s.tool));
        let is_bounded = tool.transpose()?.is_some_and(|tool| !tool.capabilities().endless);
        let repeats = source.is_some_and(|s| s.poll.is_some() || s.for_each.is_some());
        if is_bounded && run.is_some() {
            reads_again = true;
        } else if repeats || step.kind() == StepKind::Sink {
            let request = RetryRequest { pipeline: name.clone(), step: step.name.clone() };
            asked.push((&step.name[..], engine.client.request_retry(request).await?.key));
        } else {
            say(format_args!(
                "`{}` would fail on the same values again: mend them upstream, or edit the step",
                step.name
            ));
        }
    }
    if asked.is_empty() && !reads_again {
        return Ok(Ending::Done);
    }
    if let Some(request) = run {
        say(format_args!("running `{name}` again, with the text and workload of its last run"));
        let request = SubmitRequest { fresh: false, follow: false, ..request };
        let started = engine.client.submit(request).await?.execution.unwrap_or_default();
        if conclude(&watcher.follow(engine, started).await?)? == Ending::Interrupted {
            return Ok(Ending::Interrupted);
        }
    } else if let Some(interrupted) = last.filter(|_| engine.is_embedded()) {
        engine.client.resume(ExecutionRequest { id: interrupted.id }).await?;
    }
    tokio::select! {
        done = until_retried(engine, name, asked) => done?,
        () = &mut watcher.interrupt => return Ok(Ending::Interrupted),
    }
    let after = counts(engine, name, step).await?;
    for (step, had) in before {
        let left = after.get(&step).unwrap_or(&0);
        say(format_args!("`{step}`: {had} set aside before, and {left} now"));
    }
    Ok(Ending::Done)
}

/// Each step comes with the key of its request.
async fn until_retried(engine: &Engine, name: &str, asked: Vec<(&str, String)>) -> Result<()> {
    let deadline = Instant::now() + RETRY_PATIENCE;
    for (step, key) in asked {
        let lookup = LookupRequest { key, ..LookupRequest::default() };
        while !engine.client.lookup(lookup.clone()).await?.records.is_empty()
            && !counts(engine, name, Some(step)).await?.is_empty()
        {
            if Instant::now() > deadline {
                return Err(Error::failed(format!(
                    "`{step}` has not retried its rows yet, and will when it can; see `noetl status`"
                )));
            }
            sleep(RETRY_CHECKS).await;
        }
    }
    Ok(())
}
