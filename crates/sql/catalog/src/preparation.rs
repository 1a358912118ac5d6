//! The life of a preparation: it is stored beside the live steps, and then switched to or withdrawn.

use std::collections::HashSet;

use noetl_core::{Error, Result};
use noetl_pb::{
    Follow, ObjectState, PLAN_FORMAT_VERSION, Pipeline, Preparation, PreparationFailure, Step,
    StepKind,
};

use crate::{
    DEFAULT_OWNER, Edit,
    tap::{feeds, follows},
};

impl Edit<'_> {
    pub fn pipelines(&self) -> &[Pipeline] {
        &self.pipelines
    }

    /// A pipeline, as the edit has left it so far.
    pub fn pipeline(&self, id: u64) -> Result<&Pipeline> {
        let found = self.pipelines.iter().find(|pipeline| pipeline.id == id);
        found.ok_or_else(|| Error::not_found("the pipeline has been dropped"))
    }

    /// Starts a preparation, or stores more of it. A pipeline has one at a time, and an execution's
    /// takes the place of any other. It is refused if its switch would be.
    pub fn prepare(&mut self, id: u64, preparation: Preparation) -> Result<()> {
        let pipeline = self.pipeline(id)?;
        let other = pipeline.preparation.as_ref().filter(|other| other.id != preparation.id);
        if other.is_some_and(|other| other.failure.is_none()) && preparation.execution == 0 {
            let message = format!("another change to `{}` is being prepared", pipeline.name);
            return Err(Error::failed(message).with_sqlstate("55006"));
        }
        let is_live = |new: &&Step| pipeline.steps.iter().any(|live| live.name == new.name);
        if let Some(Step { name, .. }) = preparation.candidates.iter().find(is_live) {
            return Err(Error::invalid(format!(
                "the change needs the name \"{name}\", which is taken"
            )));
        }
        let schema = pipeline.schema().to_owned();
        for candidate in &preparation.candidates {
            self.add_missing_taps(&schema, candidate)?;
        }
        self.set_preparation(id, Some(preparation));
        let catalog = self.catalog.clone();
        Edit::new(&catalog, &self.pipelines, self.block()).switch(id)
    }

    /// Takes the candidates out of a pipeline. With a failure, it leaves that for their owner.
    pub fn withdraw(&mut self, id: u64, failure: Option<PreparationFailure>) {
        let Some(stored) = self.pipeline(id).ok().and_then(|p| p.preparation.as_ref()) else {
            return;
        };
        let (execution, worker) = (stored.execution, stored.worker);
        let failed =
            Preparation { id: stored.id, execution, worker, failure, ..Default::default() };
        self.set_preparation(id, Some(failed).filter(|failed| failed.failure.is_some()));
    }

    /// Makes the prepared steps the live ones.
    pub fn switch(&mut self, id: u64) -> Result<()> {
        let live = self.pipeline(id)?.clone();
        let preparation = live.preparation.as_ref();
        let preparation = preparation.ok_or_else(|| Error::internal("nothing is prepared"))?;
        let (new, parallelism) = (&preparation.steps, preparation.parallelism);
        let steps = steps_after_switch(&live, new)?;
        let next = Pipeline { steps, parallelism, preparation: None, ..live.clone() };
        let index = self.pipelines.iter().position(|pipeline| pipeline.id == id).unwrap_or(0);
        self.pipelines[index].preparation = None;
        if next.is_playbook {
            self.put_playbook(next)?;
        } else {
            self.check_taps_stay(&live, &next)?;
            self.catalog.lower(&next, &self.pipelines, DEFAULT_OWNER);
            self.pipelines[index] = next;
            self.changed.insert(id);
        }
        self.remove_unread_taps(&live.steps);
        self.publish(&live, new);
        Ok(())
    }

    /// Marks as live the objects whose rows were filled before the switch.
    fn publish(&mut self, live: &Pipeline, steps: &[Step]) {
        let filled: HashSet<u64> = live.candidate_nodes().map(|node| node.id).collect();
        for step in steps.iter().filter(|step| step.nodes.iter().any(|n| filled.contains(&n.id))) {
            let Some(mut object) = self.catalog.in_schema(&live.name, &step.name).cloned() else {
                continue;
            };
            let mut inputs = object.depends_on.iter().filter_map(|id| self.catalog.get(*id));
            if inputs.all(|input| input.state() == ObjectState::Live) {
                object.set_state(ObjectState::Live);
                self.catalog.insert(object);
            }
        }
    }

    fn set_preparation(&mut self, id: u64, preparation: Option<Preparation>) {
        let Some(pipeline) = self.pipelines.iter_mut().find(|p| p.id == id) else { return };
        pipeline.format_version = pipeline.format_version.max(PLAN_FORMAT_VERSION);
        let replaced = std::mem::replace(&mut pipeline.preparation, preparation);
        self.changed.insert(id);
        self.remove_unread_taps(&replaced.unwrap_or_default().candidates);
    }

    /// Removes the taps that these former steps read, unless another step still does.
    pub(crate) fn remove_unread_taps(&mut self, former: &[Step]) {
        let steps = self.pipelines.iter().flat_map(|p| p.steps.iter().chain(p.candidates()));
        let read: HashSet<u64> = steps.flat_map(follows).map(|follow| follow.log_node).collect();
        let unread = former.iter().flat_map(follows).filter(|f| !read.contains(&f.log_node));
        let unread: Vec<Follow> = unread.copied().collect();
        self.remove_taps(|tap| unread.iter().any(|follow| feeds(tap, follow)));
    }

    /// Fails each preparation that reads a step which has just been removed.
    pub(crate) fn fail_disconnected_candidates(&mut self) {
        let is_disconnected = |pipeline: &&Pipeline| {
            let nodes: HashSet<u64> = pipeline.nodes().map(|node| node.id).collect();
            let is_fed = |follow: &Follow| {
                self.pipelines.iter().flat_map(|p| &p.steps).any(|tap| feeds(tap, follow))
            };
            pipeline
                .candidates()
                .iter()
                .any(|step| !is_fed_by(step, &nodes) || !follows(step).all(is_fed))
        };
        let preparing = self.pipelines.iter().filter(|pipeline| !pipeline.candidates().is_empty());
        for id in preparing.filter(is_disconnected).map(|p| p.id).collect::<Vec<_>>() {
            let message = "a relation that the change needs was dropped or failed meanwhile".into();
            let (step, sqlstate) = (String::new(), "42P01".into());
            self.withdraw(id, Some(PreparationFailure { message, step, sqlstate }));
        }
    }
}

