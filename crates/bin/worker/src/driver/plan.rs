//! Plans the pipeline, and starts its first reads.
//!
//! A `for_each` source can be asked only about a parent row. If its columns are not declared, the
//! steps above it run first, with no sink, and the plan is then made again with a sample.

use std::collections::{BTreeSet, HashSet};

use noetl_core::{Error, Result, table_id};
use noetl_pb::{DriveRequest, Node, PLAN_FORMAT_VERSION, Pipeline, node::Op};
use noetl_pipeline::{Compiled, Inputs, Surroundings, compile};
use noetl_playbook::{Step, StepKind, Storage};
use noetl_serve::Committed;

use super::{Driver, discover::Columns};
use crate::{catalog, state::snapshot_of};

impl Driver {
    /// Finds the mistakes that show without any source, before a plain step has an effect.
    pub(super) fn validate(&self) -> Result<()> {
        if self.diagnostics.is_empty() && self.playbook.before.is_empty() {
            return Ok(());
        }
        self.compile(&Columns::new(), (None, None), &HashSet::new(), None, 0).map(drop)
    }

    pub(super) async fn plan_and_start(&mut self) -> Result<()> {
        let role = self.link.role.clone();
        let in_db = |step: &&Step| matches!(&step.kind, StepKind::Table(table) if table.storage == Storage::Db);
        if let Some(step) = self.playbook.steps.iter().find(in_db)
            && role.host.settings.postgres_url.is_none()
        {
            return Err(Error::failed("`storage: db` needs NOETL_POSTGRES_URL").in_step(&step.name));
        }
        self.find_last_playbook().await?;
        let Some(mut columns) = self.change_live_plan().await? else { return Ok(()) };
        let mut from_nothing = self.starts_fresh() || self.request.replay;
        loop {
            let Compiled { undiscovered, mut notices, .. } =
                self.apply(&columns, from_nothing).await?;
            from_nothing = false;
            let start_reads = self.read_nodes(|_| true)?;
            if !undiscovered.is_empty() {
                self.note_sampled(&undiscovered).await?;
                self.save(DriveRequest {
                    start_reads: start_reads.clone(),
                    ..DriveRequest::default()
                })
                .await?;
                self.settled().await?;
                if self.sample(&undiscovered, &mut columns).await? {
                    continue;
                }
                let names = undiscovered.join("`, `");
                notices.push(format!("`{names}` has no rows to infer columns from, so what reads it was left out; a `schema` avoids that"));
            }
            self.state.planned = true;
            let start_reads = if undiscovered.is_empty() { start_reads } else { Vec::new() };
            return self
                .save(DriveRequest { start_reads, notices, ..DriveRequest::default() })
                .await;
        }
    }

    /// Sources are read again after a sample, so the steps that keep every read are then rebuilt.
    async fn note_sampled(&mut self, undiscovered: &[String]) -> Result<()> {
        let view = self.link.role.committed();
        let Some(pipeline) = self.pipeline(&view) else { return Ok(()) };
        let occupied = occupied(&view, Some(pipeline)).await?;
        let repeating =
            self.read_nodes(|step| step.source().is_some_and(|s| s.incremental.is_none()))?;
        let keeps_repeats = |node: &&Node| {
            matches!(&node.op, Some(Op::Table(table)) if repeating.contains(&table.source_node))
                && node.keeps_every_read()
        };
        for step in &pipeline.steps {
            for node in step.nodes.iter().filter(keeps_repeats) {
                if occupied.contains(&node.id) && !self.state.sampled.contains(&step.name) {
                    return Err(Error::invalid(format!(
                        "inferring the columns of `{}` would add rows to `{}` twice; give it a \
                         `schema`, or run with --fresh to drop the playbook's state",
                        undiscovered.join("`, `"),
                        step.name
                    )));
                }
                self.state.sampled.insert(step.name.clone());
            }
        }
        Ok(())
    }

    /// The Read and ForEach nodes of the sources that pass a test.
    pub(super) fn read_nodes(&self, wanted: impl Fn(&Step) -> bool) -> Result<Vec<u64>> {
        let view = self.link.role.committed();
        let pipeline = self
            .pipeline(&view)
            .ok_or_else(|| Error::not_found("the pipeline has been dropped"))?;
        let sources =
            self.playbook.steps.iter().filter(|step| step.source().is_some() && wanted(step));
        let nodes =
            sources.filter_map(|step| Some(pipeline.step(&step.name)?.stream.as_ref()?.node));
        Ok(nodes.collect::<BTreeSet<_>>().into_iter().collect())
    }

