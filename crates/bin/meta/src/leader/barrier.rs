//! One generation of a pipeline on its workers: deploying it, and sending barriers through it.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};
use noetl_core::{Error, ErrorKind};
use noetl_net::Channel;
use noetl_pb::{
    Barrier, BarrierReport, DeployRequest, Failure, InjectBarrierRequest, UndeployRequest,
    WorkerInfo, worker_client::WorkerClient,
};
use tokio::time::timeout;
use tonic::{Response, Status};

use super::{Leader, retry::PATIENCE};

/// Row errors past this many in one epoch are left out of the history.
const ERRORS_PER_EPOCH: usize = 1001;

/// Why a generation failed.
pub(super) struct Fault {
    pub failure: Failure,
    pub sqlstate: String,
}

/// One deployment of a pipeline, and the workers that run it.
pub(super) struct Generation {
    leader: Arc<Leader>,
    pipeline: u64,
    pub number: u64,
    pub workers: Vec<WorkerInfo>,
}

impl Generation {
    pub(super) fn new(
        leader: Arc<Leader>,
        pipeline: u64,
        generation: u64,
        workers: Vec<WorkerInfo>,
    ) -> Self {
        Self { leader, pipeline, number: generation, workers }
    }

    pub(super) async fn deploy(&self, request: DeployRequest) -> Result<(), Fault> {
        let deploy = |mut client: WorkerClient<Channel>| {
            let request = request.clone();
            async move { client.deploy(request).await }
        };
        self.ask_all(deploy, |_| Ok(())).await
    }

    /// Every worker's report as one. It stops at the first failure, since the other workers then
    /// never finish the barrier.
    pub(super) async fn inject(&self, barrier: &Barrier) -> Result<BarrierReport, Fault> {
        let inject = |mut client: WorkerClient<Channel>| {
            let (pipeline, generation) = (self.pipeline, self.number);
            let request =
                InjectBarrierRequest { pipeline, generation, barrier: Some(barrier.clone()) };
            async move { client.inject_barrier(request).await }
        };
        let mut total = BarrierReport { complete: true, ..BarrierReport::default() };
        self.ask_all(inject, |report| add(&mut total, report)).await?;
        total.busy_nodes.sort_unstable();
        total.busy_nodes.dedup();
        total.errors.truncate(ERRORS_PER_EPOCH);
        Ok(total)
    }

    /// Stops the actors on every worker but those in `keep`. It need not succeed, since meta refuses
    /// a commit from an old generation.
    pub(super) fn undeploy(&self, keep: &[WorkerInfo]) {
        let request = UndeployRequest { pipeline: self.pipeline, generation: self.number };
        for worker in self.workers.iter().filter(|old| !keep.iter().any(|new| new.id == old.id)) {
            if let Ok(mut client) = self.leader.liveness.client(worker) {
                self.leader.spawn(async move { timeout(PATIENCE, client.undeploy(request)).await });
            }
        }
    }

    async fn ask_all<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        ask: impl Fn(WorkerClient<Channel>) -> F,
        mut accept: impl FnMut(T) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut calls = FuturesUnordered::new();
        for worker in &self.workers {
            let client = self.leader.liveness.client(worker);
            let call = ask(client.map_err(|error| self.failure_of(worker, error))?);
            calls.push(async move { (worker, call.await) });
        }
        while let Some((worker, answer)) = calls.next().await {
            accept(answer.map_err(|status| self.failure_of(worker, status.into()))?.into_inner())?;
        }
        Ok(())
    }

    fn failure_of(&self, worker: &WorkerInfo, error: Error) -> Fault {
        // A worker that has restarted, or is stopping, does not know the generation.
        let transient = matches!(
            error.kind(),
            ErrorKind::Unavailable
                | ErrorKind::Conflict
                | ErrorKind::Cancelled
                | ErrorKind::NotFound
        );
        let mut message = error.message().to_owned();
        if transient {
            self.leader.liveness.suspect(worker.id);
            message = format!("worker `{}` at {}: {message}", worker.name, worker.address);
        }
        let failure = Failure {
            message,
            transient,
            invalid: error.kind() == ErrorKind::Invalid,
            step: error.step().unwrap_or_default().to_owned(),
        };
        Fault { failure, sqlstate: error.sqlstate().unwrap_or("XX000").to_owned() }
    }
}

fn add(total: &mut BarrierReport, report: BarrierReport) -> Result<(), Fault> {
    if let Some(failure) = report.failure {
        return Err(Fault { failure, sqlstate: report.sqlstate });
    }
    total.runs.extend(report.runs);
    total.complete &= report.complete;
    total.preparing |= report.preparing;
    total.busy_nodes.extend(report.busy_nodes);
    total.errors.extend(report.errors);
    total.unfinished_nodes.extend(report.unfinished_nodes);
    total.referred_relations.extend(report.referred_relations);
    total.abandoned_nodes.extend(report.abandoned_nodes);
    total.ahead_nodes.extend(report.ahead_nodes);
    total.followed.extend(report.followed);
    total.cache_hits += report.cache_hits;
    total.cache_misses += report.cache_misses;
    for (sums, amounts) in [
        (&mut total.rows, report.rows),
        (&mut total.log_bytes, report.log_bytes),
        (&mut total.cpu_micros, report.cpu_micros),
    ] {
        for (node, amount) in amounts {
            *sums.entry(node).or_default() += amount;
        }
    }
    for (maxima, times) in [
        (&mut total.blocked_micros, report.blocked_micros),
        (&mut total.busy_micros, report.busy_micros),
    ] {
        for (node, micros) in times {
            let longest = maxima.entry(node).or_default();
            *longest = micros.max(*longest);
        }
    }
    for (node, reached) in report.watermarks {
        let highest = total.watermarks.entry(node).or_insert(reached);
        *highest = reached.max(*highest);
    }
    Ok(())
}
