//! Learns the sources' columns: from the last plan where that is enough, and else by asking.

use std::collections::HashMap;

use futures::TryStreamExt;
use noetl_connect::{
    ColumnSpec, Discovered, Discovery, Host, OnSchemaChange, SourceConfig, SourceStep, Variables,
    row_to_json,
};
use noetl_core::{Error, Result};
use noetl_pb::{DriveRequest, Pipeline};
use noetl_pipeline::{Run, needs_discovery, sticky_columns};
use noetl_playbook::{OnError, Playbook, Row, Step, external_name};
use noetl_serve::Committed;
use noetl_tables::RelationReader;

use super::{Driver, with_retries};
use crate::state::snapshot_of;

/// How many parents are tried, since a read may have no rows to infer from.
const SAMPLE_PARENTS: usize = 20;

pub(crate) type Columns = HashMap<String, Discovered>;

/// `row` is a sample parent, for a source under `for_each`.
pub(crate) async fn ask(
    host: &Host,
    playbook: &Playbook,
    run: &Run,
    step: &Step,
    row: Option<Row>,
) -> Result<Discovered> {
    let source =
        step.source().ok_or_else(|| Error::internal("only a source is asked for columns"))?;
    let config = SourceConfig {
        name: step.name.clone(),
        step: source.stored(),
        base_dir: run.base_dir.clone(),
        workload: playbook.workload.clone(),
        execution: run.execution,
        follow: false,
        cursor_type: None,
        discovered: None,
        freshness: None,
        stream: None,
        shares_inputs: false,
        columns: Vec::new(),
        spooling: None,
    };
    let variables = Variables { row, cursor: config.first_cursor()? };
    config.source(host, 0)?.discover(&variables).await
}

impl Driver {
    pub(super) async fn ask_sources(&self, view: &Committed) -> Result<Columns> {
        let previous = self.previous_plan(view);
        let previous = previous.as_ref();
        // The planner would take a stored source that it cannot read for one with no columns.
        for step in previous.iter().flat_map(|pipeline| &pipeline.steps) {
            SourceConfig::of_step(step).map_err(|error| error.in_step(&step.name))?;
        }
        let mut columns = Columns::new();
        for step in &self.playbook.steps {
            let Some(source) = step.source() else { continue };
            let discovery = source.tool.capabilities().discovery;
            let mut sample = None;
            if discovery == Discovery::Exact && source.for_each.is_none() && !self.request.replay {
                sample = Some(self.ask(step).await?);
            }
            if !needs_discovery(&self.playbook, step) {
                continue;
            }
            let known = if self.request.replay && discovery != Discovery::LocalSample {
                recorded_columns(previous, step)?
            } else {
                sticky_columns(&self.playbook, step, previous, None)
            };
            if let Some((known, sample)) = known.as_ref().zip(sample.as_ref()) {
                self.warn_of_new_columns(step, known, sample).await?;
            }
            let found = match known {
                Some(known) => known,
                None if source.for_each.is_some() => continue,
                None => {
                    let sample = match sample {
                        Some(sample) => sample,
                        None => self.ask(step).await?,
                    };
                    sticky_columns(&self.playbook, step, previous, Some(&sample)).unwrap_or(sample)
                }
            };
            columns.extend((!found.columns.is_empty()).then(|| (step.name.clone(), found)));
        }
        Ok(columns)
    }

    async fn warn_of_new_columns(
        &self,
        step: &Step,
        known: &Discovered,
        now: &Discovered,
    ) -> Result<()> {
        let ignores = |source: &SourceStep| {
            source.has_changes()
                && source.on_schema_change.unwrap_or_default() == OnSchemaChange::Ignore
        };
        let new =
            now.columns.iter().filter(|new| known.columns.iter().all(|old| old.name != new.name));
        let notice = |column: &ColumnSpec| {
            format!(
                "`{}` leaves out the new column `{}`; `on_schema_change: follow` would add it",
                step.name, column.name
            )
        };
        let notices: Vec<_> = new.map(notice).collect();
        // A diff has no execution to tell.
        if notices.is_empty() || self.link.lease.lease == 0 || !step.source().is_some_and(ignores) {
            return Ok(());
        }
        self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await.map(drop)
    }

