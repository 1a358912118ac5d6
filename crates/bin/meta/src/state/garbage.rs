//! Replacing runs in an LSM tree, and deciding which runs may be deleted. A replaced run is
//! *retired*: it is kept until no worker reads a revision that names it. No clock is involved.

use std::collections::HashSet;

use noetl_core::{Error, Result};
use noetl_pb::{CompactionTask, Run, RunId, compaction_task::Work};

use super::{Retired, State, Swap};

pub(crate) fn run_id(run: &Run) -> RunId {
    RunId { lease: run.lease, sequence: run.sequence }
}

impl State {
    /// The runs of every tree that are in the object store.
    pub(crate) fn live_runs(&self) -> impl Iterator<Item = &Run> {
        let trees = self.pipelines.values().flat_map(|pipeline| &pipeline.progress.tree);
        trees.flat_map(|tree| &tree.runs).filter(|run| run.inline.is_empty())
    }

    pub(super) fn swap(&mut self, swap: Swap) -> Result<()> {
        let gone = || Error::conflict("the merged runs are no longer in their tree");
        let pipeline = self.pipelines.get_mut(&swap.pipeline).ok_or_else(gone)?;
        let runs = &mut pipeline.progress.tree.as_mut().ok_or_else(gone)?.runs;
        let start = runs
            .windows(swap.inputs.len().max(1))
            .position(|slice| slice.iter().map(run_id).eq(swap.inputs.iter().copied()))
            .ok_or_else(gone)?;
        let replaced = runs.splice(start..start + swap.inputs.len(), swap.outputs.iter().cloned());
        // A run may be moved to another level as it is.
        let kept: HashSet<_> = swap.outputs.iter().map(run_id).collect();
        let replaced: Vec<_> = replaced.filter(|run| !kept.contains(&run_id(run))).collect();
        self.retire(&replaced);
        Ok(())
    }

    pub(super) fn retire(&mut self, runs: &[Run]) {
        let revision = self.revision;
        // An inline run has no object to keep, and the views that name it hold its bytes.
        let objects = runs.iter().filter(|run| run.inline.is_empty());
        self.retired.extend(objects.map(|run| Retired { run: run_id(run), revision }));
    }

    pub(super) fn forget(&mut self, runs: &[RunId]) {
        let runs: HashSet<_> = runs.iter().collect();
        self.retired.retain(|retired| !runs.contains(&retired.run));
    }

    /// The listed runs that can be deleted. `oldest_pin` is the oldest revision that a worker may
    /// still read, and `tasks` are the compaction tasks that were leased after the listing.
    pub(crate) fn garbage(
        &self,
        listed: &[RunId],
        oldest_pin: u64,
        tasks: &[CompactionTask],
    ) -> Vec<RunId> {
        let mut needed: HashSet<_> = self.live_runs().map(run_id).collect();
        let mut released = HashSet::new();
        for retired in &self.retired {
            let set = if retired.revision <= oldest_pin { &mut released } else { &mut needed };
            set.insert(retired.run);
        }
        let mut open_leases = self.generations();
        for task in tasks {
            open_leases.insert(task.lease);
            if let Some(Work::Merge(merge)) = &task.work {
                needed.extend(merge.inputs.iter().map(run_id));
            }
        }
        let may_commit = |run: &RunId| {
            run.lease > self.counter || open_leases.contains(&run.lease) && !released.contains(run)
        };
        listed.iter().filter(|run| !needed.contains(run) && !may_commit(run)).copied().collect()
    }

    /// Retired runs whose records can be dropped. A run that a running generation wrote keeps its
    /// record until it has been `reported` as garbage, or it would look like an uncommitted upload.
    pub(crate) fn forgettable(&self, oldest_pin: u64, reported: &[RunId]) -> Vec<RunId> {
        let running = self.generations();
        let reported: HashSet<_> = reported.iter().collect();
        let released = self.retired.iter().filter(|retired| retired.revision <= oldest_pin);
        released
            .map(|retired| retired.run)
            .filter(|run| !running.contains(&run.lease) || reported.contains(run))
            .collect()
    }

    fn generations(&self) -> HashSet<u64> {
        self.pipelines.values().filter_map(|pipeline| pipeline.generation()).collect()
    }
}
