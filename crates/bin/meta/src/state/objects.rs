//! The catalog of objects: storing changes, and moving objects from `creating` to `live` or `failed`.

use std::collections::BTreeSet;

use noetl_catalog::{Catalog, Edit, PUBLIC, delta, describe, tap::follows};
use noetl_core::{Error, Result};
use noetl_pb::{
    CatalogChange, CatalogObject, ExecutionStatus, Failure, Follow, ObjectList, ObjectState,
    Pipeline, PlanDelta, Step, StepKind, node::Op,
};

use super::{Isolate, PipelineRecord, State};

impl PipelineRecord {
    /// Whether the last committed epoch ran the definition that is stored now.
    pub(super) fn has_run_definition(&self) -> bool {
        self.progress.pipeline_revision == self.definition.revision
    }

    /// Whether a step was still reading its inputs' stored rows at the last committed epoch.
    pub(super) fn is_backfilling(&self, step: &Step) -> bool {
        let mut backfills = step.nodes.iter().filter(|n| matches!(n.op, Some(Op::Backfill(_))));
        backfills.any(|node| self.progress.busy_nodes.contains(&node.id))
    }

    /// Notes, for each tap whose backfill has ended, how much of its log a reader needs.
    fn note_filled_taps(&mut self) {
        let taps = self.definition.steps.iter().filter(|step| step.kind() == StepKind::Tap);
        let filled = taps.filter(|tap| self.has_run_definition() && !self.is_backfilling(tap));
        for log in filled.filter_map(|tap| Some(tap.sink.as_ref()?.node)).collect::<Vec<_>>() {
            let written = self.progress.logs.get(&log).map_or(0, |log| log.written_epoch);
            self.filled_logs.entry(log).or_insert(written);
        }
    }
}

impl State {
    pub(crate) fn object_list(&self) -> ObjectList {
        ObjectList {
            objects: self.objects.values().cloned().collect(),
            version: self.objects_version,
            last_id: self.last_object,
        }
    }

    pub(crate) fn verifier(&self, role: &str) -> Option<String> {
        let found =
            self.objects.values().find(|object| object.role.is_some() && object.name == role)?;
        let catalog =
            Catalog::from(ObjectList { objects: vec![found.clone()], ..ObjectList::default() });
        catalog.verifier(role).map(str::to_owned)
    }

    /// The steps that a delta from this version of the catalog starts from.
    pub(crate) fn steps_before(&self, delta: &PlanDelta) -> &[Step] {
        let stored = delta.pipeline.as_ref().and_then(|plan| self.pipelines.get(&plan.id));
        stored.map_or(&[], |record| &record.definition.steps)
    }

    pub(super) fn change_catalog(&mut self, mut change: CatalogChange, now: i64) -> Result<()> {
        if change.version != self.objects_version {
            return Err(Error::conflict("the catalog was changed meanwhile"));
        }
        for delta in std::mem::take(&mut change.plan_deltas) {
            let plan = delta::to_plan(self.steps_before(&delta), delta)?;
            change.plans.get_or_insert_default().put.push(plan);
        }
        for pipeline in change.plans.iter().flat_map(|plans| &plans.put) {
            self.check_can_fill(pipeline)?;
        }
        self.store(change, now)
    }

    fn store(&mut self, change: CatalogChange, now: i64) -> Result<()> {
        let cut_off = self.cut_off_executions(&change);
        self.change_plans(change.plans.unwrap_or_default(), now)?;
        for (id, failure) in cut_off {
            if self.execution(id).is_ok_and(|record| record.is_unfinished()) {
                self.end(id, ExecutionStatus::Failed, Some(failure), now);
            }
        }
        for id in change.drop {
            self.objects.remove(&id);
        }
        for object in change.put {
            self.last_object = self.last_object.max(object.id);
            self.objects.insert(object.id, object);
        }
        self.objects_version += 1;
        Ok(())
    }

    /// A pipeline whose execution is dormant does not run, so a new reader of it would wait for ever.
    fn check_can_fill(&self, reader: &Pipeline) -> Result<()> {
        let steps = reader.steps.iter().chain(reader.candidates());
        let new = steps.flat_map(follows).filter(|f| self.log(f.log_node).is_none());
        let mut upstream = new.filter_map(|follow| self.pipelines.get(&follow.pipeline));
        match upstream.find(|record| self.awaits_resume(record.definition.id)) {
            Some(record) => Err(Error::failed(format!(
                "the playbook `{}` has an unfinished execution: run it again, or cancel it, first",
                record.definition.name
            ))),
            None => Ok(()),
        }
    }