    async fn ask(&self, step: &Step) -> Result<Discovered> {
        let call = || ask(&self.link.role.host, &self.playbook, &self.run, step, None);
        with_retries(&step.name, call).await
    }

    /// Says whether it learned anything.
    pub(super) async fn sample(&self, sources: &[String], columns: &mut Columns) -> Result<bool> {
        let known = columns.len();
        for step in sources.iter().filter_map(|name| self.playbook.step(name)) {
            let Some(parent) = step.upstream().first() else { continue };
            let parents = sample_rows(&self.link.role.committed(), &self.name, parent).await?;
            let host = &self.link.role.host;
            let found = ask_about(host, &self.playbook, &self.run, step, &parents).await?;
            columns.extend(found.map(|found| (step.name.clone(), found)));
        }
        Ok(columns.len() > known)
    }
}

/// The columns of a source under `for_each`, from the first parent that gives rows. `None` if there
/// is no parent.
pub(super) async fn ask_about(
    host: &Host,
    playbook: &Playbook,
    run: &Run,
    step: &Step,
    parents: &[Row],
) -> Result<Option<Discovered>> {
    let mut failure = None;
    for row in parents {
        match with_retries(&step.name, || ask(host, playbook, run, step, Some(row.clone()))).await {
            Ok(found) if found.columns.is_empty() => {}
            Ok(found) => return Ok(Some(found)),
            Err(error) if step.on_error == OnError::Continue => failure = Some(error),
            Err(error) => return Err(error),
        }
    }
    if parents.is_empty() {
        return Ok(None);
    }
    let message =
        "its first reads have no rows to infer columns from; give it, or its table, a `schema`";
    Err(failure.unwrap_or_else(|| Error::failed(message).in_step(&step.name)))
}

/// Some rows of what a step of `playbook` names as its upstream.
pub(super) async fn sample_rows(view: &Committed, playbook: &str, name: &str) -> Result<Vec<Row>> {
    let (schema, name) = external_name(name).unwrap_or((playbook, name));
    let mut pipelines = view.pipelines.iter().filter(|pipeline| pipeline.schema() == schema);
    let found = pipelines.find_map(|pipeline| {
        let prepared = pipeline.preparation.iter().filter(|_| schema == playbook);
        let mut steps = prepared.flat_map(|prepared| &prepared.steps).chain(&pipeline.steps);
        Some((pipeline.id, steps.find(|step| step.name == name)?.relation.as_ref()?))
    });
    let Some((pipeline, relation)) = found else { return Ok(Vec::new()) };
    let columns =
        &relation.layout.as_ref().map(|layout| layout.columns.clone()).unwrap_or_default();
    let reader = RelationReader::new(snapshot_of(view, pipeline)?, relation, view.vnode_count)?;
    let mut batches = reader.scan(&(0..columns.len()).collect::<Vec<_>>());
    let mut rows = Vec::new();
    while let Some(batch) = batches.try_next().await?.filter(|_| rows.len() < SAMPLE_PARENTS) {
        for row in 0..batch.num_rows().min(SAMPLE_PARENTS - rows.len()) {
            rows.push(row_to_json(columns, batch.columns(), row)?);
        }
    }
    Ok(rows)
}

fn recorded_columns(live: Option<&Pipeline>, step: &Step) -> Result<Option<Discovered>> {
    let stored = live.and_then(|pipeline| pipeline.step(&step.name));
    let config = stored.map_or(Ok(None), SourceConfig::of_step)?;
    let message = "a replay cannot ask the source for its columns; give it a `schema`, or run the playbook first";
    let found = config.and_then(|config| config.discovered);
    found.map(Some).ok_or_else(|| Error::failed(message).in_step(&step.name))
}
