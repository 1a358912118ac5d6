//! Finds what has changed since a worker was last sent the view, and which of that it needs.
//!
//! A worker needs each commit of the pipelines that it runs, drives or follows. It needs the others
//! only to answer SQL, and then asks for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use noetl_catalog::delta;
use noetl_core::Result;
use noetl_pb::{
    CatalogDelta, CatalogObject, Execution, ObjectList, Pipeline, Progress, Roster, ViewDelta,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::state::State;

/// What the streams of all workers share.
#[derive(Default)]
pub(crate) struct Views {
    latest: Mutex<Arc<Published>>,
    /// By worker name: whether it wants everything. Each send asks for all that was left out.
    demands: Mutex<BTreeMap<String, watch::Sender<bool>>>,
}

/// One revision. Parts that have not changed are the same `Arc`s as in the last, so the state is
/// compared once for each change, and not once for each worker.
#[derive(Default)]
struct Published {
    revision: u64,
    layout: Arc<Layout>,
    progress: BTreeMap<u64, Arc<Progress>>,
}

/// Who runs what. It changes seldom, and every worker is told at once.
#[derive(Default, PartialEq)]
struct Layout {
    catalog_revision: u64,
    generations: Vec<Option<u64>>,
    roster: Roster,
}

impl Layout {
    fn of(state: &State) -> Self {
        let driven = state.unfinished().filter(|record| !record.dormant).map(|record| {
            let Execution { id, status, pipeline, driver_worker, driver_lease, .. } =
                record.execution;
            Execution { id, status, pipeline, driver_worker, driver_lease, ..Execution::default() }
        });
        let workers = state.workers.values().map(|worker| worker.info.clone());
        Self {
            catalog_revision: state.catalog_revision,
            generations: state.pipelines.values().map(|record| record.generation()).collect(),
            roster: Roster { workers: workers.collect(), executions: driven.collect() },
        }
    }
}

impl Views {
    /// Starts a worker's stream, in place of any earlier one.
    pub(crate) fn open(&self, worker: String) -> (SentView, watch::Receiver<bool>) {
        let (sender, demand) = watch::channel(false);
        let mut demands = self.demands.lock();
        demands.retain(|_, sender| !sender.is_closed());
        demands.insert(worker.clone(), sender);
        (SentView { worker, ..SentView::default() }, demand)
    }

    /// A worker with no stream yet misses nothing, since a stream starts with the whole view.
    pub(crate) fn catch_up(&self, worker: &str, everything: bool) {
        self.demands.lock().get(worker).map(|demand| demand.send_replace(everything));
    }

    fn publish(&self, state: &State) -> Arc<Published> {
        let mut latest = self.latest.lock();
        if latest.revision != state.revision {
            let progress = state.pipelines.iter().map(|(id, record)| {
                let same = latest.progress.get(id).filter(|last| ***last == record.progress);
                (*id, same.cloned().unwrap_or_else(|| Arc::new(record.progress.clone())))
            });
            let (progress, layout) = (progress.collect(), Layout::of(state));
            let layout =
                if *latest.layout == layout { latest.layout.clone() } else { Arc::new(layout) };
            *latest = Arc::new(Published { revision: state.revision, layout, progress });
        }
        latest.clone()
    }
}

/// What one worker has been sent.
#[derive(Default)]
pub(crate) struct SentView {
    worker: String,
    revision: Option<u64>,
    complete_revision: u64,
    partial: bool,
    layout: Option<Arc<Layout>>,
    /// The pipelines whose commits the worker does not need.
    foreign: BTreeSet<u64>,
    objects: BTreeMap<u64, CatalogObject>,
    plans: BTreeMap<u64, Pipeline>,
    progress: BTreeMap<u64, Arc<Progress>>,
}

/// What a worker has asked for.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    everything: bool,
    /// All that has been left out so far.
    catch_up: bool,
}

impl Demand {
    pub(crate) fn take(demands: &mut watch::Receiver<bool>) -> Self {
        let latest = demands.borrow_and_update();
        Self { everything: *latest, catch_up: latest.has_changed() }
    }
}

