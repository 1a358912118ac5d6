//! Where others ask a pipeline's coordinator for a barrier, and read how it is doing.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use noetl_pb::PipelineStatus;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{coordinator::Pacer, figures::Figures};

const KEPT_LATENCIES: usize = 300;

/// Requests for a barrier are numbered, and the number is the caller's ticket. A barrier answers
/// every request that was made before it was injected.
#[derive(Default)]
pub(crate) struct CoordinatorHandle {
    taken: watch::Sender<u64>,
    served: watch::Sender<u64>,
    stats: Mutex<Stats>,
    /// The coordinator of a pipeline that follows this one reports what its backfills cost here.
    pub(super) pacer: Mutex<Pacer>,
    pub(super) figures: Mutex<Figures>,
}

#[derive(Default)]
struct Stats {
    barrier_micros: VecDeque<u32>,
    back_pressure: BTreeMap<u64, f32>,
    problem: Option<String>,
    /// When the first barrier was sent of those that have not finished.
    trying_since: Option<Instant>,
}

impl CoordinatorHandle {
    pub(crate) fn request(&self) -> u64 {
        let mut ticket = 0;
        self.taken.send_modify(|taken| {
            *taken += 1;
            ticket = *taken;
        });
        ticket
    }

    pub(super) async fn until_served(&self, ticket: u64) {
        let _ = self.served.subscribe().wait_for(|served| *served >= ticket).await;
    }

    pub(super) fn last_ticket(&self) -> u64 {
        *self.taken.borrow()
    }

    pub(super) fn is_served(&self, ticket: u64) -> bool {
        *self.served.borrow() >= ticket
    }

    pub(super) async fn until_requested(&self) {
        let _ = self.taken.subscribe().wait_for(|taken| !self.is_served(*taken)).await;
    }

    pub(super) fn serve(&self, ticket: u64) {
        self.served.send_replace(ticket);
    }

    /// The pipeline is gone, so nobody has anything to wait for.
    pub(super) fn close(&self) {
        self.serve(u64::MAX);
    }

    pub(super) fn note_injection(&self) {
        self.stats.lock().trying_since.get_or_insert_with(Instant::now);
    }

    /// How long it has been trying to finish a barrier, over any number of generations.
    pub(super) fn unfinished_for(&self) -> Duration {
        self.stats.lock().trying_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn note_barrier(&self, latency: Duration, back_pressure: BTreeMap<u64, f32>) {
        let mut stats = self.stats.lock();
        if stats.barrier_micros.len() == KEPT_LATENCIES {
            stats.barrier_micros.pop_front();
        }
        stats.barrier_micros.push_back(latency.as_micros().try_into().unwrap_or(u32::MAX));
        stats.back_pressure = back_pressure;
        stats.trying_since = None;
    }

    /// Why the pipeline is not running as it should.
    pub(super) fn problem(&self) -> Option<String> {
        self.stats.lock().problem.clone()
    }

    pub(super) fn set_problem(&self, problem: Option<String>) {
        self.stats.lock().problem = problem;
    }

    pub(crate) fn describe(&self, status: &mut PipelineStatus) {
        let stats = self.stats.lock();
        status.barrier_micros = stats.barrier_micros.iter().copied().collect();
        status.back_pressure = stats.back_pressure.clone();
        if let Some(problem) = &stats.problem {
            status.throttled = problem.clone();
        }
    }
}
