//! Compaction leases. They live in the leader's memory, so none outlasts its tenure.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use noetl_core::{Error, Result, now_micros, version::Version};
use noetl_pb::{
    ClusterStatus, CompactionRecord, CompactionTask, FinishTaskRequest, Merge, RefillRequest, Run,
    RunId, compaction_task::Work,
};
use noetl_state::policy::{self, Situation};
use tokio::time::{Instant, timeout, timeout_at};

use super::Leader;
use crate::state::{Forget, Op, State, Swap, run_id};

const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How long a request for a task waits for one.
const LEASE_WAIT: Duration = Duration::from_secs(3);
/// A pool is not compacted again, nor a merge that failed tried again, for this long.
const POOL_COOLDOWN: Duration = Duration::from_secs(60);
const FAILURE_COOLDOWN: Duration = Duration::from_secs(1);
/// How long a merge waits for workers to load its outputs into their caches.
const REFILL_TIMEOUT: Duration = Duration::from_secs(10);
/// A pipeline is at rest once it has had no large write for this long.
const REST: Duration = Duration::from_secs(2);
const KEPT_RECORDS: usize = 50;
const KEPT_COMPACTORS: usize = 100;

#[derive(Default)]
pub(super) struct Leases {
    /// By lease, with its expiry. A task whose result is being committed has none.
    running: BTreeMap<u64, (CompactionTask, Option<Instant>)>,
    /// Finished tasks that are not leased again until the given time.
    cooling_down: Vec<(CompactionTask, Instant)>,
    /// By name: each compactor's version, and the time until which it counts as running.
    compactors: BTreeMap<String, (Version, Instant)>,
    records: VecDeque<CompactionRecord>,
    /// By pipeline: the epoch of its last large write, and when that was first seen.
    large_writes: BTreeMap<u64, (u64, Instant)>,
}

impl Leases {
    fn drop_expired(&mut self) -> &mut Self {
        let now = Instant::now();
        self.running.retain(|_, (_, expiry)| expiry.is_none_or(|at| at > now));
        self.cooling_down.retain(|(_, until)| *until > now);
        self.compactors.retain(|_, (_, until)| *until > now);
        self
    }

    fn at_rest(&mut self, state: &State) -> HashSet<u64> {
        self.large_writes.retain(|pipeline, _| state.pipelines.contains_key(pipeline));
        for (pipeline, record) in &state.pipelines {
            let epoch = record.progress.tree.as_ref().and_then(policy::last_large_write);
            let seen = self.large_writes.entry(*pipeline).or_insert((0, Instant::now()));
            if let Some(epoch) = epoch.filter(|epoch| *epoch > seen.0) {
                *seen = (epoch, Instant::now());
            }
        }
        let rested = self.large_writes.iter().filter(|(_, (_, seen))| seen.elapsed() >= REST);
        rested.map(|(pipeline, _)| *pipeline).collect()
    }

    fn held(&mut self, lease: u64) -> Result<(&CompactionTask, &mut Instant)> {
        match self.drop_expired().running.get_mut(&lease) {
            Some((task, Some(expiry))) => Ok((task, expiry)),
            _ => Err(Error::not_found(format!("the lease on task {lease} has lapsed"))),
        }
    }
}

fn total_bytes(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.bytes).sum()
}

impl Leader {
    pub(crate) async fn lease_task(
        &self,
        compactor: String,
        version: Version,
    ) -> Result<Option<CompactionTask>> {
        let deadline = Instant::now() + LEASE_WAIT;
        {
            let mut leases = self.leases.lock();
            let present = &mut leases.drop_expired().compactors;
            if present.len() < KEPT_COMPACTORS || present.contains_key(&compactor) {
                present.insert(compactor, (version, Instant::now() + 2 * LEASE_DURATION));
            }
        }
        let mut changes = self.node.replica.subscribe();
        loop {
            // The number is drawn only for a task that exists, and the task then chosen afresh, so
            // that nothing is awaited between leasing it and answering.
            if self.choose(&mut self.leases.lock()).is_some() {
                let lease = self.next_number().await?;
                let mut leases = self.leases.lock();
                if let Some(task) = self.choose(&mut leases) {
                    let task = CompactionTask { lease, ..task };
                    leases
                        .running
                        .insert(lease, (task.clone(), Some(Instant::now() + LEASE_DURATION)));
                    return Ok(Some(task));
                }
            }
            let woken = async { Ok(timeout_at(deadline, changes.changed()).await.is_ok()) };
            if !self.during(woken).await? || Instant::now() >= deadline {
                return Ok(None);
            }
        }
    }

    fn choose(&self, leases: &mut Leases) -> Option<CompactionTask> {
        let leases = leases.drop_expired();
        let state = self.state();
        let heartbeats: Vec<_> = state
            .staying_workers()
            .filter_map(|worker| Some((worker, self.liveness.heartbeat(worker.id)?)))
            .collect();
        // A generation on its way out still reads the state of nodes that the catalog has dropped.
        let steady = state.pipelines.values().filter(|record| {
            record.generation().is_none() || record.deployed_revision == record.definition.revision
        });
        let at_rest = leases.at_rest(&state);
        let running = leases.running.values().map(|(task, _)| task);
        policy::choose(&Situation {
            pipelines: steady.map(|record| (&record.definition, &record.progress)).collect(),
            leased: running.chain(leases.cooling_down.iter().map(|(task, _)| task)).collect(),
            workers: heartbeats.iter().map(|(worker, heartbeat)| (*worker, heartbeat)).collect(),
            at_rest,
        })
    }