impl SentView {
    /// The message that the worker needs now, if it needs one.
    pub(crate) fn advance(
        &mut self,
        views: &Views,
        state: &State,
        demand: Demand,
    ) -> Result<Option<ViewDelta>> {
        let latest = views.publish(state);
        let last_layout = self.layout.replace(latest.layout.clone());
        let is_new_layout = last_layout.as_ref().is_none_or(|l| !Arc::ptr_eq(l, &latest.layout));
        let roster = is_new_layout.then(|| self.take_layout(&latest.layout, state));
        let catalog = match last_layout {
            Some(last) if last.catalog_revision == state.catalog_revision => None,
            _ => Some(self.advance_catalog(state)?),
        };
        let partial = !demand.everything && !self.foreign.is_empty();
        let has_flipped = std::mem::replace(&mut self.partial, partial) != partial;
        let is_complete = !partial || has_flipped || is_new_layout || demand.catch_up;

        let mut progress = BTreeMap::new();
        let needed = |id: &u64| is_complete || !self.foreign.contains(id);
        for (id, now) in &latest.progress {
            if self.progress.get(id).is_none_or(|sent| !Arc::ptr_eq(sent, now)) && needed(id) {
                let sent = self.progress.insert(*id, now.clone()).unwrap_or_default();
                progress.insert(*id, delta::of_progress(&sent, now));
            }
        }
        let is_behind = is_complete && self.complete_revision != state.revision;
        if progress.is_empty() && !is_behind && !has_flipped {
            return Ok(None);
        }
        if is_complete {
            self.complete_revision = state.revision;
        }
        Ok(Some(ViewDelta {
            revision: state.revision,
            since: self.revision.replace(state.revision),
            complete_revision: self.complete_revision,
            partial,
            catalog,
            progress,
            roster,
        }))
    }

    fn take_layout(&mut self, layout: &Layout, state: &State) -> Roster {
        let mut roster = layout.roster.clone();
        let own = roster.workers.iter().find(|worker| worker.name == self.worker);
        let own = own.map(|worker| worker.id);
        roster.executions.retain(|execution| Some(execution.driver_worker) == own);
        let drives = |id: u64| {
            let preparer = state.pipelines[&id].definition.preparation.as_ref();
            let prepares = |execution| preparer.is_some_and(|own| own.execution == execution);
            roster
                .executions
                .iter()
                .any(|execution| execution.pipeline == id || prepares(execution.id))
        };
        // One that runs nowhere commits nothing, so there is nothing to leave out.
        let (needed, foreign): (Vec<_>, Vec<_>) =
            state.pipelines.iter().partition(|(id, record)| {
                record.generation().is_none()
                    || own.is_some_and(|own| record.runs_on(own))
                    || drives(**id)
            });
        self.foreign = foreign.into_iter().map(|(id, _)| *id).collect();
        for followed in needed.into_iter().flat_map(|(_, record)| record.follows()) {
            self.foreign.remove(&followed.pipeline);
        }
        roster
    }

    fn advance_catalog(&mut self, state: &State) -> Result<CatalogDelta> {
        let is_changed = |object: &&CatalogObject| self.objects.get(&object.id) != Some(object);
        let objects: Vec<_> = state.objects.values().filter(is_changed).cloned().collect();
        self.objects.extend(objects.iter().map(|object| (object.id, object.clone())));
        let mut plans = Vec::new();
        for (id, record) in &state.pipelines {
            let sent = self.plans.entry(*id).or_default();
            if sent.revision != record.definition.revision {
                let change = delta::of_plan(&sent.steps, &record.definition);
                *sent = delta::into_plan(std::mem::take(&mut sent.steps), change.clone())?;
                plans.push(change);
            }
        }
        self.progress.retain(|id, _| state.pipelines.contains_key(id));
        let (version, last_id) = (state.objects_version, state.last_object);
        Ok(CatalogDelta {
            objects: Some(ObjectList { objects, version, last_id }),
            dropped_objects: remove_missing(&mut self.objects, &state.objects),
            plans,
            dropped_pipelines: remove_missing(&mut self.plans, &state.pipelines),
        })
    }
}

/// Removes the keys that `current` does not have, and returns them.
fn remove_missing<A, B>(sent: &mut BTreeMap<u64, A>, current: &BTreeMap<u64, B>) -> Vec<u64> {
    sent.extract_if(.., |id, _| !current.contains_key(id)).map(|(id, _)| id).collect()
}