    /// The executions that would lose a step because what it reads in another pipeline is dropped
    /// or has failed. They must not complete as if nothing were missing.
    fn cut_off_executions(&self, change: &CatalogChange) -> Vec<(u64, Failure)> {
        let failed = change.put.iter().filter(|object| object.state() == ObjectState::Failed);
        let lost: BTreeSet<u64> = failed.map(|o| o.id).chain(change.drop.iter().copied()).collect();
        let cut_off = |step: &CatalogObject| {
            let mut inputs = step.depends_on.iter().filter_map(|id| self.objects.get(id));
            let input = inputs.find(|o| o.pipeline != step.pipeline && lost.contains(&o.id))?;
            let what = if change.drop.contains(&input.id) { "was dropped" } else { "has failed" };
            let message = format!("it reads the {}, which {what}", describe(input));
            let failure = Failure { message, step: step.name.clone(), ..Failure::default() };
            Some((self.execution_of(step.pipeline)?.execution.id, failure))
        };
        let lost_objects = lost.iter().filter_map(|id| self.objects.get(id));
        lost_objects.filter(|object| object.schema != PUBLIC).filter_map(cut_off).collect()
    }

    /// Makes a change of meta's own, which needs no new node.
    pub(super) fn edit(&mut self, now: i64, change: impl FnOnce(&mut Edit<'_>)) -> Result<()> {
        let catalog = Catalog::from(self.object_list());
        let mut edit = Edit::new(&catalog, &self.catalog().pipelines, 0);
        change(&mut edit);
        self.store(edit.finish(), now)
    }

    pub(super) fn isolate(&mut self, isolate: Isolate, now: i64) -> Result<()> {
        let Some(record) = self.pipelines.get_mut(&isolate.pipeline) else { return Ok(()) };
        record.progress.placement = None;
        let pipeline = record.definition.clone();
        if let Some(node) = pipeline.candidate_nodes().find(|node| node.id == isolate.node) {
            return self.fail_preparation(pipeline.id, &node.step, isolate.failure, now);
        }
        // The step may have been dropped since it failed.
        let has_node = |step: &&Step| step.nodes.iter().any(|node| node.id == isolate.node);
        let Some(step) = pipeline.steps.iter().find(has_node) else { return Ok(()) };
        self.edit(now, |edit| edit.isolate(&pipeline, step, &isolate.failure))
    }

    /// After a pipeline's commit, makes live each object that now has all of its inputs' rows.
    pub(super) fn publish_filled(&mut self, committed: u64) {
        self.pipelines.entry(committed).and_modify(PipelineRecord::note_filled_taps);
        while let Some(id) = self.objects.values().find(|o| self.is_filled(o)).map(|o| o.id) {
            self.objects.entry(id).and_modify(|object| object.set_state(ObjectState::Live));
            self.catalog_revision = self.revision;
        }
        self.note_prepared();
    }

    fn is_filled(&self, object: &CatalogObject) -> bool {
        if object.state() != ObjectState::Creating {
            return false;
        }
        let Some(record) = self.pipelines.get(&object.pipeline) else { return false };
        let Some(step) = record.definition.step(&object.name) else { return false };
        let mut inputs = object.depends_on.iter().filter_map(|id| self.objects.get(id));
        let is_read = |op: &Option<Op>| match op {
            Some(Op::Follow(follow)) => self.has_read_stored_rows(follow),
            _ => true,
        };
        let seen = record.progress.read_progress.as_ref();
        let is_copied = |node| seen.is_some_and(|seen| !seen.unfinished_nodes.contains(&node));
        record.has_run_definition()
            && step.copy_node().is_none_or(is_copied)
            && (record.definition.connector.is_none() || record.has_caught_up())
            && !record.is_backfilling(step)
            && inputs.all(|input| input.state() == ObjectState::Live)
            && step.nodes.iter().all(|node| is_read(&node.op))
    }

    /// Whether a Follow node has committed all that its tap's backfill wrote.
    pub(super) fn has_read_stored_rows(&self, follow: &Follow) -> bool {
        let upstream = self.pipelines.get(&follow.pipeline);
        let needed = upstream.and_then(|record| record.filled_logs.get(&follow.log_node));
        needed.zip(self.log(follow.log_node)).is_some_and(|(epoch, log)| log.read_epoch >= *epoch)
    }
}