    pub(super) fn live_pipeline<'a>(&self, view: &'a Committed) -> Option<&'a Pipeline> {
        view.pipelines.iter().find(|pipeline| pipeline.name == self.playbook.name)
    }

    pub(super) fn compile(
        &self,
        discovered: &Columns,
        (previous, replaced): (Option<&Pipeline>, Option<&Pipeline>),
        occupied: &HashSet<u64>,
        replay_of: Option<&Pipeline>,
        block: u64,
    ) -> Result<Compiled> {
        let view = self.link.role.committed();
        let inputs = Inputs {
            playbook: &self.playbook,
            run: &self.run,
            discovered,
            previous,
            replaced,
            occupied,
            replay_of,
            surroundings: Some(Surroundings { catalog: &view.catalog, pipelines: &view.pipelines }),
            block,
        };
        let mut diagnostics = self.diagnostics.clone();
        let compiled = compile(&inputs, &mut diagnostics)?;
        diagnostics.into_result().map(|()| compiled)
    }

    /// Stores the plan, in place of the pipeline of this name.
    async fn apply(&self, columns: &Columns, from_nothing: bool) -> Result<Compiled> {
        let role = &self.link.role;
        let block = catalog::reserve_block(role).await?;
        let view = role.latest().await?;
        let stored = self.pipeline(&view);
        let progress = stored.and_then(|stored| view.progress.get(&stored.id));
        let has_stopped = progress.is_some_and(|progress| progress.failure.is_some());
        if self.name == noetl_catalog::PUBLIC {
            return Err(Error::invalid(
                "a playbook cannot be named `public`, which is for what SQL makes",
            ));
        }
        let mut previous = stored.filter(|_| !from_nothing).cloned();
        previous.iter_mut().for_each(|previous| self.update_stored(previous));
        if let Some(previous) = &mut previous {
            previous.steps.retain(|step| !self.state.sampled.contains(&step.name));
        }
        let previous = previous.as_ref();
        let replay_of = self.live_pipeline(&view).filter(|_| self.request.replay);
        if self.request.replay && replay_of.is_none() {
            return Err(Error::failed("the playbook has never run, so there is nothing to replay"));
        }
        // Only a sample is lost by a rebuild that follows one.
        let occupied = occupied(&view, previous.filter(|_| self.state.sampled.is_empty())).await?;
        let mut compiled = self.compile(columns, (previous, None), &occupied, replay_of, block)?;
        let pipeline = Pipeline {
            id: previous.map_or(block, |previous| previous.id),
            name: self.name.clone(),
            revision: previous.map_or(0, |previous| previous.revision),
            steps: std::mem::take(&mut compiled.steps),
            format_version: PLAN_FORMAT_VERSION,
            is_playbook: true,
            preparation: None,
            connector: None,
            parallelism: self.playbook.parallelism.unwrap_or(0),
        };

        let stored = catalog::put_playbook(role, self.link.lease, block, &pipeline, from_nothing);
        compiled.notices.extend(stored.await?);
        if has_stopped && !compiled.rebuilt.is_empty() {
            let notice = "the last version could not run, so it was not compared with this one, and \
                          sinks' targets may keep rows that their upstreams have lost";
            compiled.notices.push(notice.to_owned());
        }
        Ok(compiled)
    }
}

/// Of irreplaceable steps: the tables that have a row, the `for_each` nodes that have a parent, and the
/// streams that have given a message.
pub(super) async fn occupied(
    view: &Committed,
    pipeline: Option<&Pipeline>,
) -> Result<HashSet<u64>> {
    let mut occupied = HashSet::new();
    let Some(pipeline) = pipeline else { return Ok(occupied) };
    let snapshot = snapshot_of(view, pipeline.id)?;
    for step in pipeline.steps.iter().filter(|step| step.irreplaceable) {
        for node in &step.nodes {
            if matches!(node.op, Some(Op::Table(_) | Op::ForEach(_) | Op::Read(_)))
                && snapshot.table(table_id(node.id, 0)).scan(&[], None).next(1).await?.is_some()
            {
                occupied.insert(node.id);
            }
        }
    }
    Ok(occupied)
}
