//! Pipelines' definitions, and the start and end of each generation.

use std::collections::{BTreeSet, HashSet};

use noetl_core::{Error, Result};
use noetl_pb::{
    ApplyRequest, Execution, ExecutionStatus, Follow, ObjectFailure, Pipeline, Placement, Progress,
    Tree, node::Op,
};

use super::{Deploy, Halt, PipelineRecord, STATE_VERSION, State};

impl PipelineRecord {
    pub(crate) fn generation(&self) -> Option<u64> {
        self.progress.placement.as_ref().map(|placement| placement.generation)
    }

    pub(crate) fn runs_on(&self, worker: u64) -> bool {
        self.progress.placement.iter().flat_map(|p| &p.slots).any(|slot| slot.worker == worker)
    }

    pub(crate) fn follows(&self) -> impl Iterator<Item = &Follow> {
        self.definition.nodes().filter_map(|node| match &node.op {
            Some(Op::Follow(follow)) => Some(follow),
            _ => None,
        })
    }

    /// Drops what was known about nodes that the definition does not have.
    pub(super) fn prune(&mut self) {
        let nodes: HashSet<_> = self.definition.nodes().map(|node| node.id).collect();
        let progress = &mut self.progress;
        progress.reads.retain(|node, _| nodes.contains(node));
        progress.logs.retain(|node, _| nodes.contains(node));
        progress.log_references.retain(|own| nodes.contains(&own.log));
        progress.rows.retain(|node, _| nodes.contains(node));
        progress.watermarks.retain(|node, _| nodes.contains(node));
        progress.busy_nodes.retain(|node| nodes.contains(node));
        self.backlogs.retain(|node, _| nodes.contains(node));
        self.filled_logs.retain(|node, _| nodes.contains(node));
        let switches: HashSet<_> = self.definition.switches().map(|(_, s)| s.id()).collect();
        progress.switch_epochs.retain(|switch, _| switches.contains(switch));
    }

    /// Stops the live sources.
    pub(super) fn clear_reads(&mut self) {
        if !self.progress.reads.is_empty() {
            let candidates = self.candidate_ids();
            self.progress.reads.retain(|node, _| candidates.contains(node));
            self.progress.settled_epoch = 0;
        }
    }
}

impl State {
    pub(crate) fn pipeline_named(&self, name: &str) -> Option<&PipelineRecord> {
        self.pipelines.values().find(|record| record.definition.name == name)
    }

    /// Whether the pipeline is meant to be deployed.
    pub(crate) fn should_run(&self, id: u64) -> bool {
        self.pipelines.get(&id).is_some_and(|record| record.progress.failure.is_none())
            && !self.awaits_resume(id)
    }

    /// Whether a playbook's pipeline stands still until its execution is submitted again.
    pub(super) fn awaits_resume(&self, id: u64) -> bool {
        let dormant = self.execution_of(id).filter(|record| record.dormant);
        dormant.is_some_and(|record| !Execution::is_for_connector(record.execution.id))
            || self.preparer_of(id).is_some_and(|record| record.dormant)
    }

    pub(super) fn change_plans(&mut self, request: ApplyRequest, now: i64) -> Result<()> {
        let driver = request.driver.map(|lease| self.leased(&lease)).transpose()?;
        self.check_change(&request)?;
        // An execution takes its pipeline over when it stores its plan as the live one.
        let playbook = driver.map(|id| &self.executions[&id].execution.playbook);
        let own = request.put.iter().position(|put| Some(&put.name) == playbook).unwrap_or(0);
        let plan = request.put.get(own);
        let owner = driver.filter(|_| plan.is_some_and(|plan| plan.preparation.is_none()));
        let stored = plan.and_then(|plan| self.pipelines.get(&plan.id));
        let filled = stored.map(PipelineRecord::candidate_ids).unwrap_or_default();
        owner.inspect(|owner| self.end_predecessors(*owner, now));
        for id in request.drop {
            self.drop_pipeline(id, driver, now);
        }
        let mut ids = Vec::new();
        for mut definition in request.put {
            if definition.id == 0 {
                let is_upgraded = self.version == STATE_VERSION;
                definition.id = if is_upgraded { self.reserve_block() } else { self.allocate(1) };
            }
            let id = definition.id;
            ids.push(id);
            self.put_pipeline(definition);
            self.start_candidate_reads(id);
        }
        ids.iter().for_each(|id| self.start_connector(*id, now));
        self.catalog_revision = self.revision;

        if let Some(record) = owner.and_then(|id| self.executions.get_mut(&id))
            && let Some(pipeline) = ids.get(own).and_then(|id| self.pipelines.get_mut(id))
            && record.execution.pipeline != pipeline.definition.id
        {
            record.execution.pipeline = pipeline.definition.id;
            pipeline.progress.rows.retain(|node, _| filled.contains(node));
        }
        Ok(())
    }

