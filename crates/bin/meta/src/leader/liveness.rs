//! Which workers are alive. Silence is counted in the leader's own ticks, so that a leader that was
//! itself stalled gives nobody up.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use noetl_core::{Error, Result};
use noetl_net::{Channel, MAX_MESSAGE_BYTES, Security, probe};
use noetl_pb::{HeartbeatRequest, RunId, StepHealth, WorkerInfo, worker_client::WorkerClient};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::Leader;
use crate::{
    metrics,
    state::{Op, State},
};

const TICK: Duration = Duration::from_millis(250);
/// Ticks without a heartbeat after which a worker is removed.
const SILENT_TICKS: u32 = 8;
/// Fewer for a worker that a call has also failed to reach.
const SUSPECT_TICKS: u32 = 3;
/// More for the only worker, whose work has nowhere else to go.
const SOLE_WORKER_TICKS: u32 = 60;
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// A worker that is heard from, but has not answered this many probes in a row, is given up.
const UNANSWERED_PROBES: u32 = 3;
const LEAVE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Liveness {
    security: Security,
    workers: Mutex<BTreeMap<u64, WorkerHealth>>,
    arrivals: watch::Sender<()>,
}

#[derive(Default)]
struct WorkerHealth {
    /// Absent until the worker is heard from in this term.
    heartbeat: Option<HeartbeatRequest>,
    silent_ticks: u32,
    suspect: bool,
    unanswered_probes: u32,
    channel: Option<Channel>,
}

impl Liveness {
    pub(super) fn new(security: Security) -> Self {
        Self { security, workers: Mutex::default(), arrivals: watch::Sender::new(()) }
    }

    pub(crate) fn hear(&self, heartbeat: HeartbeatRequest) {
        let mut workers = self.workers.lock();
        let entry = workers.entry(heartbeat.worker).or_default();
        (entry.silent_ticks, entry.suspect) = (0, false);
        if entry.heartbeat.replace(heartbeat).is_none() {
            self.arrivals.send_replace(());
        }
    }

    pub(crate) fn heartbeat(&self, worker: u64) -> Option<HeartbeatRequest> {
        self.workers.lock().get(&worker)?.heartbeat.clone()
    }

    /// What the workers last said of a source or sink. If several run it, the worst counts.
    pub(super) fn health(&self, node: u64) -> Option<StepHealth> {
        let workers = self.workers.lock();
        let reports = workers.values().filter_map(|w| w.heartbeat.as_ref()?.health.get(&node));
        let by_state = |health: &&StepHealth| (health.state, health.last_error_micros);
        let mut worst = reports.clone().max_by_key(by_state)?.clone();
        // Each worker reads some of a stream's partitions.
        for report in reports.filter(|report| !report.offsets.is_empty()) {
            worst.offsets.extend(&report.offsets);
            worst.lag_micros = worst.lag_micros.max(report.lag_micros);
        }
        if !worst.offsets.is_empty() {
            let each = worst.offsets.iter().map(|(partition, at)| format!("{partition}:{at}"));
            worst.position = each.collect::<Vec<_>>().join(" ");
        }
        Some(worst)
    }

    pub(super) fn has_heard(&self, workers: &[WorkerInfo]) -> bool {
        let known = self.workers.lock();
        workers.iter().all(|w| known.get(&w.id).is_some_and(|entry| entry.heartbeat.is_some()))
    }

    /// Wakes when a worker is first heard from.
    pub(super) fn arrivals(&self) -> watch::Receiver<()> {
        self.arrivals.subscribe()
    }

    pub(super) fn suspect(&self, worker: u64) {
        self.workers.lock().entry(worker).and_modify(|entry| entry.suspect = true);
    }