    pub(crate) fn renew_task(&self, lease: u64) -> Result<()> {
        *self.leases.lock().held(lease)?.1 = Instant::now() + LEASE_DURATION;
        Ok(())
    }

    pub(crate) async fn finish_task(
        self: &Arc<Self>,
        call: u64,
        end: FinishTaskRequest,
    ) -> Result<()> {
        if self.state().answers.contains_key(&call) {
            return Ok(());
        }
        let task = {
            let mut leases = self.leases.lock();
            let task = leases.held(end.lease)?.0.clone();
            leases.running.insert(end.lease, (task.clone(), None));
            task
        };
        // In a task of its own: the lease must be held until the outcome is known, even if the
        // caller has gone.
        let leader = self.clone();
        tokio::spawn(async move { leader.record_outcome(call, task, end).await }).await?
    }

    async fn record_outcome(
        &self,
        call: u64,
        task: CompactionTask,
        end: FinishTaskRequest,
    ) -> Result<()> {
        let mut record = CompactionRecord { reason: task.reason.clone(), ..Default::default() };
        let (outcome, cooldown) = match (&task.work, end.failure) {
            (Some(Work::Merge(merge)), None) => {
                record.input_bytes = total_bytes(&merge.inputs);
                record.output_bytes = total_bytes(&end.outputs);
                record.target_level = merge.target_level;
                (self.commit_merge(call, merge, end.outputs).await, Duration::ZERO)
            }
            (work, failure) => {
                if let Some(failure) = failure {
                    record.reason = format!("{}; failed: {failure}", task.reason);
                }
                (
                    Ok(()),
                    if matches!(work, Some(Work::Merge(_))) {
                        FAILURE_COOLDOWN
                    } else {
                        POOL_COOLDOWN
                    },
                )
            }
        };
        if outcome.as_ref().is_err_and(Error::is_transient) {
            return outcome;
        }
        let mut leases = self.leases.lock();
        leases.running.remove(&task.lease);
        leases.cooling_down.push((task, Instant::now() + cooldown));
        if outcome.is_ok() {
            leases.records.push_front(CompactionRecord { ended_micros: now_micros(), ..record });
            leases.records.truncate(KEPT_RECORDS);
        }
        outcome
    }

    async fn commit_merge(&self, call: u64, merge: &Merge, outputs: Vec<Run>) -> Result<()> {
        let pipeline = merge.pipeline;
        let clients: Vec<_> = {
            let state = self.state();
            let record = state.pipelines.get(&pipeline).filter(|_| !outputs.is_empty());
            let readers =
                state.staying_workers().filter(|w| record.is_some_and(|r| r.runs_on(w.id)));
            readers.filter_map(|worker| self.liveness.client(worker).ok()).collect()
        };
        let refills = clients.into_iter().map(|mut client| {
            let request = RefillRequest { runs: outputs.clone(), pipeline };
            async move { client.refill(request).await }
        });
        let _ = timeout(REFILL_TIMEOUT, join_all(refills)).await;
        let inputs = merge.inputs.iter().map(run_id).collect();
        self.propose_for(call, Op::Swap(Swap { pipeline, inputs, outputs })).await.map(drop)
    }

    pub(crate) async fn find_garbage(&self, listed: &[RunId]) -> Result<Vec<RunId>> {
        self.confirm().await?;
        // Read the tasks before the state. A task that has ended by now has either committed its
        // outputs, which the state then shows, or never will.
        let tasks: Vec<_> = self
            .leases
            .lock()
            .drop_expired()
            .running
            .values()
            .map(|(task, _)| task.clone())
            .collect();
        let (garbage, runs) = {
            let state = self.state();
            let (pin, pinned_runs) = self.liveness.pins(&state);
            let mut garbage = state.garbage(listed, pin, &tasks);
            garbage.retain(|run| !pinned_runs.contains(run));
            let mut runs = state.forgettable(pin, &garbage);
            // The next leader keeps a run by its record, until it has heard from the workers.
            runs.retain(|run| !pinned_runs.contains(run));
            (garbage, runs)
        };
        if !runs.is_empty() {
            self.propose(Op::Forget(Forget { runs })).await?;
        }
        Ok(garbage)
    }

    pub(super) fn compactor_versions(&self) -> Vec<(String, Version)> {
        let mut leases = self.leases.lock();
        let compactors = leases.drop_expired().compactors.iter();
        compactors.map(|(name, (version, _))| (name.clone(), version.clone())).collect()
    }

    pub(crate) fn describe_compaction(&self, status: &mut ClusterStatus) {
        let mut leases = self.leases.lock();
        status.compactors = leases.drop_expired().compactors.keys().cloned().collect();
        status.compactions = leases.records.iter().cloned().collect();
    }
}