    fn check_change(&self, request: &ApplyRequest) -> Result<()> {
        let mut ids = BTreeSet::new();
        for put in &request.put {
            let name = &put.name;
            if put.id != 0 && (request.drop.contains(&put.id) || !ids.insert(put.id)) {
                return Err(Error::invalid(format!("pipeline `{name}` is changed twice")));
            }
            let stored = self.pipelines.get(&put.id).map_or(0, |record| record.definition.revision);
            if stored != put.revision {
                return Err(Error::conflict(format!("pipeline `{name}` was changed meanwhile")));
            }
        }
        let untouched = self.pipelines.values().map(|record| &record.definition);
        let untouched = untouched.filter(|p| !request.drop.contains(&p.id) && !ids.contains(&p.id));
        let mut names = BTreeSet::new();
        match untouched.chain(&request.put).find(|pipeline| !names.insert(&pipeline.name)) {
            Some(Pipeline { name, .. }) => {
                Err(Error::conflict(format!("a pipeline named `{name}` exists already")))
            }
            None => Ok(()),
        }
    }

    fn drop_pipeline(&mut self, id: u64, driver: Option<u64>, now: i64) {
        if let Some(preparer) = self.preparer_of(id).map(|record| record.execution.id)
            && driver != Some(preparer)
        {
            self.end(preparer, ExecutionStatus::Cancelled, None, now);
        }
        match self.execution_of(id).map(|record| record.execution.id) {
            Some(execution) if driver == Some(execution) => {
                self.executions.entry(execution).and_modify(|own| own.execution.pipeline = 0);
            }
            Some(execution) => self.end(execution, ExecutionStatus::Cancelled, None, now),
            None => {}
        }
        // A driver drops its own pipeline only to make it afresh.
        if let Some(record) = self.pipelines.get(&id).filter(|_| driver.is_none()) {
            self.schedules.remove(&record.definition.name);
        }
        if let Some(tree) = self.pipelines.remove(&id).and_then(|record| record.progress.tree) {
            self.retire(&tree.runs);
        }
    }

    fn put_pipeline(&mut self, definition: Pipeline) {
        let record = self.pipelines.entry(definition.id).or_insert_with(|| PipelineRecord {
            progress: Progress { tree: Some(Tree::default()), ..Progress::default() },
            ..PipelineRecord::default()
        });
        record.definition = Pipeline { revision: self.revision, ..definition };
        record.progress.settled_epoch = 0;
        record.progress.failure = None;
        record.progress.prepared = false;
        record.prune();
        for node in record.definition.nodes() {
            if matches!(node.op, Some(Op::Log(_) | Op::Discard(_))) {
                record.progress.logs.entry(node.id).or_default();
            }
        }
    }

    /// Starts a generation, and returns its number.
    pub(super) fn deploy(&mut self, deploy: Deploy, now: i64) -> Result<u64> {
        let Deploy { pipeline: id, pipeline_revision, placement, assignments } = deploy;
        let stale = || Error::conflict("the pipeline or its workers changed meanwhile");
        let current = self.pipelines.get(&id).ok_or_else(stale)?.definition.revision;
        let workers_exist =
            placement.slots.iter().all(|slot| self.workers.contains_key(&slot.worker));
        if current != pipeline_revision || !workers_exist || !self.should_run(id) {
            return Err(stale());
        }
        let generation = self.allocate(1);
        let placement = Placement { generation, ..placement };
        let execution = self.execution_of(id).map(|record| record.execution.id);
        let record = self.pipelines.get_mut(&id).ok_or_else(stale)?;
        if let Some(execution) = execution.filter(|id| !Execution::is_for_connector(*id)) {
            self.history.issue_commands(execution, &record.definition, &placement, now);
        }
        record.progress.placement = Some(placement);
        record.begin_switches();
        record.deployed_revision = pipeline_revision;
        record.assignments = assignments;
        Ok(generation)
    }

    pub(super) fn halt(&mut self, halt: Halt, now: i64) -> Result<()> {
        let execution = self.execution_of(halt.pipeline).map(|record| record.execution.id);
        let Some(record) = self.pipelines.get_mut(&halt.pipeline) else { return Ok(()) };
        record.progress.placement = None;
        // A newer definition may have mended it, and its execution is not to blame.
        let is_current = record.definition.revision == halt.pipeline_revision;
        let Some(failure) = halt.failure.filter(|_| is_current) else { return Ok(()) };
        match execution {
            Some(execution) => self.end(execution, ExecutionStatus::Failed, Some(failure), now),
            None if !record.definition.candidates().is_empty() => {
                let cause = ObjectFailure { message: failure.message, sqlstate: "XX000".into() };
                self.fail_preparation(halt.pipeline, &failure.step, cause, now)?;
            }
            None if halt.give_up => record.progress.failure = Some(failure),
            None => {}
        }
        Ok(())
    }
}
