//! `on_schema_change: follow`, while a pipeline runs.
//!
//! A capture says which of its tables have other columns now. The driver then edits the pipeline as
//! a run would: those tables are planned again, filled beside the live ones, and switched to.

use std::{convert::Infallible, time::Duration};

use noetl_catalog::Edit;
use noetl_connect::OnSchemaChange;
use noetl_core::{Error, Result};
use noetl_pb::{DriveRequest, Node, Preparation, SubmitRequest};
use noetl_pipeline::prepare::{Planner, Version};
use noetl_playbook::{SourceStep, Step};
use noetl_serve::Committed;

use super::{Driver, DriverState, reshape::check_sql_sinks};
use crate::catalog::{preparation::Pending, reserve_block};

/// The wait before another try, where the columns changed again or somebody else's edit came first.
const PAUSE: Duration = Duration::from_secs(1);

impl Driver {
    /// Runs the passes, and starts them again with each new plan.
    pub(super) async fn run_following_schemas(&mut self) -> Result<()> {
        let follows = |source: &SourceStep| source.on_schema_change == Some(OnSchemaChange::Follow);
        if !self.playbook.steps.iter().filter_map(Step::source).any(follows) {
            return Box::pin(self.run_passes()).await;
        }
        let editor = Self {
            link: self.link.clone(),
            name: self.name.clone(),
            request: SubmitRequest { fresh: false, ..self.request.clone() },
            playbook: self.playbook.clone(),
            last_playbook: None,
            diagnostics: self.diagnostics.clone(),
            run: self.run.clone(),
            state: DriverState::default(),
        };
        tokio::select! {
            ended = Box::pin(self.run_passes()) => ended,
            Err(error) = Box::pin(editor.follow_schemas()) => Err(error),
        }
    }

    fn has_outdated_tables(&self, view: &Committed) -> bool {
        let Some(live) = self.pipeline(view) else { return false };
        let progress =
            view.progress.get(&live.id).filter(|now| now.pipeline_revision == live.revision);
        let seen = progress.and_then(|progress| progress.read_progress.as_ref());
        let is_outdated = |node: &Node| {
            node.as_captured().is_some()
                && seen.is_some_and(|seen| seen.abandoned_nodes.contains(&node.id))
        };
        live.preparation.as_ref().is_none_or(|other| other.failure.is_some())
            && live.nodes().any(is_outdated)
    }

    /// It ends with a `Conflict` after a switch, which has the driver start again with the new sinks.
    async fn follow_schemas(&self) -> Result<Infallible> {
        loop {
            self.link.role.until(|view| self.has_outdated_tables(view)).await;
            let columns = match self.ask_sources(&*self.link.role.latest().await?).await {
                // The capture reports a server that is down, or a table that is gone.
                Err(error) if self.run.follow => {
                    tracing::info!(%error, "a captured table's new columns could not be read");
                    tokio::time::sleep(PAUSE).await;
                    continue;
                }
                columns => columns?,
            };
            let switched = self.switch_to(&columns).await;
            if switched.map_err(|error| error.context("following a change of schema"))? {
                return Err(Error::conflict("a captured table has new columns"));
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Says whether the plan has changed.
    async fn switch_to(&self, columns: &super::discover::Columns) -> Result<bool> {
        let role = &self.link.role;
        let (block, id) = (reserve_block(role).await?, reserve_block(role).await?);
        let view = role.latest().await?;
        let compiled = self.compile_change(&view, columns, block).await?;
        let Some(live) = self.pipeline(&view).filter(|_| !compiled.rebuilt.is_empty()) else {
            return Ok(false);
        };
        let progress = view.progress.get(&live.id).cloned().unwrap_or_default();
        let mut planner = Planner::new(live, &progress, Preparation::default(), id);
        planner.add_steps(Version { steps: compiled.steps, rebuilt: compiled.rebuilt.clone() })?;
        planner.add_taps(&view.pipelines)?;
        let (preparation, mut notices) = (planner.preparation, planner.notices);
        self.check_targets(live, &preparation, &compiled.rebuilt).await?;
        check_sql_sinks(role, &view, live.id, preparation.clone()).await?;
        let sources = self.playbook.steps.iter().filter(|step| step.source().is_some());
        let changed = sources.filter(|step| compiled.rebuilt.contains(&step.name));
        notices.extend(
            changed
                .map(|step| format!("`{}` has other columns now, and is copied again", step.name)),
        );
        self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await?;

        let (pending, revision) = (Pending { pipeline: live.id, id, driver: None }, live.revision);
        drop(view);
        let change = async {
            let plan =
                |edit: &mut Edit<'_>| match edit.pipeline(pending.pipeline)?.revision == revision {
                    true => Ok((preparation.clone(), ())),
                    false => Err(Error::conflict("the pipeline was changed meanwhile")),
                };
            pending.begin(role, plan).await?;
            let outcome = pending.switch_once_filled(role).await;
            let view = role.committed();
            let stored = self.pipeline(&view).and_then(|live| live.preparation.as_ref());
            match outcome {
                // Another edit has taken its place, or the columns have changed once more.
                Err(error)
                    if stored.is_none_or(|own| own.id != id)
                        || error.sqlstate() == Some("40001") =>
                {
                    Ok(false)
                }
                outcome => outcome.map(|()| true),
            }
        };
        pending.scope(role, change).await
    }
}
