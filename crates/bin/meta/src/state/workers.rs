//! The workers, and which of them drives each execution.

use noetl_pb::WorkerInfo;

use super::{State, WorkerRecord};

impl State {
    /// The workers that are not shutting down, and so may be given work.
    pub(crate) fn staying_workers(&self) -> impl Iterator<Item = &WorkerInfo> {
        self.workers.values().filter(|worker| !worker.leaving).map(|worker| &worker.info)
    }

    pub(super) fn register(&mut self, info: WorkerInfo, version: String) -> u64 {
        // One address reaches one process, so whoever had it before is gone too.
        let replaced = self.workers.values().map(|worker| &worker.info);
        let replaced = replaced.filter(|old| old.name == info.name || old.address == info.address);
        for id in replaced.map(|old| old.id).collect::<Vec<_>>() {
            self.fence(id);
        }
        self.last_worker += 1;
        let info = WorkerInfo { id: self.last_worker, ..info };
        let record = WorkerRecord { info, leaving: false, joined_revision: self.revision, version };
        self.workers.insert(self.last_worker, record);
        self.grant_drivers();
        self.last_worker
    }

    pub(super) fn begin_leave(&mut self, id: u64) {
        if let Some(worker) = self.workers.get_mut(&id) {
            worker.leaving = true;
        }
        self.grant_drivers();
    }

    pub(super) fn remove_worker(&mut self, id: u64) {
        self.fence(id);
        self.grant_drivers();
    }

    /// Forgets a worker and ends every generation that it is part of, so it can commit nothing.
    fn fence(&mut self, id: u64) {
        self.workers.remove(&id);
        for pipeline in self.pipelines.values_mut().filter(|pipeline| pipeline.runs_on(id)) {
            pipeline.progress.placement = None;
        }
    }

    /// Gives a new lease for each execution that should have a driver and has none.
    pub(super) fn grant_drivers(&mut self) {
        let ids: Vec<_> = self.unfinished().map(|record| record.execution.id).collect();
        for id in ids {
            let record = &self.executions[&id];
            let current = record.execution.driver_worker;
            if !record.dormant && self.staying_workers().any(|worker| worker.id == current) {
                continue;
            }
            let driver = self.best_driver(&record.execution.playbook).filter(|_| !record.dormant);
            let lease = driver.map_or(0, |_| self.allocate(1));
            if let Some(record) = self.executions.get_mut(&id) {
                record.execution.driver_worker = driver.unwrap_or_default();
                record.execution.driver_lease = lease;
            }
        }
    }

    /// The pipeline's owner, or else the worker that drives least.
    fn best_driver(&self, playbook: &str) -> Option<u64> {
        let owner = self.pipeline_named(playbook).and_then(|pipeline| pipeline.assignments.first());
        let cost = |worker: &&WorkerInfo| {
            let driving = self.unfinished().filter(|e| e.execution.driver_worker == worker.id);
            (owner.is_none_or(|assignment| assignment.worker != worker.name), driving.count())
        };
        self.staying_workers().min_by_key(cost).map(|worker| worker.id)
    }
}
