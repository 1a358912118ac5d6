//! Finds what has changed since a worker was last sent the view.

use std::collections::BTreeMap;

use noetl_catalog::delta;
use noetl_core::Result;
use noetl_proto::{CatalogDelta, CatalogObject, ObjectList, Pipeline, Progress, ViewDelta};

use super::State;

/// What one worker has been sent. It is not part of the replicated state.
#[derive(Default)]
pub(crate) struct SentView {
    revision: Option<u64>,
    catalog_revision: Option<u64>,
    objects: BTreeMap<u64, CatalogObject>,
    plans: BTreeMap<u64, Pipeline>,
    progress: BTreeMap<u64, Progress>,
}

impl SentView {
    /// The message that brings the worker to this state, unless it is there.
    pub(crate) fn advance(&mut self, state: &State) -> Result<Option<ViewDelta>> {
        let since = self.revision.replace(state.revision);
        if since == Some(state.revision) {
            return Ok(None);
        }
        let catalog = match self.catalog_revision.replace(state.catalog_revision) {
            Some(sent) if sent == state.catalog_revision => None,
            _ => Some(self.advance_catalog(state)?),
        };
        let mut progress = BTreeMap::new();
        for (id, record) in &state.pipelines {
            if self.progress.get(id) != Some(&record.progress) {
                let sent = self.progress.insert(*id, record.progress.clone()).unwrap_or_default();
                progress.insert(*id, delta::of_progress(&sent, &record.progress));
            }
        }
        let driven = state.unfinished().filter(|record| !record.dormant);
        Ok(Some(ViewDelta {
            revision: state.revision,
            since,
            catalog,
            progress,
            workers: state.workers.values().map(|worker| worker.info.clone()).collect(),
            executions: driven.map(|record| state.describe(record, false)).collect(),
        }))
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
