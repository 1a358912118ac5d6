//! Builds each version of this worker's copy of meta's committed view from the last, and a delta.

use std::{collections::BTreeMap, sync::Arc};

use noetl_catalog::delta;
use noetl_core::{Error, Result};
use noetl_pb::{Pipeline, PlanDelta, ViewDelta, WorkerInfo};
use noetl_serve::Committed;

pub(crate) fn empty(vnode_count: u16) -> Committed {
    Committed {
        revision: 0,
        complete_revision: 0,
        partial: false,
        catalog: Arc::default(),
        pipelines: Arc::default(),
        progress: BTreeMap::new(),
        snapshots: Default::default(),
        workers: Vec::new(),
        vnode_count,
    }
}

/// The next version, with no snapshots yet.
pub(crate) fn after(
    last: &Committed,
    change: ViewDelta,
    workers: Vec<WorkerInfo>,
) -> Result<Committed> {
    let ViewDelta { revision, since, complete_revision, partial, catalog, progress, .. } = change;
    if revision < last.revision || since.is_some_and(|since| since != last.revision) {
        return Err(Error::unavailable(format!(
            "meta's revision {revision} does not follow this worker's, {}",
            last.revision
        )));
    }
    let mut next =
        Committed { revision, complete_revision, partial, workers, ..empty(last.vnode_count) };
    if since.is_some() {
        (next.catalog, next.pipelines) = (last.catalog.clone(), last.pipelines.clone());
        next.progress = last.progress.clone();
    }
    if let Some(catalog) = catalog {
        let objects = catalog.objects.unwrap_or_default();
        next.catalog = Arc::new(next.catalog.updated(objects, &catalog.dropped_objects));
        let dropped = catalog.dropped_pipelines;
        if !catalog.plans.is_empty() || !dropped.is_empty() {
            next.pipelines = Arc::new(pipelines_after(&next.pipelines, catalog.plans, &dropped)?);
            next.progress.retain(|pipeline, _| !dropped.contains(pipeline));
        }
    }
    for (pipeline, change) in progress {
        let before = next.progress.remove(&pipeline).unwrap_or_default();
        next.progress.insert(pipeline, delta::into_progress(before, change)?);
    }
    Ok(next)
}

/// By id.
fn pipelines_after(
    last: &[Pipeline],
    plans: Vec<PlanDelta>,
    dropped: &[u64],
) -> Result<Vec<Pipeline>> {
    let mut unchanged: BTreeMap<u64, &Pipeline> = last.iter().map(|plan| (plan.id, plan)).collect();
    unchanged.retain(|id, _| !dropped.contains(id));
    let mut pipelines = Vec::new();
    for plan in plans {
        let before = plan.pipeline.as_ref().and_then(|new| unchanged.remove(&new.id));
        pipelines.push(delta::to_plan(before.map_or(&[], |before| &before.steps), plan)?);
    }
    pipelines.extend(unchanged.into_values().cloned());
    pipelines.sort_by_key(|pipeline| pipeline.id);
    Ok(pipelines)
}