    pub(super) fn client(&self, worker: &WorkerInfo) -> Result<WorkerClient<Channel>> {
        Ok(WorkerClient::new(self.channel(worker)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    fn channel(&self, worker: &WorkerInfo) -> Result<Channel> {
        let mut workers = self.workers.lock();
        match &mut workers.entry(worker.id).or_default().channel {
            Some(channel) => Ok(channel.clone()),
            absent => Ok(absent.insert(self.security.channel(&worker.address)?).clone()),
        }
    }

    /// Refuses a worker that can call meta, but that meta cannot call. It would stall every pipeline.
    pub(crate) async fn check_reachable(&self, address: &str) -> Result<()> {
        probe(self.security.channel(address)?).await.map_err(|error| {
            error.context(format!(
                "meta cannot reach this worker at {address}; check its --advertise"
            ))
        })
    }

    /// Probes a worker, and says whether it has now been out of reach for too long.
    async fn is_unreachable(&self, worker: &WorkerInfo) -> bool {
        let answered = async { probe(self.channel(worker)?).await }.await.is_ok();
        let mut known = self.workers.lock();
        let Some(entry) = known.get_mut(&worker.id) else { return false };
        entry.unanswered_probes = if answered { 0 } else { entry.unanswered_probes + 1 };
        entry.unanswered_probes >= UNANSWERED_PROBES
    }

    /// What workers may still read: every view from a revision on, and some runs of older ones.
    pub(super) fn pins(&self, state: &State) -> (u64, HashSet<RunId>) {
        let known = self.workers.lock();
        let (mut oldest, mut runs) = (None::<u64>, HashSet::new());
        for (id, worker) in &state.workers {
            let heartbeat = known.get(id).and_then(|entry| entry.heartbeat.as_ref());
            // Until it is heard from in this term, it may read anything since it joined.
            let pinned =
                heartbeat.map_or(0, |beat| beat.pinned_revision).max(worker.joined_revision);
            oldest = Some(oldest.map_or(pinned, |oldest| oldest.min(pinned)));
            runs.extend(heartbeat.into_iter().flat_map(|beat| &beat.pinned_runs));
        }
        (oldest.unwrap_or(state.revision), runs)
    }

    /// Counts a tick, and returns the workers that have been silent too long.
    fn tick(&self, state: &State) -> Vec<WorkerInfo> {
        let mut known = self.workers.lock();
        known.retain(|id, _| state.workers.contains_key(id));
        let mut lost = Vec::new();
        for (id, worker) in &state.workers {
            let entry = known.entry(*id).or_default();
            entry.silent_ticks += 1;
            let limit = match entry.suspect {
                true => SUSPECT_TICKS,
                false if state.workers.len() == 1 => SOLE_WORKER_TICKS,
                false => SILENT_TICKS,
            };
            if entry.silent_ticks > limit {
                lost.push(worker.info.clone());
            }
        }
        lost
    }
}

impl Leader {
    pub(super) async fn probe_workers(self: Arc<Self>) -> Result<()> {
        loop {
            sleep(PROBE_EVERY).await;
            let workers: Vec<_> = self.state().staying_workers().cloned().collect();
            if workers.len() < 2 {
                continue;
            }
            let decisions =
                join_all(workers.iter().map(|worker| self.liveness.is_unreachable(worker))).await;
            for (worker, _) in workers.iter().zip(decisions).filter(|(_, unreachable)| *unreachable)
            {
                tracing::warn!(
                    worker = worker.name,
                    "a worker cannot be reached; its work moves on"
                );
                self.propose(Op::RemoveWorker(worker.id)).await?;
            }
        }
    }

    pub(super) async fn watch_workers(self: Arc<Self>) -> Result<()> {
        let mut shown = 0;
        loop {
            sleep(TICK).await;
            metrics::show_cluster(&self, &mut shown);
            let lost = self.liveness.tick(&self.state());
            for worker in lost {
                tracing::warn!(worker = worker.name, "a worker has gone silent; its work moves on");
                self.propose(Op::RemoveWorker(worker.id)).await?;
            }
        }
    }

    pub(crate) fn heartbeat(&self, heartbeat: HeartbeatRequest) -> Result<()> {
        if !self.state().workers.contains_key(&heartbeat.worker) {
            return Err(Error::not_found("meta has given this worker up"));
        }
        self.liveness.hear(heartbeat);
        Ok(())
    }

    /// Lets each pipeline on the worker reach a last barrier, then removes the worker.
    pub(crate) async fn leave(&self, worker: u64) -> Result<()> {
        self.propose(Op::BeginLeave(worker)).await?;
        let moved_away = self.node.replica.until(|state| {
            state.pipelines.values().all(|pipeline| !pipeline.runs_on(worker)).then_some(())
        });
        // Past the limit, its pipelines restart from their last checkpoint instead.
        self.during(async { Ok(timeout(LEAVE_TIMEOUT, moved_away).await.is_ok()) }).await?;
        self.propose(Op::RemoveWorker(worker)).await.map(drop)
    }
}