fn is_fed_by(step: &Step, nodes: &HashSet<u64>) -> bool {
    step.nodes.iter().flat_map(|node| &node.inputs).all(|input| nodes.contains(&input.node))
}

/// Taps come and go during a preparation, so the live ones decide which there are. One that has lost
/// its relation goes.
fn steps_after_switch(live: &Pipeline, new: &[Step]) -> Result<Vec<Step>> {
    let is_tap = |step: &&Step| step.kind() == StepKind::Tap;
    let new_version = |step: &Step| new.iter().find(|new| new.name == step.name);
    let others = live.steps.iter().filter(|step| !live.is_playbook && new_version(step).is_none());
    let mut steps: Vec<Step> = others.chain(new).filter(|step| !is_tap(step)).cloned().collect();
    let taps = live.steps.iter().filter(is_tap).map(|tap| new_version(tap).unwrap_or(tap));
    steps.extend(taps.cloned());

    let nodes: HashSet<u64> = steps.iter().flat_map(|step| &step.nodes).map(|n| n.id).collect();
    steps.retain(|step| !is_tap(&step) || is_fed_by(step, &nodes));
    let was_dropped =
        |step: &Step| !live.is_playbook && live.steps.iter().all(|live| live.name != step.name);
    match steps.iter().find(|step| !is_fed_by(step, &nodes) || was_dropped(step)) {
        Some(Step { name, .. }) => {
            let message = format!("\"{name}\" was made or dropped meanwhile; try again");
            Err(Error::failed(message).with_sqlstate("40001"))
        }
        None => Ok(steps),
    }
}
