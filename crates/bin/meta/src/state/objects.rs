//! The catalog of objects: storing changes, and moving objects from `creating` to `live` or `failed`.

use noetl_catalog::{Catalog, Edit};
use noetl_core::{Error, Result};
use noetl_proto::{
    CatalogChange, CatalogObject, Follow, ObjectList, ObjectState, Step, StepKind, node::Op,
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

    pub(super) fn change_catalog(&mut self, change: CatalogChange, now: i64) -> Result<()> {
        if change.version != self.objects_version {
            return Err(Error::conflict("the catalog was changed meanwhile"));
        }
        for view in change.put.iter().filter(|object| !self.objects.contains_key(&object.id)) {
            self.check_can_fill(view)?;
        }
        self.store(change, now)
    }

    fn store(&mut self, change: CatalogChange, now: i64) -> Result<()> {
        self.change_plans(change.plans.unwrap_or_default(), now)?;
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

    /// A pipeline whose execution is dormant does not run, so a view on it would wait for ever.
    fn check_can_fill(&self, view: &CatalogObject) -> Result<()> {
        let inputs = view.depends_on.iter().filter_map(|id| self.objects.get(id));
        let mut followed = inputs.filter(|input| input.pipeline != view.pipeline);
        match followed.find(|input| self.execution_of(input.pipeline).is_some_and(|e| e.dormant)) {
            Some(input) => Err(Error::failed(format!(
                "the playbook `{}` has an unfinished execution: run it again, or cancel it, first",
                input.schema
            ))),
            None => Ok(()),
        }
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
        record.has_run_definition()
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
